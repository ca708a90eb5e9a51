// The entry point. It starts the app and shows the page that the URL's hash names.

import { activityPage } from "./activity/page.js";
import { refreshCatalog } from "./catalog.js";
import { chatPage } from "./chat/page.js";
import { button, emptyState, fill, h, iconButton, withCode } from "./dom.js";
import { keyButton } from "./api-key.js";
import { modelsPage } from "./models/page.js";
import { getPreference, setPreference } from "./preferences.js";

const main = document.querySelector("main");

async function start() {
  try {
    await refreshCatalog();
  } catch (error) {
    return showStartupError(error);
  }
  const pages = { chat: await chatPage(), models: modelsPage(), activity: activityPage() };
  fill(
    main,
    Object.values(pages).map((section) => section.element),
  );
  addEventListener("hashchange", () => show(pages));
  show(pages);
}

function showStartupError(error) {
  if (error.status === 503) {
    fill(main, emptyState("Corral is starting", h("p", "Its models are loading."), h("progress")));
    setTimeout(start, 1000);
  } else {
    const title = error.status === 401 ? "This server needs a key" : "Something went wrong";
    fill(main, emptyState(title, h("p", withCode(error.message)), button("Try again", start, "primary")));
  }
}

/** Shows the current page. A page has an `element`, and an `enter` function that runs whenever it comes into view. */
function show(pages) {
  const asked = location.hash.slice(1);
  const name = Object.hasOwn(pages, asked) ? asked : "chat";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  for (const [other, { element }] of Object.entries(pages)) element.hidden = other !== name;
  pages[name].enter();
}

/** Applies the stored theme, and returns a button that toggles between the system's theme and its opposite. */
function themeButton() {
  const root = document.documentElement;
  root.style.colorScheme = getPreference("theme", "");
  return iconButton("theme", "Switch between light and dark", () => {
    const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    root.style.colorScheme = root.style.colorScheme === other ? "" : other;
    setPreference("theme", root.style.colorScheme);
  });
}

fill(document.querySelector("#tools"), keyButton(), themeButton());
fill(main, h("div.empty", h("progress", { ariaLabel: "Loading" })));
start();
