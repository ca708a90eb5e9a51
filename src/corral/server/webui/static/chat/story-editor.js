// The box in which a story is written. It fades the span that the model no longer sees.
//
// A textarea cannot style a span. So an invisible copy of the text lies over it, in which the span has a veil. The
// copy also gives the box its height, and the two scroll together.

import { h } from "../dom.js";
import { followEnd } from "./following.js";
import { difference } from "./store/story.js";

export function storyEditor() {
  const box = h("textarea", { ariaLabel: "Story", placeholder: "Once upon a time" });
  const copy = h("div.copy", { ariaHidden: true });
  const sheet = h("div.paper", box, copy);
  const element = h("div.scroller", sheet);
  const scrollToEnd = followEnd(element, sheet);
  let shownLines = [];

  /** Shows a text. Only what differs is replaced, so that the caret and the selection stay. */
  function draw(text, unseen = [0, 0]) {
    if (box.value !== text) {
      const { start, removed, text: inserted } = difference(box.value, text);
      const isAtEnd = box.selectionStart === box.textLength;
      box.setRangeText(inserted, start, start + removed, "preserve");
      if (isAtEnd) box.setSelectionRange(text.length, text.length);
    }
    drawCopy(linesOf(text, unseen));
  }

  /** Replaces only the lines that differ, since laying out a whole book would slow each key. */
  function drawCopy(lines) {
    const keys = lines.map(({ line, from, to }) => `${from} ${to} ${line}`);
    const { start, removed, text: added } = difference(shownLines, keys);
    for (let count = 0; count < removed; count++) copy.children[start].remove();
    const next = copy.children[start] ?? null;
    for (const line of lines.slice(start, start + added.length)) copy.insertBefore(lineView(line), next);
    shownLines = keys;
  }

  function goToEnd() {
    box.setSelectionRange(box.textLength, box.textLength);
    scrollToEnd();
  }

  return { element, box, draw, goToEnd };
}

/** Splits a text into lines, each with its own part of a span. */
function linesOf(text, span) {
  let offset = 0;
  return text.split("\n").map((line) => {
    const [from, to] = span.map((position) => Math.min(Math.max(position - offset, 0), line.length));
    offset += line.length + 1;
    return { line, from, to };
  });
}

function lineView({ line, from, to }) {
  return h("div", line.slice(0, from), to > from && h("mark", line.slice(from, to)), line.slice(to), h("br"));
}
