// What this tab remembers through a reload, and shares with no other.

import { newId } from "./conversation.js";

const NAME = "corral.2.tab";

/** The tab's `id`, and the conversation that it has `open`. */
export const tab = { id: newId(), ...take() };

// A duplicated tab gets a copy of sessionStorage. So the state is there only between one page and the next.
addEventListener("pageshow", take);
addEventListener("pagehide", () => unlessRefused(() => sessionStorage.setItem(NAME, JSON.stringify(tab))));

function take() {
  return unlessRefused(() => {
    const stored = sessionStorage.getItem(NAME);
    sessionStorage.removeItem(NAME);
    return JSON.parse(stored);
  });
}

function unlessRefused(useStorage) {
  try {
    return useStorage();
  } catch {
    return undefined;
  }
}
