// The Chat section: the list of conversations, the one that is open, and the settings.

import { catalog, generates } from "../catalog.js";
import { emptyState, fill, h, problem } from "../dom.js";
import { recall, remember } from "../preferences.js";
import { drawers } from "./drawers.js";
import { discard, newConversation, store, storedConversations } from "./storage.js";
import { drawOptions } from "./options.js";
import { shelfView } from "./sidebar.js";
import { storyView } from "./story-view.js";
import { threadView } from "./chat-view.js";

export async function chatSection() {
  const notice = h("div");
  const cannotKeep = (error) =>
    fill(notice, problem(`This browser cannot keep conversations: ${error?.message}`));
  const conversations = new Set(await storedConversations().catch((error) => void cannotKeep(error)));
  /** A view outlives its turn on the stage, so that its reply goes on and its draft stays. */
  const views = new Map();
  let current;

  const shelf = shelfView({ start, open, remove });
  const models = h("select", { ariaLabel: "Model", onchange: chooseModel });
  const stage = h("div.stage");
  const options = h("div.options");
  const panel = h("aside.panel", { ariaLabel: "Settings" }, options);
  const sides = drawers(shelf.element, panel);
  const toolbar = h("div.toolbar", sides.shelfButton, models, sides.panelButton);
  const desk = h("div.desk", { onclick: sides.uncover }, notice, stage);
  const element = h("section.chat", { onkeydown }, toolbar, shelf.element, panel, desk);

  function start(kind) {
    open(newConversation(kind, current?.model));
  }

  function open(conversation) {
    current = conversation;
    remember("open", conversation.id);
    if (!views.has(conversation)) views.set(conversation, viewOf(conversation));
    sides.uncover();
    shelf.draw(conversations, current);
    drawModels();
    views.get(current).enter();
  }

  function viewOf(conversation) {
    const view = conversation.kind === "chat" ? threadView : storyView;
    return view(conversation, () => save(conversation));
  }

  function save(conversation) {
    if (!views.has(conversation)) return; // It was deleted while its reply arrived.
    conversation.changed = Date.now();
    conversations.add(conversation);
    store(conversation).catch(cannotKeep);
    shelf.draw(conversations, current);
  }

  function remove(conversation) {
    views.get(conversation)?.stop();
    views.delete(conversation);
    conversations.delete(conversation);
    discard(conversation).catch(cannotKeep);
    if (conversation === current) start("chat");
    else shelf.draw(conversations, current);
  }

  function chooseModel() {
    current.model = models.value;
    remember("model", current.model);
    if (conversations.has(current)) save(current);
    drawOptions(options, current.model);
  }

  function drawModels() {
    const names = catalog.models.filter(generates).map(({ name }) => name);
    const chatting = catalog.models.find(({ kind }) => kind === "chat");
    const wishes = [current.model, recall("model"), catalog.default, chatting?.name];
    current.model = wishes.find((name) => names.includes(name)) ?? names[0];
    models.replaceChildren(...names.map((name) => new Option(name, name)));
    models.value = current.model;
    models.hidden = !names.length;
    const shown = names.length || conversations.has(current) ? views.get(current).element : noModels();
    if (stage.firstChild !== shown) fill(stage, shown);
    drawOptions(options, current.model);
  }

  function onkeydown({ key }) {
    if (key === "Escape" && !sides.dismiss()) views.get(current).stop();
  }

  catalog.addEventListener("change", drawModels);
  open([...conversations].find(({ id }) => id === recall("open")) ?? newConversation("chat"));
  return { element, enter: () => open(current) };
}

function noModels() {
  const link = h("a", { href: "#models" }, "Pull one under Models");
  return emptyState("No model to talk to yet", h("p", link, ", or start Corral with a model's name."));
}
