// How are load and the queue?

import { address } from "./address.js";
import { callApi } from "./api.js";
import { hitMeter } from "./cache.js";
import { badge, card, empty, fill, h, meter, note, table, tile } from "./dom.js";
import { MAX_LINES, countsOf, plot } from "./plot.js";
import { NONE, backendName, compactNumber, count, duration, percent, ratio, spaced, sum } from "./format.js";

export const load = { label: "Load", question: "How are load and the queue?", windowed: true, open };

const NO_REQUESTS = ["No request was counted in this window", "Point a client at the gateway, or choose a longer window."];
/** The outcomes that are not the client's doing. */
const FAILED = ["engine_error", "truncated", "timeout", "unavailable", "shed"];
const TIMES = { queue_time: "wait in the queue", ttft: "first token, of streams", duration: "whole reply" };
/** A rate over less time than this says little. */
const MIN_SECONDS = 1;

const ended = (step) => sum(Object.values(step.outcomes));
const failed = (step) => sum(FAILED.map((outcome) => step.outcomes[outcome] ?? 0));

/** Returns a warning if most requests were refused or failed, which can happen without any finding. */
export function unservedNote(whole) {
  const refused = whole.outcomes.refused ?? 0;
  const all = ended(whole);
  const outcome = ["refused", ...FAILED].toSorted((a, b) => (whole.outcomes[b] ?? 0) - (whole.outcomes[a] ?? 0))[0];
  return 2 * (refused + failed(whole)) > all && note("bad",
    h("h2", "Most requests are not served"),
    h("p", `Of ${count(all)} in this window, ${count(refused)} ${refused === 1 ? "was" : "were"} refused and ${count(failed(whole))} failed. `,
      h("a", { href: address("request", "", { outcome }) }, "Their records"), " say why."));
}

function open(page, { viewSignal }) {
  const tiles = h("div.tiles");
  const backends = h("div.stack");
  const tables = h("div.pair");
  const gauge = { format: compactNumber, whole: true, nothing: ["No backend", "The overview's findings say why."], viewSignal };
  const rate = ratePlot(viewSignal);
  const inFlight = plot("In flight, by backend", gauge);
  const queue = plot("Waiting in the queue", gauge);
  const waits = plot("95% of requests took at most", { format: (time) => (time === null ? NONE : duration(time)), nothing: NO_REQUESTS, viewSignal });
  page.append(tiles, h("div.pair", rate.node, waits.node, inFlight.node, queue.node), backends, tables);
  return async (replica, seconds) => {
    const history = await callApi("console/history", { query: { seconds }, signal: viewSignal });
    const { whole } = history.window;
    fill(tiles,
      rateTile(whole),
      tile("In flight", count(sum(replica.backends.map((backend) => backend.in_flight))), `highest reading: ${count(whole.all.in_flight)}`),
      queueTile(replica, whole),
      tile("Shed", count(whole.outcomes.shed ?? 0), "turned away for load", { tone: whole.outcomes.shed ? "bad" : "" }));
    rate.draw(history);
    waits.draw(history, Object.entries(TIMES).map(([key, label]) => ({ label, of: (point) => point[key]?.p95 ?? null })));
    const busiest = whole.backends.toSorted(([, a], [, b]) => b.in_flight - a.in_flight).slice(0, MAX_LINES);
    inFlight.draw(history, whole.backends.filter((backend) => busiest.includes(backend)).map(([backend]) => (
      { label: backendName(backend, replica), of: (point) => countsOf(point, backend)?.in_flight ?? null })));
    queue.draw(history, [{ label: "requests", of: (point) => point.queued }]);
    fill(backends, backendsCard(replica, whole));
    fill(tables, outcomesCard(whole), timesCard(whole));
  };
}

function outcomesCard(whole) {
  const outcomes = Object.entries(whole.outcomes).filter(([, requests]) => requests).sort(([, a], [, b]) => b - a);
  const row = ([outcome, requests]) => {
    const share = ratio(requests, ended(whole));
    return [h("a", { href: address("request", "", { outcome }) }, spaced(outcome)), count(requests), meter(share, percent(share))];
  };
  return card("How requests ended", outcomes.length ? table("Outcomes", ["outcome", "requests", "share"], outcomes.map(row)) : empty(...NO_REQUESTS));
}

function timesCard(whole) {
  const bound = (seconds) => h("span.nowrap", seconds === null ? "> 30 min" : `≤ ${duration(seconds)}`);
  const rows = Object.entries(TIMES).filter(([key]) => whole[key])
    .map(([key, label]) => [label, ...["p50", "p95", "p99"].map((share) => bound(whole[key][share]))]);
  return card("How long they took", rows.length
    ? [table("Times", ["time", "median", "p95", "p99"], rows), h("p.quiet", "These are the bounds of the histograms' buckets.")]
    : empty(...NO_REQUESTS));
}

/** The states that keep requests from a backend, each with its tone. The first that holds is shown. */
const STATES = [["removed", "info"], ["down", "bad"], ["draining", "info"], ["excluded", "warn"], ["paused", "warn"], ["failing", "bad"]];
const stateOf = (backend) => STATES.find(([state]) => (state === "down" ? !backend.up : backend[state])) ?? ["up", "good"];
const isUp = (backend) => stateOf(backend)[0] === "up";
const downFirst = (a, b) => a.up - b.up || isUp(a) - isUp(b) || a.pool.localeCompare(b.pool) || a.backend.localeCompare(b.backend);

export function backendsCard(replica, whole) {
  const prompt = (counts) => (counts ? counts.queries + counts.unreported : 0);
  const row = (summary) => {
    const { pool, backend, engine, models, in_flight, pending_tokens } = summary;
    const counts = countsOf(whole, [pool, backend]);
    const share = counts ? ratio(prompt(counts), prompt(whole.all)) : null;
    return [
      backendName([pool, backend], replica),
      badge(...stateOf(summary)),
      engine ?? "unknown",
      models ? `${models.slice(0, 3).join(", ")}${models.length > 3 ? ` and ${models.length - 3} more` : ""}` : "unknown",
      count(in_flight),
      count(pending_tokens),
      share === null ? NONE : meter(share, percent(share)),
      hitMeter(counts),
    ];
  };
  const columns = ["backend", "state", "engine", "serves", "in flight", "tokens to prefill", "share of prompt tokens", "hit ratio"];
  return card("Backends", replica.backends.length
    ? table("Backends", columns, replica.backends.toSorted(downFirst).map(row))
    : empty("No backend", "The gateway is still starting, or discovery has found none: see the findings."));
}

export function rateTile(whole, href) {
  const seconds = whole.to - whole.from;
  const failures = failed(whole);
  const refused = whole.outcomes.refused ? `${count(whole.outcomes.refused)} refused, ` : "";
  const detail = `${count(ended(whole))} in ${duration(seconds)}, ${refused}${failures ? count(failures) : "none"} failed`;
  return tile("Requests a second", compactNumber(ended(whole) / seconds), detail, { href, tone: failures ? "warn" : "" });
}

export function queueTile(replica, whole, href) {
  const detail = replica.queued ? `${count(Math.ceil(replica.queued_bytes / 1024))} KiB of bodies` : whole.queued ? `highest reading: ${count(whole.queued)}` : "none seen in this window";
  return tile("Waiting", count(replica.queued), detail, { href, tone: replica.queued ? "warn" : "" });
}

export function ratePlot(viewSignal) {
  const { node, draw } = plot("Requests a second", { format: compactNumber, nothing: NO_REQUESTS, viewSignal });
  const lines = [
    ["ok", "--s0", (step) => step.outcomes.ok ?? 0],
    ["refused or abandoned", "--s1", (step) => ended(step) - failed(step) - (step.outcomes.ok ?? 0)],
    ["failed", "--bad", failed],
  ];
  return {
    node,
    draw({ started, window: { whole, points } }) {
      const long = ended(whole) ? points.filter((point) => point.to - point.from >= MIN_SECONDS) : [];
      // A red line at 0 would look like trouble.
      const seen = lines.filter(([, , requests], index) => index === 0 || requests(whole) > 0);
      const rates = seen.map(([label, tone, requests]) => ({ label, tone, of: (point) => requests(point) / (point.to - point.from) }));
      draw({ started, window: { points: long } }, rates);
    },
  };
}
