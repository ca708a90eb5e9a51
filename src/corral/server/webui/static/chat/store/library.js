// All conversations of this browser. Each tab holds them in memory, stores what it writes, and tells the other tabs.

import { Conversation, DELETED, newId } from "./conversation.js";
import { readEntries } from "./database.js";
import { readJournal } from "./journal.js";
import { migrate } from "./migration.js";
import { Saver } from "./saver.js";

/** The library. It dispatches "change" when a conversation or its own `error` may have changed. */
export class Library extends EventTarget {
  #conversations = new Map();
  #channel = new BroadcastChannel("corral.2");
  #saver = new Saver((stored) => {
    // A tab that was opened a moment ago has neither heard of these nor read them.
    this.#channel.postMessage(stored);
    this.#changed();
  });
  #readError;
  #migrationError;

  /** Loads the conversations, and keeps them up to date. It never fails: see `error`. */
  async open() {
    this.#channel.onmessage = ({ data }) => this.#merge(data);
    addEventListener("pageshow", ({ persisted }) => persisted && this.#load());
    addEventListener("focus", () => this.#migrate()); // The user may come from a tab of the first format.
    await this.#load();
    return this;
  }

  /** Why the browser cannot read or store conversations, if it cannot. */
  get error() {
    return this.#saver.error ?? this.#readError ?? this.#migrationError;
  }

  get conversations() {
    return [...this.#conversations.values()].filter((one) => one.isStored && one.kind && !one.get(DELETED));
  }

  /** Returns the conversation with an id, which is empty if there is none. */
  withId(id) {
    if (!this.#conversations.has(id)) {
      const conversation = new Conversation(id, (entries) => this.#publish(entries));
      conversation.addEventListener("change", () => this.#changed());
      this.#conversations.set(id, conversation);
    }
    return this.#conversations.get(id);
  }

  /** Starts a conversation, which is stored once something is written in it. */
  start(kind, presets) {
    const conversation = this.withId(newId());
    conversation.preset({ kind, created: Date.now(), ...presets });
    return conversation;
  }

  #publish(entries) {
    this.#saver.save(entries);
    this.#channel.postMessage(entries);
  }

  #merge(entries) {
    for (const [id, own] of Map.groupBy(entries, ({ conversation }) => conversation))
      this.withId(id).merge(own);
  }

  async #load() {
    const unsaved = readJournal(); // First, since another tab may be moving these to the database.
    try {
      this.#merge(await readEntries());
    } catch (error) {
      this.#readError = error;
    }
    this.#merge(unsaved);
    this.#publish(unsaved);
    await this.#migrate();
  }

  async #migrate() {
    try {
      await migrate(this, (entries) => {
        this.#merge(entries);
        this.#channel.postMessage(entries);
      });
      this.#migrationError = undefined;
    } catch (error) {
      this.#migrationError = error;
    }
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
