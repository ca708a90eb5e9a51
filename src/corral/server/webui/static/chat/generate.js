// Streams one reply, for a chat or a story.

import { stream, isAbortError } from "../api.js";
import { count, joinWithDots, pluralize } from "../format.js";

/**
 * Adds to `reply.text` and `reply.reasoning`, and calls `draw` at most once a frame.
 * It never throws: at the end `reply` has an `error`, or a `summary` and perhaps a `warning`.
 */
export async function generate(path, body, reply, signal, draw) {
  let frame, firstAt, ending;
  reply.error = "The reply was cut off."; // This is what stays stored if the page is closed meanwhile.
  try {
    for await (const event of stream(path, {
      body: { ...body, stream_options: { include_usage: true } },
      signal,
    })) {
      const [choice] = event.choices;
      firstAt ??= performance.now();
      reply.text += choice?.delta?.content ?? choice?.text ?? "";
      reply.reasoning += choice?.delta?.reasoning_content ?? "";
      reply.warning ??= event.warning;
      ending ??= choice?.finish_reason;
      if (event.usage) reply.summary = summary(event.usage, (performance.now() - firstAt) / 1000, ending);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(draw);
    }
    if (ending) delete reply.error;
  } catch (error) {
    if (isAbortError(error)) Object.assign(reply, { summary: "Stopped", error: undefined });
    else reply.error = error.message;
  }
  cancelAnimationFrame(frame);
}

function summary(usage, seconds, ending) {
  const tokens = usage.completion_tokens;
  // Tokens arrive in batches, so a short reply says nothing about speed.
  const speed = seconds > 0.5 && `${count((tokens - 1) / seconds)} tokens/s`;
  return joinWithDots(pluralize(tokens, "token"), speed, ending === "length" && "reached its limit");
}
