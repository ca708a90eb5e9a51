// The entries of all conversations, in IndexedDB, since images are too large for localStorage.

import { DELETED } from "./conversation.js";

// The first format has a database of its own: a tab that still has it open would block an upgrade for good.
const NAME = "corral.2";
const STORE = "entries";

let connection;

export const readEntries = async () =>
  transact(await connect(), STORE, "readonly", (store) => done(store.getAll()));

/** Stores entries in one transaction, apart from those that are outdated or whose conversation was deleted. */
export async function writeEntries(entries) {
  // A full store refuses any transaction that adds something, even the mark of a deletion. So room is made first.
  for (const { conversation } of entries.filter(({ key }) => key === DELETED))
    await transact(await connect(), STORE, "readwrite", (store) => store.delete(keysOf(conversation)));
  await transact(await connect(), STORE, "readwrite", async (store) => {
    for (const entry of entries) {
      const { conversation, key, at } = entry;
      const [deleted, stored] = await Promise.all(
        [DELETED, key].map((one) => done(store.get([conversation, one]))),
      );
      if (key === DELETED) store.delete(keysOf(conversation)); // Another tab may have written meanwhile.
      if (key === DELETED || !(deleted || stored?.at >= at)) store.put(entry);
    }
  });
}

/** Returns the range of all of a conversation's keys. An array sorts after every text. */
const keysOf = (conversation) => IDBKeyRange.bound([conversation], [conversation, []]);

function connect() {
  connection ??= open();
  return connection.catch((error) => {
    connection = null;
    throw error;
  });
}

async function open() {
  const request = indexedDB.open(NAME, 1);
  request.onupgradeneeded = () =>
    request.result.createObjectStore(STORE, { keyPath: ["conversation", "key"] });
  const database = await done(request);
  database.onclose = database.onversionchange = () => {
    database.close();
    connection = null;
  };
  return database;
}

/** Runs `work` on a store, and resolves to its result once the transaction is committed. */
export async function transact(database, storeName, mode, work) {
  const transaction = database.transaction(storeName, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("The write was aborted."));
  });
  const [result] = await Promise.all([work(transaction.objectStore(storeName)), committed]);
  return result;
}

/** Resolves to the result of an IndexedDB request. */
export function done(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
