// Entries that the database does not have yet, in localStorage. Only that can be written while a page closes.

const PREFIX = "corral.2.unsaved.";

const nameOf = ({ conversation, key }) => `${PREFIX}${conversation}/${key}`;

/** Adds an entry, and returns whether the browser took it. */
export function addToJournal(entry) {
  try {
    localStorage.setItem(nameOf(entry), JSON.stringify(entry));
    return true;
  } catch {
    return false;
  }
}

export function readJournal() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));
    return names.map((name) => JSON.parse(localStorage.getItem(name))).filter(Boolean);
  } catch {
    return [];
  }
}

/** Removes an entry that the database now has, unless a later one has taken its place. */
export function removeFromJournal(entry) {
  try {
    if (JSON.parse(localStorage.getItem(nameOf(entry)))?.at <= entry.at)
      localStorage.removeItem(nameOf(entry));
  } catch {
    // A browser that refuses localStorage has no journal.
  }
}
