// The form that downloads a model.

import { stream, isAbortError } from "../api.js";
import { refreshCatalog } from "../catalog.js";
import { fill, h, problem, withCode } from "../dom.js";
import { progressView } from "./progress.js";

export function pullForm() {
  const placeholder = "HuggingFaceTB/SmolLM2-360M-Instruct";
  const name = h("input", { required: true, placeholder, ariaLabel: "Model to pull", spellcheck: false });
  const action = h("button.primary", "Pull");
  const state = h("div");
  let running;

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    setRunning(new AbortController());
    const model = name.value.trim();
    try {
      await pull(model, running.signal, (view) => fill(state, view));
      await refreshCatalog();
      fill(state, h("p.success", { role: "status" }, `${model} is ready.`));
      name.value = "";
    } catch (error) {
      fill(
        state,
        isAbortError(error) ? h("p.faint", "Stopped. Pull it again to resume.") : problem(error.message),
      );
    }
    setRunning(null);
  }

  function setRunning(controller) {
    running = controller;
    name.readOnly = Boolean(running);
    action.textContent = running ? "Stop" : "Pull";
  }

  const advice = h("p.faint", withCode("From Hugging Face, as `owner/repo` or `owner/repo:quant`."));
  return h(
    "form.card.pull",
    { onsubmit },
    h("h2", "Pull a model"),
    advice,
    h("div.line", name, action),
    state,
  );
}

async function pull(model, signal, show) {
  show(progressView("starting"));
  for await (const { status, completed, total } of stream("api/pull", { body: { model }, signal })) {
    if (status === "success") return;
    const action = status.startsWith("pulling") ? "downloading" : status; // Ollama's word has a digest after it.
    show(progressView(action, completed, total));
  }
  throw new Error("The connection closed before the download was complete. Pull it again to resume.");
}
