// The Models page: the available models, their state, and a form to pull more.

import { json } from "../api.js";
import { catalog, refreshCatalog } from "../catalog.js";
import { emptyState, fill, h, problem, withCode } from "../dom.js";
import { polling } from "../polling.js";
import { pullForm } from "./pull-form.js";
import { modelRow } from "./model-row.js";

export function modelsPage() {
  const notice = h("div");
  const list = h("ul.card.rows", { ariaLabel: "Models" });
  const element = h(
    "section.sheet.models",
    { hidden: true },
    h("div", h("h1", "Models"), notice, list, pullForm()),
  );
  const watch = polling(element, drawStates);
  let rows, drawn;

  function drawList() {
    const listing = JSON.stringify(catalog.models);
    if (listing === drawn) return;
    drawn = listing;
    rows = new Map(catalog.models.map((model) => [model.name, modelRow(model, watch)]));
    const advice = h("p", withCode("Pull one below, or start Corral with `--models-dir`."));
    fill(
      list,
      rows.size ? [...rows.values()].map((row) => row.element) : h("li", emptyState("No models yet", advice)),
    );
    watch();
  }

  async function drawStates() {
    try {
      const { models } = await json("corral/models", { quiet: true });
      const statusOf = (name) => models.find((status) => [status.name, ...status.other_names].includes(name));
      for (const [name, row] of rows) row.draw(statusOf(name));
      fill(notice);
    } catch (error) {
      showError(error);
    }
  }

  function showError({ message }) {
    if (notice.textContent !== message) fill(notice, problem(message));
  }

  function enter() {
    refreshCatalog().catch(showError);
    watch();
  }

  catalog.addEventListener("change", drawList);
  drawList();
  return { element, enter };
}
