// The notices over a conversation: that the browser cannot store it, and the news of the last action.

import { button, fill, h, problem } from "../dom.js";
import { exportAll } from "./dialogs.js";

export function noticesView(library) {
  const [storage, news] = [h("div"), h("div")];
  let shownAdvice;

  function drawStorageError() {
    const advice = library.error && adviceFor(library.error);
    if (advice === shownAdvice) return;
    shownAdvice = advice;
    fill(storage, advice && withButton(problem(advice), "Export all", () => exportAll(library)));
  }

  library.addEventListener("change", drawStorageError);
  drawStorageError();
  return {
    element: h("div.notices", storage, news),
    clear: () => fill(news),
    success: (text) => fill(news, h("p.success", { role: "status" }, text)),
    warning: (text) => fill(news, warning(text)),
    problem: (text) => fill(news, problem(text)),
    offer: (text, action, act) => fill(news, withButton(warning(text), action, act)),
  };
}

const warning = (text) => h("p.warning", { role: "status" }, text);

function adviceFor(error) {
  return error.name === "QuotaExceededError"
    ? "This browser's storage is full, so the latest changes are not saved. Delete a conversation, or export them."
    : `This browser cannot keep conversations, so export them before you leave. It says: ${error.message}`;
}

function withButton(notice, label, onclick) {
  notice.append(" ", button(label, onclick, "link"));
  return notice;
}
