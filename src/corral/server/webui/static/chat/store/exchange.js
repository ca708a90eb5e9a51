// Conversations as files: JSON that holds everything and can be imported, and text for people to read.

import { DELETED, newId } from "./conversation.js";
import { settingsOf } from "./settings.js";
import { textOf } from "./story.js";
import { titleOf } from "./summary.js";
import { ROOT, imagesOf, pathOf, storing } from "./versions.js";

const FORMAT = "corral-conversations";
const VERSION = 1;

export function asJson(conversations) {
  const listed = conversations.map((conversation) => ({
    id: conversation.id,
    entries: conversation.under(""),
  }));
  return JSON.stringify({ format: FORMAT, version: VERSION, conversations: listed }, null, 1);
}

/** Returns a story's text, or the shown versions of a chat's messages as Markdown. */
export function asText(conversation) {
  if (conversation.kind === "story") return textOf(conversation);
  const { system } = settingsOf(conversation);
  const messages = pathOf(conversation).flatMap((message) => [
    `## ${message.role === "user" ? "You" : (message.model ?? "Reply")}`,
    ...imagesOf(conversation, message).map((url) => `![Attached image](${url})`),
    message.reasoning?.trim() && message.reasoning.trim().replace(/^/gm, "> "),
    message.text,
  ]);
  const title = `# ${titleOf(conversation).replace(/\s+/g, " ")}`;
  return `${[title, system && `## System prompt\n\n${system}`, ...messages].filter(Boolean).join("\n\n")}\n`;
}

/** Adds a file's conversations to a library. Returns each `conversation`, and whether it `hadGaps` that were closed. */
export function importJson(text, library) {
  return parse(text).map(({ id, entries }) => {
    const repairs = closingGaps(entries);
    const conversation = add(library, id, { ...entries, ...repairs });
    return { conversation, hadGaps: Object.keys(repairs).length > 0 };
  });
}

/** Adds a conversation unless the library has it already. If its id is taken by one that differs, it becomes a copy. */
function add(library, id, entries) {
  const existing = library.withId(id);
  if (canonical(existing.under("")) === canonical(entries)) return existing;
  const conversation = existing.isStored ? library.withId(newId()) : existing;
  conversation.set(entries);
  return conversation;
}

/**
 * Returns the changes that make every node reachable. One whose parents never lead to the root, since one of them is
 * missing or they form a cycle, is put after the node that was written just before it.
 */
function closingGaps(entries) {
  const nodes = Object.entries(entries)
    .filter(([key]) => key.startsWith("node/"))
    .map(([, node]) => node)
    .sort((one, other) => one.created - other.created);
  const children = Map.groupBy(nodes, ({ parent }) => parent);
  const reached = new Set();
  const reach = (id) => {
    const below = new Set([id]); // A loop over a set also visits what is added meanwhile.
    for (const parent of below) {
      reached.add(parent);
      for (const child of children.get(parent) ?? []) below.add(child.id);
    }
  };
  const changes = {};
  let previous = ROOT;
  reach(ROOT);
  for (const node of nodes) {
    if (!reached.has(node.id)) {
      Object.assign(changes, storing({ ...node, parent: previous }));
      reach(node.id);
    }
    if (!node.withdrawn) previous = node.id;
  }
  return changes;
}

const canonical = (entries) =>
  JSON.stringify(
    Object.keys(entries)
      .sort()
      .map((key) => [key, entries[key]]),
  );

function parse(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("It is not complete JSON. Only what was exported as JSON can be imported.");
  }
  if (file?.format !== FORMAT) throw new Error("It is not a file that this page exported.");
  if (file.version > VERSION) throw new Error("A newer Corral exported it. Upgrade this one to import it.");
  if (!Array.isArray(file.conversations) || !file.conversations.every(isConversation)) {
    throw new Error("A conversation in it is damaged.");
  }
  return file.conversations;
}

const isText = (value) => typeof value === "string";
const isCount = (value) => Number.isSafeInteger(value) && value >= 0;
const isSpan = (value) => Array.isArray(value) && value.length === 2 && value.every(isCount);

function isConversation(conversation) {
  const { id, entries } = conversation ?? {};
  const isValid = ([key, value]) => isEntry(key, value, entries.kind);
  return isText(id) && ["chat", "story"].includes(entries?.kind) && Object.entries(entries).every(isValid);
}

function isEntry(key, value, kind) {
  switch (key.split("/")[0]) {
    case "node":
      return key === `node/${value?.id}` && isNode(value, kind);
    case "images":
      return Array.isArray(value) && value.every((url) => isText(url) && url.startsWith("data:image/"));
    case "draft":
      return isText(value?.text);
    case "created":
      return isCount(value);
    case "option":
      return true;
    default:
      return key !== DELETED && isText(value);
  }
}

function isNode(node, kind) {
  const notes = [node.reasoning, node.model, node.summary, node.warning, node.error];
  return (
    ["user", "assistant"].includes(node.role) &&
    [node.id, node.parent, node.text, ...notes.filter((note) => note != null)].every(isText) &&
    node.id !== ROOT &&
    isCount(node.created) &&
    !("images" in node) &&
    isSpan(node.unseen ?? [0, 0]) &&
    (kind === "chat" || isSpan([node.start, node.removed]))
  );
}
