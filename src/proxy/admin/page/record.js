// The parts of a record that the views share.

import { badge, h, note, table } from "./dom.js";
import { EVIDENCE, NONE, describeSource, isWithheld, mode, spaced, value } from "./format.js";

const CORE_PARAMS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "max_tokens", "n", "seed"];
const CACHE_ISOLATION = { salted: "salted", reuse_off: "reuse switched off", unsalted: "shared with other keys" };
const OUTCOME_TONES = { ok: "good", refused: "warn", client_closed: "warn", shed: "warn" };

export const outcomeTone = (outcome) => OUTCOME_TONES[outcome] ?? "bad";
export const outcomeBadge = ({ outcome, status }) => badge(`${spaced(outcome)}${status ? `, ${status}` : ""}`, outcomeTone(outcome));

const describePriority = ({ key, requested, sent }) =>
  `the key has ${key}${requested === undefined ? "" : `, the client asked for ${requested}`}, the engine gets ${sent ?? "none"}`;

export function sortedParams(params) {
  const rank = ([param]) => (CORE_PARAMS.includes(param) ? CORE_PARAMS.indexOf(param) : CORE_PARAMS.length);
  return Object.entries(params ?? {}).sort((a, b) => rank(a) - rank(b));
}

export const effective = (param, decision) =>
  "effective" in decision ? h("strong", decision.isUpperBound && "at most ", value(param, decision.effective)) : h("span.quiet", "unknown");

/** Explains digests, if any of these decisions shows one. */
export function digestNote(decisions) {
  return decisions.flatMap(Object.values).some((given) => isWithheld(given) && given.digest) && h("p.quiet",
    "The log does not keep a value that may hold users' text. It keeps the number of items and a digest, which is the same for equal values.");
}

export function evidence({ evidence: name }) {
  const [tone, meaning] = EVIDENCE[name] ?? ["plain", ""];
  return h(`span.badge.${tone}`, { title: meaning }, name);
}

export function errorAndWarnings({ error, warnings = [] }) {
  return [
    error && note("bad", h("p", badge(error.code, "bad"), " ", error.message)),
    warnings.map(({ code, message }) => note("warn", h("p", badge(code, "warn"), " ", message))),
  ];
}

/** For a request that failed, the table has only what the client asked for, because nothing is known to have run. */
export function parameterTable({ params, error }, verb) {
  const cell = (param, decision, key) => (key in decision ? value(param, decision[key]) : NONE);
  const shadow = (param, decision) => "would" in decision && `; shadow rules: ${value(param, decision.would)}`;
  const digests = digestNote(Object.values(params ?? {}));
  if (error) {
    const asked = sortedParams(params).filter(([, decision]) => "requested" in decision);
    const row = ([param, decision]) => [h("code", param), cell(param, decision, "requested"), cell(param, decision, "sent"), decision.action ?? NONE];
    return asked.length > 0 && [table("Parameters", ["parameter", "requested", "sent", "action"], asked.map(row)), digests];
  }
  const rows = sortedParams(params).map(([param, decision]) => [
    h("code", param),
    cell(param, decision, "requested"),
    cell(param, decision, "sent"),
    effective(param, decision),
    [describeSource(decision), shadow(param, decision)],
    evidence(decision),
  ]);
  return rows.length > 0 && [table("Parameters", ["parameter", "requested", "sent", verb, "from", "evidence"], rows), digests];
}

/** Returns the pairs for `facts` that are known before a request is sent. */
export function plannedFacts(record) {
  const exposure = ([name, { arm, reason }]) => h("div", `${name}: ${arm ? `arm ${arm}` : "not enrolled"} (${spaced(reason)})`);
  const experiments = Object.entries(record.experiments ?? {}).map(exposure);
  return [
    ["model", record.model],
    ["served as", record.served_model !== record.model && record.served_model],
    ["mode", !record.error && mode(record.mode)],
    ["sampling", !record.error && record.sampling],
    ["key", record.key],
    ["cache", record.cache && `${CACHE_ISOLATION[record.cache.isolation] ?? spaced(record.cache.isolation)}${record.cache.group ? `, group ${record.cache.group}` : ""}`],
    ["priority", record.priority && describePriority(record.priority)],
    ["response", record.response_id],
    ["continues", record.previous_response_id],
    ["subject", record.subject],
    ["experiments", experiments.length > 0 && experiments],
    ["engine", record.engine],
    ["other edits", record.edits?.join(", ")],
    ["rules", record.governed === false && "none: the path is in pass_paths"],
  ];
}

export const collapsible = (label, text) => h("details", h("summary", label), h("pre", { tabindex: 0 }, text));
