// The Chat page: the sidebar of conversations, the open conversation, and the settings panel.

import { catalog, generates } from "../catalog.js";
import { emptyState, fill, h, problem } from "../dom.js";
import { getPreference, setPreference } from "../preferences.js";
import { sidePanels } from "./side-panels.js";
import { deleteConversation, newConversation, saveConversation, loadConversations } from "./storage.js";
import { drawOptions } from "./options.js";
import { sidebarView } from "./sidebar.js";
import { storyView } from "./story-view.js";
import { chatView } from "./chat-view.js";

export async function chatPage() {
  const notice = h("div");
  const showStorageError = (error) =>
    fill(notice, problem(`This browser cannot keep conversations: ${error?.message}`));
  const conversations = new Set(await loadConversations().catch((error) => void showStorageError(error)));
  /** Views are kept when another conversation is opened, so that a reply goes on streaming and unsent text stays. */
  const views = new Map();
  let current;

  const sidebar = sidebarView({ start, open, remove });
  const models = h("select", { ariaLabel: "Model", onchange: chooseModel });
  const stage = h("div.stage");
  const options = h("div.options");
  const panel = h("aside.panel", { ariaLabel: "Settings" }, options);
  const panels = sidePanels(sidebar.element, panel);
  const toolbar = h("div.toolbar", panels.sidebarButton, models, panels.panelButton);
  const content = h("div.content", { onclick: panels.closeOverlay }, notice, stage);
  const element = h("section.chat", { onkeydown }, toolbar, sidebar.element, panel, content);

  function start(kind) {
    open(newConversation(kind, current?.model));
  }

  function open(conversation) {
    current = conversation;
    setPreference("open", conversation.id);
    if (!views.has(conversation)) views.set(conversation, viewOf(conversation));
    panels.closeOverlay();
    sidebar.draw(conversations, current);
    drawModels();
    views.get(current).enter();
  }

  function viewOf(conversation) {
    const view = conversation.kind === "chat" ? chatView : storyView;
    return view(conversation, () => save(conversation));
  }

  function save(conversation) {
    if (!views.has(conversation)) return; // It was deleted while its reply arrived.
    conversation.changed = Date.now();
    conversations.add(conversation);
    saveConversation(conversation).catch(showStorageError);
    sidebar.draw(conversations, current);
  }

  function remove(conversation) {
    views.get(conversation)?.stop();
    views.delete(conversation);
    conversations.delete(conversation);
    deleteConversation(conversation).catch(showStorageError);
    if (conversation === current) start("chat");
    else sidebar.draw(conversations, current);
  }

  function chooseModel() {
    current.model = models.value;
    setPreference("model", current.model);
    if (conversations.has(current)) save(current);
    drawOptions(options, current.model);
  }

  function drawModels() {
    const names = catalog.models.filter(generates).map(({ name }) => name);
    const chatting = catalog.models.find(({ kind }) => kind === "chat");
    const candidates = [current.model, getPreference("model"), catalog.default, chatting?.name];
    current.model = candidates.find((name) => names.includes(name)) ?? names[0];
    models.replaceChildren(...names.map((name) => new Option(name, name)));
    models.value = current.model;
    models.hidden = !names.length;
    const shown = names.length || conversations.has(current) ? views.get(current).element : noModels();
    if (stage.firstChild !== shown) fill(stage, shown);
    drawOptions(options, current.model);
  }

  function onkeydown({ key }) {
    if (key === "Escape" && !panels.dismiss()) views.get(current).stop();
  }

  catalog.addEventListener("change", drawModels);
  open([...conversations].find(({ id }) => id === getPreference("open")) ?? newConversation("chat"));
  return { element, enter: () => open(current) };
}

function noModels() {
  const link = h("a", { href: "#models" }, "Pull one under Models");
  return emptyState("No model to talk to yet", h("p", link, ", or start Corral with a model's name."));
}
