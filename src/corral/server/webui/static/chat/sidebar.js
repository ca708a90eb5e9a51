// The list of conversations, with its search.

import { button, fill, h, iconButton } from "../dom.js";
import { askToDelete, askToRename, exportAll } from "./dialogs.js";
import { changedAt, excerptWith, titleOf } from "./store/summary.js";

/** Creates the sidebar. `onDeleting` gets a conversation just before this tab deletes it. */
export function sidebarView(library, { start, open, importFile, onDeleting }) {
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search",
    oninput: () => draw(current),
  });
  const list = h("ul");
  const picker = h("input", {
    type: "file",
    accept: ".json,application/json",
    ariaLabel: "File to import",
    hidden: true,
  });
  const exportButton = button("Export all", () => exportAll(library));
  const element = h(
    "aside.sidebar",
    { ariaLabel: "Conversations" },
    h(
      "div.actions",
      button("New chat", () => start("chat")),
      button("New story", () => start("story")),
    ),
    search,
    list,
    h(
      "div.actions.quiet",
      button("Import", () => picker.click()),
      exportButton,
      picker,
    ),
  );
  let current, shown;

  picker.onchange = () => {
    importFile(picker.files[0]);
    picker.value = "";
  };

  function entry({ id, title, excerpt }) {
    const conversation = library.withId(id);
    const label = h("div", h("span", title), conversation.kind === "story" && h("small", "Story"));
    const properties = { onclick: () => open(conversation), ariaCurrent: conversation === current || null };
    return h(
      "li",
      h("button", properties, label, excerpt && h("span.faint", excerpt)),
      iconButton("edit", `Rename ${title}`, () => askToRename(conversation)),
      iconButton("trash", `Delete ${title}`, () => askToDelete(conversation, onDeleting)),
    );
  }

  /** Draws the list, unless it would look the same: a click on a button that is replaced meanwhile is lost. */
  function draw(open) {
    const query = search.value.trim();
    const newestFirst = library.conversations.sort((one, other) => changedAt(other) - changedAt(one));
    const rows = newestFirst
      .map((one) => ({ id: one.id, title: titleOf(one), excerpt: query && excerptWith(one, query) }))
      .filter(({ excerpt }) => excerpt !== undefined);
    const look = JSON.stringify([rows, open.id, Boolean(query)]);
    exportButton.disabled = !newestFirst.length;
    if (look === shown) return;
    [current, shown] = [open, look];
    fill(
      list,
      rows.length ? rows.map(entry) : h("li.faint", query ? "Nothing matches." : "No conversations yet."),
    );
  }

  return { element, draw };
}
