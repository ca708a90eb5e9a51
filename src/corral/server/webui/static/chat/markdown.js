// Markdown as elements, built from the parser's tokens. HTML in it stays text, and nothing in it is fetched.

import { h } from "../dom.js";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { codeBlock } from "./code-block.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });

/** Returns a function that renders a text in `element`. Unchanged blocks keep their elements, and so the selection. */
export function markdownIn(element) {
  let shown = [];
  return (text) => {
    const blocks = topBlocks(parser.parse(text, {}));
    const keys = blocks.map((tokens) => JSON.stringify(tokens));
    const changed = keys.findIndex((key, index) => key !== shown[index]);
    const kept = changed < 0 ? keys.length : changed;
    while (element.childNodes.length > kept) element.lastChild.remove();
    for (const tokens of blocks.slice(kept)) build(tokens, element);
    shown = keys;
  };
}

/** Groups tokens into top-level blocks, each of which becomes exactly one node. */
function topBlocks(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

function build(tokens, parent) {
  const open = [parent];
  for (const token of tokens) {
    if (token.hidden) continue; // The paragraphs of a tight list.
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.type === "inline") build(token.children, open.at(-1));
    else open.at(-1).append(leaf(token));
  }
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const element = h(token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (token.attrGet("style")) element.style.textAlign = token.attrGet("style").split(":")[1];
  return element;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return h("code", token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return h(token.tag);
    case "image":
      return link(token.attrGet("src"), `Image: ${token.content || "untitled"}`);
    default:
      return token.content;
  }
}

function link(href, text) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return h("span", text);
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}
