// A block of code, highlighted.

import { h } from "../dom.js";
import highlighter from "../vendor/highlight/highlight.min.js";
import { copyButton } from "./copy-button.js";

// A block is highlighted again for each token that it gains.
const MAX_HIGHLIGHTED_CHARACTERS = 20_000;
const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

export function codeBlock(text, language) {
  const known = text.length <= MAX_HIGHLIGHTED_CHARACTERS && highlighter.getLanguage(language);
  const code = known ? highlighted(text, language) : h("code", text);
  const caption = h(
    "figcaption",
    h("span", language),
    copyButton("Copy the code", () => text),
  );
  return h("figure.code", caption, h("pre", { tabIndex: 0 }, code));
}

/** Builds elements from the highlighter's output, which is markup: escaped text in nested spans. */
function highlighted(text, language) {
  const markup = highlighter.highlight(text, { language, ignoreIllegals: true }).value;
  const open = [h("code")];
  for (const [piece, className] of markup.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (className !== undefined) open.push(open.at(-1).appendChild(h("span", { className })));
    else if (piece === "</span>") open.pop();
    else open.at(-1).append(piece.replace(/&[^;]+;/g, (escape) => ESCAPES[escape]));
  }
  return open[0];
}
