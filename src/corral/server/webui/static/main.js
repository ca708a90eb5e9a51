// Starts the page, and shows the section that the address names.

import { activitySection } from "./activity/page.js";
import { refreshCatalog } from "./catalog.js";
import { chatSection } from "./chat/page.js";
import { button, emptyState, fill, h, withCode } from "./dom.js";
import { keyButton } from "./api-key.js";
import { modelsSection } from "./models/page.js";
import { themeButton } from "./theme.js";

const main = document.querySelector("main");

async function start() {
  try {
    await refreshCatalog();
  } catch (error) {
    return explain(error);
  }
  const sections = { chat: await chatSection(), models: modelsSection(), activity: activitySection() };
  fill(
    main,
    Object.values(sections).map((section) => section.element),
  );
  addEventListener("hashchange", () => show(sections));
  show(sections);
}

function explain(error) {
  if (error.status === 503) {
    fill(main, emptyState("Corral is starting", h("p", "Its models are loading."), h("progress")));
    setTimeout(start, 1000);
  } else {
    const title = error.status === 401 ? "This server needs a key" : "Something went wrong";
    fill(main, emptyState(title, h("p", withCode(error.message)), button("Try again", start, "primary")));
  }
}

/** A section is an `element`, and an `enter` that is called whenever it comes into view. */
function show(sections) {
  const asked = location.hash.slice(1);
  const name = Object.hasOwn(sections, asked) ? asked : "chat";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  for (const [other, { element }] of Object.entries(sections)) element.hidden = other !== name;
  sections[name].enter();
}

fill(document.querySelector("#tools"), keyButton(), themeButton());
fill(main, h("div.empty", h("progress", { ariaLabel: "Loading" })));
start();
