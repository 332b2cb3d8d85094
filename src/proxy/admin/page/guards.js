// An experiment's guards and stopped arms, as the replica has them now.

import { badge, card, h, table } from "./dom.js";
import { NONE, clock, plural } from "./format.js";

const STATUS_TONES = { running: "good", warned: "warn", stopped: "bad" };

const figure = (number, options) => number.toLocaleString("en", { maximumSignificantDigits: 3, ...options });
const signed = (number) => figure(number, { signDisplay: "exceptZero" });
const meanOver = (mean, units) => (mean === null ? "no data" : `${figure(mean)} over ${plural(units, "unit")}`);

/** Returns nothing for an experiment that has no guard, and none of whose arms was ever stopped or retired. */
export function guardsCard({ name, baseline, arms, guards }) {
  if (!guards.length && !arms.some((arm) => arm.retired || arm.since)) return null;
  const flagged = arms.find((arm) => arm.status !== "running" && !arm.retired);
  return card("Guards and stops, as they are now",
    table("Status of arms", ["arm", "status", "since", "reason"], arms.map(armCells)),
    flagged && h("p.quiet", "To lift a stop or a warning, send ", h("code", `DELETE /api/experiments/${name}/arms/${flagged.name}/stop`), " to the admin port."),
    guards.length > 0 && [
      table("Guards", ["metric", "arm", "its mean", `mean of ${baseline}`, "difference", "guard"], guards.map(readingCells)),
      h("p.quiet", "Figures are in the metric's own unit. A guard acts once the whole interval of the difference is worse than its margin."),
    ]);
}

const armCells = ({ name, retired, status, since, reason }) => [
  name,
  retired ? badge("retired") : badge(status, STATUS_TONES[status]),
  since ? h("span.nowrap", clock(since)) : NONE,
  reason ?? NONE,
];

function readingCells({ metric, arm, better, margin, warn_only, mean, units, baseline_mean, baseline_units, difference }) {
  return [
    metric,
    arm,
    meanOver(mean, units),
    meanOver(baseline_mean, baseline_units),
    difference ? h("span.nowrap", `${signed(difference.low)} to ${signed(difference.high)}`) : h("span.quiet", "no interval yet"),
    `${warn_only ? "warns" : "stops the arm"} if ${better === "higher" ? "lower" : "higher"}${margin ? ` by more than ${margin}` : ""}`,
  ];
}
