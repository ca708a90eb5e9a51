// The Models page: the available models, their state, and a form to find and pull more.

import { json } from "../api.js";
import { catalog, refreshCatalog } from "../catalog.js";
import { emptyState, fill, h, problem, withCode } from "../dom.js";
import { polling } from "../polling.js";
import { downloadList } from "./downloads.js";
import { finder } from "./finder.js";
import { modelRow } from "./model-row.js";

// Listing the models reads every models folder, so it is done less often than asking for their states.
const LISTING_MILLISECONDS = 3000;

export function modelsPage() {
  const notice = h("div");
  const list = h("ul.card.rows", { ariaLabel: "Models" });
  const downloads = downloadList(refresh);
  const element = h(
    "section.sheet.models",
    { hidden: true },
    h("div", h("h1", "Models"), notice, list, finder(pull, downloads.element)),
  );
  const watch = polling(element, update);
  let statuses = [];
  let rows, listedAt, finished;

  /** Asks the server for everything, at once. */
  function refresh() {
    listedAt = -Infinity;
    watch();
  }

  async function pull(model) {
    await json("corral/pull", { body: { model } });
    watch();
  }

  async function update() {
    try {
      const quiet = { quiet: true };
      const [{ models }, { pulls }] = await Promise.all([
        json("corral/models", quiet),
        json("corral/pulls", quiet),
      ]);
      const before = finished;
      finished = pulls.flatMap(({ model, state }) => (state === "done" ? model : [])).join();
      if (finished !== before || performance.now() - listedAt > LISTING_MILLISECONDS) {
        await refreshCatalog(quiet);
        listedAt = performance.now();
      }
      statuses = models;
      drawStates();
      downloads.draw(pulls);
      fill(notice);
    } catch ({ message }) {
      if (notice.textContent !== message.replaceAll("`", "")) fill(notice, problem(message));
    }
  }

  function drawList() {
    rows = new Map(catalog.models.map((model) => [model.name, modelRow(model, refresh)]));
    const advice = h("p", withCode("Find one below, or start Corral with `--models-dir`."));
    fill(
      list,
      rows.size ? [...rows.values()].map((row) => row.element) : h("li", emptyState("No models yet", advice)),
    );
    drawStates();
  }

  function drawStates() {
    // During a reload a model has two workers, of which the newer comes last.
    const statusOf = (name) =>
      statuses.findLast((status) => [status.name, ...status.other_names].includes(name));
    for (const [name, row] of rows) row.draw(statusOf(name));
  }

  catalog.addEventListener("change", drawList);
  drawList();
  return { element, enter: refresh };
}
