// Light or dark: the system's, unless the user chose the other.

import { iconButton } from "./dom.js";
import { recall, remember } from "./preferences.js";

export function themeButton() {
  const root = document.documentElement;
  root.style.colorScheme = recall("theme", "");
  return iconButton("theme", "Switch between light and dark", () => {
    const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    root.style.colorScheme = root.style.colorScheme === other ? "" : other;
    remember("theme", root.style.colorScheme);
  });
}
