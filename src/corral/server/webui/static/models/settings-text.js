// A model's settings, as a line of text.

export function listSettings(settings) {
  const text = (value) => (value === true ? "on" : value === false ? "off" : String(value));
  return Object.entries(settings)
    .map(([name, value]) => `${name} ${text(value)}`)
    .join(", ");
}
