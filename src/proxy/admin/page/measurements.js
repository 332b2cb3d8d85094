// Does the backends' output bear out what is said of their samplers and weights?

import { callApi } from "./api.js";
import { badge, card, empty, facts, fill, h, table } from "./dom.js";
import { backendName, clock, count, spaced } from "./format.js";

export const measurements = { label: "Measurements", question: "What does the backends' output show?", open };

const TONES = { consistent: "good", differs: "bad", changed: "info", too_little_evidence: "warn" };
/** A fleet can have thousands of results, so those that differ and the newest are shown. */
const MAX_ROWS = 200;

const result = (line) => line.sampler ?? line.weights;
const verdict = (line) => badge(spaced(result(line).verdict), TONES[result(line).verdict]);
const differs = (line) => result(line).verdict === "differs";
const when = ({ time }) => h("span.nowrap", { title: time }, clock(time));

function open(page, { viewSignal }) {
  const body = page.appendChild(h("div.stack"));
  return async (replica) => {
    const byBackend = await callApi("console/measurements", { signal: viewSignal });
    const unmeasured = byBackend.filter((latest) => !latest.length).length;
    fill(body, unmeasured < byBackend.length
      ? card("The latest of each backend",
        latestTable(byBackend.flat(), replica),
        unmeasured > 0 && h("p.quiet", `Backends without a measurement: ${count(unmeasured)}.`),
        h("p.quiet", "A measured temperature is an estimate. A difference below the noise does not show."))
      : empty("Nothing has been measured yet", "The gateway measures a backend when it has room, unless its pool has measure = false."));
  };
}

function latestTable(all, replica) {
  const shown = all.toSorted((a, b) => differs(b) - differs(a) || b.time.localeCompare(a.time)).slice(0, MAX_ROWS);
  // The rows of one backend stay together, in an order that a new result does not change.
  const name = (line) => backendName([line.pool, line.backend], replica);
  const order = (line) => `${name(line)} ${JSON.stringify([!line.sampler, line.served_model, line.sampler?.claimed])}`;
  const faulty = new Set(all.filter(differs).map(name));
  const lines = shown.toSorted((a, b) => faulty.has(name(b)) - faulty.has(name(a)) || order(a).localeCompare(order(b)));
  const row = (line, index) => [index && name(lines[index - 1]) === name(line) ? "" : name(line), subject(line), verdict(line), result(line).message, when(line)];
  return [
    table("Measurements", ["backend", "measured", "verdict", "found", "at"], lines.map(row)),
    all.length > lines.length && h("p.quiet", `And ${count(all.length - lines.length)} more, which /api/state has.`),
  ];
}

function subject({ sampler, weights, served_model, arms = [] }) {
  if (!sampler) return ["weights", weights.id && [" ", h("code", weights.id)]];
  const users = [served_model, ...arms.map(({ experiment, arm }) => `${experiment}: ${arm}`)].filter(Boolean);
  return ["sampler", users.length > 0 && h("span.quiet", ` of ${users.join(", ")}`)];
}

/** Shows the settings of a request's backend, and its measurements that are nearest to the request. */
export function backendContext(record, { settings, measurements: lines = [] } = {}) {
  const row = (line) => [subject(line), line.time <= record.time ? "before" : "after", verdict(line), result(line).message, when(line)];
  return [
    lines.length > 0 && [
      h("h3", "Its backend's nearest measurements"),
      table("Nearest measurements", ["measured", "when", "verdict", "found", "at"], lines.map(row)),
    ],
    settings && h("details", h("summary", "Its backend's settings"), facts(Object.entries(settings))),
  ];
}
