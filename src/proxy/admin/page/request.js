// What happened to a request? Without an id, the view lists the recent ones.

import { address } from "./address.js";
import { answerPanel, callApi } from "./api.js";
import { badge, card, facts, field, form, h, note, submit, table } from "./dom.js";
import { backendContext } from "./measurements.js";
import { recentRequests } from "./recent.js";
import { collapsible, errorAndWarnings, outcomeBadge, parameterTable, plannedFacts } from "./record.js";
import { NONE, clock, count, duration, plural, spaced, value } from "./format.js";

export const request = { label: "Requests", question: "What happened to a request?", open };

const ROUTE_REASONS = {
  only: "no other backend could take it",
  prefix: "it held the most of this prompt",
  spread: "many share the prompt's start, so it is spread",
  load: "another held more of the prompt, and was too busy",
  cold: "no backend held any of the prompt",
  stored: "it stored the response that this one follows",
};
const MAX_LATER_ENTRIES = 50;

function open(page, { subject, query, viewSignal }) {
  const placeholder = "The reply's x-tokenweir-id, the id in its body, or the client's x-request-id";
  const input = h("input", { required: "", spellcheck: "false", autocomplete: "off", placeholder, value: subject });
  const answer = answerPanel(viewSignal);
  const search = () => answer.show("Searching the audit log…", (signal) => callApi(`requests/${encodeURIComponent(subject)}`, { signal }).then(searchResults));
  const find = () => {
    const id = input.value.trim();
    if (id !== subject) location.hash = address("request", id);
    else if (id) search();
  };
  page.append(h("div.card", form("row", find, field("Request id", input), submit("Find"))));
  if (!subject) {
    const recent = recentRequests(query, viewSignal);
    page.append(recent.node);
    return recent.update;
  }
  page.append(answer.node);
  search();
  return () => void answer.retry();
}

function searchResults({ lines, owners, backends = {}, complete, more_requests }) {
  // Our ids sort by time. The newest request comes first, and a mirror's copies follow their original.
  const originalId = (record) => record.mirror?.original ?? record.id;
  const records = lines.filter((line) => line.type === "request").sort((a, b) => originalId(b).localeCompare(originalId(a), "en") || !b.mirror - !a.mirror);
  const originals = records.filter((record) => !record.mirror).length;
  return [
    more_requests && note("info", `More than ${originals} requests have this id. These are the newest that the search found, the latest first.`),
    !more_requests && originals > 1 && note("info", `${originals} requests have this id. The latest comes first.`),
    !more_requests && !complete && note("info", "There may be more under this id than is shown. tokenweir audit show reads the whole log."),
    records.map((record) => requestCard(record, lines.filter((line, index) => owners[index] === record.id && line !== record), backends[record.id])),
  ];
}

function requestCard(record, later, backend) {
  const { route } = record;
  // A background response has its usage in a line of its own.
  const usage = record.usage ?? later.find((line) => line.type === "usage")?.usage;
  const time = (milliseconds) => milliseconds !== undefined && duration(milliseconds / 1000);
  const tokens = (name) => (usage?.[name] === undefined ? "not reported" : `${count(usage[name])}${usage.estimated?.includes(name) ? " (estimated)" : ""}`);
  return card([record.id, " ", outcomeBadge(record)],
    errorAndWarnings(record),
    facts([
      ["arrived", h("span", { title: record.time }, clock(record.time))],
      ["client's id", record.request_id],
      ["reply's id", record.reply_id],
      ["copy of", record.mirror && `${record.mirror.original}, by the mirror ${record.mirror.name}`],
      ["path", `${record.path}${record.stream ? ", streamed" : ""}`],
      ...plannedFacts(record),
      ["backend", record.backend && `${record.backend}, in pool ${record.pool}`],
      ["id of its settings", record.settings],
      ["id of its weights", record.weights],
      ["why there", route && `${ROUTE_REASONS[route.reason] ?? spaced(route.reason)}${route.attempts > 1 ? `; attempt ${route.attempts}` : ""}`],
      ["prefilled by", record.prefill && (record.prefill.skipped ? `the decode worker: ${spaced(record.prefill.skipped)}` : record.prefill.backend)],
      ["tokens in, out", usage && `${tokens("prompt_tokens")}, ${tokens("completion_tokens")}`],
      ["cached tokens", route && `${tokens("cached_tokens")} (predicted ${count((record.prefill?.backend ? record.prefill.route : route).predicted_cached_tokens)})`],
      ["waited", time(record.queue_ms ?? route?.queue_ms)],
      ["first token", time(record.ttft_ms)],
      ["took", time(record.duration_ms)],
      ["finish reason", record.finish_reason],
    ]),
    attemptsTable(record),
    parameterTable({ ...record, params: later.find((line) => line.mismatches?.length)?.params ?? record.params }, "ran with"),
    backendContext(record, backend),
    later.length > 0 && laterEntries(later, record),
    collapsible("As the log has it", [record, ...later].map((line) => JSON.stringify(line, null, 2)).join("\n")));
}

/** A single attempt that did not fail needs no table: the facts above it say all. */
function attemptsTable({ attempts = [] }) {
  if (attempts.length < 2 && !attempts.some((attempt) => attempt.error)) return null;
  const row = ({ pool, backend, start_ms, duration_ms, error, detail }, index) => [
    String(index + 1),
    `${backend}, in pool ${pool}`,
    duration(start_ms / 1000),
    duration(duration_ms / 1000),
    error ? [badge(spaced(error), "bad"), detail && ` ${detail}`] : NONE,
  ];
  return table("Attempts", ["attempt", "backend", "began after", "took", "failure"], attempts.map(row));
}

/** A flood of feedback hides none of the other lines. */
function laterEntries(later, record) {
  const { scores = [], others = [] } = Object.groupBy(later, (line) => (line.type === "feedback" ? "scores" : "others"));
  const shown = [...others.slice(-MAX_LATER_ENTRIES), ...scores.slice(-MAX_LATER_ENTRIES)];
  return [
    h("h3", "Afterwards"),
    shown.map((line) => laterEntry(line, record)),
    shown.length < later.length && h("p.quiet", `And ${plural(later.length - shown.length, "earlier line")}, below.`),
  ];
}

function feedbackEntry({ metric, value: score, key, scores_others }, record) {
  const text = `Feedback: ${metric} = ${score}`;
  if (key === record.key) return h("p", text);
  const sender = key === undefined ? "a caller without a key" : `the key ${key}`;
  return scores_others ? h("p", `${text}, from ${sender}`) : h("p.quiet", `${text}. It does not count: ${sender} did not make this request.`);
}

function laterEntry(line, record) {
  if (line.type === "feedback") return feedbackEntry(line, record);
  if (line.type === "content") return h("p", `Its content is in ${line.file}`);
  if (line.type === "usage") return h("p", `In the background: ${spaced(line.end)}, at ${clock(line.time)}`);
  if (line.type !== "confirmation") return h("p", `A line of type ${line.type}`);
  const wrong = line.mismatches.map(({ param, expected, reported }) => `${param} ran as ${value(param, reported)}, not ${value(param, expected)}`);
  const confirmed = Object.keys(line.params).filter((param) => line.params[param].evidence === "confirmed");
  return wrong.length
    ? note("bad", `The engine contradicts the record: ${wrong.join("; ")}.`)
    : note("good", `The engine confirmed ${confirmed.join(", ")}.`);
}
