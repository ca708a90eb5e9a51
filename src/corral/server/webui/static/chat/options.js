// The system prompt and the sampler settings, which apply to all conversations.

import { catalog, modelNamed } from "../catalog.js";
import { button, fill, h } from "../dom.js";
import { fieldGroup } from "../fields.js";
import { getPreference, setPreference } from "../preferences.js";

export const chosenOptions = () => getPreference("options", {});
export const systemPrompt = () => getPreference("system", "");

/** Draws the system prompt and the options in `element`, with the named model's defaults. */
export function drawOptions(element, modelName) {
  const values = chosenOptions();
  const defaults = modelNamed(modelName)?.defaults ?? {};
  const system = h("textarea", { rows: 3, value: systemPrompt(), placeholder: "The model's own" });
  const reset = () => {
    setPreference("options", {});
    drawOptions(element, modelName);
    element.querySelector("summary").focus();
  };
  element.oninput = () => {
    setPreference("options", values);
    setPreference("system", system.value);
  };
  fill(
    element,
    h("label.field.wide", h("span", "System prompt"), system),
    catalog.forms.options.map((group) => fieldGroup(group, values, defaults, group.title === "Common")),
    button("Reset the options", reset),
  );
}
