// The box in which a story is written. It fades the span that the model no longer sees.
//
// A textarea cannot style a span. So an invisible copy of the text lies over it, in which the span has a veil. The
// copy also gives the box its height, and the two scroll together.

import { fill, h } from "../dom.js";
import { followEnd } from "./following.js";
import { difference } from "./store/story.js";

export function storyEditor() {
  const box = h("textarea", { ariaLabel: "Story", placeholder: "Once upon a time" });
  const copy = h("div.copy", { ariaHidden: true });
  const sheet = h("div.paper", box, copy);
  const element = h("div.scroller", sheet);
  const scrollToEnd = followEnd(element, sheet);

  /** Shows a text. Only what differs is replaced, so that the caret and the selection stay. */
  function draw(text, [from, to] = [0, 0]) {
    const { start, removed, text: inserted } = difference(box.value, text);
    const isAtEnd = box.selectionStart === box.value.length;
    if (removed || inserted) box.setRangeText(inserted, start, start + removed, "preserve");
    if (isAtEnd && inserted) box.setSelectionRange(text.length, text.length);
    // A last empty line has no height unless something follows it.
    fill(copy, text.slice(0, from), to > from && h("mark", text.slice(from, to)), text.slice(to), "\n");
  }

  function goToEnd() {
    box.setSelectionRange(box.value.length, box.value.length);
    scrollToEnd();
  }

  return { element, box, draw, goToEnd };
}
