// The Activity page: live charts and the recent requests.

import { json } from "../api.js";
import { emptyState, fill, h, problem } from "../dom.js";
import { polling } from "../polling.js";
import { chart } from "./chart.js";
import { requestRow } from "./request-row.js";

const CHARTS = [
  {
    title: "Reply speed",
    countsTokens: true,
    series: [{ label: "tokens/s", color: "blue", of: (sample) => sample.reply_tokens_per_second }],
  },
  {
    title: "Prompt speed",
    countsTokens: true,
    series: [{ label: "tokens/s", color: "orange", of: (sample) => sample.prompt_tokens_per_second }],
  },
  {
    title: "Queue",
    series: [
      { label: "running", color: "blue", of: (sample) => sample.running },
      { label: "waiting", color: "purple", of: (sample) => sample.waiting },
    ],
  },
  {
    title: "KV cache",
    ceiling: (sample) => sample.pool_tokens,
    series: [
      { label: "in use", color: "blue", of: (sample) => sample.pool_active_tokens },
      { label: "cached", color: "green", of: (sample) => sample.pool_cached_tokens },
    ],
  },
];

export function activityPage() {
  const notice = h("div");
  const charts = CHARTS.map(chart);
  const list = h("ul.card.rows", { ariaLabel: "Recent requests" });
  const grid = h(
    "div.charts",
    charts.map((one) => one.element),
  );
  const element = h(
    "section.sheet.activity",
    h("div", h("h1", "Activity"), notice, grid, h("h2", "Recent requests"), list),
  );
  let drawn;

  async function refresh() {
    try {
      const activity = await json("corral/activity", { quiet: true });
      for (const one of charts) one.draw(activity);
      drawRequests(activity.requests);
      fill(notice);
    } catch ({ message }) {
      if (notice.textContent !== message) fill(notice, problem(message));
    }
  }

  /** Redraws the requests only when they change, so that their text can be selected. */
  function drawRequests(requests) {
    const shown = JSON.stringify(requests);
    if (shown === drawn) return;
    drawn = shown;
    const advice = h("p", "Each one will show where its tokens came from and where its time went.");
    fill(list, requests.length ? requests.map(requestRow) : h("li", emptyState("No requests yet", advice)));
  }

  for (const one of charts) one.draw({ samples: [], now: 0 });
  return { element, enter: polling(element, refresh) };
}
