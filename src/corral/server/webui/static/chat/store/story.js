// A story's text, as a path of steps. A step replaces `removed` characters at `start` with its `text`.
//
// The story is the path up to its `head`. Undo moves the head back, and the rest of the path is what Redo brings back.

import { ROOT, adding, pathOf } from "./versions.js";

/** For each story, the steps before its head and their text. Only the head changes as someone writes. */
const settled = new WeakMap();

export function stepsOf(story) {
  const [path, head] = [pathOf(story), story.get("head")];
  if (head === ROOT) return [];
  const index = path.findIndex(({ id }) => id === head);
  return index < 0 ? path : path.slice(0, index + 1);
}

export const textOf = (story) => story.derived(currentText);

/** Returns the changes that make a new step the story's head. */
export const advancing = (step) => ({ ...adding(step), head: step.id });

/** Returns the text after `steps`, which are a start of the story's path. */
export function textAfter(story, steps) {
  const known = settled.get(story);
  const isUsable = known?.steps.every((step, index) => step === steps[index]);
  return isUsable ? steps.slice(known.steps.length).reduce(applied, known.text) : steps.reduce(applied, "");
}

function currentText(story) {
  const steps = stepsOf(story);
  const earlier = steps.slice(0, -1);
  settled.set(story, { steps: earlier, text: textAfter(story, earlier) });
  return textAfter(story, steps);
}

const applied = (before, { start, removed, text }) =>
  before.slice(0, start) + text + before.slice(start + removed);

/** Returns the one replacement that turns `before` into `after`. */
export function difference(before, after) {
  const shorter = Math.min(before.length, after.length);
  const start = longest(shorter, (length) => before.slice(0, length) === after.slice(0, length));
  const tail = longest(shorter - start, (length) => before.slice(-length) === after.slice(-length));
  return { start, removed: before.length - start - tail, text: after.slice(start, after.length - tail) };
}

/** Returns the greatest length up to `limit` that `matches`. Bisection lets the browser compare a book's text in bulk. */
function longest(limit, matches) {
  let [low, high] = [0, limit];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (matches(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** Returns the span of today's text that the model did not see when it wrote the last passage, if there is one. */
export function unseenSpan(steps) {
  const last = steps.findLastIndex(({ role }) => role === "assistant");
  const [from, to] =
    steps[last]?.unseen?.map((position) => steps.slice(last + 1).reduce(moved, position)) ?? [];
  return from < to ? [from, to] : undefined;
}

/** Returns where a position is after a step. If its text was replaced, it goes before the new text. */
function moved(position, { start, removed, text }) {
  return position <= start + removed ? Math.min(position, start) : position - removed + text.length;
}
