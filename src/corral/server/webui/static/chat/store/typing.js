// Stores what is typed in a story as steps.
//
// Single keys in a row share a step. A paste has its own, and a replaced selection starts one, so it can be brought back.

import { advancing, difference, stepsOf, textAfter, textOf } from "./story.js";
import { ROOT, childrenOf, newNode, storing } from "./versions.js";

const PAUSE_MILLISECONDS = 2000;

const isOneKey = (text) => text.length <= 2; // An emoji has two UTF-16 units.

export class Typing {
  #story;
  /** The step that this tab last typed into: its `id`, the time of the key, and whether that `isComposing`. */
  #last;

  constructor(story) {
    this.#story = story;
  }

  /** Makes `text` the story's text. */
  keep(text, isComposing) {
    const story = this.#story;
    const steps = stepsOf(story);
    const head = steps.at(-1);
    const change = difference(textOf(story), text);
    const goesOn = this.#goesOn(head, change);
    const step = goesOn
      ? { ...head, ...difference(textAfter(story, steps.slice(0, -1)), text) }
      : newNode(head?.id ?? ROOT, { role: "user", ...change });
    this.#last =
      isComposing || isOneKey(change.text) ? { id: step.id, at: Date.now(), isComposing } : undefined;
    story.set(goesOn ? storing(step) : advancing(step));
  }

  endComposition() {
    if (this.#last) this.#last.isComposing = false;
  }

  /** Makes the next key start a new step. */
  endStep() {
    this.#last = undefined;
  }

  /** Tells whether a change belongs in the step at the story's head. */
  #goesOn(head, { start, removed, text }) {
    const last = this.#last;
    if (!last || last.id !== head?.id || childrenOf(this.#story, head.id).length) return false;
    // An input method replaces its word as it is composed, and Undo should not step through those spellings.
    if (last.isComposing) return true;
    const isNear = start >= head.start - 1 && start <= head.start + head.text.length;
    return isNear && removed <= 1 && isOneKey(text) && Date.now() - last.at < PAUSE_MILLISECONDS;
  }
}
