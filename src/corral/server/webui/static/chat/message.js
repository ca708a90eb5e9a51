// One place in a chat, which shows one version of a message, or its editor.

import { fill, h, iconButton, ignoreDoubleClick, problem } from "../dom.js";
import { joinWithDots } from "../format.js";
import { imageView } from "./attachments.js";
import { copyButton } from "./copy-button.js";
import { markdownIn } from "./markdown.js";
import { messageEditor } from "./message-editor.js";
import { versionStepper } from "./version-stepper.js";

/** Creates the view for messages of one role. `save` and `retry` get the message, and `choose` another version. */
export function messageView(role, drafts, { save, retry, choose }) {
  const isReply = role === "assistant";
  const body = h(isReply ? "div.prose" : "div.bubble");
  const showText = isReply ? markdownIn(body) : (text) => fill(body, text);
  const [reasoning, stepper] = [reasoningView(), versionStepper(choose)];
  const [pictures, notices, caption] = [h("div.images"), h("div.notices"), h("span")];
  const editButton = iconButton("edit", "Edit", startEditing);
  const retryButton = ignoreDoubleClick(iconButton("retry", "Retry", () => retry(shown.message)));
  const copy = copyButton("Copy", () => shown.message.text);
  const ending = h(
    "div.ending",
    notices,
    h("footer", stepper.element, copy, editButton, retryButton, caption),
  );
  const parts = [reasoning.element, pictures, body, ending];
  const element = h(`article.${role}`, { ariaLabel: isReply ? "Reply" : "Your message" }, parts);
  let shown = {};
  let editor;

  /** Shows a `message` with its `images` and `versions`. It may be `streaming`, `unseen` by the model, or `last`. */
  function draw(state) {
    const { message, images, versions, streaming, unseen, last } = state;
    const isAnother = message.id !== shown.message?.id;
    // Each keystroke draws every message, so nothing is touched that has not changed.
    if (message !== shown.message || streaming !== shown.streaming) drawText(message, streaming);
    if (isAnother || images.length !== shown.images.length) fill(pictures, images.map(imageView));
    if (isAnother) closeEditor();
    if (message !== shown.message || versions.length !== shown.versions.length)
      stepper.draw(versions, message);
    if (last !== shown.last) retryButton.hidden = !isReply && !last;
    shown = state;
    element.classList.toggle("unseen", unseen);
    if (drafts.get(message.id)) drawEditor();
    else closeEditor();
  }

  function drawText({ text, reasoning: thoughts, error, warning, model, summary }, streaming) {
    element.ariaBusy = ending.hidden = streaming;
    reasoning.draw(thoughts, streaming && !text);
    showText(text);
    fill(notices, error && problem(error), warning && h("p.warning", warning));
    caption.textContent = joinWithDots(model, summary);
  }

  function startEditing() {
    drafts.set(shown.message.id, { text: shown.message.text, images: shown.images });
    editor.focus();
  }

  function drawEditor() {
    if (!editor) {
      const { message } = shown;
      editor = messageEditor(message, drafts, {
        save: () => save(message),
        cancel: () => drafts.discard(message.id),
      });
      fill(element, editor.element);
    }
    editor.draw();
  }

  function closeEditor() {
    if (!editor) return;
    const hadFocus = element.contains(document.activeElement);
    editor = null;
    fill(element, parts);
    if (hadFocus) editButton.focus();
  }

  return { role, element, draw, focusEditor: () => editor.focus() };
}

function reasoningView() {
  const [summary, body] = [h("summary"), h("div.prose")];
  const element = h("details.reasoning", summary, body);
  const showText = markdownIn(body);
  const draw = (text, streaming) => {
    element.hidden = !text?.trim();
    summary.textContent = streaming ? "Thinking…" : "Reasoning";
    showText(text ?? "");
  };
  return { element, draw };
}
