// Are my experiments valid, and what do they show? The words are those of `tokenweir report`.

import { answers, ask } from "./api.js";
import { badge, card, empty, field, fill, form, h, note, offer, submit, table } from "./dom.js";
import { clock, plural } from "./words.js";

export const experiments = { label: "Experiments", question: "Are my experiments valid, and what do they show?", open };

const TONES = { valid: "good", unproven: "warn", invalid: "bad" };
/** Each reads the whole log. Further ones are judged when they are chosen. */
const MAX_SURVEYED = 8;

function open(page, { subject, leaving }) {
  const answer = answers(leaving);
  const [name, phase, baseline] = [h("select"), h("select"), h("select")];
  const controls = h("div.card", form("row", judge, field("Experiment", name), field("Phase", phase), field("Baseline", baseline), submit("Judge again")));
  const nothing = empty("No experiment is configured", "Add an [experiments.NAME] table with its arms, and reload. tokenweir report judges one that has ended.");
  controls.hidden = nothing.hidden = true;
  const [all, verdicts] = [h("div.stack"), new Map()];
  page.append(all, controls, nothing, answer.node);
  let configured = [], surveying;
  name.onchange = choose;
  baseline.onchange = judge;
  phase.onchange = () => {
    baseline.value = "";
    judge();
  };

  function choose() {
    history.replaceState(null, "", `#experiments/${encodeURIComponent(name.value)}`);
    offer(phase, [["", "the latest"]]);
    offer(baseline, [["", "control, or the first"]]);
    judge();
  }

  // It reads the whole log, so it waits to be asked.
  async function judge() {
    surveying?.abort();
    surveying = new AbortController();
    verdicts.clear();
    const signal = AbortSignal.any([surveying.signal, leaving]);
    const query = { experiment: name.value, phase: phase.value, baseline: baseline.value };
    await answer.show("Reading the audit log…", "console/report", { query }, ({ report, words }) => {
      const phases = [report.phase, ...report.other_phases].sort((a, b) => a.id.localeCompare(b.id));
      offer(phase, [["", "the latest"], ...phases.map(({ id, units }) => [id, `${id} (${plural(units, "unit")})`])]);
      offer(baseline, [["", "control, or the first"], ...report.validity.arms.map((arm) => [arm.name, arm.name])]);
      if (!query.phase) verdicts.set(report.experiment, current(report));
      return shown(report, words, configured.find((one) => one.name === report.experiment));
    });
    if (configured.length > 1) await survey(signal);
  }

  /** A verdict on a phase that has ended says nothing of the one that runs. */
  function current(report) {
    const running = configured.find((one) => one.name === report.experiment);
    return running?.phase === report.phase.id ? report.validity.verdict : "no data";
  }

  /** Every experiment's verdict, one after another. A question of the person's own ends it. */
  async function survey(signal) {
    const verdict = (one) => badge(verdicts.get(one) ?? "not judged", TONES[verdicts.get(one)]);
    const entry = (one) => h("span", h("a", { href: `#experiments/${encodeURIComponent(one)}` }, one), " ", verdict(one));
    const draw = () => fill(all, h("p.row", configured.map((one) => entry(one.name))));
    draw();
    for (const { name: experiment } of configured.slice(0, MAX_SURVEYED).filter((one) => !verdicts.has(one.name))) {
      const said = await ask("console/report", { query: { experiment }, signal })
        .then(({ report }) => current(report), (error) => (error.status === 404 ? "no data" : "not judged"));
      if (signal.aborted) return;
      verdicts.set(experiment, said);
      draw();
    }
  }

  return (replica) => {
    configured = replica.experiments;
    const [was, names] = [name.value, new Set([subject, ...configured.map((one) => one.name)].filter(Boolean))];
    offer(name, [...names].map((one) => [one, one]));
    [controls.hidden, nothing.hidden] = [!names.size, names.size > 0];
    if (names.size && name.value !== was) choose();
  };
}

function shown(report, words, running) {
  const lines = (texts) => texts.map((text) => h("p", text));
  const rows = report.metrics.flatMap((metric, index) => resultRows(metric, words.result_rows[index] ?? [], report.baseline));
  return [
    note(TONES[report.validity.verdict], h("h2", words.verdict), lines(words.grounds), h("p.quiet", `${report.experiment}, ${words.phase}. Judged at ${clock(Date.now())}.`)),
    running?.phase !== report.phase.id && note("info", running ? `This phase has ended: the gateway now runs phase ${running.phase}.` : "This experiment is no longer configured."),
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
  const [low, high] = [Math.min(...values), Math.max(...values)];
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
