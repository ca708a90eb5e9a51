// The list of conversations.

import { button, fill, h, iconButton, openDialog } from "../dom.js";
import { titleOf } from "./storage.js";

export function sidebarView({ start, open, remove }) {
  const list = h("ul");
  const actions = h(
    "div.actions",
    button("New chat", () => start("chat")),
    button("New story", () => start("story")),
  );
  const element = h("aside.sidebar", { ariaLabel: "Conversations" }, actions, list);

  function entry(conversation, isCurrent) {
    const title = titleOf(conversation);
    const label = [h("span", title), conversation.kind === "story" && h("small", "Story")];
    const opener = h("button", { onclick: () => open(conversation), ariaCurrent: isCurrent || null }, label);
    return h(
      "li",
      opener,
      iconButton("trash", `Delete ${title}`, () => confirmRemoval(conversation)),
    );
  }

  function confirmRemoval(conversation) {
    const submit = () => {
      dialog.close();
      remove(conversation);
    };
    const buttons = h(
      "footer",
      button("Cancel", () => dialog.close()),
      h("button.primary", "Delete"),
    );
    const dialog = openDialog(
      `Delete this ${conversation.kind}?`,
      submit,
      h("p.faint", titleOf(conversation)),
      buttons,
    );
  }

  function draw(conversations, current) {
    const newestFirst = [...conversations].sort((one, other) => other.changed - one.changed);
    const entries = newestFirst.map((conversation) => entry(conversation, conversation === current));
    fill(list, entries.length ? entries : h("li.faint", "No conversations yet."));
  }

  return { element, draw };
}
