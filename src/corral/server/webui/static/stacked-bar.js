// A stacked bar and its legend. Each part has a `label`, a `size` and a `color`, which is a CSS class.

import { h } from "./dom.js";

/** Creates the bar. If `whole` exceeds the sum of the parts, the rest of the bar stays empty. */
export function stackedBar(parts, formatSize, whole = 0) {
  const shown = parts.filter(({ size }) => size > 0);
  const total = Math.max(
    whole,
    shown.reduce((sum, { size }) => sum + size, 0),
  );
  const pieces = shown.map(({ size, color }) => {
    const piece = h(`i.${color}`);
    piece.style.width = `${(100 * size) / total}%`;
    return piece;
  });
  const entries = shown.map(({ label, size, color }) => ({ label: `${formatSize(size)} ${label}`, color }));
  return h("div.stacked-bar", h("div.bar", pieces), legend(entries));
}

export function legend(entries) {
  return h(
    "ul.legend",
    entries.map(({ label, color }) => h(`li.${color}`, label)),
  );
}
