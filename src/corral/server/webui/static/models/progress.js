// The progress of a pull or a load.

import { h } from "../dom.js";
import { bytes, joinWithDots } from "../format.js";

/** Creates a progress bar, which is indeterminate if there is no total. */
export function progressView(action, doneBytes, totalBytes) {
  const label = action[0].toUpperCase() + action.slice(1);
  const bar = h("progress", {
    ariaLabel: label,
    ...(totalBytes && { max: totalBytes, value: doneBytes ?? 0 }),
  });
  const sizes = totalBytes && `${bytes(doneBytes ?? 0)} of ${bytes(totalBytes)}`;
  return h("div.progress", h("span", joinWithDots(label, sizes)), bar);
}
