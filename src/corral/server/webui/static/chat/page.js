// The Chat page: the sidebar of conversations, the open conversation, and the settings panel.

import { catalog } from "../catalog.js";
import { emptyState, fill, h, iconButton } from "../dom.js";
import { pluralize } from "../format.js";
import { getPreference, setPreference } from "../preferences.js";
import { chatView } from "./chat-view.js";
import { askToExport } from "./dialogs.js";
import { modelOf, usableModels } from "./model.js";
import { noticesView } from "./notices.js";
import { settingsPanel } from "./settings-panel.js";
import { sidePanels } from "./side-panels.js";
import { sidebarView } from "./sidebar.js";
import { DELETED, newId } from "./store/conversation.js";
import { importJson } from "./store/exchange.js";
import { Library } from "./store/library.js";
import { applying, startingSettings } from "./store/settings.js";
import { titleOf } from "./store/summary.js";
import { tab } from "./store/tab.js";
import { storyView } from "./story-view.js";

const REPAIR = "What had lost its place now follows what was written just before it, perhaps as a version.";

export async function chatPage() {
  const library = await new Library().open();
  /** Views are kept when another conversation is opened, so that a reply goes on streaming. */
  const views = new Map();
  let current;

  const notices = noticesView(library);
  const sidebar = sidebarView(library, { start, open, importFile, onDeleting });
  const settings = settingsPanel(() => panels.showPanel());
  const panel = h("aside.panel", { ariaLabel: "Settings" }, settings.element);
  const panels = sidePanels(sidebar.element, panel);
  const models = h("select", { ariaLabel: "Model", onchange: chooseModel });
  const exportButton = iconButton("download", "Export", () => askToExport(current));
  const toolbar = h("div.toolbar", panels.sidebarButton, models, exportButton, panels.panelButton);
  const [stage, noModels] = [h("div.stage"), noModelsView()];
  const content = h("div.content", notices.element, stage);
  const element = h("section.chat", { onkeydown }, toolbar, sidebar.element, panel, content);
  // This runs before the click's own handler, which may open the settings.
  content.addEventListener("click", panels.closeOverlay, { capture: true });

  function create(kind) {
    return library.start(kind, {
      model: current && modelOf(current)?.name,
      ...applying(startingSettings(kind)),
    });
  }

  function start(kind) {
    open(create(kind));
  }

  function open(conversation) {
    current = conversation;
    setPreference("open", (tab.open = conversation.id));
    if (!views.has(current)) {
      views.set(current, (current.kind === "chat" ? chatView : storyView)(current, settings.requestFields));
    }
    notices.clear();
    panels.closeOverlay();
    draw();
    views.get(current).enter();
  }

  function onDeleting(conversation) {
    if (conversation === current) start("chat");
  }

  function onLibraryChange() {
    const deleted = [...views].filter(([conversation]) => conversation.get(DELETED));
    for (const [conversation] of deleted) views.delete(conversation);
    for (const [conversation, view] of deleted) {
      view.stop();
      if (conversation === current) leaveDeleted(view.unsent?.());
    }
    if (views.has(current)) draw();
  }

  /** Leaves a conversation that another tab has deleted. Its unsent message moves to a new chat. */
  function leaveDeleted(unsent) {
    const { [DELETED]: _, ...entries } = current.under("");
    start("chat");
    if (unsent) views.get(current).setUnsent(unsent);
    notices.offer(`The ${entries.kind} that was open here was deleted in another tab.`, "Restore it", () => {
      const copy = library.withId(newId());
      copy.set(entries);
      open(copy);
    });
  }

  async function importFile(file) {
    try {
      const imported = importJson(await file.text(), library);
      const news = `Imported ${pluralize(imported.length, "conversation")}.`;
      const repaired = imported.filter(({ hadGaps }) => hadGaps);
      const names = repaired.map(({ conversation }) => `“${titleOf(conversation)}”`).join(", ");
      if (imported.length) open(imported[0].conversation);
      if (repaired.length)
        notices.warning(`${news} Parts of ${names} were missing or out of order. ${REPAIR}`);
      else notices.success(news);
    } catch (error) {
      panels.closeOverlay();
      notices.problem(`${file.name} was not imported. ${error.message}`);
    }
  }

  function chooseModel() {
    setPreference("model", models.value);
    current.preset({ model: models.value });
  }

  function draw() {
    const names = usableModels().map(({ name }) => name);
    if (String(names) !== String([...models.options].map(({ value }) => value))) {
      fill(
        models,
        names.map((name) => new Option(name, name)),
      );
    }
    const name = modelOf(current)?.name ?? "";
    if (models.value !== name) models.value = name;
    models.hidden = !names.length;
    exportButton.hidden = !current.isStored;
    const shown = names.length || current.isStored ? views.get(current).element : noModels;
    if (stage.firstChild !== shown) fill(stage, shown);
    sidebar.draw(current);
    settings.draw(current);
  }

  function onkeydown({ key, isComposing }) {
    if (key === "Escape" && !isComposing && !panels.dismiss()) views.get(current).stop();
  }

  const last = tab.open ?? getPreference("open");
  open(library.conversations.find(({ id }) => id === last) ?? create("chat"));
  library.addEventListener("change", onLibraryChange);
  catalog.addEventListener("change", () => {
    draw();
    views.get(current).draw();
  });
  return { element, enter: () => open(current) };
}

function noModelsView() {
  const link = h("a", { href: "#models" }, "Pull one under Models");
  return emptyState("No model to talk to yet", h("p", link, ", or start Corral with a model's name."));
}
