// One model in the list. It is redrawn in place, so that its buttons keep the focus.

import { json } from "../api.js";
import { button, fill, h, problem, withCode } from "../dom.js";
import { bytes, compact, count, joinWithDots, duration, percent, pluralize } from "../format.js";
import { confirmDeletion } from "./confirm.js";
import { openLoadDialog } from "./load-dialog.js";

/** A `model` with a `problem` cannot be loaded, but may have been before that arose. */
export function modelRow(model, refresh) {
  const state = h("span.state");
  const details = h("p.faint");
  const [warnings, notice] = [h("div.notes"), h("div")];
  const loadButton = button("Load…", () => attempt(() => openLoadDialog(model, refresh)));
  const unloadButton = button("Unload", () => attempt(unload));
  const about = h(
    "div.about",
    h("h3", h("span", model.name), state),
    !model.problem && h("p.faint", description(model)),
    details,
    model.problem && h("div", h("p.warning", withCode(model.problem))),
    warnings,
    notice,
  );
  const buttons = [model.removable && button("Remove…", remove), unloadButton, !model.problem && loadButton];
  const element = h("li", { ariaLabel: model.name }, about, h("div.line", buttons));
  let isWorking, shownWarnings;

  /** Runs one action at a time, and shows its failure. */
  async function attempt(action) {
    if (isWorking) return;
    isWorking = true;
    fill(notice);
    await action().catch((error) => fill(notice, problem(error.message)));
    isWorking = false;
  }

  async function unload() {
    loadButton.focus();
    await json("corral/unload", { body: { model: model.name } }).finally(refresh);
  }

  function remove() {
    const consequence =
      "It is unloaded and deleted, with its saved settings and any stopped download from its repository.";
    confirmDeletion(model.name, consequence, () =>
      json("corral/remove", { body: { model: model.name } }).finally(refresh),
    );
  }

  /** Updates the row. `status` is missing unless the model is loaded or loading. */
  function draw(status) {
    element.dataset.state = status?.state ?? "";
    state.textContent = status ? stateOf(status) : "";
    details.textContent = status?.facts ? usage(status) : "";
    loadButton.textContent = status ? "Reload…" : "Load…";
    unloadButton.hidden = !status;
    const lines = status?.facts?.warnings ?? [];
    if (lines.join() === shownWarnings) return;
    shownWarnings = lines.join();
    fill(
      warnings,
      lines.map((line) => h("p.warning", withCode(line))),
    );
  }

  return { element, draw };
}

function description({ kind, architecture, parameters, quantization, size_bytes, trained_context }) {
  return joinWithDots(
    kind,
    architecture,
    parameters && `${compact(parameters)} parameters`,
    quantization,
    size_bytes && bytes(size_bytes),
    trained_context && `trained for ${count(trained_context)} tokens`,
  );
}

function stateOf({ state, progress, running, waiting }) {
  if (state === "loading") return `loading ${percent(progress)}`;
  if (state === "busy") return joinWithDots(`${running} running`, waiting && `${waiting} waiting`);
  return state === "idle" ? "loaded" : state;
}

function usage({ facts, memory_bytes, threads, expires_at }) {
  return joinWithDots(
    `about ${bytes(memory_bytes)} of memory`,
    `context ${count(facts.context)}`,
    `KV cache ${count(facts.kv_tokens)}`,
    pluralize(threads ?? facts.threads, "thread"),
    facts.gpu_layers && `${facts.gpu_layers} layers on the GPU`,
    facts.cpu_expert_layers && `experts of ${facts.cpu_expert_layers} in RAM`,
    facts.sees && "sees images",
    expires_at && `unloads in ${duration(Math.max(Math.round(expires_at - Date.now() / 1000), 1))}`,
  );
}
