// The memory that a load would take, kept up to date as its form changes.

import { json, isAbortError } from "../api.js";
import { fill, h, problem } from "../dom.js";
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

export function estimateView() {
  const element = h("div.estimate", { ariaLive: "polite" }, h("p.faint", "Estimating the memory…"));
  let timer, running;

  function stop() {
    clearTimeout(timer);
    running?.abort();
  }

  function update(model, settings) {
    stop();
    element.ariaBusy = true;
    running = new AbortController();
    timer = setTimeout(ask, DEBOUNCE_MILLISECONDS, { model, settings }, running.signal);
  }

  async function ask(body, signal) {
    try {
      fill(element, estimateDetails(await json("corral/estimate", { body, signal, quiet: true })));
    } catch (error) {
      if (isAbortError(error)) return;
      fill(element, problem(error.message));
    }
    element.ariaBusy = false;
  }

  return { element, update, stop };
}

function estimateDetails({ context, kv_tokens, gpu_layers, memory, available_bytes }) {
  const parts = PARTS.map((part) => ({ ...part, size: memory[part.key] }));
  const total = parts.reduce((sum, { size }) => sum + size, 0);
  const gpu = gpu_layers && `${gpu_layers} layers and ${bytes(memory.gpu)} on the GPU`;
  return [
    h(
      "header",
      h("span", h("strong", `About ${bytes(total)}`), ` of ${bytes(available_bytes)} available`),
      h("span.faint", joinWithDots(`context ${count(context)}`, `KV cache ${count(kv_tokens)}`, gpu)),
    ),
    stackedBar(parts, bytes),
    total > available_bytes &&
      h("p.warning", "This does not fit. Lower the context, or choose a smaller model."),
  ];
}
