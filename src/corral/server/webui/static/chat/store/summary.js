// What the list of conversations shows and searches.

import { NEXT, draftsOf } from "./drafts.js";
import { settingsOf } from "./settings.js";
import { textOf } from "./story.js";
import { nodesOf, pathOf } from "./versions.js";

const TITLE_CHARACTERS = 80;
const EXCERPT_LEAD_CHARACTERS = 12;

export const titleOf = (conversation) => conversation.derived(title);

/** Returns the time at which text was last added. */
export const changedAt = (conversation) =>
  nodesOf(conversation).at(-1)?.created ?? conversation.get("created");

/** Returns the text around the first match of `query`, in any case and in all that was written, or undefined if there is none. */
export function excerptWith(conversation, query) {
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "iu");
  const written = [...nodesOf(conversation), ...draftsOf(conversation)].map(({ text }) => text);
  const story = conversation.kind === "story" ? [textOf(conversation)] : [];
  const { system, options } = settingsOf(conversation);
  const texts = [...story, ...written, titleOf(conversation), system, options.memory];
  const found = texts.find((text) => typeof text === "string" && pattern.test(text));
  if (found === undefined) return undefined;
  const start = Math.max(found.search(pattern) - EXCERPT_LEAD_CHARACTERS, 0);
  return (start ? "…" : "") + found.slice(start, start + TITLE_CHARACTERS);
}

function title(conversation) {
  const first = () => pathOf(conversation)[0] ?? draftsOf(conversation).findLast(({ slot }) => slot === NEXT);
  const opening = conversation.kind === "story" ? textOf(conversation) : first()?.text;
  return (
    conversation.get("title") || opening?.trim().slice(0, TITLE_CHARACTERS) || `Untitled ${conversation.kind}`
  );
}
