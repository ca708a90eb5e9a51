// Numbers as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const count = formatter({ maximumFractionDigits: 0 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = formatter({ style: "percent" });
const threeDigits = formatter({ maximumSignificantDigits: 3 });

export function bytes(size) {
  const [unit, factor] = size >= 999.5e6 ? ["GB", 1e9] : size >= 999.5e3 ? ["MB", 1e6] : ["kB", 1e3];
  return `${threeDigits(size / factor)}\u00a0${unit}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${count(seconds * 1000)}\u00a0ms`;
  return seconds < 120 ? `${threeDigits(seconds)}\u00a0s` : `${count(seconds / 60)}\u00a0min`;
}

export function pluralize(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** Joins the parts with middle dots, and leaves out those that are falsy. */
export function joinWithDots(...parts) {
  return parts.filter(Boolean).join(" · ");
}
