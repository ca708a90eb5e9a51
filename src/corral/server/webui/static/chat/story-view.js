// A story: plain text that the model continues, with no chat template around it.

import { button, fill, h, problem } from "../dom.js";
import { generate } from "./generate.js";
import { chosenOptions } from "./options.js";

// A model that was not trained to stop would otherwise fill its context.
const DEFAULT_MAX_TOKENS = 200;
const HINT = "Ctrl+Enter continues the text.";

export function storyView(conversation, save) {
  const text = h("textarea", {
    value: conversation.text,
    ariaLabel: "Story",
    placeholder: "Once upon a time",
  });
  const status = h("span", { role: "status" });
  const notices = h("div");
  const undoButton = button("Undo", undo);
  const retryButton = button("Retry", retry);
  const goButton = button("Continue", () => (running ? stop() : continueStory()), "primary");
  const element = h("div.story", text, notices, h("footer", status, undoButton, retryButton, goButton));
  /** The undo stack: the text before each generated passage since the user last typed. */
  const earlier = [];
  let running;

  async function continueStory() {
    if (running) return;
    running = new AbortController();
    const prompt = conversation.text;
    const passage = { text: "", reasoning: "" };
    const body = { max_tokens: DEFAULT_MAX_TOKENS, ...chosenOptions(), model: conversation.model, prompt };
    const draw = () => show(prompt + passage.text);
    earlier.push(prompt);
    drawControls({ summary: "Writing…" });
    await generate("v1/completions", body, passage, running.signal, draw);
    running = null;
    if (!passage.text) earlier.pop();
    draw();
    drawControls(passage);
    save();
  }

  function stop() {
    running?.abort();
  }

  function undo() {
    show(earlier.pop());
    drawControls({});
    goButton.focus();
    save();
  }

  function retry() {
    undo();
    continueStory();
  }

  function show(value) {
    text.value = conversation.text = value;
    text.scrollTop = text.scrollHeight;
  }

  function drawControls({ summary, error, warning }) {
    text.readOnly = Boolean(running);
    goButton.textContent = running ? "Stop" : "Continue";
    undoButton.disabled = retryButton.disabled = Boolean(running) || !earlier.length;
    fill(status, summary);
    fill(notices, error && problem(error), warning && h("p.warning", warning));
  }

  text.oninput = () => {
    conversation.text = text.value;
    earlier.length = 0;
    drawControls({ summary: HINT });
    save();
  };
  text.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) continueStory();
  };
  drawControls({ summary: HINT });
  return { element, enter: () => text.focus(), stop };
}
