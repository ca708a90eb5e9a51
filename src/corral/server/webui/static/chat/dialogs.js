// The dialogs that rename, export and delete a conversation.

import { button, h, openDialog } from "../dom.js";
import { DELETED } from "./store/conversation.js";
import { asJson, asText } from "./store/exchange.js";
import { titleOf } from "./store/summary.js";

export function askToRename(conversation) {
  const name = h("input", {
    value: titleOf(conversation),
    placeholder: "Its first words",
    autocomplete: "off",
  });
  const rename = () => conversation.set({ title: name.value.trim() || null });
  ask(`Rename this ${conversation.kind}`, h("label.field", h("span", "Name"), name), "Rename", rename);
  name.select();
}

export function askToDelete(conversation, onDeleting) {
  ask(`Delete this ${conversation.kind}?`, h("p.faint", titleOf(conversation)), "Delete", () => {
    onDeleting(conversation);
    conversation.set({ [DELETED]: Date.now() });
  });
}

export function askToExport(conversation) {
  const [textFormat, extension] = conversation.kind === "chat" ? ["Markdown", "md"] : ["Plain text", "txt"];
  const choice = (input, name, advice) => h("label.choice", input, h("span", name, h("small.faint", advice)));
  const [text, json] = [true, false].map((checked) => h("input", { type: "radio", name: "format", checked }));
  const choices = [
    choice(text, textFormat, "What is shown now, to read or to share."),
    choice(json, "JSON", "Every version and the settings. It can be imported again."),
  ];
  const name = titleOf(conversation).replace(/\s+/g, " ").slice(0, 50);
  ask(`Export this ${conversation.kind}`, choices, "Export", () => {
    if (text.checked) download(`${name}.${extension}`, asText(conversation));
    else download(`${name}.json`, asJson([conversation]));
  });
}

export const exportAll = (library) => download("corral-conversations.json", asJson(library.conversations));

function ask(title, content, action, act) {
  const submit = () => {
    dialog.close();
    act();
  };
  const cancel = button("Cancel", () => dialog.close());
  const dialog = openDialog(title, submit, content, h("footer", cancel, h("button.primary", action)));
}

/** Saves a text as a file. The browser makes the name safe. */
function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
