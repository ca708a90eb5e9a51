// The progress of a pull or a load.

import { h } from "../dom.js";
import { bytes, dotted } from "../format.js";

/** Without a total, the bar only shows that something is going on. */
export function progressView(action, doneBytes, totalBytes) {
  const label = action[0].toUpperCase() + action.slice(1);
  const bar = h("progress", {
    ariaLabel: label,
    ...(totalBytes && { max: totalBytes, value: doneBytes ?? 0 }),
  });
  const sizes = totalBytes && `${bytes(doneBytes ?? 0)} of ${bytes(totalBytes)}`;
  return h("div.progress", h("span", dotted(label, sizes)), bar);
}
