// The box in which a story is written. It fades the span that the model no longer sees.
//
// A textarea cannot style a span. So an invisible copy of the text lies over it, in which the span has a veil. The
// copy also gives the box its height, and the two scroll together.
//
// A browser lays out a whole textarea again when a script changes it. So while the model writes, the copy is shown in
// its place, and the textarea gets the passage once it is complete.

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

  function draw({ text, unseen = [0, 0], isWriting }) {
    box.readOnly = isWriting;
    if (!isWriting && box.value !== text) drawBox(text);
    drawCopy(linesOf(text, unseen));
  }

  /** Replaces only the text that differs, so that the caret and the selection stay. */
  function drawBox(text) {
    const { start, removed, text: inserted } = difference(box.value, text);
    const isAtEnd = box.selectionStart === box.textLength;
    box.setRangeText(inserted, start, start + removed, "preserve");
    if (isAtEnd) box.setSelectionRange(text.length, text.length);
  }

  /** Replaces only the lines that differ, since laying out a whole book would slow each key. */
  function drawCopy(lines) {
    const start = sharedLines(shownLines, lines);
    const tail = sharedLines(shownLines.slice(start).reverse(), lines.slice(start).reverse());
    for (let index = start; index < shownLines.length - tail; index++) copy.children[start].remove();
    const next = copy.children[start] ?? null;
    for (const line of lines.slice(start, lines.length - tail)) copy.insertBefore(lineView(line), next);
    shownLines = lines;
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

/** Counts the lines with which two lists both start. */
function sharedLines(lines, others) {
  const isSame = (one, other) => one.line === other?.line && one.from === other.from && one.to === other.to;
  const first = lines.findIndex((line, index) => !isSame(line, others[index]));
  return first < 0 ? lines.length : first;
}

function lineView({ line, from, to }) {
  return h("div", line.slice(0, from), to > from && h("mark", line.slice(from, to)), line.slice(to), h("br"));
}
