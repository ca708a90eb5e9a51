// Forms for the options and settings that the server declares. An empty field sends nothing.

import { h, withCode } from "./dom.js";

/** Creates a group of fields that edit `values` in place. `defaults` are a model's own, and override declared ones. */
export function fieldGroup({ title, fields }, values, defaults, open = false) {
  const badge = h("span.badge");
  const countSet = () => {
    const set = fields.filter(({ name }) => name in values).length;
    badge.textContent = set ? `${set} set` : "";
  };
  countSet();
  const controls = fields.map((one) => field(one, values, defaults[one.name] ?? one.default));
  const group = h(
    "details.group",
    { open, oninput: countSet },
    h("summary", title, badge),
    h("div.fields", controls),
  );
  // A browser cannot point at a field that is folded away.
  group.addEventListener("invalid", () => (group.open = true), { capture: true });
  return group;
}

function field(declared, values, defaultValue) {
  const { name, type, choices, help } = declared;
  const control =
    type === "boolean" || choices
      ? menu(choices ?? [true, false], defaultValue)
      : box(declared, defaultValue);
  control.ariaLabel = name;
  control.ariaDescription = help;
  control.value = formatValue(values[name]);
  control.oninput = () => {
    // The browser gives no value for a number that it cannot read, and the field is then marked as invalid.
    if (control.value === "") delete values[name];
    else values[name] = parsed(control.value, type);
  };
  return h("label.field", h("span.name", name), control, h("small", withCode(help)));
}

function menu(choices, defaultValue) {
  const label = (value) => (value === true ? "on" : value === false ? "off" : value);
  const first = h(
    "option",
    { value: "" },
    defaultValue == null ? "default" : `default (${label(defaultValue)})`,
  );
  return h(
    "select",
    first,
    choices.map((value) => h("option", { value }, label(value))),
  );
}

function box({ type, min, max }, defaultValue) {
  const placeholder = formatValue(defaultValue) || "default";
  if (type === "integer" || type === "number") {
    return h("input", {
      type: "number",
      placeholder,
      min: min ?? "",
      max: max ?? "",
      step: type === "integer" ? 1 : "any",
    });
  }
  return h("textarea", { rows: 1, placeholder, spellcheck: false });
}

function formatValue(value) {
  if (value == null) return "";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/** Parses a field. Other text than a list or object goes as is: the server takes it as one item, or reports it. */
function parsed(text, type) {
  if (type === "integer" || type === "number") return Number(text);
  if (type === "boolean") return text === "true";
  try {
    return type !== "string" && /^\s*[[{]/.test(text) ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}
