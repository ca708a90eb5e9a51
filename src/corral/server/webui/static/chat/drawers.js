// Opens and closes what lies on either side of a conversation. On a narrow screen they cover it.

import { iconButton } from "../dom.js";

export function drawers(shelf, panel) {
  const shelfButton = iconButton("menu", "Conversations", () => toggle(shelf));
  const panelButton = iconButton("sliders", "Settings", () => toggle(panel));
  const buttons = new Map([
    [shelf, shelfButton],
    [panel, panelButton],
  ]);
  let open;

  function toggle(drawer) {
    show(drawer === open ? null : drawer);
  }

  function show(drawer) {
    open = drawer;
    for (const [one, button] of buttons) {
      one.classList.toggle("open", one === open);
      button.ariaExpanded = one === open;
    }
  }

  /** Only a narrow screen has the shelf's button. */
  function uncover() {
    if (shelfButton.checkVisibility()) show(null);
  }

  /** Gives the focus back to its button, and tells whether one was open. */
  function dismiss() {
    const button = buttons.get(open);
    button?.focus();
    show(null);
    return Boolean(button);
  }

  show(null);
  return { shelfButton, panelButton, uncover, dismiss };
}
