// The row of a finished request: its token counts, its timings, and where its prompt diverged from the KV cache.

import { h, withCode } from "../dom.js";
import { count, joinWithDots, duration } from "../format.js";
import { stackedBar } from "../stacked-bar.js";

export function requestRow(request) {
  const { id, at, model, route, caller, seconds, outcome, error, departure } = request;
  const heading = h("h3", h("span", model ?? route), outcome !== "ok" && h("span.state", outcome));
  // The server knows too little about a request that was cut short to draw a bar.
  const isCounted = outcome === "ok" && request.prompt_tokens > 0;
  const element = h(
    "li",
    h("header", heading, h("strong", duration(seconds))),
    h("p.faint", joinWithDots(new Date(at * 1000).toLocaleTimeString(), caller, model && route, id)),
    isCounted && [
      stackedBar(tokenParts(request), count),
      h("p.faint", joinWithDots(...stages(request), draftSummary(request))),
    ],
    departure && divergenceView(departure),
    error && h("p.problem", withCode(error)),
  );
  element.dataset.state = outcome;
  return element;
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

function stages({ load_seconds, queue_seconds, prompt_seconds, reply_seconds }) {
  const times = {
    "wait for the model": load_seconds,
    queue: queue_seconds,
    prompt: prompt_seconds,
    reply: reply_seconds,
  };
  return Object.entries(times).map(([stage, seconds]) => seconds >= 0.001 && `${stage} ${duration(seconds)}`);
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
