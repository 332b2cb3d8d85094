// What does each key use, and how near is it to its limits?

import { callApi } from "./api.js";
import { badge, card, empty, fill, h, meter, table, tile } from "./dom.js";
import { MAX_LINES, plot } from "./plot.js";
import { outcomeTone } from "./record.js";
import { NONE, clock, compactNumber, count, duration, percent, plural, ratio, spaced, sum } from "./format.js";

export const keys = { label: "Keys", question: "What does each key use?", windowed: true, open };

const NO_KEYS = ["The configuration has no keys", "Add a [keys.NAME] table for each team, to see what it uses and to give it limits."];
const NO_TOKENS = ["No tokens were counted in this window", "Send requests, or choose a longer window."];
const IDLE = { input: 0, cached: 0, output: 0, estimated: 0, outcomes: {} };
/** Each table has at most this many keys. The filter finds the others. */
const MAX_ROWS = 200;
/** A rate over less time than this says little. */
const MIN_SECONDS = 1;

const tokens = (counts) => counts.input + counts.output;
const ended = (counts) => sum(Object.values(counts.outcomes));
const label = (name) => name || "(no valid key)";
/** A key may be named like a member of every object, such as `constructor`. */
const countsOf = (step, name) => (Object.hasOwn(step.keys, name) ? step.keys[name] : IDLE);

function open(page, { viewSignal, refresh }) {
  const tiles = h("div.tiles");
  const tables = h("div.stack");
  const rate = plot("Tokens a second, by key", { format: compactNumber, nothing: NO_TOKENS, viewSignal });
  const filter = h("input", { type: "search", "aria-label": "Filter by name", placeholder: "Filter by name", oninput: refresh });
  const overview = h("div.stack", tiles, rate.node, filter);
  page.append(tables);
  return async (replica, seconds) => {
    if (replica.keys.length === 0) {
      overview.remove();
      return fill(tables, card("Keys", empty(...NO_KEYS)));
    }
    const [history, state] = await Promise.all([
      callApi("console/history", { query: { seconds }, signal: viewSignal }),
      callApi("state", { signal: viewSignal }),
    ]);
    if (!overview.isConnected) tables.before(overview);
    const { whole, points } = history.window;
    const used = (name) => tokens(countsOf(whole, name));
    const busiestFirst = (a, b) => used(b) - used(a) || a.localeCompare(b);
    const names = [...new Set([...replica.keys, ...Object.keys(whole.keys)])].sort(busiestFirst);
    const all = (of) => sum(Object.values(whole.keys).map(of));
    fill(tiles,
      tile("Active keys", `${count(replica.keys.filter((name) => countsOf(whole, name) !== IDLE).length)} of ${count(replica.keys.length)}`, `in the last ${duration(whole.to - whole.from)}`),
      tile("Input tokens", compactNumber(all((counts) => counts.input)), `${compactNumber(all((counts) => counts.cached))} of them cached`),
      tile("Output tokens", compactNumber(all((counts) => counts.output)), `of ${plural(all(ended), "request")}`),
      tile("Estimated", percent(ratio(all((counts) => counts.estimated), all(tokens))), "where an engine gave no count"));

    const long = points.filter((point) => point.to - point.from >= MIN_SECONDS);
    const lines = names.filter(used).slice(0, MAX_LINES).sort();
    rate.draw({ started: history.started, window: { points: long } }, lines.map((name) => (
      { label: label(name), of: (point) => tokens(countsOf(point, name)) / (point.to - point.from) })));

    const matches = (name) => label(name).toLowerCase().includes(filter.value.trim().toLowerCase());
    const limited = (state.keys ?? []).filter(({ name }) => matches(name)).sort((a, b) => busiestFirst(a.name, b.name));
    fill(tables, useCard(names.filter(matches), whole, all(tokens)), limited.length > 0 && limitsCard(limited));
  };
}

function useCard(names, whole, allTokens) {
  const row = (name) => {
    const counts = countsOf(whole, name);
    const share = ratio(tokens(counts), allTokens);
    const outcomes = Object.entries(counts.outcomes).map(([outcome, requests]) => [badge(`${count(requests)} ${spaced(outcome)}`, outcomeTone(outcome)), " "]);
    return [
      label(name),
      count(ended(counts)),
      outcomes.length ? outcomes : NONE,
      ...[counts.input, counts.cached, counts.output, counts.estimated].map(count),
      share ? meter(share, percent(share)) : NONE,
    ];
  };
  const columns = ["key", "requests", "outcomes", "input", "cached", "output", "estimated", "share of tokens"];
  return card("Use in this window",
    names.length ? table("Use by key", columns, names.slice(0, MAX_ROWS).map(row)) : empty("No key has that name", "Change the filter."),
    h("p.quiet", "Requests count when they end. The input includes the cached tokens. For a bill, run tokenweir usage on the logs of all replicas.", cutNote(names)));
}

function limitsCard(states) {
  const row = ({ name, priority, weight, open, waiting, concurrency, rate, tokens: budgets }) => [
    name,
    String(priority),
    String(weight),
    openCell(open, concurrency),
    count(waiting),
    rate ?? NONE,
    budgets?.length ? budgets.map(budget) : NONE,
  ];
  const columns = ["key", "priority", "weight", "open", "waiting", "rate", "token budgets"];
  return card("Limits now", table("Limits by key", columns, states.slice(0, MAX_ROWS).map(row)),
    h("p.quiet", "A budget's bar is what has been used. Its mark adds what open requests have reserved.", cutNote(states)));
}

/** The open requests of a key without limits are not counted. */
function openCell(open, concurrency) {
  if (open === null) return NONE;
  return concurrency ? meter(ratio(open, concurrency), `${count(open)} of ${count(concurrency)}`) : count(open);
}

function budget({ limit, period, used, reserved, resets_at }) {
  const resets = resets_at ? `, until ${clock(resets_at)}` : "";
  return h("div",
    meter(ratio(used, limit), `${count(used)} of ${count(limit)}/${period}`, reserved ? ratio(used + reserved, limit) : null),
    used >= limit && [" ", badge("used up", "bad")],
    h("div.quiet", `${count(reserved)} reserved${resets}`));
}

const cutNote = (rows) => rows.length > MAX_ROWS && ` These are the ${MAX_ROWS} busiest of ${count(rows.length)} keys.`;
