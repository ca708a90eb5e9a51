// One request that has ended: where its tokens came from, where its time went, and where it left the cache.

import { h, withCode } from "../dom.js";
import { count, dotted, duration } from "../format.js";
import { stack } from "../stacked-bar.js";

export function requestRow(request) {
  const { id, at, model, route, caller, seconds, outcome, error, departure } = request;
  const heading = h("h3", h("span", model ?? route), outcome !== "ok" && h("span.state", outcome));
  // Of one that was cut short, the server knows too little for a bar.
  const isCounted = outcome === "ok" && request.prompt_tokens > 0;
  const element = h(
    "li",
    h("header", heading, h("strong", duration(seconds))),
    h("p.faint", dotted(new Date(at * 1000).toLocaleTimeString(), caller, model && route, id)),
    isCounted && [
      stack(tokenParts(request), count),
      h("p.faint", dotted(...stages(request), guesses(request))),
    ],
    departure && departureView(departure),
    error && h("p.problem", withCode(error)),
  );
  element.dataset.state = outcome;
  return element;
}

function tokenParts({ prompt_tokens, cached_tokens, completion_tokens, accepted_tokens, forced_tokens }) {
  return [
    { label: "reused", tone: "green", size: cached_tokens },
    { label: "computed", tone: "orange", size: prompt_tokens - cached_tokens },
    { label: "sampled", tone: "blue", size: completion_tokens - accepted_tokens - forced_tokens },
    { label: "drafted", tone: "purple", size: accepted_tokens },
    { label: "forced", tone: "grey", size: forced_tokens },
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

function guesses({ drafted_tokens, accepted_tokens }) {
  return drafted_tokens && `${count(accepted_tokens)} of ${count(drafted_tokens)} drafted tokens were right`;
}

/** The server leaves out any text that is another tenant's. */
function departureView({ token, before, cached, sent }) {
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

/** A change of white space is a common cause, and would not show. */
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
