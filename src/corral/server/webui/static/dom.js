// Makes elements. A string is always text here: the page's policy forbids turning one into markup.

import { icon } from "./icons.js";

/** Creates an element, as in `h("a.quiet", { href }, "text")`. Properties are optional; falsy children are skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  return fill(element, ...rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export function button(label, onclick, look = "") {
  return h("button", { type: "button", className: look, onclick }, label);
}

export function iconButton(name, label, onclick) {
  return h("button.icon", { type: "button", title: label, ariaLabel: label, onclick }, icon(name));
}

/** Makes a button ignore the second click of a double click, which would hit the Stop that the first put there. */
export function ignoreDoubleClick(element) {
  const ignoreRepeat = (event) => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  element.addEventListener("click", ignoreRepeat, { capture: true });
  return element;
}

export function problem(message) {
  return h("p.problem", { role: "alert" }, withCode(message));
}

/** Renders text in backticks as code, which is how the server's messages and help mark commands and names. */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
}

export function emptyState(title, ...advice) {
  return h("div.empty", h("h2", title), advice);
}

/** Shows a form over the page until it is closed. `submit` runs once its fields are valid. */
export function openDialog(title, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  const form = h("form", { onsubmit }, h("h2", title), children);
  const dialog = h("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
