// Conversations, kept in the browser. Images are too large for localStorage, so they are in IndexedDB.
//
// A conversation has an `id`, a `kind`, a `model` and the time when it `changed`.
// A "chat" has `messages`, and a "story" has a `text`.

const VERSION = 1;
const STORE = "conversations";

let database;

export function newConversation(kind, model) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, kind, model, changed: Date.now(), ...(kind === "chat" ? { messages: [] } : { text: "" }) };
}

export function titleOf({ kind, messages, text }) {
  const opening = (kind === "chat" ? messages[0]?.text : text)?.trim().slice(0, 80);
  return opening || `Untitled ${kind}`;
}

export const loadConversations = () => transact("readonly", (store) => store.getAll());
export const saveConversation = (conversation) => transact("readwrite", (store) => store.put(conversation));
export const deleteConversation = ({ id }) => transact("readwrite", (store) => store.delete(id));

async function transact(mode, ask) {
  const transaction = (await (database ??= open())).transaction(STORE, mode);
  const request = ask(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("corral", VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
