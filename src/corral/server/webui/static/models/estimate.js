// The memory that a load would take, kept up to date as its form changes.

import { json, wasStopped } from "../api.js";
import { fill, h, problem } from "../dom.js";
import { bytes, count, dotted } from "../format.js";
import { stack } from "../stacked-bar.js";

// Each estimate starts a process on the server, so it waits for a pause in the typing.
const PAUSE_MILLISECONDS = 350;

const PARTS = [
  { key: "weights", label: "weights", tone: "blue" },
  { key: "cache", label: "pool", tone: "green" },
  { key: "compute", label: "compute", tone: "orange" },
  { key: "prefixes", label: "stored prefixes", tone: "purple" },
  { key: "process", label: "process", tone: "grey" },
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
    timer = setTimeout(ask, PAUSE_MILLISECONDS, { model, settings }, running.signal);
  }

  async function ask(body, signal) {
    try {
      fill(element, forecastView(await json("corral/estimate", { body, signal, quiet: true })));
    } catch (error) {
      if (wasStopped(error)) return;
      fill(element, problem(error.message));
    }
    element.ariaBusy = false;
  }

  return { element, update, stop };
}

function forecastView({ context, kv_tokens, gpu_layers, memory, available_bytes }) {
  const parts = PARTS.map((part) => ({ ...part, size: memory[part.key] }));
  const total = parts.reduce((sum, { size }) => sum + size, 0);
  const gpu = gpu_layers && `${gpu_layers} layers and ${bytes(memory.gpu)} on the GPU`;
  return [
    h(
      "header",
      h("span", h("strong", `About ${bytes(total)}`), ` of ${bytes(available_bytes)} available`),
      h("span.faint", dotted(`context ${count(context)}`, `pool ${count(kv_tokens)}`, gpu)),
    ),
    stack(parts, bytes),
    total > available_bytes &&
      h("p.warning", "This does not fit. Lower the context, or choose a smaller model."),
  ];
}
