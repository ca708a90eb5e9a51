// A chat or a story, as a map of entries that several tabs can change at once.
//
// Each entry is stamped with its time, and of two with one key the later wins. So entries may arrive in any order,
// and more than once. No text is lost by that rule, because a message, a step of a story and a draft each have a key
// that only one tab writes. docs/formats.md lists the keys.

/** The key that marks a conversation as deleted. It outranks all other entries, whenever they were written. */
export const DELETED = "deleted";

/** Makes an id. `crypto.randomUUID` is missing over plain HTTP. */
export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** A conversation. It dispatches "change" whenever this tab or another has changed it. */
export class Conversation extends EventTarget {
  #entries = new Map();
  #derived = new Map();
  #presets = new Set();
  #publish;
  /** Whether anything was written in it. A new conversation that is left untouched is never stored. */
  isStored = false;

  /** `publish` gets the entries that this tab writes. */
  constructor(id, publish) {
    super();
    this.id = id;
    this.#publish = publish;
  }

  get kind() {
    return this.get("kind");
  }

  get(key) {
    return this.#entries.get(key)?.value;
  }

  /** Returns the values whose keys start with `prefix`, by the rest of their keys. */
  under(prefix) {
    const found = [...this.#entries.values()].filter(
      ({ key, value }) => key.startsWith(prefix) && value != null,
    );
    return Object.fromEntries(found.map(({ key, value }) => [key.slice(prefix.length), value]));
  }

  /** Returns `compute(this)`, which is remembered until the next change. */
  derived(compute) {
    if (!this.#derived.has(compute)) this.#derived.set(compute, compute(this));
    return this.#derived.get(compute);
  }

  /** Sets the keys of `changes`. A value of null clears its key. */
  set(changes) {
    if (this.get(DELETED)) return;
    const entries = [...this.#presets, ...this.#stamp(changes)];
    this.#presets.clear();
    this.#publish(entries);
    this.merge(entries);
  }

  /** Sets keys that are no reason to store the conversation: they wait for the first `set`. */
  preset(changes) {
    if (this.isStored) return this.set(changes);
    const entries = this.#stamp(changes);
    for (const entry of entries) this.#presets.add(entry);
    this.#apply(entries);
  }

  /** Takes in entries that were stored, or written by another tab. */
  merge(entries) {
    const wasStored = this.isStored;
    this.isStored = true;
    this.#apply(wasStored ? entries.filter((entry) => this.#isNews(entry)) : entries);
  }

  #isNews({ key, at }) {
    return at > (this.#entries.get(key)?.at ?? -1);
  }

  #apply(entries) {
    if (!entries.length) return;
    for (const entry of entries) if (this.#isNews(entry)) this.#entries.set(entry.key, entry);
    this.#derived.clear();
    this.dispatchEvent(new Event("change"));
  }

  /** Makes entries that outrank those they replace, even if the clock was set back. Chance breaks a tie of tabs. */
  #stamp(changes) {
    return Object.entries(changes).map(([key, value]) => {
      const at = Math.max(Date.now(), (this.#entries.get(key)?.at ?? 0) + 1) + Math.random() / 2;
      return { conversation: this.id, key, value, at };
    });
  }
}
