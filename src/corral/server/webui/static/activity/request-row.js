// The row of a finished request: its token counts, its timings, and where its prompt diverged from the KV cache.

import { h, withCode } from "../dom.js";
import { compact, count, joinWithDots, duration } from "../format.js";
import { stackedBar } from "../stacked-bar.js";

export function requestRow(request) {
  const { id, at, model, route, caller, seconds, outcome, error, departure } = request;
  const heading = h("h3", h("span", model ?? route), outcome !== "ok" && h("span.state", outcome));
  const details = joinWithDots(...stages(request), draftSummary(request));
  const element = h(
    "li",
    h("header", heading, h("strong", duration(seconds))),
    h("p.faint", joinWithDots(new Date(at * 1000).toLocaleTimeString(), caller, model && route, id)),
    isPromptComputed(request) && stackedBar(tokenParts(request), count),
    details && h("p.faint", details),
    departure && divergenceView(departure),
    error && h("p.problem", withCode(error)),
  );
  element.dataset.state = outcome;
  return element;
}

/** Tells whether the whole prompt was computed. The counts of a request that ended sooner do not say how much was. */
function isPromptComputed({ outcome, prompt_tokens, completion_tokens }) {
  return prompt_tokens > 0 && (outcome === "ok" || completion_tokens > 0);
}

function tokenParts({ prompt_tokens, cached_tokens, completion_tokens, accepted_tokens, forced_tokens }) {
  return [
    { label: "reused", color: "green", size: cached_tokens },
    { label: "computed", color: "orange", size: prompt_tokens - cached_tokens },
    { label: "sampled", color: "blue", size: completion_tokens - accepted_tokens - forced_tokens },
    { label: "drafted", color: "purple", size: accepted_tokens },
    { label: "forced", color: "grey", size: forced_tokens },
  ];
}

function stages(request) {
  const computed = isPromptComputed(request) ? request.prompt_tokens - request.cached_tokens : 0;
  return [
    stage("wait for the model", request.load_seconds),
    stage("queue", request.queue_seconds),
    stage("prompt", request.prompt_seconds, computed),
    stage("reply", request.reply_seconds, request.completion_tokens - 1), // The prefill gives the first token.
  ];
}

/** Describes a stage, with its speed if it had several tokens. A wait of under a millisecond is left out. */
function stage(name, seconds, tokens = 0) {
  if (!seconds || (seconds < 0.001 && tokens <= 0)) return null;
  return `${name} ${duration(seconds)}${tokens > 1 ? ` at ${compact(tokens / seconds)}\u00a0tokens/s` : ""}`;
}

function draftSummary({ drafted_tokens, accepted_tokens }) {
  return drafted_tokens && `${count(accepted_tokens)} of ${count(drafted_tokens)} drafted tokens were right`;
}

/** Shows where a prompt diverged from the cached one. The server leaves out any text that is another tenant's. */
function divergenceView({ token, before, cached, sent }) {
  const version = (label, tag, text) => [
    h("dt", label),
    h("dd", `…${visible(before)}`, h(tag, visible(text))),
  ];
  return h(
    "div.departure",
    h("p", `The prompt left the cache at token ${count(token)}.`),
    sent && h("dl", cached && version("Cached", "del", cached), version("Sent", "ins", sent)),
  );
}

/** Makes white space visible, since a change in it is a common cause of a cache miss. */
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
