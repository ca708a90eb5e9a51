// A chat's messages as a request gives them to the model.

import { settingsOf } from "./store/settings.js";
import { imagesOf } from "./store/versions.js";

/**
 * Returns the `turns` of a request for a path of messages. A reply that has no text is left out. `unseenSpan` finds
 * the span of the path that the server has `dropped` from them. The rest is for `withRemedies`.
 */
export function historyOf(chat, path) {
  const { system } = settingsOf(chat);
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  const sent = path.filter(({ role, text }) => role === "user" || text.trim());
  // The server drops old turns, but never these.
  const question = sent.at(-2)?.role === "user" ? "your messages since the last reply" : "your message";
  return {
    turns: [...opening, ...sent.map((message) => turnOf(message, imagesOf(chat, message)))],
    unseenSpan: (dropped) => [0, path.indexOf(sent[dropped.messages])],
    essential: opening.length ? `${question} or the system prompt` : question,
    hasOlderText: sent.some(({ role }) => role === "assistant"),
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
