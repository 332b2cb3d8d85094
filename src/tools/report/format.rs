//! A report's sentences and table cells, which the terminal and the page share. None is escaped yet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::comparison::SettingSummary;
use super::metric::MetricScale;
use super::results::{ArmEstimate, Difference, Significance};
use super::samplers::{ArmMeasurement, ArmSampler};
use super::stats::{ConfidenceInterval, MIN_UNITS, NoInterval};
use super::{ExperimentReport, MetricResult, PhaseSummary, Validity, ValidityVerdict};

pub const ARM_COLUMNS: [&str; 8] =
    ["arm", "units", "share", "planned", "requests", "answered", "ran with", "evidence"];
pub const RESULT_COLUMNS: [&str; 5] = ["arm", "units", "mean", "difference", "finding"];
pub const METHOD: &str = "Each unit counts once. The 95% intervals hold however often you look.";

/// These notes put every figure in doubt, and so are shown beside the verdict.
const CAUTIONS: [&str; 11] = [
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

pub fn verdict(validity: &Validity) -> String {
    match validity.verdict {
        ValidityVerdict::Invalid => "INVALID: do not act on these results.".into(),
        ValidityVerdict::Unproven => "UNPROVEN: the log does not show that this experiment is valid.".into(),
        ValidityVerdict::Valid if validity.aa => {
            "VALID: an A/A test, whose arms are meant to run alike.".into()
        }
        ValidityVerdict::Valid => {
            let settings: BTreeSet<_> = validity.pairs.iter().flat_map(|pair| &pair.differ_in).collect();
            format!("VALID: the arms differed in {}.", list(settings.into_iter().cloned()))
        }
    }
}

/// Returns the lines that follow the verdict: its problems, then the cautions.
pub fn verdict_reasons(report: &ExperimentReport) -> impl Iterator<Item = String> {
    let cautions = report.notes.iter().filter(|note| CAUTIONS.contains(&note.code));
    let problems = report.validity.problems.iter().map(|problem| problem.message.clone());
    problems.chain(cautions.map(|note| format!("Caution. {}", note.message)))
}

pub fn phase(PhaseSummary { id, first, last, units, requests }: &PhaseSummary) -> String {
    let (Some(first), Some(last)) = (first, last) else { return format!("phase {id}: no enrolled request") };
    let units = count(*units as u64);
    let requests = count(*requests);
    format!("phase {id}: {units} units, {requests} requests, {} to {} UTC", minute(first), minute(last))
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
    let phases = report.other_phases.iter().map(|other| format!("Counted apart, {}.", phase(other)));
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

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// Formats a share. It never rounds to all or to none.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 1e-9 && percent < 0.1 => "<0.1%".into(),
        percent if percent > 99.9 && percent < 100.0 - 1e-9 => ">99.9%".into(),
        percent => format!("{}%", format!("{percent:.1}").trim_end_matches(".0")),
    }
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

fn difference(difference: &Difference, scale: MetricScale) -> (String, String) {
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
            format!("none shown; ±{}{unit} would show", number(size, scale))
        }
        _ => format!("cannot tell: under {MIN_UNITS} units"),
    };
    (format!("{}{unit}{}", signed(difference.estimate), range.unwrap_or_default()), finding)
}

/// Formats a number without its unit, to three significant digits or as a whole number.
fn number(value: f64, scale: MetricScale) -> String {
    let value = if scale == MetricScale::Share { value * 100.0 } else { value };
    match value.abs() {
        0.0 => "0".into(),
        size if !(1e-4..1e9).contains(&size) => format!("{value:.2e}"),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
