// The input box for a message and its images.

import { fill, h, iconButton, problem } from "../dom.js";

/** Creates the input box. `send` gets the text and the images, as data URLs. */
export function composer(send, stop) {
  const images = [];
  const attachments = h("div.attachments");
  const text = h("textarea", { rows: 1, placeholder: "Write a message", ariaLabel: "Message" });
  const picker = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  const sendButton = iconButton("send", "Send", submit);
  const stopButton = Object.assign(iconButton("stop", "Stop", stop), { hidden: true });
  const attachButton = iconButton("image", "Attach an image", () => picker.click());
  const element = h(
    "div.composer",
    attachments,
    h("div.line", attachButton, picker, text, sendButton, stopButton),
  );
  for (const one of [sendButton, stopButton]) one.classList.add("primary");

  function submit() {
    if (sendButton.hidden || !(text.value.trim() || images.length)) return;
    send(text.value, images.splice(0));
    text.value = "";
    drawAttachments();
  }

  async function attach(files) {
    const pictures = files.filter((file) => file.type.startsWith("image/"));
    images.push(...(await Promise.all(pictures.map(dataUrl))));
    drawAttachments(pictures.length < files.length && problem("Only images can be attached."));
  }

  function drawAttachments(notice) {
    const remove = (index) => {
      images.splice(index, 1);
      drawAttachments();
      text.focus();
    };
    const thumbnail = (src, index) =>
      h(
        "span",
        h("img", { src, alt: "Attached image" }),
        iconButton("close", "Remove the image", () => remove(index)),
      );
    fill(attachments, images.map(thumbnail), notice);
  }

  function takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  }

  text.onkeydown = (event) => {
    // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
    event.preventDefault();
    submit();
  };
  picker.onchange = () => {
    attach([...picker.files]);
    picker.value = "";
  };
  element.onpaste = (event) => takeFiles(event, event.clipboardData);
  element.ondrop = (event) => takeFiles(event, event.dataTransfer);
  element.ondragover = (event) => event.preventDefault();

  return {
    element,
    focus: () => isTouchScreen() || text.focus(),
    setBusy(busy) {
      const hadFocus = [sendButton, stopButton].includes(document.activeElement);
      [sendButton.hidden, stopButton.hidden] = [busy, !busy];
      if (hadFocus) (busy ? stopButton : sendButton).focus();
    },
  };
}

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
