// The box in which a message is edited. What it holds is a draft, stored at each keystroke.

import { button, h, ignoreDoubleClick } from "../dom.js";
import { attachmentsView } from "./attachments.js";

/** Creates the editor of the draft in a message's slot. */
export function messageEditor({ id, role, text: original }, drafts, { save, cancel }) {
  const change = (changes) => drafts.set(id, { ...drafts.get(id), ...changes });
  const attachments = attachmentsView((images) => change({ images }));
  const box = h("textarea", { rows: 3, ariaLabel: "Edited message" });
  const saveButton = ignoreDoubleClick(button(role === "user" ? "Save and send" : "Save", save, "primary"));
  const footer = h("footer", h("span", "The earlier version is kept."), button("Cancel", cancel), saveButton);
  box.oninput = () => change({ text: box.value });
  box.onkeydown = (event) => {
    event.stopPropagation(); // Here Escape must not stop a reply too.
    if (event.isComposing) return;
    if (event.key === "Escape" && box.value === original) cancel(); // A stray key must not discard an edit.
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) saveButton.click();
  };

  function draw() {
    const { text, images } = drafts.get(id);
    if (box.value !== text) box.value = text;
    attachments.draw(images);
    saveButton.disabled = role === "user" && !text.trim() && !images.length;
  }

  return { element: h("div.editor", attachments.element, box, footer), draw, focus: () => box.focus() };
}
