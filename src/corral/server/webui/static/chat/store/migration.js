// Moves conversations out of the first format's database, in which each was one record.
//
// A tab of that format may still be open, and writes a whole record again at each change. So a record is merged: what
// is new in it becomes new nodes. Their ids and times come from the record, so two tabs that move it write the same.
// A record is removed only once its entries are stored.

import { DELETED } from "./conversation.js";
import { done, transact, writeEntries } from "./database.js";
import { applying, sharedSettings } from "./settings.js";
import { advancing, difference, stepsOf, textOf } from "./story.js";
import { ROOT, adding, childrenOf, choosing, imagesOf } from "./versions.js";

const STORE = "conversations";

/** Moves the records into a library. `show` gets the entries of each, whether or not they can be stored. */
export async function migrate(library, show) {
  const database = await openIfPresent();
  if (!database) return;
  try {
    const records = await transact(database, STORE, "readonly", (store) => done(store.getAll()));
    const moves = records.map((record) => ({ record, entries: entriesOf(record, library) }));
    show(moves.flatMap(({ entries }) => entries));
    for (const { record, entries } of moves) {
      await writeEntries(entries);
      await transact(database, STORE, "readwrite", async (store) => {
        if ((await done(store.get(record.id)))?.changed === record.changed) store.delete(record.id);
      });
    }
  } finally {
    database.close();
  }
}

async function openIfPresent() {
  const request = indexedDB.open("corral");
  request.onupgradeneeded = () => request.transaction.abort();
  return done(request).catch((error) => {
    if (error.name !== "AbortError") throw error;
  });
}

function entriesOf(record, library) {
  const { kind, model, changed } = record;
  let conversation = library.withId(record.id);
  // What the old tab wrote after the conversation was deleted is a new conversation.
  while (conversation.get(DELETED) < changed) conversation = library.withId(`${conversation.id}+`);
  const stamped = (changes, at) =>
    Object.entries(changes).map(([key, value]) => ({ conversation: conversation.id, key, value, at }));
  const text = kind === "chat" ? chatChanges(record, conversation) : storyChanges(record, conversation);
  // These have the earliest time, so that they replace nothing that the user has set since.
  const facts = stamped({ kind, created: changed, ...applying(sharedSettings(kind)) }, 0);
  return [...facts, ...stamped({ model, ...text }, changed)];
}

function chatChanges({ messages, changed }, chat) {
  const changes = {};
  let parent = ROOT;
  for (const [index, message] of messages.entries()) {
    const id = `${changed}-${index}`;
    const same = childrenOf(chat, parent).find((node) => node.id !== id && isSame(node, message, chat));
    const node = same ?? { ...message, id, parent, created: changed };
    Object.assign(changes, same ? choosing(node) : adding(node));
    parent = node.id;
  }
  return changes;
}

function isSame(node, message, chat) {
  const contentOf = ({ role, text, reasoning }, images) => JSON.stringify([role, text, reasoning, images]);
  return contentOf(node, imagesOf(chat, node)) === contentOf(message, message.images ?? []);
}

function storyChanges({ text, changed }, story) {
  const id = String(changed);
  const parent = stepsOf(story).at(-1)?.id ?? ROOT;
  const step = { role: "user", ...difference(textOf(story), text), id, parent, created: changed };
  return advancing(story.get(`node/${id}`) ?? step);
}
