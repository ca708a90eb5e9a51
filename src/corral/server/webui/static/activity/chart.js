// A live chart of the last few minutes.

import { fill, h } from "../dom.js";
import { compact } from "../format.js";
import { legend } from "../stacked-bar.js";
import { svg } from "../icons.js";

const SECONDS = 300;
const HEIGHT = 100;

/**
 * Creates an area chart. Each of `series` has a `label`, a `color` and a function `of` a sample. They stack upwards.
 * A chart that `countsTokens` ends before a step that is still running, since its tokens are not known yet.
 */
export function chart({ title, series, ceiling = () => 0, countsTokens = false }) {
  const element = h("figure.card.chart");

  function draw({ samples, now, uncounted_from }) {
    const seconds = everySecond(samples, now, (countsTokens && uncounted_from) || Infinity);
    const layers = series.map(({ of }) => seconds.map((sample) => (sample ? of(sample) : 0)));
    const tops = layers.map((_, level) =>
      seconds.map((_, at) => sum(layers.slice(0, level + 1).map((layer) => layer[at]))),
    );
    // If the step that is running is the first, the seconds before it say nothing of its speed.
    const isUnknown = seconds.length < SECONDS && !tops.at(-1).at(-1);
    const highest = Math.max(...tops.at(-1), 0);
    const most = Math.max(...samples.map(ceiling), 0) || roundUp(highest);
    const areas = tops.map((values, level) => area(values, most, series[level].color)).reverse();
    const label = `${title}: at most ${compact(highest)} in the last five minutes`;
    const frame = {
      viewBox: `0 0 ${SECONDS - 1} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": label,
    };
    const latest = series.map(({ label, color }, level) => ({
      color,
      label: isUnknown ? "measuring…" : `${compact(layers[level].at(-1))} ${label}`,
    }));
    fill(
      element,
      h("figcaption", h("h2", title), legend(latest)),
      h("div.plot", h("small", compact(most)), svg("svg", frame, ...areas)),
      h("div.axis", h("small", "5 min ago"), h("small", "now")),
    );
  }

  return { element, draw };
}

/** Returns one sample for each second before `end`. The latest second may not be sampled yet, and is left out. */
function everySecond(samples, now, end) {
  const bySecond = new Map(samples.map((sample) => [sample.at, sample]));
  const first = Math.floor(now) - SECONDS;
  return Array.from({ length: Math.min(SECONDS, end - first) }, (_, index) => bySecond.get(first + index));
}

function area(values, most, color) {
  const points = values.map((value, at) => `${at},${(HEIGHT * (1 - value / most)).toFixed(1)}`).join(" ");
  const body = svg("polygon", { points: `0,${HEIGHT} ${points} ${values.length - 1},${HEIGHT}` });
  return svg("g", { class: color }, body, svg("polyline", { points }));
}

/** Rounds up to 2, 5 or 10 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [2, 5, 10].find((factor) => power * factor >= value);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
