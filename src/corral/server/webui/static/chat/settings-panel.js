// The form of the open conversation's settings. It offers, and sends, only what the conversation and its model can take.

import { catalog } from "../catalog.js";
import { button, fill, h } from "../dom.js";
import { formatValue, readField } from "../field-values.js";
import { fieldGroup } from "../fields.js";
import { fallbackOptions, modelOf, thinks } from "./model.js";
import { setStartingSettings, settingsOf } from "./store/settings.js";

/** Creates the form. `reveal` brings it into view. */
export function settingsPanel(reveal) {
  const element = h("form.options", { oninput, onsubmit: (event) => event.preventDefault() });
  /** Whether each model thinks, by its name. It is undefined while the server is being asked. */
  const thinking = new Map();
  /** The options that the fields hold. Each field writes its own entry as it is typed in. */
  let typed;
  let conversation, layout;

  /** Shows a conversation's settings. The fields are kept where they can be, and with them the focus. */
  function draw(open) {
    const model = modelOf(open);
    if (open.kind === "chat" && model && !thinking.has(model.name)) askWhetherItThinks(model);
    const wanted = JSON.stringify([open.id, model?.defaults, model?.has_adapters, thinking.get(model?.name)]);
    conversation = open;
    if (wanted !== layout) build(model);
    layout = wanted;
    showValues();
  }

  async function askWhetherItThinks(model) {
    thinking.set(model.name, undefined);
    // The fields for thinking are there already, so only a no changes the form.
    if (!(await thinks(model))) thinking.set(model.name, false);
    draw(conversation);
  }

  function offeredGroups() {
    const model = modelOf(conversation);
    const has = {
      [conversation.kind]: true,
      thinking: conversation.kind === "chat" && thinking.get(model?.name) !== false,
      adapters: model?.has_adapters,
    };
    const isOffered = ({ needs }) => !needs || has[needs];
    const groups = catalog.forms.options.map(({ title, fields }) => ({
      title,
      fields: fields.filter(isOffered),
    }));
    return groups.filter(({ fields }) => fields.length);
  }

  function build(model) {
    const { kind } = conversation;
    const defaults = { ...model?.defaults, ...fallbackOptions(conversation) };
    const system = h("textarea", { name: "system", rows: 3, placeholder: "The model's own" });
    const opened = new Set(
      [...element.querySelectorAll("details[open]")].map(({ dataset }) => dataset.title),
    );
    const focused = element.contains(document.activeElement) && document.activeElement.name;
    const group = (one, index) => {
      const details = fieldGroup(one, typed, defaults, index === 0 || opened.has(one.title));
      details.dataset.title = one.title;
      return details;
    };
    const status = h("span", { role: "status" });
    const keepForNew = () => {
      setStartingSettings(kind, settingsOf(conversation));
      fill(status, "Saved.");
    };
    typed = settingsOf(conversation).options;
    fill(
      element,
      h("h2", `Settings of this ${kind}`),
      kind === "chat" && h("label.field.wide", h("span", "System prompt"), system),
      offeredGroups().map(group),
      h(
        "footer",
        button("Reset", reset),
        button(`Use for new ${kind === "chat" ? "chats" : "stories"}`, keepForNew),
        status,
      ),
    );
    if (focused) element.elements[focused]?.focus();
  }

  /** Brings the fields up to date with what another tab, or a reset, has changed. */
  function showValues() {
    const { system, options } = settingsOf(conversation);
    const { elements } = element;
    if (elements.system && elements.system.value !== system) elements.system.value = system;
    for (const control of element.querySelectorAll(".fields [name]")) {
      const stored = formatValue(options[control.name]);
      if (stored === formatValue(typed[control.name])) continue;
      control.value = stored;
      // The field checks its new text on this event, and the detail keeps it from being stored again.
      control.dispatchEvent(new CustomEvent("input", { bubbles: true, detail: "stored" }));
    }
  }

  function oninput({ target: { name, value }, detail }) {
    if (detail === "stored") return;
    conversation.set(name === "system" ? { system: value } : { [`option/${name}`]: typed[name] ?? null });
  }

  /** Clears the options. The memory stays, as the system prompt does: they are the user's writing. */
  function reset() {
    const names = Object.keys(settingsOf(conversation).options).filter((name) => name !== "memory");
    conversation.preset(Object.fromEntries(names.map((name) => [`option/${name}`, null])));
  }

  /** Returns the model and the options for a request. If a field is mistyped, it points at that and returns null. */
  function requestFields() {
    if (!element.checkValidity()) {
      reveal();
      const mistyped = element.querySelector(":invalid");
      mistyped.focus();
      mistyped.scrollIntoView({ block: "center" });
      return null;
    }
    const fields = offeredGroups().flatMap((group) => group.fields);
    const values = fields.map((field) => [
      field.name,
      readField(field, element.elements[field.name].value).value,
    ]);
    const options = Object.fromEntries(values.filter(([, value]) => value !== undefined));
    return { ...fallbackOptions(conversation), ...options, model: modelOf(conversation)?.name };
  }

  return { element, draw, requestFields };
}
