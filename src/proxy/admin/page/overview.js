// The opening view: what is wrong, what is not known, and then whether traffic is served and cached.

import { callApi } from "./api.js";
import { hitPlot, hitTile } from "./cache.js";
import { fill, h, note, tile } from "./dom.js";
import { findings, worstTone } from "./findings.js";
import { backendsCard, queueTile, ratePlot, rateTile, unservedNote } from "./load.js";
import { backgroundJudge, experimentLink, verdictOf } from "./verdicts.js";
import { backendName, clock, count } from "./format.js";

export const overview = { label: "Overview", question: "Is anything not as intended?", windowed: true, open };

/** The verdicts that call for action, with what they say of an experiment. */
const FAULTS = { invalid: "is invalid", harm: "has a harmful arm" };
/** The verdicts that leave an experiment in doubt. */
const DOUBTS = {
  unproven: "The log does not yet show the validity of",
  "no data": "No request has been enrolled in the running phase of",
  "not judged": "There is no verdict yet on",
};
const MAX_NAMED = 8;

function open(page, { viewSignal }) {
  const tiles = h("div.tiles");
  const notes = h("div.stack");
  const backends = h("div.stack");
  const hits = hitPlot(viewSignal);
  const rate = ratePlot(viewSignal);
  page.append(tiles, notes, h("div.pair", hits.node, rate.node), backends);
  let replica, whole;
  const judge = backgroundJudge(viewSignal, drawNotes);

  // Findings show even if the history does not come. The all-clear waits for it.
  function drawNotes() {
    const faults = [whole && unservedNote(whole), ...replica.experiments.map(experimentFault)].filter(Boolean);
    const doubts = [...backendDoubts(replica), ...experimentDoubts(replica)];
    const isAllClear = whole && !faults.length && !doubts.length;
    fill(notes, faults, (replica.findings.length > 0 || isAllClear) && findings(replica),
      doubts.length > 0 && note("plain", h("h2", "What the gateway cannot vouch for"), doubts));
  }

  return async (latest, seconds) => {
    replica = latest;
    drawNotes();
    judge.start(replica.experiments);
    const history = await callApi("console/history", { query: { seconds }, signal: viewSignal });
    whole = history.window.whole;
    drawNotes();
    const members = replica.backends.filter((backend) => !backend.removed);
    const inService = members.filter((backend) => backend.up && !backend.excluded && !backend.failing);
    const up = inService.filter((backend) => !backend.paused && !backend.draining).length;
    const all = members.length;
    fill(tiles,
      tile("Findings", count(replica.findings.length), "active now", { tone: worstTone(replica.findings) }),
      tile("Backends", `${up} of ${all}`, "take requests", { tone: inService.length < all || !all ? "bad" : up < all ? "warn" : "", href: "#load" }),
      hitTile(whole.all, "#cache"),
      rateTile(whole, "#load"),
      queueTile(replica, whole, "#load"));
    hits.draw(history, (point) => point.all);
    rate.draw(history);
    fill(backends, backendsCard(replica, whole));
  };
}

function experimentFault(experiment) {
  const { tone, verdict, grounds, at } = verdictOf(experiment) ?? {};
  return tone in FAULTS && note("bad",
    h("div.row", h("h2", `The experiment ${experiment.name} ${FAULTS[tone]}`), h("span.quiet", `judged at ${clock(at)}`)),
    h("p", tone === "invalid" ? grounds[0] : verdict, " ", experimentLink(experiment.name, "See its report"), "."));
}

function experimentDoubts({ experiments }) {
  const byTone = Map.groupBy(experiments, (experiment) => verdictOf(experiment)?.tone ?? "not judged");
  return Object.entries(DOUBTS).filter(([tone]) => byTone.has(tone)).map(([tone, doubt]) => {
    const links = byTone.get(tone).map(({ name }) => experimentLink(name));
    return h("p", `${doubt} the experiment${links.length > 1 ? "s" : ""} `, shortList(links), ".");
  });
}

function backendDoubts(replica) {
  const names = (backends) => shortList(backends.map(({ pool, backend }) => backendName([pool, backend], replica)));
  const members = replica.backends.filter((backend) => !backend.removed);
  const unread = members.filter((backend) => !backend.unknown_defaults);
  const byParams = Map.groupBy(members.filter((backend) => backend.unknown_defaults?.length), (backend) => backend.unknown_defaults.join(", "));
  return [
    ...[...byParams].map(([params, backends]) => h("p", "On ", names(backends), `, these defaults cannot be read: ${params}. `,
      "Unless the client or a rule sets such a value, the record says that it is unknown. Give the pool its generation_config",
      backends.some(({ engine }) => engine?.startsWith("vllm")) && ", or start vLLM with --enable-scale-out", ".")),
    ...(unread.length ? [h("p", "Nothing has been read yet from ", names(unread), ".")] : []),
  ];
}

function shortList(items) {
  const more = items.length > MAX_NAMED && ` and ${count(items.length - MAX_NAMED)} more`;
  return [items.slice(0, MAX_NAMED).map((item, index) => [index > 0 && ", ", item]), more];
}
