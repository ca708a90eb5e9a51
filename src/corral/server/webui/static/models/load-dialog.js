// The dialog that loads a model.

import { stream, isAbortError } from "../api.js";
import { catalog, modelNamed } from "../catalog.js";
import { button, fill, h, openDialog, problem } from "../dom.js";
import { fieldGroup } from "../fields.js";
import { getPreference, setPreference } from "../preferences.js";
import { estimateView } from "./estimate.js";
import { progressView } from "./progress.js";

const SETTINGS_HINT =
  "Settings hold until the model is unloaded. An empty form keeps those of its last load.";

/** Opens the dialog. Closing it cancels a load that is under way. */
export function openLoadDialog(name, onLoaded) {
  const usable = catalog.models.filter((model) => !model.problem);
  const choices = usable.map((model) =>
    h("option", { value: model.name, selected: model.name === name }, model.name),
  );
  const picker = h("select", { onchange: drawFields, ariaLabel: "Model" }, choices);
  const groups = h("div", { oninput: () => estimate.update(picker.value, settings) });
  const inputs = h(
    "fieldset",
    h("label.field.wide", h("span", "Model"), picker, h("small", SETTINGS_HINT)),
    groups,
    smartContextGroup(),
  );
  const [estimate, state, running] = [estimateView(), h("div"), new AbortController()];
  const loadButton = h("button.primary", "Load");
  const buttons = h(
    "footer",
    button("Cancel", () => dialog.close()),
    loadButton,
  );
  const dialog = openDialog(
    "Load a model",
    submit,
    h("div.scroller", inputs),
    estimate.element,
    state,
    buttons,
  );
  let settings;

  function drawFields() {
    settings = getPreference(`settings.${picker.value}`, {});
    const defaults = modelNamed(picker.value).settings;
    fill(
      groups,
      catalog.forms.settings.map((group, index) => fieldGroup(group, settings, defaults, index === 0)),
    );
    estimate.update(picker.value, settings);
  }

  async function submit() {
    inputs.disabled = loadButton.disabled = true;
    try {
      await load({ model: picker.value, settings }, running.signal, (view) => fill(state, view));
      setPreference(`settings.${picker.value}`, settings);
      dialog.close();
      onLoaded();
    } catch (error) {
      if (!isAbortError(error)) fill(state, problem(error.message));
    }
    inputs.disabled = loadButton.disabled = false;
  }

  dialog.classList.add("load");
  dialog.addEventListener("close", () => {
    estimate.stop();
    running.abort();
  });
  drawFields();
}

/** Shows the smart context switch. KoboldCpp sets it at load; here it is a request option, stored with Chat's. */
function smartContextGroup() {
  const fields = catalog.forms.options
    .flatMap((group) => group.fields)
    .filter(({ name }) => name === "smart_context");
  const options = getPreference("options", {});
  const group = fieldGroup({ title: "Smart context, for this browser's requests", fields }, options, {});
  return h("div", { oninput: () => setPreference("options", options) }, group);
}

async function load(body, signal, show) {
  show(progressView("starting"));
  for await (const { action, done_bytes, total_bytes } of stream("corral/load", { body, signal })) {
    if (action === "loaded") return;
    show(progressView(action, done_bytes, total_bytes));
  }
  throw new Error("The connection closed before the model was loaded.");
}
