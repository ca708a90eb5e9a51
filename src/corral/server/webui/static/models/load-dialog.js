// The dialog that loads a model. It starts from the settings that the model has on the server.

import { json, stream, isAbortError } from "../api.js";
import { catalog } from "../catalog.js";
import { button, fill, h, openDialog, problem, withCode } from "../dom.js";
import { fieldGroup } from "../fields.js";
import { earlierSettingsOffer } from "./earlier-settings.js";
import { estimateView } from "./estimate.js";
import { progressView } from "./progress.js";
import { listSettings } from "./settings-text.js";

const HINT =
  "An empty field has its default. Settings hold until you unload the model, unless you save them.";

/** Opens the dialog. Closing it cancels a load that is under way, and the model stays as it was. */
export async function openLoadDialog(model, onLoaded) {
  const { name } = model;
  const present = await json(`corral/settings?${new URLSearchParams({ model: name })}`);
  const settings = { ...present.settings };
  const offer = earlierSettingsOffer(name, (earlier) => drawFields(Object.assign(settings, earlier)));
  const groups = h("div", { oninput: onChange });
  const inputs = h("fieldset", h("div.notes", h("p.faint", HINT), notes(present), offer?.element), groups);
  const [estimate, state, running] = [estimateView(model), h("div"), new AbortController()];
  const saveButton = button("Save and load", () => inputs.form.reportValidity() && submit(true));
  const loadButton = h("button.primary", "Load");
  const dialog = openDialog(
    `Load ${name}`,
    () => submit(false),
    h("div.scroller", inputs),
    h("div.outcome", state, estimate.element),
    h(
      "footer",
      button("Cancel", () => dialog.close()),
      saveButton,
      loadButton,
    ),
  );

  function drawFields() {
    const isOpen = ({ fields }, index) => index === 0 || fields.some((field) => field.name in settings);
    const isOffered = (field) => field.name !== "lora_scale" || model.has_adapters || field.name in settings;
    const offered = catalog.forms.settings
      .map(({ title, fields }) => ({ title, fields: fields.filter(isOffered) }))
      .filter(({ fields }) => fields.length);
    fill(
      groups,
      offered.map((group, index) => fieldGroup(group, settings, present.defaults, isOpen(group, index))),
    );
    onChange();
  }

  function onChange() {
    fill(state);
    estimate.update(groups.querySelector(":invalid") ? null : settings);
  }

  async function submit(save) {
    // Whoever may not change a model may still load it as it is.
    const asItIs = !present.may_change && !save && listSettings(settings) === listSettings(present.settings);
    setBusy(true);
    try {
      const body = asItIs ? { model: name } : { model: name, settings, reset: true, save };
      await load(body, running.signal, (view) => fill(state, view));
      offer?.onLoaded();
      dialog.close();
      onLoaded();
    } catch (error) {
      if (!isAbortError(error)) fill(state, problem(error.message));
    }
    setBusy(false);
  }

  function setBusy(isBusy) {
    inputs.disabled = saveButton.disabled = loadButton.disabled = isBusy;
  }

  dialog.classList.add("load");
  dialog.addEventListener("close", () => {
    estimate.stop();
    running.abort();
  });
  drawFields();
}

function notes({ saved, warnings }) {
  return [
    Object.keys(saved).length > 0 && h("p.faint", `Saved: ${listSettings(saved)}.`),
    warnings.map((warning) => h("p.warning", withCode(warning))),
  ];
}

async function load(body, signal, show) {
  show(progressView("starting"));
  for await (const { action, done_bytes, total_bytes } of stream("corral/load", { body, signal })) {
    if (action === "loaded") return;
    show(progressView(action, done_bytes, total_bytes));
  }
  throw new Error("The connection closed before the model was loaded.");
}
