// Are my experiments valid, and what do they show? The words are those of `tokenweir report`.

import { answerPanel, callApi } from "./api.js";
import { badge, card, empty, field, fill, form, h, note, setOptions, submit, table } from "./dom.js";
import { clock, plural } from "./format.js";

export const experiments = { label: "Experiments", question: "Are my experiments valid, and what do they show?", open };

const TONES = { valid: "info", unproven: "warn", invalid: "bad", harm: "bad" };
/** Judging an experiment reads the whole log, so further ones are judged when they are chosen. */
const MAX_JUDGED = 8;

function open(page, { subject, viewSignal }) {
  const answer = answerPanel(viewSignal);
  const name = h("select");
  const phase = h("select");
  const baseline = h("select");
  const controls = h("div.card", form("row", judge, field("Experiment", name), field("Phase", phase), field("Baseline", baseline), submit("Judge again")));
  const nothing = empty("No experiment is configured", "Add an [experiments.NAME] table with its arms, and reload. tokenweir report judges one that has ended.");
  controls.hidden = nothing.hidden = true;
  const all = h("div.stack");
  const verdicts = new Map();
  page.append(all, controls, nothing, answer.node);
  let configured = [];
  let judgingAll;
  name.onchange = choose;
  baseline.onchange = judge;
  phase.onchange = () => {
    baseline.value = "";
    judge();
  };

  function choose() {
    history.replaceState(null, "", `#experiments/${encodeURIComponent(name.value)}`);
    setOptions(phase, [["", "the latest"]]);
    setOptions(baseline, [["", "control, or the first"]]);
    judge();
  }

  // Judging reads the whole log, so a refresh does not repeat it.
  async function judge() {
    judgingAll?.abort();
    judgingAll = new AbortController();
    verdicts.clear();
    const signal = AbortSignal.any([judgingAll.signal, viewSignal]);
    const query = { experiment: name.value, phase: phase.value, baseline: baseline.value };
    await answer.show("Reading the audit log…", "console/report", { query }, ({ report, words }) => {
      const phases = [report.phase, ...report.other_phases].sort((a, b) => a.id.localeCompare(b.id));
      setOptions(phase, [["", "the latest"], ...phases.map(({ id, units }) => [id, `${id} (${plural(units, "unit")})`])]);
      setOptions(baseline, [["", "control, or the first"], ...report.validity.arms.map((arm) => [arm.name, arm.name])]);
      if (!query.phase) verdicts.set(report.experiment, runningPhaseVerdict(report, words));
      return reportCards(report, words, configured.find((one) => one.name === report.experiment));
    });
    if (configured.length > 1) await judgeAll(signal);
  }

  /** A verdict on a phase that has ended says nothing of the one that runs. */
  function runningPhaseVerdict(report, words) {
    const running = configured.find((one) => one.name === report.experiment);
    return running?.phase === report.phase.id ? words.tone : "no data";
  }

  /** Judges the experiments one after another, for the list at the top. It stops when the user asks for one. */
  async function judgeAll(signal) {
    const verdict = (one) => badge(verdicts.get(one) ?? "not judged", TONES[verdicts.get(one)]);
    const entry = (one) => h("span", h("a", { href: `#experiments/${encodeURIComponent(one)}` }, one), " ", verdict(one));
    const draw = () => fill(all, h("p.row", configured.map((one) => entry(one.name))));
    draw();
    for (const { name: experiment } of configured.slice(0, MAX_JUDGED).filter((one) => !verdicts.has(one.name))) {
      const result = await callApi("console/report", { query: { experiment }, signal })
        .then(({ report, words }) => runningPhaseVerdict(report, words), (error) => (error.status === 404 ? "no data" : "not judged"));
      if (signal.aborted) return;
      verdicts.set(experiment, result);
      draw();
    }
  }

  return (replica) => {
    configured = replica.experiments;
    const was = name.value;
    const names = new Set([subject, ...configured.map((one) => one.name)].filter(Boolean));
    setOptions(name, [...names].map((one) => [one, one]));
    controls.hidden = !names.size;
    nothing.hidden = names.size > 0;
    if (names.size && name.value !== was) choose();
  };
}

function reportCards(report, words, running) {
  const lines = (texts) => texts.map((text) => h("p", text));
  const rows = report.metrics.flatMap((metric, index) => resultRows(metric, words.result_rows[index] ?? [], report.baseline));
  return [
    note(TONES[words.tone], h("h2", words.verdict), lines(words.grounds), h("p.quiet", `${report.experiment}, ${words.phase}. Judged at ${clock(Date.now())}.`)),
    !report.phase.ended && running?.phase !== report.phase.id && note("info", running ? `This phase has ended: the gateway now runs phase ${running.phase}.` : "This experiment is no longer configured."),
    card("What ran", table("Arms", words.arm_columns, words.arm_rows), lines(words.checks)),
    card(`Results against ${report.baseline}`,
      h("p.quiet", words.method, " A dot is a mean, a bar its interval, and the dashed line the baseline."),
      table("Results", ["metric", ...words.result_columns, "plot"], rows)),
    card("Notes", lines(words.footnotes), h("p", "This is from one audit folder. If other replicas write elsewhere, judge them all together: ",
      h("code", `tokenweir report ${report.experiment} --dir DIR...`))),
  ];
}

function resultRows({ label, arms }, rows, baseline) {
  const values = arms.flatMap(({ mean, interval }) => [mean, interval?.low, interval?.high]).filter(Number.isFinite);
  const low = Math.min(...values);
  const high = Math.max(...values);
  const along = (value) => (high > low ? (100 * (value - low)) / (high - low) : 50);
  const at = (value, more) => ({ style: { left: `${along(value)}%`, ...more } });
  const base = arms.find(({ arm }) => arm === baseline)?.mean ?? null;
  return rows.map((cells, index) => {
    const { mean, interval, difference } = arms[index];
    const plot = h("span.interval",
      base !== null && h("u", at(base)),
      interval && h("i", at(interval.low, { width: `${along(interval.high) - along(interval.low)}%` })),
      mean !== null && h("b", at(mean)));
    const finding = ["higher", "lower"].includes(difference?.finding) ? badge(cells.at(-1), "info") : h("span.quiet", cells.at(-1));
    return [index ? "" : label, ...cells.slice(0, -1).map((cell) => cell && h("span.nowrap", cell)), cells.at(-1) && finding, plot];
  });
}
