// A chat: its messages, and the composer under them.

import { emptyState, fill, h } from "../dom.js";
import { composer } from "./composer.js";
import { generate } from "./generate.js";
import { messageView } from "./message.js";
import { chosenOptions, systemPrompt } from "./options.js";

const NEAR_THE_END_PIXELS = 60;

export function chatView(conversation, save) {
  const { messages } = conversation;
  const list = h("div.messages", { role: "log" });
  const scroller = h("div.scroller", list);
  const input = composer(send, stop);
  const element = h("div.chat-view", scroller, input.element);
  let running;

  function stop() {
    running?.abort();
  }

  function send(text, images) {
    messages.push({ role: "user", text, images });
    answer(messages.length);
  }

  function edit(message, changes) {
    Object.assign(message, changes);
    if (message.role === "user") return answer(messages.indexOf(message) + 1);
    message.error = message.summary = undefined;
    save();
  }

  /** Replaces everything after the first `kept` messages with a new reply. */
  async function answer(kept) {
    if (running) return;
    running = new AbortController();
    messages.length = kept;
    const body = { ...chosenOptions(), model: conversation.model, messages: history(messages) };
    const reply = { role: "assistant", model: conversation.model, text: "", reasoning: "" };
    drawAll();
    messages.push(reply);
    const view = add(reply, true);
    setBusy(true);
    enter();
    const draw = () => keepScrolledToEnd(() => view.draw(true));
    await generate("v1/chat/completions", body, reply, running.signal, draw);
    running = null;
    keepScrolledToEnd(view.draw);
    setBusy(false);
  }

  function setBusy(busy) {
    input.setBusy(busy);
    element.classList.toggle("busy", busy);
    save();
  }

  function add(message, streaming) {
    const view = messageView(message, {
      edit(changes) {
        if (running) return;
        edit(message, changes);
        view.draw();
      },
      retry: () => answer(messages.indexOf(message)),
    });
    view.draw(streaming);
    list.append(view.element);
    return view;
  }

  function drawAll() {
    fill(list, !messages.length && welcome());
    for (const message of messages) add(message, false);
  }

  /** Applies a change and stays scrolled to the end, unless the user has scrolled away from it. */
  function keepScrolledToEnd(change) {
    const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PIXELS;
    change();
    if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  function enter() {
    scroller.scrollTop = scroller.scrollHeight;
    input.focus();
  }

  drawAll();
  return { element, enter, stop };
}

function welcome() {
  return emptyState("What shall we work on?", h("p", "Conversations are kept in this browser."));
}

function history(messages) {
  const system = systemPrompt().trim() ? [{ role: "system", content: systemPrompt() }] : [];
  const turns = messages.map(({ role, text, images, reasoning }) => ({
    role,
    content: images?.length ? [...images.map(imagePart), { type: "text", text }] : text,
    reasoning_content: reasoning || undefined,
  }));
  return [...system, ...turns];
}

const imagePart = (url) => ({ type: "image_url", image_url: { url } });
