// A chat's messages as a request gives them to the model.

import { settingsOf } from "./store/settings.js";
import { imagesOf } from "./store/versions.js";

/**
 * Returns the `turns` of a request for a path of messages. A reply that has no text is left out. `unseenSpan` finds
 * the span of the path that the server has `dropped` from them. `explained` says what to shorten, if they are too long.
 */
export function historyOf(chat, path) {
  const { system } = settingsOf(chat);
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  const sent = path.filter(({ role, text }) => role === "user" || text.trim());
  // The server drops old turns, but never these.
  const question = sent.at(-2)?.role === "user" ? "your messages since the last reply" : "your message";
  const advice = `Shorten ${question}${opening.length ? " or the system prompt" : ""}`;
  return {
    turns: [...opening, ...sent.map((message) => turnOf(message, imagesOf(chat, message)))],
    unseenSpan: (dropped) => [0, path.indexOf(sent[dropped.messages])],
    explained: (error) => error.replace("Shorten it", advice),
  };
}

function turnOf({ role, text, reasoning }, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return {
    role,
    content: parts.length ? [...parts, { type: "text", text }] : text,
    reasoning_content: reasoning || undefined,
  };
}
