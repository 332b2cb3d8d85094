// What is the hit ratio, by backend, predicted against reported?

import { ask } from "./api.js";
import { card, empty, fill, h, meter, note, offer, table, tile } from "./dom.js";
import { MAX_LINES, countsOf, plot } from "./plot.js";
import { NONE, backendName, count, duration, figure, percent, ratio } from "./words.js";

export const cache = { label: "Cache", question: "What is the hit ratio?", windowed: true, open };

const FLAGS = "start vLLM with --enable-prompt-tokens-details, and SGLang with --enable-cache-report.";
const NOTHING = ["No cached tokens were reported in this window", `Send requests, or choose a longer window. If there were some, ${FLAGS}`];
const RATIO = { format: percent, top: 1, nothing: NOTHING };

const reported = (counts) => ratio(counts?.hits, counts?.queries);
const predicted = (counts) => ratio(counts?.predicted, counts?.queries);
const prompt = (counts) => counts.queries + counts.unreported;

function open(page, { leaving, refresh }) {
  const [tiles, below] = [h("div.tiles"), h("div.stack")];
  const [against, each] = [hitPlot(leaving), plot("Reported, by backend", { ...RATIO, leaving })];
  const choice = h("select", { "aria-label": "Backend", onchange: refresh });
  against.node.append(choice);
  page.append(tiles, h("div.pair", against.node, each.node), below);
  return async (replica, seconds) => {
    const history = await ask("console/history", { query: { seconds }, signal: leaving });
    const { all, backends, from, to, more_backends } = history.window.whole;
    const name = (backend) => backendName(backend, replica);
    fill(tiles,
      hitTile(all),
      tile("Prompt tokens", figure(prompt(all)), `in the last ${duration(to - from)}`),
      tile("Not reported", percent(ratio(all.unreported, prompt(all))), "neither hits nor misses", { tone: all.unreported ? "warn" : "" }),
      tile("Engines' own ratio", percent(ratio(all.engine_hits, all.engine_queries)), "of all their traffic"));

    offer(choice, [["", "All backends"], ...backends.map(([backend]) => [JSON.stringify(backend), name(backend)])]);
    const chosen = choice.value && JSON.parse(choice.value);
    against.draw(history, (point) => (chosen ? countsOf(point, chosen) : point.all));
    const busiest = backends.toSorted(([, a], [, b]) => b.queries - a.queries).slice(0, MAX_LINES);
    const lines = backends.filter((backend) => busiest.includes(backend));
    each.draw(history, lines.map(([backend]) => ({ label: name(backend), of: (point) => reported(countsOf(point, backend)) })));

    const columns = ["backend", "reported", "predicted", "difference", "cached tokens", "of", "not reported", "engine's own"];
    fill(below,
      all.unreported > 0 && note("warn", `Some replies do not say what was cached, so they are in no ratio: ${FLAGS}`),
      card("By backend",
        backends.length
          ? table("Hit ratio by backend", columns, backends.map(([backend, counts]) => [name(backend), ...cells(counts)]))
          : empty("No backend", "The overview's findings say why."),
        h("p.quiet",
          "Each ratio is the window's cached tokens over its prompt tokens. The mark on a bar is what the gateway predicted.",
          backends.length > MAX_LINES && ` The plot has the ${MAX_LINES} busiest backends.`,
          more_backends && " There are more backends than the history keeps apart; the totals have them all.")));
  };
}

function cells(counts) {
  const points = 100 * (reported(counts) - predicted(counts));
  return [
    hitMeter(counts),
    percent(predicted(counts)),
    h("span.nowrap", counts.queries ? `${points > 0 ? "+" : ""}${points.toFixed(1)} pt` : NONE),
    count(counts.hits),
    count(counts.queries),
    count(counts.unreported),
    percent(ratio(counts.engine_hits, counts.engine_queries)),
  ];
}

export const hitMeter = (counts) => (counts?.queries ? meter(reported(counts), percent(reported(counts)), predicted(counts)) : NONE);

export function hitTile(counts, href) {
  const detail = counts.queries ? `predicted ${percent(predicted(counts))}` : "no tokens reported";
  return tile("Hit ratio", percent(reported(counts)), detail, { href });
}

export function hitPlot(leaving) {
  const { node, draw } = plot("Hit ratio, reported and predicted", { ...RATIO, leaving });
  const lines = (counts) => [
    { label: "reported", of: (point) => reported(counts(point)) },
    { label: "predicted", dashed: true, of: (point) => predicted(counts(point)) },
  ];
  return { node, draw: (history, counts) => draw(history, lines(counts)) };
}
