//! A report's sentences and table cells, which the terminal and the page share. None is escaped yet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::comparison::SettingSummary;
use super::results::{ArmEstimate, Correction, Difference, Significance};
use super::samplers::{ArmMeasurement, ArmSampler};
use super::validity::ArmSummary;
use super::{ExperimentReport, MetricResult, PhaseSummary, Validity, ValidityVerdict};
use crate::core::experiment::EnrolmentReason;
use crate::core::metric::MetricScale;
use crate::core::stats::{ConfidenceInterval, MIN_UNITS, NoInterval};
pub use crate::core::words::{count, percent};
use crate::core::words::{plural, rounded};

pub const ARM_COLUMNS: [&str; 8] =
    ["arm", "units", "share", "planned", "requests", "answered", "ran with", "evidence"];
pub const RESULT_COLUMNS: [&str; 5] = ["arm", "units", "mean", "difference", "result"];

/// These notes put every figure in doubt, and so are shown beside the verdict.
const CAUTIONS: [&str; 14] = [
    "phase_ended",
    "interrupted",
    "arm_stopped",
    "weights_differ",
    "weights_changed",
    "weights_mixed",
    "mostly_left_out",
    "mostly_unanswered",
    "several_keys",
    "gaps",
    "counted_twice",
    "missing_lines",
    "expired_lines",
    "damaged_lines",
];

/// Returns the report's first line. A reader who stops there must not take a sound test for a good arm.
pub fn headline(report: &ExperimentReport) -> String {
    let validity = &report.validity;
    let harm = running_harms(report).next();
    let is_stopped =
        |arm: &&ArmSummary| arm.ended.as_ref().is_some_and(|end| end.reason == EnrolmentReason::Stopped);
    let stopped = list(validity.arms.iter().filter(is_stopped).map(|arm| arm.name.clone()));
    match (validity.verdict, harm) {
        (ValidityVerdict::Invalid, _) => "INVALID: do not act on these results.".into(),
        (ValidityVerdict::Unproven, _) => {
            "UNPROVEN: the log does not show that this experiment is valid.".into()
        }
        (ValidityVerdict::Valid, Some(harm)) => {
            format!("HARM SHOWN: {harm}. The comparison itself is sound.")
        }
        (ValidityVerdict::Valid, None) if !stopped.is_empty() => {
            format!("ARM STOPPED: {stopped}, by a guard or by hand. The comparison itself is sound.")
        }
        (ValidityVerdict::Valid, None) if validity.aa => {
            "VALID A/A TEST: the arms ran alike, as they were meant to.".into()
        }
        (ValidityVerdict::Valid, None) => {
            let settings: BTreeSet<_> = validity.pairs.iter().flat_map(|pair| &pair.differ_in).collect();
            let settings = list(settings.into_iter().cloned());
            format!(
                "VALID COMPARISON: the arms differed in {settings}. This does not say that any arm is safe to ship."
            )
        }
    }
}

/// Returns the word by which a page colours the headline.
pub fn tone(report: &ExperimentReport) -> &'static str {
    match report.validity.verdict {
        ValidityVerdict::Invalid => "invalid",
        ValidityVerdict::Unproven => "unproven",
        ValidityVerdict::Valid if running_harms(report).next().is_some() => "harm",
        ValidityVerdict::Valid => "valid",
    }
}

/// Returns the lines that follow the headline: its problems, any further harm, the primary metric, then the cautions.
pub fn verdict_reasons(report: &ExperimentReport) -> impl Iterator<Item = String> {
    let is_valid = report.validity.verdict == ValidityVerdict::Valid;
    let problems = report.validity.problems.iter().map(|problem| problem.message.clone());
    let harms = running_harms(report).skip(is_valid.into()).map(|harm| format!("Harm: {harm}."));
    let cautions = report.notes.iter().filter(|note| CAUTIONS.contains(&note.code));
    let primary = primary_lines(report).into_iter().filter(move |_| is_valid);
    problems.chain(harms).chain(primary).chain(cautions.map(|note| format!("Caution. {}", note.message)))
}

/// Says what the intervals promise.
pub fn method(Correction { primary, arms, metrics }: &Correction) -> String {
    let others = count((arms * metrics) as u64);
    let together = match primary {
        Some(primary) => {
            format!(
                "The intervals of differences are corrected for multiple comparisons in two groups: those \
                 in {primary}, and the {others} others."
            )
        }
        None => format!("The intervals of differences are corrected for {others} comparisons."),
    };
    format!(
        "Each unit counts once. The 95% intervals stay valid however often you run this report. {together}"
    )
}

/// Describes the harm of each arm but those that are retired, whose fate has been decided.
fn running_harms(report: &ExperimentReport) -> impl Iterator<Item = String> {
    let is_retired =
        |arm: &&ArmSummary| arm.ended.as_ref().is_some_and(|end| end.reason == EnrolmentReason::Retired);
    report.validity.arms.iter().filter(move |arm| !is_retired(arm)).filter_map(|arm| {
        let metrics =
            list(report.harms.iter().filter(|harm| harm.arm == arm.name).map(|harm| harm.metric.clone()));
        if !metrics.is_empty() {
            Some(format!("{} is worse than {} in {metrics}", arm.name, report.baseline))
        } else {
            arm.is_mostly_unanswered().then(|| format!("most requests of {} were not answered", arm.name))
        }
    })
}

fn primary_lines(report: &ExperimentReport) -> Vec<String> {
    let Some(name) = &report.correction.primary else { return Vec::new() };
    let Some(result) = report.metrics.iter().find(|result| result.primary && result.has_data()) else {
        return vec![format!("The primary metric, {name}, has no data.")];
    };
    let line = |estimate: &ArmEstimate| {
        let (amount, finding) = difference(estimate.difference.as_ref()?, result.scale);
        Some(format!(
            "Primary metric {name}, {} against {}: {amount}, {finding}.",
            estimate.arm, report.baseline
        ))
    };
    result.arms.iter().filter_map(line).collect()
}

pub fn phase(PhaseSummary { id, first, last, units, requests, .. }: &PhaseSummary) -> String {
    let (Some(first), Some(last)) = (first, last) else { return format!("phase {id}: no enrolled request") };
    let units = plural(*units as u64, "unit");
    let requests = plural(*requests, "request");
    format!("phase {id}: {units}, {requests}, {} to {} UTC", minute(first), minute(last))
}

/// Returns one row for each arm and setting under test.
pub fn arm_rows(validity: &Validity) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for arm in &validity.arms {
        let planned = arm.planned_share.map_or("unknown".into(), percent);
        let mut head = [
            arm.name.clone(),
            count(arm.units),
            percent(arm.share),
            planned,
            count(arm.requests),
            count(arm.answered),
        ];
        let mut settings = Vec::new();
        if arm.answered > 0 {
            settings.extend(arm.settings.iter().map(setting_cells));
        }
        if settings.is_empty() {
            settings.push(Default::default());
        }
        for cells in settings {
            // Only an arm's first row has its name and counts.
            rows.push(std::mem::take(&mut head).into_iter().chain(cells).collect());
        }
    }
    rows
}

pub fn checks(report: &ExperimentReport) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(ratio) = &report.validity.sample_ratio {
        let split = if ratio.mismatch { "MISMATCH" } else { "no mismatch" };
        let p = if ratio.p_value < 0.001 { "< 0.001".into() } else { format!("= {:.3}", ratio.p_value) };
        let mixed = count(report.validity.units_in_two_arms);
        lines.push(format!("Sample ratio, in units: {split} (p {p}). Units in two arms: {mixed}."));
    }
    if let Some(carry_over) = report.validity.carry_over.as_ref().filter(|test| test.note().is_none()) {
        let (units, phase) = (plural(carry_over.units, "unit"), &carry_over.phase);
        lines.push(format!("Carry-over: no sign of it. {units} ran in phase {phase} too."));
    }
    if !report.excluded.is_empty() {
        lines.push(format!("Requests outside the statistics: {}.", reasons(&report.excluded)));
    }
    let arms = || report.validity.arms.iter().filter(|arm| arm.answered > 0);
    lines.extend(arms().filter_map(|arm| Some(sampler_line(&arm.name, arm.sampler.as_ref()?))));
    for arm in arms().filter(|arm| !arm.weights.is_empty()) {
        let used = arm.weights.iter().map(|used| format!("{} ({})", used.id, percent(used.share)));
        let rest = 1.0 - arm.weights.iter().map(|used| used.share).sum::<f64>();
        let rest = (rest > 1e-9).then(|| format!("unknown or others ({})", percent(rest)));
        lines.push(format!("Weights of {}: {}.", arm.name, list(used.chain(rest))));
    }
    lines
}

fn sampler_line(name: &str, sampler: &ArmSampler) -> String {
    let ArmSampler { backends, measured_backends, latest } = sampler;
    let Some(ArmMeasurement { time, backend, result, .. }) = latest else {
        return format!("Sampler of {name}: never measured.");
    };
    let time = minute(&time.0.to_string());
    let mut line = format!("Sampler of {name}, last on {backend} at {time} UTC, {}.", result.summary());
    if *backends > 1 {
        line += &format!(" Backends with a result: {measured_backends} of {backends}.");
    }
    line
}

/// Cuts a time in RFC 3339 to its minute.
pub fn minute(time: &str) -> String {
    time.get(..16).unwrap_or(time).replace('T', " ")
}

pub fn result_row(result: &MetricResult, estimate: &ArmEstimate) -> Vec<String> {
    let scale = result.scale;
    let mean = match (estimate.mean, estimate.interval, estimate.no_interval) {
        (None, ..) => "no data".into(),
        (Some(mean), Some(ConfidenceInterval { low, high }), _) => {
            format!("{} [{}, {}]", amount(mean, scale), number(low, scale), number(high, scale))
        }
        (Some(mean), _, Some(NoInterval::NoVariation)) => format!("{} (all alike)", amount(mean, scale)),
        (Some(mean), ..) => format!("{} (few units)", amount(mean, scale)),
    };
    let (difference, finding) =
        estimate.difference.as_ref().map(|d| difference(d, scale)).unwrap_or_default();
    vec![estimate.arm.clone(), count(estimate.units), mean, difference, finding]
}

/// Returns lines on the metrics that have no data, the other notes and the other phases.
pub fn footnotes(report: &ExperimentReport) -> Vec<String> {
    let missing = list(report.metrics.iter().filter(|result| !result.has_data()).map(|f| f.label.clone()));
    let missing = (!missing.is_empty()).then(|| format!("No data for: {missing}."));
    let notes =
        report.notes.iter().filter(|note| !CAUTIONS.contains(&note.code)).map(|note| note.message.clone());
    let phases = report.other_phases.iter().map(|other| format!("This report leaves out {}.", phase(other)));
    notes.chain(missing).chain(phases).collect()
}

pub fn reasons(excluded: &BTreeMap<String, u64>) -> String {
    list(excluded.iter().map(|(reason, requests)| format!("{} {reason}", count(*requests))))
}

pub fn amount(value: f64, scale: MetricScale) -> String {
    let unit = match scale {
        MetricScale::Milliseconds => " ms",
        MetricScale::Tokens => " tokens",
        MetricScale::Share => "%",
        MetricScale::Score => "",
    };
    number(value, scale) + unit
}

fn setting_cells(SettingSummary { name, values, evidence, mismatches }: &SettingSummary) -> [String; 2] {
    let values = match &values[..] {
        [] => "unknown".into(),
        [only] => only.value.clone(),
        many => {
            let more = (many.len() > 2).then(|| "…".to_owned());
            list(
                many.iter()
                    .take(2)
                    .map(|used| format!("{} ({})", used.value, percent(used.share)))
                    .chain(more),
            )
        }
    };
    let shares = evidence.iter().filter(|(_, share)| **share > 0.0);
    let shares = shares.map(|(Reverse(kind), share)| format!("{} {kind}", percent(*share)));
    let contradicted = (*mismatches > 0).then(|| format!("{} contradicted", count(*mismatches)));
    [format!("{name} {values}"), list(shares.chain(contradicted))]
}

pub(super) fn difference(difference: &Difference, scale: MetricScale) -> (String, String) {
    let signed = |value: f64| format!("{}{}", if value > 0.0 { "+" } else { "" }, number(value, scale));
    let unit = match scale {
        MetricScale::Share => " pt",
        MetricScale::Milliseconds => " ms",
        _ => "",
    };
    let range = difference
        .interval
        .map(|ConfidenceInterval { low, high }| format!(" [{}, {}]", signed(low), signed(high)));
    let finding = match (difference.finding, difference.detectable) {
        (Significance::Higher, _) => "HIGHER".into(),
        (Significance::Lower, _) => "LOWER".into(),
        (Significance::NoVariation, _) => "cannot tell: no variation".into(),
        (Significance::NoneShown, Some(size)) if scale == MetricScale::Share && size > 1.0 => {
            "cannot tell yet".into()
        }
        (Significance::NoneShown, Some(size)) => {
            format!("no clear difference; one of {}{unit} would likely have shown", number(size, scale))
        }
        _ => format!("cannot tell: under {MIN_UNITS} units"),
    };
    (format!("{}{unit}{}", signed(difference.estimate), range.unwrap_or_default()), finding)
}

/// Formats a number without its unit.
pub(super) fn number(value: f64, scale: MetricScale) -> String {
    rounded(if scale == MetricScale::Share { value * 100.0 } else { value })
}

pub(super) fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
