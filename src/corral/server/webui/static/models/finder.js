// The form that searches Hugging Face, or pulls a model that is named in full.

import { json, isAbortError } from "../api.js";
import { button, fill, h, ignoreDoubleClick, problem, withCode } from "../dom.js";
import { progressView } from "./progress.js";
import { searchResult } from "./search-result.js";

const ADVICE = "Search Hugging Face by a few words, or pull `owner/repo` or `owner/repo:quant`.";

/** `pull` starts a download, and `downloads` is the element that shows it. */
export function finder(pull, downloads) {
  const input = h("input", {
    required: true,
    pattern: ".*\\S.*",
    placeholder: "qwen3 8b",
    ariaLabel: "Model to pull",
    spellcheck: false,
    autocapitalize: "off",
  });
  const outcome = h("div.outcome");
  const searchButton = button("Search", () => input.reportValidity() && search());
  const element = h(
    "form.card.pull",
    { onsubmit },
    h("h2", "Find a model"),
    h("p.faint", withCode(ADVICE)),
    h("div.line", input, searchButton, ignoreDoubleClick(h("button.primary", "Pull"))),
    downloads,
    outcome,
  );
  let searching;

  /** Words that name no repository are searched for, as they are in the terminal. */
  function onsubmit(event) {
    event.preventDefault();
    if (input.value.includes("/")) startPull(input.value.trim());
    else search();
  }

  async function startPull(model) {
    outcome.querySelector(":scope > .problem")?.remove();
    try {
      await pull(model);
      downloads.scrollIntoView({ block: "nearest" });
    } catch (error) {
      outcome.prepend(problem(error.message));
    }
  }

  async function search() {
    const words = input.value.trim();
    searching?.abort();
    searching = new AbortController();
    fill(outcome, progressView("searching"));
    try {
      const query = new URLSearchParams({ words });
      const { results } = await json(`corral/search?${query}`, { signal: searching.signal });
      const rows = results.map((result) => searchResult(result, startPull));
      const nothing = `No GGUF repository has “${words}” in its name. Try fewer words.`;
      fill(
        outcome,
        rows.length ? h("ul.rows", { ariaLabel: "Search results" }, rows) : h("p.faint", nothing),
      );
    } catch (error) {
      if (!isAbortError(error)) fill(outcome, problem(error.message));
    }
  }

  return element;
}
