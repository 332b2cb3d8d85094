// What are requests really running with, and where did each value come from?

import { callApi } from "./api.js";
import { card, empty, fill, h, meter, note, requestLink, table } from "./dom.js";
import { digestNote, effective, evidence, sortedParams } from "./record.js";
import { EVIDENCE, arrivalTime, clock, count, describeSource, mode, percent, plural } from "./format.js";

export const parameters = { label: "Parameters", question: "What are requests really running with?", windowed: true, open };

function open(page, { viewSignal }) {
  const body = page.appendChild(h("div.stack"));
  return async (replica, seconds) => {
    const { groups, first, complete, unanswered, left_out } = await callApi("console/parameters", { query: { seconds }, signal: viewSignal });
    const answered = groups.reduce((total, group) => total + group.requests, left_out);
    const idle = replica.models.filter((model) => !groups.some((group) => group.model === model));
    fill(body,
      !complete && note("info", `The window holds more than the console reads. These are its latest requests${first ? `, since ${clock(first)}` : ""}; tokenweir audit list has them all.`),
      left_out > 0 && note("info", `Not shown: ${plural(left_out, "request")} under further model names.`),
      h("p.quiet",
        `From the records of ${plural(answered, "request")}.`,
        unanswered.requests > 0 && [` Left out: ${count(unanswered.requests)} refused or failed (`, requestLink(unanswered.latest, "the latest"), ")."],
        idle.length > 0 && ` None was for ${idle.join(", ")}.`),
      groups.length
        ? [groups.toSorted((a, b) => b.requests - a.requests).map(groupCard), legend()]
        : nothingRan(replica, seconds));
  };
}

function nothingRan({ started, uptime }, seconds) {
  const explain = [h("a", { href: "#explain" }, "see what a body would run with"), "."];
  if (uptime >= seconds) return empty("No request ran in this window", ["Send one, choose a longer window, or ", explain]);
  return empty(`No request has run since the start at ${clock(1000 * started)}`,
    ["Those from before it are under ", h("a", { href: "#request" }, "Requests"), ". Send one, or ", explain]);
}

function groupCard({ model, mode: itsMode, requests, sampling, params, warnings, more_warnings }) {
  const name = `${model ?? "no model named"} · ${itsMode === "unknown" ? "mode " : ""}${mode(itsMode)}`;
  const rows = sortedParams(params).flatMap(([param, values]) =>
    values.toSorted((a, b) => !b.other_values - !a.other_values || b.requests - a.requests).map((row, index) => [
      index ? "" : h("code", param),
      row.other_values ? h("span.quiet", plural(row.other_values, "other value")) : effective(param, row),
      describeSource(row),
      evidence(row),
      meter(row.requests / requests, `${count(row.requests)} (${percent(row.requests / requests)})`),
      h("span.nowrap", requestLink(row.latest, clock(arrivalTime(row.latest)))),
    ]));
  const ways = Object.entries(sampling).map(([way, number]) => (number === requests ? way : `${percent(number / requests)} ${way}`)).join(", ");
  return card([name, h("span.quiet", ` · ${plural(requests, "request")}, sampling ${ways}`)],
    warnings.map(([{ message }, tally]) => note("warn", h("p", message, h("span.quiet", ` · ${plural(tally.requests, "request")}, `), requestLink(tally.latest, "latest")))),
    more_warnings > 0 && h("p.quiet", `And ${plural(more_warnings, "rarer warning")}.`),
    table(name, ["parameter", "ran with", "from", "evidence", "requests", "latest"], rows),
    digestNote(Object.values(params).flat()));
}

function legend() {
  return card("How we know", Object.entries(EVIDENCE).map(([name, [, meaning]]) => h("p", evidence({ evidence: name }), ` ${meaning}`)));
}
