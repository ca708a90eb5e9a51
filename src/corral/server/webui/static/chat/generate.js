// Streams one reply, for a chat or a story.

import { stream, isAbortError } from "../api.js";
import { count, joinWithDots, pluralize } from "../format.js";

const KEEP_MILLISECONDS = 40;
// The page marks the dropped text itself, so it leaves out the sentences of a warning that count it.
const ABOUT_THE_CUT = /[^.]*(prompt was cut|dropped before)[^.]*\./g;

/**
 * Streams a reply, and gives it to `keep` as it grows. It has `text` and `reasoning`, a `summary`, and perhaps a
 * `warning`, an `error` and what was `dropped` from the prompt. Whichever state was kept last is fit to stay for good.
 *
 * A request that fails or is stopped before the model has written anything keeps nothing, and resolves to its error.
 */
export async function generate(path, body, signal, keep) {
  const reply = { text: "", reasoning: "", summary: "Unfinished" };
  const hasBegun = () => Boolean(reply.text || reply.reasoning);
  let timer, firstAt, ending;
  try {
    const events = stream(path, { body: { ...body, stream_options: { include_usage: true } }, signal });
    for await (const { choices, warning, usage } of events) {
      const [choice] = choices;
      firstAt ??= performance.now();
      reply.text += choice?.delta?.content ?? choice?.text ?? "";
      reply.reasoning += choice?.delta?.reasoning_content ?? "";
      reply.dropped ??= choice?.dropped;
      reply.warning ??= reply.dropped ? warning?.replace(ABOUT_THE_CUT, "").trim() : warning;
      ending ??= choice?.finish_reason;
      if (usage) reply.summary = summary(usage, (performance.now() - firstAt) / 1000, ending);
      // Not an animation frame, since a tab in the background has none.
      timer ??= setTimeout(() => {
        timer = null;
        if (hasBegun()) keep({ ...reply });
      }, KEEP_MILLISECONDS);
    }
    if (!ending) reply.error = "The reply was cut off.";
  } catch (error) {
    if (isAbortError(error)) reply.summary = "Stopped";
    else reply.error = error.message;
  }
  clearTimeout(timer);
  if (!hasBegun() && !ending) return reply.error;
  keep(reply);
}

function summary(usage, seconds, ending) {
  const tokens = usage.completion_tokens;
  // Tokens arrive in batches, so a short reply says nothing about speed.
  const speed = seconds > 0.5 && `${count((tokens - 1) / seconds)} tokens/s`;
  return joinWithDots(pluralize(tokens, "token"), speed, ending === "length" && "reached its limit");
}
