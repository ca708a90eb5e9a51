// Polling, which keeps a page up to date.

/** Returns a function that runs `work` at once, and then every second for as long as `element` is shown. */
export function polling(element, work) {
  let latest;
  return async function run() {
    const self = (latest = Symbol());
    while (self === latest && !element.hidden) {
      if (!document.hidden) await work();
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  };
}
