// A button that copies text.

import { fill, iconButton } from "../dom.js";
import { icon } from "../icons.js";

export function copyButton(label, text) {
  const element = iconButton("copy", label, () => {
    copy(text());
    fill(element, icon("check"));
    setTimeout(() => fill(element, icon("copy")), 1200);
  });
  return element;
}

/** Copies text. `navigator.clipboard` is missing over plain HTTP, which is how a team's server is often reached. */
function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}
