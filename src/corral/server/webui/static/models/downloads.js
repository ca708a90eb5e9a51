// The server's downloads. The page only watches them, so they go on when it is closed.

import { json } from "../api.js";
import { button, fill, h, ignoreDoubleClick, problem } from "../dom.js";
import { bytes } from "../format.js";
import { confirmDeletion } from "./confirm.js";
import { keyedRows } from "./keyed-rows.js";
import { progressView } from "./progress.js";

/** `refresh` asks the server for news. */
export function downloadList(refresh) {
  const element = h("ul.rows.downloads", { ariaLabel: "Downloads" });
  const drawRows = keyedRows(element, (model) => downloadRow(model, refresh));
  return { element, draw: (pulls) => drawRows(pulls.map((pull) => [pull.model, pull])) };
}

function downloadRow(model, refresh) {
  const [state, notice] = [h("div"), h("div")];
  const post = (route) => json(`corral/${route}`, { body: { model } }).finally(refresh);
  const send = (route) => {
    fill(notice);
    return post(route).catch((error) => fill(notice, problem(error.message)));
  };
  const action = (label, act) => ignoreDoubleClick(button(label, act));
  const stop = action("Stop", () => send("pull/stop"));
  const resume = action("Resume", () => send("pull"));
  const dismiss = action("Dismiss", () => send("pull/discard"));
  const remove = action("Remove…", () =>
    confirmDeletion(model, "What was downloaded so far is deleted.", () => post("pull/discard")),
  );
  const element = h(
    "li",
    { ariaLabel: `Download of ${model}` },
    h("div.about", h("h3", model), state, notice),
    h("div.line", dismiss, remove, resume, stop),
  );
  let drawn;

  function draw(pull) {
    if (drawn === JSON.stringify(pull)) return;
    drawn = JSON.stringify(pull);
    const isHalted = pull.state === "stopped" || pull.state === "failed";
    fill(state, stateView(pull));
    stop.hidden = pull.state !== "running";
    resume.hidden = !(isHalted && pull.resumable);
    resume.textContent = pull.done_bytes ? "Resume" : "Try again";
    remove.hidden = !(isHalted && pull.done_bytes);
    dismiss.hidden = !isHalted || !remove.hidden;
  }

  return { element, draw };
}

function stateView({ model, state, action, done_bytes, total_bytes, error }) {
  switch (state) {
    case "running":
      return progressView(action, done_bytes, total_bytes);
    case "elsewhere":
      return progressView(`another program has downloaded ${bytes(done_bytes)}`);
    case "failed":
      return problem(error);
    case "done":
      return h("p.success", { role: "status" }, `${model} is ready.`);
    default:
      return h("p.faint", done_bytes ? `Stopped at ${bytes(done_bytes)}.` : "Stopped.");
  }
}
