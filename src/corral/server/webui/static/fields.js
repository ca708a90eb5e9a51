// Forms for the options and settings that the server declares.
//
// An empty field has no entry in the values. A mistyped one says what is wrong and makes its form invalid, and its
// entry is the text as it was typed, so that it can be stored and mended later.

import { fill, h, withCode } from "./dom.js";
import { formatValue, readField } from "./field-values.js";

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
  const { name, label, type, choices, help } = declared;
  const control =
    type === "boolean" || choices ? menu(choices ?? [true, false], defaultValue) : box(type, defaultValue);
  Object.assign(control, { name, ariaLabel: label, ariaDescription: help, value: formatValue(values[name]) });
  const verdict = h("small.verdict", { ariaLive: "polite" });

  /** Shows what is wrong with the text, or how a list that is not JSON was split, and returns the field's entry. */
  function check() {
    const { value, mistake } = readField(declared, control.value);
    const wasSplit = Array.isArray(value) && !control.value.trim().startsWith("[");
    control.setCustomValidity(mistake?.replaceAll("`", "") ?? "");
    control.ariaInvalid = Boolean(mistake);
    fill(verdict, mistake ? withCode(mistake) : wasSplit && ["Read as ", h("code", formatValue(value))]);
    return mistake ? control.value : value;
  }

  control.oninput = () => {
    values[name] = check();
    if (values[name] === undefined) delete values[name];
  };
  check();
  return h(
    "label.field",
    h("span", label),
    control,
    verdict,
    h("small", withCode(help), " ", h("code.name", name)),
  );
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

/** Creates a box to type in. It is never a number input, which drops the keys that it dislikes: 0,2 becomes 2. */
function box(type, defaultValue) {
  const properties = {
    placeholder: formatValue(defaultValue).replace(/^\[\]$/, "none") || "default",
    spellcheck: false,
    autocomplete: "off",
  };
  return type === "integer" || type === "number"
    ? h("input", properties)
    : h("textarea", { ...properties, rows: 1 });
}
