// One message of a chat: its `role`, `text` and `images`, and for a reply what `generate` gave it.

import { button, fill, h, iconButton, problem } from "../dom.js";
import { joinWithDots } from "../format.js";
import { copyButton } from "./copy-button.js";
import { markdownIn } from "./markdown.js";

/** Creates a message's view. `edit` gets the changed fields, and `draw` is told whether the reply is streaming. */
export function messageView(message, { edit, retry }) {
  const isReply = message.role === "assistant";
  const body = h(isReply ? "div.prose" : "div.bubble");
  const showText = isReply ? markdownIn(body) : (text) => fill(body, text);
  const reasoning = reasoningView();
  const ending = h("div.ending");
  const images = message.images?.map((src) => h("img", { src, alt: "Attached image" }));
  const parts = [reasoning.element, h("div.images", images), body, ending];
  const element = h(`article.${message.role}`, { ariaLabel: isReply ? "Reply" : "Your message" }, parts);
  const editButton = iconButton("edit", "Edit", startEditing);
  const actions = [
    copyButton("Copy", () => message.text),
    editButton,
    isReply && iconButton("retry", "Retry", retry),
  ];

  function draw(streaming = false) {
    element.ariaBusy = streaming;
    reasoning.draw(message.reasoning, streaming && !message.text);
    showText(message.text);
    if (streaming) return;
    fill(
      ending,
      message.error && problem(message.error),
      message.warning && h("p.warning", message.warning),
      h("footer", actions, h("span", joinWithDots(message.model, message.summary))),
    );
  }

  function startEditing() {
    const close = () => {
      fill(element, parts);
      editButton.focus();
    };
    const save = (changes) => {
      close();
      edit(changes);
    };
    fill(element, editor(message, save, close))
      .querySelector("textarea")
      .focus();
  }

  return { element, draw };
}

function reasoningView() {
  const [summary, body] = [h("summary"), h("div.prose")];
  const element = h("details.reasoning", summary, body);
  const showText = markdownIn(body);
  const draw = (text = "", streaming) => {
    element.hidden = !text.trim();
    summary.textContent = streaming ? "Thinking…" : "Reasoning";
    showText(text);
  };
  return { element, draw };
}

function editor({ role, text, images }, save, cancel) {
  const box = h("textarea", { value: text, rows: 3, ariaLabel: "Edited message" });
  const keepsImages = h("input", { type: "checkbox", checked: true });
  const submit = () => save({ text: box.value, images: keepsImages.checked ? images : [] });
  box.onkeydown = (event) => {
    event.stopPropagation(); // Here Escape must not stop a reply too.
    if (event.key === "Escape") cancel();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
  };
  const footer = h(
    "footer",
    role === "user" && h("span", "A new reply replaces all that follows."),
    images?.length && h("label.faint", keepsImages, " Keep the images"),
    button("Cancel", cancel),
    button(role === "user" ? "Save and send" : "Save", submit, "primary"),
  );
  return h("div.editor", box, footer);
}
