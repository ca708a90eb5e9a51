// The Models page: the available models, their state, and a form to find and pull more.

import { json } from "../api.js";
import { catalog, modelNamed, refreshCatalog } from "../catalog.js";
import { emptyState, fill, h, problem, withCode } from "../dom.js";
import { polling } from "../polling.js";
import { downloadList } from "./downloads.js";
import { finder } from "./finder.js";
import { keyedRows } from "./keyed-rows.js";
import { modelRow } from "./model-row.js";

// Listing the models reads every models folder, so it is done less often than asking for their states.
const LISTING_MILLISECONDS = 3000;

const REMOVED = "It was removed, but holds its memory and answers requests until it is unloaded.";

export function modelsPage() {
  const notice = h("div");
  const list = h("ul.card.rows", { ariaLabel: "Models" });
  const removed = h("ul.card.rows", { ariaLabel: "Removed but still loaded" });
  const advice = h("p", withCode("Find one below, or start Corral with `--models-dir`."));
  const empty = h("div.card", emptyState("No models yet", advice));
  const downloads = downloadList(refresh);
  const element = h(
    "section.sheet.models",
    { hidden: true },
    h("div", h("h1", "Models"), notice, empty, list, removed, finder(pull, downloads.element)),
  );
  const watch = polling(element, update);
  const [drawListed, drawRemoved] = [list, removed].map((rows) =>
    keyedRows(rows, (model) => modelRow(model, refresh)),
  );
  let statuses = [];
  let listedAt, present;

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
      // A model that has just been pulled or loaded may be newer than the listing.
      const pulled = pulls.filter(({ state }) => state === "done").map(({ model }) => model);
      const names = [pulled, models.filter(({ facts }) => facts).map(({ name }) => name)].join(";");
      if (names !== present || performance.now() - listedAt > LISTING_MILLISECONDS) {
        await refreshCatalog(quiet);
        [present, listedAt] = [names, performance.now()];
      }
      statuses = models;
      draw();
      downloads.draw(pulls);
      fill(notice);
    } catch ({ message }) {
      if (notice.textContent !== message.replaceAll("`", "")) fill(notice, problem(message));
    }
  }

  function draw() {
    const namesOf = (status) => [status.name, ...status.other_names];
    // During a reload a model has two workers, of which the newer comes last.
    const withStatus = (model) => [
      model,
      statuses.findLast((status) => namesOf(status).includes(model.name)),
    ];
    const unlisted = statuses.filter((status) => status.facts && !namesOf(status).some(modelNamed));
    drawListed(catalog.models.toSorted((a, b) => a.name.localeCompare(b.name)).map(withStatus));
    drawRemoved(unlisted.map(({ name }) => withStatus({ name, problem: REMOVED })));
    empty.hidden = catalog.models.length > 0;
  }

  catalog.addEventListener("change", draw);
  draw();
  return { element, enter: refresh };
}
