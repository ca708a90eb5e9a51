// The system prompt and the sampler settings, which apply to all conversations.

import { catalog, modelNamed } from "../catalog.js";
import { button, fill, h } from "../dom.js";
import { fieldGroup } from "../fields.js";
import { recall, remember } from "../preferences.js";

export const chosenOptions = () => recall("options", {});
export const systemPrompt = () => recall("system", "");

/** Draws them in `element`, with the defaults of the model that is named. */
export function drawOptions(element, modelName) {
  const values = chosenOptions();
  const defaults = modelNamed(modelName)?.defaults ?? {};
  const system = h("textarea", { rows: 3, value: systemPrompt(), placeholder: "The model's own" });
  const reset = () => {
    remember("options", {});
    drawOptions(element, modelName);
    element.querySelector("summary").focus();
  };
  element.oninput = () => {
    remember("options", values);
    remember("system", system.value);
  };
  fill(
    element,
    h("label.field.wide", h("span", "System prompt"), system),
    catalog.forms.options.map((group) => fieldGroup(group, values, defaults, group.title === "Sampling")),
    button("Reset the options", reset),
  );
}
