// The dialog that asks before files are deleted.

import { button, fill, h, ignoreDoubleClick, openDialog, problem } from "../dom.js";

/** Runs `remove` if the user agrees. The dialog stays open to show a refusal. */
export function confirmDeletion(name, consequence, remove) {
  const notice = h("div");
  const cancel = button("Cancel", () => dialog.close());
  const confirm = ignoreDoubleClick(h("button.primary", "Remove"));
  const dialog = openDialog(
    `Remove ${name}?`,
    submit,
    h("p", consequence),
    notice,
    h("footer", cancel, confirm),
  );
  dialog.classList.add("removal");
  cancel.focus();

  async function submit() {
    confirm.disabled = true;
    try {
      await remove();
      dialog.close();
    } catch (error) {
      fill(notice, problem(error.message));
    }
    confirm.disabled = false;
  }
}
