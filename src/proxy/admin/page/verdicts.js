// The verdict on the running phase of each experiment, for the overview and the list of experiments.
//
// Judging reads the whole log. So a verdict is kept for a while, and for longer the longer it took.

import { address } from "./address.js";
import { callApi } from "./api.js";
import { badge, h } from "./dom.js";

export const VERDICT_TONES = { valid: "info", unproven: "warn", invalid: "bad", harm: "bad" };
/** Further experiments are judged only when they are chosen. */
const MAX_JUDGED = 8;
const MIN_KEPT_MS = 30_000;
/** A verdict is kept at least this many times as long as it took. */
const KEPT_PER_COST = 20;

const kept = new Map();

/** Returns a text that changes when a reload or a stop makes an experiment's report out of date. */
export const stateOf = (experiment) => JSON.stringify([experiment?.phase, experiment?.baseline, experiment?.arms]);

/** Returns `{tone, verdict, grounds, at}`, or nothing if the experiment has not been judged as it now is. */
export function verdictOf(experiment) {
  const found = kept.get(experiment.name);
  return found?.state === stateOf(experiment) ? found : undefined;
}

/** Keeps the words of a report that was asked for at the time `askedAt`. */
export function keepVerdict(experiment, { tone, verdict, grounds }, askedAt) {
  const at = Date.now();
  const until = at + Math.max(MIN_KEPT_MS, KEPT_PER_COST * (at - askedAt));
  kept.set(experiment.name, { tone, verdict, grounds, at, until, state: stateOf(experiment) });
}

export const experimentLink = (name, text = name) => h("a", { href: address("experiments", name) }, text);

export function verdictEntry(experiment) {
  const tone = verdictOf(experiment)?.tone ?? "not judged";
  return h("span", experimentLink(experiment.name), " ", badge(tone, VERDICT_TONES[tone]));
}

/**
 * Judges experiments one after another, while a view is open. `start` begins with those whose verdict is missing or old,
 * unless it is at work already. After each, `onVerdict` gets its name and whether an earlier verdict was overturned.
 */
export function backgroundJudge(viewSignal, onVerdict) {
  let work = null;
  async function start(experiments) {
    if (work) return;
    work = new AbortController();
    const signal = AbortSignal.any([work.signal, viewSignal]);
    for (const experiment of experiments.slice(0, MAX_JUDGED)) {
      const before = verdictOf(experiment);
      if (before?.until > Date.now()) continue;
      const askedAt = Date.now();
      const words = await callApi("console/report", { query: { experiment: experiment.name, phase: experiment.phase }, signal }).then(
        (answer) => answer.words,
        (error) => !error.isTransient && { tone: error.status === 404 ? "no data" : "not judged" });
      if (signal.aborted) return;
      if (!words) break;
      keepVerdict(experiment, words, askedAt);
      onVerdict(experiment.name, Boolean(before) && before.tone !== words.tone);
      if (signal.aborted) return;
    }
    work = null;
  }
  function stop() {
    work?.abort();
    work = null;
  }
  return { start, stop };
}
