// Text and images that are not sent yet: a new message, or an edit of one. A `slot` says which.
//
// Each tab has its own draft in a slot. A tab that has none borrows another's, since that tab may be closed, and
// takes it over at the first change. If the other tab is still open, it writes its draft again, so both have one.

import { tab as thisTab } from "./tab.js";

/** The slot of the next message. That of an edit is the message's id. */
export const NEXT = "next";

export class Drafts {
  #conversation;
  /** The draft that this tab has in each slot. */
  #own = new Map();
  /** The tab whose draft is shown in each slot where this one has none. */
  #lenders = new Map();

  constructor(conversation) {
    this.#conversation = conversation;
    for (const { slot, tab } of draftsOf(conversation)) {
      if (tab === thisTab.id) this.#own.set(slot, this.#read(slot, tab));
    }
    conversation.addEventListener("change", () => this.#reclaim());
  }

  /** Shows the newest of the other tabs' drafts in each slot where this tab has none. */
  borrow() {
    const others = draftsOf(this.#conversation).filter(({ slot }) => !this.#own.has(slot));
    this.#lenders = new Map(others.map(({ slot, tab }) => [slot, tab]));
  }

  /** Returns the `text` and `images` in a slot, or undefined if it is empty. */
  get(slot) {
    return this.#own.get(slot) ?? this.#read(slot, this.#lenders.get(slot));
  }

  set(slot, { text, images }) {
    const changes = {
      ...this.#release(slot),
      [`draft/${slot}/${thisTab.id}`]: { text, changed: Date.now() },
    };
    const imagesKey = `images/${slot}/${thisTab.id}`;
    if (images !== this.#conversation.get(imagesKey)) changes[imagesKey] = images;
    this.#own.set(slot, { text, images });
    this.#conversation.set(changes);
  }

  discard(slot) {
    const changes = { ...this.#release(slot), ...(this.#own.delete(slot) && clearing(slot, thisTab.id)) };
    if (Object.keys(changes).length) this.#conversation.set(changes);
  }

  #read(slot, tab) {
    const draft = this.#conversation.get(`draft/${slot}/${tab}`);
    return draft
      ? { text: draft.text, images: this.#conversation.get(`images/${slot}/${tab}`) ?? [] }
      : undefined;
  }

  /** Stops borrowing in a slot, and returns the changes that clear the borrowed draft. */
  #release(slot) {
    const lender = this.#lenders.get(slot);
    return this.#lenders.delete(slot) ? clearing(slot, lender) : {};
  }

  #reclaim() {
    for (const [slot, draft] of this.#own) if (!this.#read(slot, thisTab.id)) this.set(slot, draft);
  }
}

/** Lists the drafts of all tabs, oldest first, each with its `slot`, `tab`, `text` and the time when it `changed`. */
export function draftsOf(conversation) {
  const drafts = Object.entries(conversation.under("draft/")).map(([key, draft]) => {
    const [slot, tab] = key.split("/");
    return { ...draft, slot, tab };
  });
  return drafts.sort((one, other) => one.changed - other.changed);
}

const clearing = (slot, tab) => ({ [`draft/${slot}/${tab}`]: null, [`images/${slot}/${tab}`]: null });
