// The key that this browser sends, and the dialog that asks for one.

import { button, h, iconButton, openDialog, withCode } from "./dom.js";
import { getPreference, setPreference } from "./preferences.js";

let asking = null;

export const currentKey = () => getPreference("key", "");

/** Resolves to whether a key was entered. Requests that are refused together share one dialog. */
export function askForKey(reason) {
  asking ??= new Promise((resolve) => {
    const input = h("input", {
      type: "password",
      required: true,
      pattern: "[ -~]+",
      title: "A key has only English letters, digits and punctuation.",
      autocomplete: "off",
    });
    const keep = (key) => {
      setPreference("key", key);
      dialog.close(key && "entered");
    };
    const forget = () => {
      keep("");
      location.reload();
    };
    const dialog = openDialog(
      "Enter a key",
      () => keep(input.value.trim()),
      h("p.faint", withCode(reason)),
      h("label.field", h("span", "Key"), input),
      h(
        "footer",
        currentKey() && button("Forget the key", forget),
        button("Cancel", () => dialog.close()),
        h("button.primary", "Use this key"),
      ),
    );
    dialog.addEventListener("close", () => {
      asking = null;
      resolve(Boolean(dialog.returnValue));
    });
  });
  return asking;
}

export function keyButton() {
  return iconButton("key", "Key", async () => {
    if (await askForKey("It stays in this browser, and is sent only to this server.")) location.reload();
  });
}
