// Are my experiments valid, and what do they show? The words are those of `tokenweir report`.

import { addToHistory, address } from "./address.js";
import { answerPanel, callApi } from "./api.js";
import { badge, card, empty, field, fill, form, h, note, setOptions, submit, table } from "./dom.js";
import { guardsCard } from "./guards.js";
import { VERDICT_TONES, backgroundJudge, keepVerdict, stateOf, verdictEntry } from "./verdicts.js";
import { clock, plural } from "./format.js";

export const experiments = { label: "Experiments", question: "Are my experiments valid, and what do they show?", open };

const addressOf = ({ experiment, phase, baseline }) => address("experiments", experiment, { phase, baseline });

function open(page, { subject, query, viewSignal }) {
  const chosen = { experiment: subject, phase: query.phase ?? "", baseline: query.baseline ?? "" };
  const name = h("select", { onchange: () => choose({ experiment: name.value, phase: "", baseline: "" }) });
  const phase = h("select", { onchange: () => choose({ phase: phase.value, baseline: "" }) });
  const baseline = h("select", { onchange: () => choose({ baseline: baseline.value }) });
  const controls = h("div.card", form("row", judge, field("Experiment", name), field("Phase", phase), field("Baseline", baseline), submit("Judge again")));
  const nothing = empty("No experiment is configured", "Add an [experiments.NAME] table with its arms, and reload. tokenweir report judges one that has ended.");
  controls.hidden = nothing.hidden = true;
  const all = h("div.stack");
  const guards = h("div.stack");
  const answer = answerPanel(viewSignal);
  page.append(all, controls, nothing, guards, answer.node);

  let configured = [];
  /** The report that is shown, and the state of its experiment when it was asked for. */
  let report, judgedState;
  /** The number of this view's questions that await an answer. The gateway reads one report at a time, so they go first. */
  let asking = 0;
  const running = () => configured.find((one) => one.name === chosen.experiment);
  const background = backgroundJudge(viewSignal, (experiment, isOverturned) => (isOverturned && experiment === chosen.experiment ? judge() : draw()));

  function choose(change) {
    if (change.experiment) report = null;
    Object.assign(chosen, change);
    addToHistory(addressOf(chosen));
    judge();
  }

  function judge() {
    judgedState = stateOf(running());
    draw();
    answer.show("Reading the audit log…", async (signal) => {
      background.stop();
      asking += 1;
      try {
        return await readReport(signal);
      } catch (error) {
        if (!signal.aborted) report = null;
        throw error;
      } finally {
        asking -= 1;
        draw();
      }
    });
  }

  async function readReport(signal) {
    // The last refresh may be from before a reload, or long ago if refreshing is paused.
    configured = (await callApi("console/replica", { signal })).experiments;
    judgedState = stateOf(running());
    const [experiment, askedAt, wanted] = [running(), Date.now(), { ...chosen }];
    let lostBaseline;
    const found = await callApi("console/report", { query: wanted, signal }).catch((error) => {
      if (error.status !== 404 || !wanted.baseline) throw error;
      // The phase may lack the arm that was chosen, as after a reload that replaced it.
      lostBaseline = wanted.baseline;
      return callApi("console/report", { query: { ...wanted, baseline: "" }, signal });
    });
    report = found.report;
    if (lostBaseline) {
      chosen.baseline = "";
      history.replaceState(null, "", addressOf(chosen));
    }
    if (experiment?.phase === report.phase.id && !chosen.baseline) keepVerdict(experiment, found.words, askedAt);
    return [
      lostBaseline && note("info", `This phase has no arm named ${lostBaseline}, so the baseline is ${report.baseline}.`),
      reportCards(report, found.words, experiment),
    ];
  }

  function draw() {
    const phases = report ? [report.phase, ...report.other_phases].sort((a, b) => a.id.localeCompare(b.id)) : [];
    offer(name, configured.map((one) => [one.name, one.name]), chosen.experiment);
    offer(phase, [["", "the latest"], ...phases.map(({ id, units }) => [id, `${id} (${plural(units, "unit")})`])], chosen.phase);
    offer(baseline, [["", "the experiment's own"], ...(report?.validity.arms ?? []).map((arm) => [arm.name, arm.name])], chosen.baseline);
    controls.hidden = !chosen.experiment;
    nothing.hidden = !controls.hidden;
    fill(all, configured.length > 1 && h("p.row", configured.map(verdictEntry)));
    fill(guards, running() && guardsCard(running()));
  }

  return (replica) => {
    configured = replica.experiments;
    chosen.experiment ||= configured[0]?.name ?? "";
    if (chosen.experiment && judgedState !== stateOf(running())) return judge();
    draw();
    answer.retry();
    if (!asking) background.start(configured);
  };
}

/** A link may name a value that is not among the options, such as an experiment that has ended. */
function offer(select, options, chosen) {
  setOptions(select, options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]], chosen);
}

function reportCards(report, words, running) {
  const lines = (texts) => texts.map((text) => h("p", text));
  const rows = report.metrics.flatMap((metric, index) => resultRows(metric, words.result_rows[index] ?? [], report.baseline));
  const hasEnded = running?.phase !== report.phase.id;
  const link = addressOf({ experiment: report.experiment, phase: report.phase.id, baseline: report.baseline });
  return [
    hasEnded && note("warn", h("h2", "This phase has ended"),
      running ? `This replica now runs phase ${running.phase}, of which the verdict below says nothing.` : "This replica no longer runs the experiment."),
    note(hasEnded && words.tone === "valid" ? "plain" : VERDICT_TONES[words.tone], h("h2", words.verdict), lines(words.grounds),
      h("p.quiet", `${report.experiment}, ${words.phase}. Judged at ${clock(Date.now())}. `, h("a", { href: link }, "Link to this phase and baseline"))),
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
    // Without an interval there is no scale, and any difference would look large.
    const plot = arms.some((arm) => arm.interval) && h("span.interval",
      base !== null && h("u", at(base)),
      interval && h("i", at(interval.low, { width: `${along(interval.high) - along(interval.low)}%` })),
      mean !== null && h("b", at(mean)));
    const finding = ["higher", "lower"].includes(difference?.finding) ? badge(cells.at(-1), "info") : h("span.quiet", cells.at(-1));
    return [index ? "" : label, ...cells.slice(0, -1).map((cell) => cell && h("span.nowrap", cell)), cells.at(-1) && finding, plot];
  });
}
