// Small values that this browser keeps. Where it refuses to, they last until the page is closed.

const PREFIX = "corral.1.";
const unsaved = new Map();

export function recall(name, otherwise) {
  try {
    return unsaved.get(name) ?? JSON.parse(localStorage.getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function remember(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
  }
}
