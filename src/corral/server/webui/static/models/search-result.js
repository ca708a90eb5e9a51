// One repository that a search has found, with a choice among its quants.

import { button, h, ignoreDoubleClick } from "../dom.js";
import { bytes, compact, count, joinWithDots } from "../format.js";

const FITS = {
  gpu: "fits on the GPU",
  "partly gpu": "fits partly on the GPU",
  cpu: "fits in RAM",
  "too large": "too large for this machine",
};

export function searchResult(result, pull) {
  const { repository, quants, best } = result;
  const choices = quants.map(({ label, size_bytes, fit }) =>
    h(
      "option",
      { value: label, selected: label === best?.label },
      joinWithDots(label, bytes(size_bytes), FITS[fit]),
    ),
  );
  const quant = h("select", { ariaLabel: "Quant" }, choices);
  return h(
    "li",
    { ariaLabel: repository },
    h("div.about", h("h3", repository), h("p.faint", description(result))),
    h("div.line", quant, ignoreDoubleClick(button("Pull", () => pull(`${repository}:${quant.value}`)))),
  );
}

function description({ parameters, trained_context, abilities, downloads, gated }) {
  return joinWithDots(
    parameters && `${compact(parameters)} parameters`,
    trained_context && `trained for ${count(trained_context)} tokens`,
    ...abilities,
    `${compact(downloads)} downloads`,
    gated && "gated",
  );
}
