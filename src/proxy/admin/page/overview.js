// The first look: findings, then whether traffic is served and cached.

import { ask } from "./api.js";
import { hitPlot, hitTile } from "./cache.js";
import { fill, h, tile } from "./dom.js";
import { findings, worstTone } from "./findings.js";
import { backendsCard, queueTile, ratePlot, rateTile, unserved } from "./load.js";
import { count } from "./words.js";

export const overview = { label: "Overview", question: "Is anything not as intended?", windowed: true, open };

function open(page, { leaving }) {
  const [tiles, standing, backends] = [h("div.tiles"), h("div.stack"), h("div.stack")];
  const [hits, rate] = [hitPlot(leaving), ratePlot(leaving)];
  page.append(tiles, standing, h("div.pair", hits.node, rate.node), backends);
  let trouble = false;
  return async (replica, seconds) => {
    // Findings show even if the history does not come.
    if (replica.findings.length) fill(standing, trouble, findings(replica));
    const history = await ask("console/history", { query: { seconds }, signal: leaving });
    const { whole } = history.window;
    trouble = unserved(whole);
    fill(standing, trouble, (!trouble || replica.findings.length > 0) && findings(replica));
    const [up, all] = [replica.backends.filter((backend) => backend.up && !backend.excluded).length, replica.backends.length];
    fill(tiles,
      tile("Findings", count(replica.findings.length), "standing now", { tone: worstTone(replica.findings) }),
      tile("Backends", `${up} of ${all}`, "take requests", { tone: up === all && all ? "" : "bad", href: "#load" }),
      hitTile(whole.all, "#cache"),
      rateTile(whole, "#load"),
      queueTile(replica, whole, "#load"));
    hits.draw(history, (point) => point.all);
    rate.draw(history);
    fill(backends, backendsCard(replica, whole));
  };
}
