// The list of recent requests, with its filters. A refresh does not read it again, so no row moves under the pointer.

import { addToHistory, address } from "./address.js";
import { answerPanel, callApi } from "./api.js";
import { badge, card, empty, field, form, h, note, requestLink, setOptions, submit, table } from "./dom.js";
import { outcomeBadge } from "./record.js";
import { NONE, bareUrl, clock, duration, plural, spaced } from "./format.js";

const OUTCOMES = ["ok", "refused", "engine_error", "truncated", "client_closed", "timeout", "unavailable", "shed"];
const SURFACES = ["chat", "completions", "responses", "messages", "embeddings", "feedback"];

/** A filter offers the values that the replica knows, and those of the listed requests, which may be from an earlier configuration. */
const FILTERS = {
  key: { label: "Key", known: ({ keys }) => keys },
  model: { label: "Model", known: ({ models, backends }) => [...models, ...backends.flatMap((backend) => backend.models ?? [])] },
  outcome: { label: "Outcome", known: () => OUTCOMES, format: spaced },
  arm: { label: "Arm", known: ({ experiments }) => experiments.flatMap(({ name, arms }) => arms.map((arm) => `${name}=${arm.name}`)), of: (row) => row.arms },
  backend: { label: "Backend", known: ({ backends }) => backends.map(({ backend }) => backend), format: bareUrl },
  surface: { label: "Kind of call", known: () => SURFACES, format: spaced },
};

/** Returns the list's node, and a function to call at each refresh. `query` has the filters to start with. */
export function recentRequests(query, viewSignal) {
  const answer = answerPanel(viewSignal);
  const names = Object.keys(FILTERS);
  const chosen = Object.fromEntries(names.map((name) => [name, query[name] ?? ""]));
  const selects = Object.fromEntries(names.map((name) => [name, h("select", { onchange: () => choose(name) })]));
  let replica;
  let rows = [];

  function choose(name) {
    chosen[name] = selects[name].value;
    addToHistory(address("request", "", chosen));
    read();
  }

  function read() {
    answer.show("Reading the audit log…", async (signal) => {
      const list = await callApi("console/requests", { query: chosen, signal });
      rows = list.requests;
      drawFilters();
      return listNodes(list, Object.values(chosen).some(Boolean));
    });
  }

  function drawFilters() {
    for (const [name, { known, of = (row) => row[name], format = String }] of Object.entries(FILTERS)) {
      const values = new Set([...(replica ? known(replica) : []), ...rows.flatMap(of), chosen[name]].filter(Boolean));
      setOptions(selects[name], [["", "any"], ...[...values].sort().map((value) => [value, format(value)])], chosen[name]);
    }
  }

  drawFilters();
  read();
  return {
    node: card("Recent requests", form("row.filters", read, names.map((name) => field(FILTERS[name].label, selects[name])), submit("Read again")), answer.node),
    update(latest) {
      replica = latest;
      drawFilters();
      answer.retry();
    },
  };
}

function listNodes({ requests, more, searched_since, unread_runs }, isFiltered) {
  const columns = ["arrived", "outcome", "model", "key", "arm", "backend", "took"];
  const nothing = isFiltered
    ? empty("No request that was searched passes these filters", "Set one back to any.")
    : empty("No request was found", "A request is listed once it has ended. Point a client at the gateway, and read again.");
  return [
    unread_runs > 0 && note("warn", `The log of ${plural(unread_runs, "run")} of the gateway was damaged or not reached in time, so requests may be missing. tokenweir audit list reads the whole log.`),
    !more && searched_since && note("info", `Only requests since ${clock(searched_since)} were searched. tokenweir audit list reads the whole log.`),
    h("p.quiet", more && `These are the newest ${requests.length}. `, `Read at ${clock(Date.now())} from the audit folder, which includes earlier runs and any replica that shares it.`),
    requests.length ? table("Recent requests", columns, requests.map(cells)) : nothing,
  ];
}

function cells({ id, time, surface, model, key, arms, mirror, backend, outcome, status, duration_ms, warnings }) {
  return [
    h("span.nowrap", { title: id }, requestLink(id, clock(time))),
    [outcomeBadge({ outcome, status }), warnings > 0 && [" ", badge(plural(warnings, "warning"), "warn")]],
    [model ?? h("span.quiet", `(${spaced(surface)})`), mirror && h("span.quiet", `, a copy for ${mirror}`)],
    key ?? NONE,
    arms.join(", ") || NONE,
    backend ? bareUrl(backend) : NONE,
    duration_ms === null ? NONE : h("span.nowrap", duration(duration_ms / 1000)),
  ];
}
