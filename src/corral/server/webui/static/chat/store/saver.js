// Gets entries into the database, whatever happens to the page or the disk.
//
// An entry is held until its transaction is committed. One that is refused is tried again later.
// Whatever is held when the page is hidden or closed goes to the journal, from which the next page stores it.

import { DELETED } from "./conversation.js";
import { writeEntries } from "./database.js";
import { addToJournal, removeFromJournal } from "./journal.js";

const RETRY_MILLISECONDS = 3000;

export class Saver {
  /** The latest entry of each key that is not stored yet. */
  #unsaved = new Map();
  /** The error of each key whose last write was refused. */
  #refused = new Map();
  #isWriting = false;
  #isClosing = false;
  #report;

  /** `report` gets the entries that were stored, after each attempt. */
  constructor(report) {
    this.#report = report;
    setInterval(() => this.#write([...this.#refused.keys()]), RETRY_MILLISECONDS);
    document.addEventListener("visibilitychange", () => document.hidden && this.#journal());
    addEventListener("pageshow", () => (this.#isClosing = false));
    addEventListener("pagehide", () => {
      this.#isClosing = true;
      this.#journal();
    });
    addEventListener("beforeunload", (event) => {
      if (!this.#journal()) event.preventDefault(); // The browser then asks before it closes the page.
    });
  }

  /** Why some entries cannot be stored, if any cannot. */
  get error() {
    return this.#refused.values().next().value;
  }

  save(entries) {
    for (const entry of entries) {
      if (entry.key === DELETED) this.#forget(entry.conversation);
      if (!(this.#unsaved.get(placeOf(entry))?.at > entry.at)) this.#unsaved.set(placeOf(entry), entry);
    }
    if (this.#isClosing) this.#journal();
    queueMicrotask(() => this.#write()); // The changes of one action then share a transaction.
  }

  /** Writes the entries that have not been refused, and those at the places to `retry`. */
  async #write(retry = []) {
    const isDue = (place) => !this.#refused.has(place) || retry.includes(place);
    const batch = [...this.#unsaved.values()].filter((entry) => isDue(placeOf(entry)));
    if (this.#isWriting || !batch.length) return;
    this.#isWriting = true;
    const stored = await this.#store(batch);
    this.#isWriting = false;
    for (const entry of stored) {
      if (this.#unsaved.get(placeOf(entry)) === entry) this.#unsaved.delete(placeOf(entry));
      this.#refused.delete(placeOf(entry));
      removeFromJournal(entry);
    }
    this.#report(stored);
    this.#write();
  }

  /** Returns the entries that could be stored. */
  async #store(batch) {
    const stored = [];
    for (const entries of transactionsOf(batch)) {
      try {
        await writeEntries(entries);
        stored.push(entries);
      } catch (error) {
        for (const place of entries.map(placeOf))
          if (this.#unsaved.has(place)) this.#refused.set(place, error);
      }
    }
    return stored.flat();
  }

  /** Puts all that is unsaved in the journal, and returns whether it fitted. */
  #journal() {
    return transactionsOf([...this.#unsaved.values()])
      .flat()
      .map(addToJournal)
      .every(Boolean);
  }

  #forget(conversation) {
    for (const [place, entry] of this.#unsaved) {
      if (entry.conversation !== conversation) continue;
      this.#unsaved.delete(place);
      this.#refused.delete(place);
      removeFromJournal(entry);
    }
  }
}

const placeOf = ({ conversation, key }) => `${conversation}/${key}`;

/** Groups entries so that text is stored even where images do not fit: each conversation's first, then each image. */
function transactionsOf(entries) {
  const isImages = ({ key, value }) => key.startsWith("images/") && value?.length;
  const text = Map.groupBy(
    entries.filter((entry) => !isImages(entry)),
    ({ conversation }) => conversation,
  );
  return [...text.values(), ...entries.filter(isImages).map((entry) => [entry])];
}
