// The memory that a load would take, kept up to date as its form changes.

import { json, isAbortError } from "../api.js";
import { fill, h, problem, withCode } from "../dom.js";
import { bytes, count, joinWithDots } from "../format.js";
import { stackedBar } from "../stacked-bar.js";

// Each estimate starts a process on the server, so requests are debounced.
const DEBOUNCE_MILLISECONDS = 350;

const PARTS = [
  { key: "weights", label: "weights", color: "blue" },
  { key: "cache", label: "KV cache", color: "green" },
  { key: "compute", label: "compute", color: "orange" },
  { key: "prefixes", label: "stored prefixes", color: "purple" },
  { key: "process", label: "process", color: "grey" },
];

export function estimateView(model) {
  const element = h("div.estimate", { ariaLive: "polite" }, h("p.faint", "Estimating the memory…"));
  let timer, running;

  function stop() {
    clearTimeout(timer);
    running?.abort();
  }

  /** `settings` are null while a field is mistyped. */
  function update(settings) {
    stop();
    if (!settings) return fill(element, h("p.faint", "Correct the marked field to see the memory."));
    element.ariaBusy = true;
    running = new AbortController();
    timer = setTimeout(ask, DEBOUNCE_MILLISECONDS, settings, running.signal);
  }

  async function ask(settings, signal) {
    const body = { model: model.name, settings, reset: true };
    try {
      const forecast = await json("corral/estimate", { body, signal, quiet: true });
      fill(element, estimateDetails(forecast, model.trained_context));
    } catch (error) {
      if (isAbortError(error)) return;
      fill(element, problem(error.message));
    }
    element.ariaBusy = false;
  }

  return { element, update, stop };
}

function estimateDetails({ context, kv_tokens, gpu_layers, memory, available_bytes, warnings }, trained) {
  const parts = PARTS.map((part) => ({ ...part, size: memory[part.key] }));
  const total = parts.reduce((sum, { size }) => sum + size, 0);
  const gpu = gpu_layers && `${gpu_layers} layers and ${bytes(memory.gpu)} on the GPU`;
  const length = `context ${count(context)}${context < trained ? ` of ${count(trained)}` : ""}`;
  return [
    h(
      "header",
      h("span", h("strong", `About ${bytes(total)}`), ` of ${bytes(available_bytes)} available`),
      h("span.faint", joinWithDots(length, `KV cache ${count(kv_tokens)}`, gpu)),
    ),
    stackedBar(parts, bytes),
    total > available_bytes &&
      h("p.warning", "This does not fit. Lower the context, or choose a smaller model."),
    warnings.map((warning) => h("p.warning", withCode(warning))),
  ];
}
