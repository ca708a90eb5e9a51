// One model in the list. It is redrawn in place, so that its buttons keep the focus.

import { json } from "../api.js";
import { button, fill, h, problem, withCode } from "../dom.js";
import { bytes, compact, count, joinWithDots, duration, percent, pluralize } from "../format.js";
import { openLoadDialog } from "./load-dialog.js";

export function modelRow(model, refresh) {
  const state = h("span.state");
  const details = h("p.faint");
  const notice = h("div", model.problem && h("p.warning", withCode(model.problem)));
  const loadButton = button("Load…", () => openLoadDialog(model.name, refresh));
  const unloadButton = button("Unload", unload);
  const about = h(
    "div.about",
    h("h3", h("span", model.name), state),
    !model.problem && h("p.faint", description(model)),
    details,
    notice,
  );
  const element = h(
    "li",
    { ariaLabel: model.name },
    about,
    !model.problem && h("div.line", unloadButton, loadButton),
  );

  async function unload() {
    fill(notice);
    loadButton.focus();
    await json("corral/unload", { body: { model: model.name } }).catch((error) =>
      fill(notice, problem(error.message)),
    );
    refresh();
  }

  /** Updates the row. `status` is missing unless the model is loaded or loading. */
  function draw(status) {
    element.dataset.state = status?.state ?? "";
    state.textContent = status ? stateOf(status) : "";
    details.textContent = status?.facts ? usage(status) : "";
    loadButton.textContent = status ? "Reload…" : "Load…";
    unloadButton.hidden = !status;
  }

  draw();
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
