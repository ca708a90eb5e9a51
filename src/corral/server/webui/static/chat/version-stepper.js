// The buttons that step through the versions of a message or of a story's step.

import { h, iconButton } from "../dom.js";

/** Creates the stepper. `choose` gets the version to show, and `draw` all the versions and the one that is shown. */
export function versionStepper(choose) {
  const [previous, next] = [iconButton("previous", "Earlier version"), iconButton("next", "Later version")];
  const position = h("output");
  const element = h("div.versions", { role: "group", ariaLabel: "Versions" }, previous, position, next);

  function draw(versions, shown) {
    const index = versions.findIndex(({ id }) => id === shown?.id);
    element.hidden = versions.length < 2;
    position.value = `${index + 1}/${versions.length}`;
    for (const [button, version] of [
      [previous, versions[index - 1]],
      [next, versions[index + 1]],
    ]) {
      button.ariaDisabled = !version; // A button that is really disabled loses the focus.
      button.onclick = () => version && choose(version);
    }
  }

  return { element, draw };
}
