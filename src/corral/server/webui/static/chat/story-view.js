// A story: plain text that the model continues, with no chat template around it.
//
// Each passage and each run of typing is a step that can be undone. Undo and Retry keep what they take back.

import { button, fill, h, ignoreDoubleClick, problem } from "../dom.js";
import { count } from "../format.js";
import { generate } from "./generate.js";
import { withRemedies } from "./remedies.js";
import { advancing, stepsOf, textAfter, textOf, unseenSpan } from "./store/story.js";
import { Typing } from "./store/typing.js";
import { ROOT, childrenOf, choosing, newNode, pathOf, storing } from "./store/versions.js";
import { storyEditor } from "./story-editor.js";
import { versionStepper } from "./version-stepper.js";

const HINT = "Ctrl+Enter continues the text.";
const TOO_FEW_CHARACTERS = 100;
const NOTHING_ADDED = "The model added nothing: it takes the text as finished.";
const MEMORY_TOO_LONG =
  "The memory leaves almost no room for the story, and may be cut itself. Shorten it under Settings.";

/** Creates the view. `requestFields` gives a request's model and options, or null if the user must mend them first. */
export function storyView(story, requestFields) {
  const editor = storyEditor();
  const [status, notices, boundary] = [h("span", { role: "status" }), h("div.notices"), h("p.boundary")];
  const stepper = versionStepper(choose);
  const [undoButton, redoButton] = [button("Undo", undo), button("Redo", redo)];
  const retryButton = button("Retry", () => write(stepsOf(story).slice(0, -1)));
  const goButton = button("Continue", () => (running ? stop() : write(stepsOf(story))), "primary");
  const buttons = h("div.line", undoButton, redoButton, retryButton, goButton);
  for (const one of [retryButton, goButton]) ignoreDoubleClick(one);
  const footer = h("footer", status, stepper.element, buttons);
  const element = h("div.story", { onkeydown }, editor.element, boundary, notices, footer);
  const typing = new Typing(story);
  let running, failure, shownNotices;

  /** Asks for a passage after `steps`. The story changes only once the model has written something. */
  async function write(steps) {
    const fields = !running && requestFields();
    if (!fields) return;
    const prompt = textAfter(story, steps);
    const passage = newNode(steps.at(-1)?.id ?? ROOT, {
      role: "assistant",
      start: prompt.length,
      removed: 0,
    });
    let unseen;
    const keep = ({ text, dropped, summary, warning, error }) => {
      if (!text) {
        failure = error ?? NOTHING_ADDED;
        return;
      }
      unseen ??= dropped?.characters.map((index) => lengthOfFirst(index, prompt));
      const seesTooLittle = unseen && prompt.length - (unseen[1] - unseen[0]) < TOO_FEW_CHARACTERS;
      if (fields.memory && seesTooLittle) warning = MEMORY_TOO_LONG;
      // A textarea turns each line break into "\n".
      const node = { ...passage, text: text.replace(/\r\n?/g, "\n"), summary, warning, error, unseen };
      story.set(story.get(`node/${node.id}`) ? storing(node) : { ...advancing(node), model: fields.model });
    };
    [running, failure] = [new AbortController(), null];
    draw();
    editor.goToEnd();
    const error = await generate("v1/completions", { ...fields, prompt }, running.signal, keep);
    running = null;
    if (error) failure = withRemedies(error, story, fields, { essential: "the story", hasOlderText: true });
    draw();
    if (document.activeElement === document.body) goButton.focus();
  }

  function stop() {
    running?.abort();
  }

  function undo() {
    const head = stepsOf(story).at(-1);
    if (head) move({ head: head.parent });
  }

  function redo() {
    const next = pathOf(story)[stepsOf(story).length];
    if (next) choose(next);
  }

  function choose(step) {
    move({ ...choosing(step), head: step.id });
  }

  function move(changes) {
    if (running) return;
    typing.endStep();
    failure = null;
    story.set(changes);
  }

  function keepTyping({ isComposing }) {
    failure = null;
    typing.keep(editor.box.value, isComposing);
  }

  function draw() {
    const steps = stepsOf(story);
    const [head, unseen] = [steps.at(-1), unseenSpan(steps)];
    editor.draw({ text: textOf(story), unseen, isWriting: Boolean(running) });
    stepper.draw(head ? childrenOf(story, head.parent) : [], head);
    goButton.textContent = running ? "Stop" : "Continue";
    undoButton.disabled = Boolean(running) || !head;
    redoButton.disabled = Boolean(running) || steps.length === pathOf(story).length;
    retryButton.disabled = Boolean(running) || head?.role !== "assistant";
    status.textContent = running ? "Writing…" : (head?.summary ?? HINT);
    boundary.hidden = !unseen;
    if (unseen) {
      boundary.textContent = `The model no longer sees the ${count(unseen[1] - unseen[0])} faded characters: they do not fit its context.`;
    }
    drawNotices(failure ?? head?.error, head?.warning);
  }

  function drawNotices(error, warning) {
    if (shownNotices === `${error} ${warning}`) return; // A screen reader would read out each new alert.
    shownNotices = `${error} ${warning}`;
    fill(notices, error && problem(error), warning && h("p.warning", warning));
  }

  function onkeydown(event) {
    if (!(event.ctrlKey || event.metaKey) || event.altKey || event.isComposing) return;
    const key = event.key.toLowerCase();
    if (key === "enter") write(stepsOf(story));
    else if (key === "z" && !event.shiftKey) undo();
    else if (key === "z" || key === "y") redo();
    else return;
    event.preventDefault();
  }

  function enter() {
    draw();
    editor.box.focus();
    editor.goToEnd();
  }

  editor.box.oninput = keepTyping;
  editor.box.addEventListener("compositionend", () => typing.endComposition());
  // The browser's own history, which its menus use, knows nothing of the model's passages.
  editor.box.addEventListener("beforeinput", (event) => {
    if (!event.inputType.startsWith("history")) return;
    event.preventDefault();
    if (event.inputType === "historyUndo") undo();
    else redo();
  });
  story.addEventListener("change", draw);
  return { element, draw, enter, stop };
}

/** Returns the length of a text's first characters. The server counts code points, and JavaScript UTF-16 units. */
const lengthOfFirst = (characters, text) => [...text].slice(0, characters).join("").length;
