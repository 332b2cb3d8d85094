// What is the hit ratio, by backend, predicted against reported?

import { callApi } from "./api.js";
import { card, empty, fill, h, meter, note, setOptions, table, tile } from "./dom.js";
import { MAX_LINES, countsOf, plot } from "./plot.js";
import { NONE, backendName, compactNumber, count, duration, percent, ratio } from "./format.js";

export const cache = { label: "Cache", question: "What is the hit ratio?", windowed: true, open };

const FLAGS_ADVICE = "start vLLM with --enable-prompt-tokens-details, and SGLang with --enable-cache-report.";
const NO_TOKENS = ["No cached tokens were counted in this window", `Send requests, or choose a longer window. If there were some, ${FLAGS_ADVICE}`];
const RATIO_PLOT = { format: percent, top: 1, nothing: NO_TOKENS };

const reported = (counts) => ratio(counts?.hits, counts?.queries);
const predicted = (counts) => ratio(counts?.predicted, counts?.queries);
const prompt = (counts) => counts.queries + counts.unreported;

function open(page, { viewSignal, refresh }) {
  const tiles = h("div.tiles");
  const below = h("div.stack");
  const predictionPlot = hitPlot(viewSignal);
  const backendPlot = plot("Reported, by backend", { ...RATIO_PLOT, viewSignal });
  const choice = h("select", { "aria-label": "Backend", onchange: refresh });
  predictionPlot.node.append(choice);
  page.append(tiles, h("div.pair", predictionPlot.node, backendPlot.node), below);
  return async (replica, seconds) => {
    const history = await callApi("console/history", { query: { seconds }, signal: viewSignal });
    const { all, backends, from, to, more_backends } = history.window.whole;
    const name = (backend) => backendName(backend, replica);
    fill(tiles,
      hitTile(all),
      tile("Prompt tokens", compactNumber(prompt(all)), `in the last ${duration(to - from)}`),
      tile("Not reported", percent(ratio(all.unreported, prompt(all))), "neither hits nor misses", { tone: all.unreported ? "warn" : "" }),
      tile("Engines' own ratio", percent(ratio(all.engine_hits, all.engine_queries)), all.engine_queries ? "of all their traffic" : "nothing counted yet"));

    setOptions(choice, [["", "All backends"], ...backends.map(([backend]) => [JSON.stringify(backend), name(backend)])]);
    const chosen = choice.value && JSON.parse(choice.value);
    predictionPlot.draw(history, (point) => (chosen ? countsOf(point, chosen) : point.all));
    const busiest = backends.toSorted(([, a], [, b]) => b.queries - a.queries).slice(0, MAX_LINES);
    const lines = backends.filter((backend) => busiest.includes(backend));
    backendPlot.draw(history, lines.map(([backend]) => ({ label: name(backend), of: (point) => reported(countsOf(point, backend)) })));

    const columns = ["backend", "reported", "predicted", "difference", "cached tokens", "of", "not reported", "engine's own"];
    fill(below,
      all.unreported > 0 && note("warn", `Some replies do not say what was cached, so they are in no ratio: ${FLAGS_ADVICE}`),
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

export function hitPlot(viewSignal) {
  const { node, draw } = plot("Hit ratio, reported and predicted", { ...RATIO_PLOT, viewSignal });
  const lines = (counts) => [
    { label: "reported", of: (point) => reported(counts(point)) },
    { label: "predicted", dashed: true, of: (point) => predicted(counts(point)) },
  ];
  return { node, draw: (history, counts) => draw(history, lines(counts)) };
}
