// A chat: its messages, and the composer under them.
//
// A retry or an edit changes the stored chat only once the model has written something. So a request that fails
// leaves all as it was, with the edit still in its editor. A new message that fails goes back to the composer.

import { emptyState, fill, h, problem } from "../dom.js";
import { composer } from "./composer.js";
import { followEnd } from "./following.js";
import { generate } from "./generate.js";
import { hiddenEditView } from "./hidden-edit.js";
import { historyOf } from "./history.js";
import { messageView } from "./message.js";
import { modelOf } from "./model.js";
import { withRemedies } from "./remedies.js";
import { Drafts, NEXT } from "./store/drafts.js";
import {
  ROOT,
  adding,
  childrenOf,
  choosing,
  imagesOf,
  newNode,
  pathOf,
  revealing,
  storing,
} from "./store/versions.js";

/** Creates the view. `requestFields` gives a request's model and options, or null if the user must mend them first. */
export function chatView(chat, requestFields) {
  const drafts = new Drafts(chat);
  const welcome = emptyState("What shall we work on?", h("p", "Conversations are kept in this browser."));
  const boundary = h(
    "p.boundary",
    "The model no longer sees the messages above: they do not fit its context.",
  );
  const list = h("div.messages", { role: "log" }, welcome);
  const scroller = h("div.scroller", list);
  const failure = h("div.failure");
  const hiddenEdit = hiddenEditView(chat, drafts, revealEdit);
  const input = composer(drafts, { send, stop });
  const element = h("div.chat-view", scroller, failure, hiddenEdit.element, input.element);
  const goToEnd = followEnd(scroller, list);
  const views = [];
  /** The request under way: its `controller`, its `reply`, and until that begins the path that is `awaited`. */
  let running;

  async function send({ text, images }) {
    const fields = requestFields();
    if (!fields) return;
    const question = newNode(pathOf(chat).at(-1)?.id ?? ROOT, { role: "user", text, images });
    chat.set({ ...adding(question), model: fields.model });
    drafts.discard(NEXT);
    const error = await answer(pathOf(chat), fields);
    if (error) withdraw(question);
  }

  /** Moves a message back to the composer. Were it left in the chat, all later messages would be refused with it. */
  function withdraw({ images, ...message }) {
    const typedSince = drafts.get(NEXT) ?? { text: "", images: [] };
    const text = [message.text, typedSince.text].filter(Boolean).join("\n\n");
    drafts.set(NEXT, { text, images: [...images, ...typedSince.images] });
    chat.set(storing({ ...message, withdrawn: true }));
  }

  function retry(message) {
    const fields = !running && requestFields();
    if (fields) answer(message.role === "user" ? pathOf(chat) : before(message), fields);
  }

  function save(message) {
    if (running) return;
    const { role, model, reasoning, unseen } = message;
    const edited = newNode(message.parent, { role, model, reasoning, unseen, ...drafts.get(message.id) });
    const keep = (changes) => {
      chat.set({ ...adding(edited), ...changes });
      drafts.discard(message.id);
    };
    if (role === "assistant") return keep(copying(pathOf(chat).slice(before(message).length + 1), edited));
    const fields = requestFields();
    if (fields) answer([...before(message), edited], fields, keep);
  }

  /** Returns the shown messages that come before one. */
  function before({ id }) {
    const path = pathOf(chat);
    const index = path.findIndex((message) => message.id === id);
    return path.slice(0, index);
  }

  /** Returns the changes that put copies of `messages` after `parent`. */
  function copying(messages, parent) {
    const changes = {};
    for (const message of messages) {
      parent = newNode(parent.id, { ...message, images: imagesOf(chat, message) });
      Object.assign(changes, adding(parent));
    }
    return changes;
  }

  /** Asks for a reply to a path of messages, and resolves to the error if it gets none. `begin` stores the reply. */
  async function answer(path, fields, begin = (changes) => chat.set(changes)) {
    const reply = newNode(path.at(-1).id, { role: "assistant", model: fields.model, text: "" });
    const history = historyOf(chat, path);
    running = { controller: new AbortController(), reply, awaited: [...path, reply] };
    const keep = ({ dropped, ...written }) => {
      const node = { ...reply, ...written, unseen: dropped && history.unseenSpan(dropped) };
      if (!running.awaited) return chat.set(storing(node));
      running.awaited = null;
      begin(adding(node));
    };
    fill(failure);
    draw();
    goToEnd();
    input.focus();
    const body = { ...fields, messages: history.turns };
    const error = await generate("v1/chat/completions", body, running.controller.signal, keep);
    running = null;
    fill(failure, error && problem(withRemedies(error, chat, fields, history)));
    draw();
    return error;
  }

  function stop() {
    running?.controller.abort();
  }

  function choose(version) {
    fill(failure);
    chat.set(choosing(version));
  }

  function revealEdit(message) {
    fill(failure);
    chat.set(revealing(chat, message));
    goToEnd(); // The focus then scrolls back, which stops the view from following the end.
    views[before(message).length].focusEditor();
  }

  function draw() {
    const path = running?.awaited ?? pathOf(chat);
    const lastReply = path.findLast(
      ({ role, text, reasoning }) => role === "assistant" && (text || reasoning),
    );
    const firstSeen = lastReply?.unseen?.[1] ?? 0;
    for (const { element } of views.splice(path.length)) element.remove();
    for (const [index, message] of path.entries()) {
      viewAt(index, message.role).draw({
        message,
        images: imagesOf(chat, message),
        versions: childrenOf(chat, message.parent),
        streaming: message.id === running?.reply.id,
        unseen: index < firstSeen,
        last: index === path.length - 1,
      });
    }
    if (!firstSeen) boundary.remove();
    else if (boundary.nextSibling !== views[firstSeen]?.element) views[firstSeen]?.element.before(boundary);
    welcome.toggleAttribute("hidden", path.length > 0);
    hiddenEdit.draw({ busy: Boolean(running) });
    element.classList.toggle("busy", Boolean(running));
    input.draw({ busy: Boolean(running), sees: Boolean(modelOf(chat)?.vision) });
  }

  function viewAt(index, role) {
    const old = views[index];
    if (old?.role === role) return old;
    views[index] = messageView(role, drafts, { save, retry, choose });
    if (old) old.element.replaceWith(views[index].element);
    else list.append(views[index].element);
    return views[index];
  }

  function enter() {
    drafts.borrow();
    draw();
    goToEnd();
    input.focus();
  }

  chat.addEventListener("change", draw);
  return {
    element,
    draw,
    enter,
    stop,
    unsent: () => drafts.get(NEXT),
    setUnsent: (draft) => drafts.set(NEXT, draft),
  };
}
