// The input box for the next message and its images. What it holds is a draft, stored at each keystroke.

import { fill, h, iconButton, ignoreDoubleClick, problem } from "../dom.js";
import { attachmentsView, dataUrl } from "./attachments.js";
import { NEXT } from "./store/drafts.js";

const EMPTY = { text: "", images: [] };
const CANNOT_SEE = "This model cannot see images.";

/** Creates the input box. `send` gets the draft, and discards it if it is sent. */
export function composer(drafts, { send, stop }) {
  const draft = () => drafts.get(NEXT) ?? EMPTY;
  const attachments = attachmentsView((images) => {
    change({ images });
    text.focus();
  });
  const notice = h("div");
  const text = h("textarea", { rows: 1, placeholder: "Write a message", ariaLabel: "Message" });
  const picker = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  const sendButton = iconButton("send", "Send", submit);
  const stopButton = iconButton("stop", "Stop", stop);
  const attachButton = iconButton("image", "Attach an image", () => picker.click());
  const line = h("div.line", attachButton, picker, text, sendButton, stopButton);
  const element = h("div.composer", notice, attachments.element, line);
  for (const one of [sendButton, stopButton]) ignoreDoubleClick(one).classList.add("primary");
  let seesImages;

  function draw({ busy, sees }) {
    const hadFocus = [sendButton, stopButton].includes(document.activeElement);
    [sendButton.hidden, stopButton.hidden, attachButton.hidden] = [busy, !busy, !sees];
    if (hadFocus) (busy ? stopButton : sendButton).focus();
    if (sees !== seesImages) fill(notice);
    seesImages = sees;
    if (text.value !== draft().text) text.value = draft().text;
    attachments.draw(draft().images);
  }

  function change(changes) {
    const changed = { ...draft(), ...changes };
    fill(notice);
    if (changed.text || changed.images.length) drafts.set(NEXT, changed);
    else drafts.discard(NEXT);
  }

  function submit() {
    const { images } = draft();
    if (sendButton.hidden || !(text.value.trim() || images.length)) return;
    if (images.length && !seesImages) complain(`${CANNOT_SEE} Remove them, or choose another model.`);
    else send(draft());
  }

  async function attach(files) {
    const pictures = files.filter((file) => file.type.startsWith("image/"));
    if (pictures.length && !seesImages) return complain(CANNOT_SEE);
    try {
      const added = await Promise.all(pictures.map(dataUrl));
      change({ images: [...draft().images, ...added] });
      if (pictures.length < files.length) complain("Only images can be attached.");
    } catch (error) {
      complain(`The image cannot be read: ${error.message}`);
    }
  }

  function complain(message) {
    fill(notice, problem(message));
  }

  function takeFiles(event, transfer) {
    // Office programs copy a picture of a selection along with its text.
    if (!transfer.files.length || (event.type === "paste" && transfer.types.includes("text/plain"))) return;
    event.preventDefault();
    attach([...transfer.files]);
  }

  text.oninput = () => change({ text: text.value });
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

  return { element, draw, focus: () => isTouchScreen() || text.focus() };
}

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;
