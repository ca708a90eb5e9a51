// Opens and closes the sidebar and the settings panel. On a narrow screen they are drawers over the conversation.

import { iconButton } from "../dom.js";

export function sidePanels(sidebar, panel) {
  const sidebarButton = iconButton("menu", "Conversations", () => toggle(sidebar));
  const panelButton = iconButton("sliders", "Settings", () => toggle(panel));
  const buttons = new Map([
    [sidebar, sidebarButton],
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

  /** Closes a drawer that covers the conversation. The sidebar's button is visible only on such a narrow screen. */
  function closeOverlay() {
    if (sidebarButton.checkVisibility()) show(null);
  }

  /** Closes the open panel and focuses its button. Returns whether a panel was open. */
  function dismiss() {
    const button = buttons.get(open);
    button?.focus();
    show(null);
    return Boolean(button);
  }

  show(null);
  return { sidebarButton, panelButton, closeOverlay, dismiss, showPanel: () => show(panel) };
}
