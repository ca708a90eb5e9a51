// A bar of parts, and its legend. A part has a `label`, a `size` and a `tone`, which is a colour's class.

import { h } from "./dom.js";

/** What `whole` has beyond the parts stays empty. */
export function stack(parts, spell, whole = 0) {
  const shown = parts.filter(({ size }) => size > 0);
  const total = Math.max(
    whole,
    shown.reduce((sum, { size }) => sum + size, 0),
  );
  const pieces = shown.map(({ size, tone }) => {
    const piece = h(`i.${tone}`);
    piece.style.width = `${(100 * size) / total}%`;
    return piece;
  });
  const entries = shown.map(({ label, size, tone }) => ({ label: `${spell(size)} ${label}`, tone }));
  return h("div.stack", h("div.bar", pieces), legend(entries));
}

export function legend(entries) {
  return h(
    "ul.legend",
    entries.map(({ label, tone }) => h(`li.${tone}`, label)),
  );
}
