// The opening view: findings, then whether traffic is served and cached.

import { callApi } from "./api.js";
import { hitPlot, hitTile } from "./cache.js";
import { fill, h, tile } from "./dom.js";
import { findings, worstTone } from "./findings.js";
import { backendsCard, queueTile, ratePlot, rateTile, unservedNote } from "./load.js";
import { count } from "./format.js";

export const overview = { label: "Overview", question: "Is anything not as intended?", windowed: true, open };

function open(page, { viewSignal }) {
  const tiles = h("div.tiles");
  const findingsArea = h("div.stack");
  const backends = h("div.stack");
  const hits = hitPlot(viewSignal);
  const rate = ratePlot(viewSignal);
  page.append(tiles, findingsArea, h("div.pair", hits.node, rate.node), backends);
  let warning = false;
  return async (replica, seconds) => {
    // Findings show even if the history does not come.
    if (replica.findings.length) fill(findingsArea, warning, findings(replica));
    const history = await callApi("console/history", { query: { seconds }, signal: viewSignal });
    const { whole } = history.window;
    warning = unservedNote(whole);
    fill(findingsArea, warning, (!warning || replica.findings.length > 0) && findings(replica));
    const members = replica.backends.filter((backend) => !backend.removed);
    const inService = members.filter((backend) => backend.up && !backend.excluded && !backend.failing);
    const up = inService.filter((backend) => !backend.paused && !backend.draining).length;
    const all = members.length;
    fill(tiles,
      tile("Findings", count(replica.findings.length), "standing now", { tone: worstTone(replica.findings) }),
      tile("Backends", `${up} of ${all}`, "take requests", { tone: inService.length < all || !all ? "bad" : up < all ? "warn" : "", href: "#load" }),
      hitTile(whole.all, "#cache"),
      rateTile(whole, "#load"),
      queueTile(replica, whole, "#load"));
    hits.draw(history, (point) => point.all);
    rate.draw(history);
    fill(backends, backendsCard(replica, whole));
  };
}
