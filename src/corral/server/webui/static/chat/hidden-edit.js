// The notice of an edit under way in a version that is not shown, as when another tab has retried that message.

import { button, fill, h } from "../dom.js";
import { nodesOf, pathOf } from "./store/versions.js";

/** Creates the notice. `reveal` gets the message whose edit the user wants to see. */
export function hiddenEditView(chat, drafts, reveal) {
  const hiddenMessage = () =>
    nodesOf(chat).find((node) => drafts.get(node.id) && !pathOf(chat).includes(node));
  const show = button("Show it", () => reveal(hiddenMessage()), "link");
  const notice = h("p.warning", { role: "status" }, "You have an unsaved edit in another version. ", show);
  const element = h("div.failure");

  /** While a reply is written, the version that is shown cannot change. */
  function draw({ busy }) {
    const isDue = Boolean(!busy && hiddenMessage());
    if (isDue !== element.hasChildNodes()) fill(element, isDue && notice);
  }

  return { element, draw };
}
