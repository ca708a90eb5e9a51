// Preferences in localStorage. If the browser refuses to store them, they last until the tab is closed.

const PREFIX = "corral.1.";
const unsaved = new Map();

export function getPreference(name, otherwise) {
  try {
    return unsaved.get(name) ?? JSON.parse(localStorage.getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function setPreference(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
  }
}
