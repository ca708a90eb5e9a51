// An earlier release kept a model's settings in the browser. They are offered until the user decides, and never deleted.

import { button, h } from "../dom.js";
import { getPreference, setPreference } from "../preferences.js";
import { listSettings } from "./settings-text.js";

/** Returns the offer, or nothing if there is none to make. `use` is given the settings if it is taken up. */
export function earlierSettingsOffer(name, use) {
  const settings = getPreference(`settings.${name}`, {});
  if (!Object.keys(settings).length || getPreference(`settings-decided.${name}`, false)) return null;

  let isTaken = false;
  const decide = () => setPreference(`settings-decided.${name}`, true);
  const take = () => {
    isTaken = true;
    use(settings);
    element.remove();
  };
  const ignore = () => {
    decide();
    element.remove();
  };
  const element = h(
    "div.warning.offer",
    h("p", `This browser remembers an earlier load with ${listSettings(settings)}.`),
    h("div.line", button("Fill them in", take), button("Ignore", ignore)),
  );
  // Settings that are only in the form would be lost with it, so they count as taken once they have loaded.
  return { element, onLoaded: () => isTaken && decide() };
}
