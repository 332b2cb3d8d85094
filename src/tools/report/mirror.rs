//! Compares a mirror's copies with their originals, pair by pair. Each copy's record has all that this needs.

mod format;

use std::collections::BTreeMap;

use serde::Serialize;

pub use self::format::COLUMNS;
use super::names::clipped;
use super::results::Difference;
use super::{ExperimentTotals, ReadStats, ReportError, ReportNote, ValidityVerdict, phase_named};
use crate::core::metric::MetricScale::{self, Milliseconds, Share, Tokens};
use crate::core::record::{MAX_MAGNITUDE, MirrorRecord, Pair, PairSide};
use crate::core::stats::{Confidence, MetricShape, RunningStats};
use crate::core::words::{count, percent};

const MAX_PHASES: usize = 256;
/// The most names in each table of reasons, settings or models. Further ones are left out.
const MAX_NAMES: usize = 64;

/// What is compared, over the pairs in which both requests have it.
const METRICS: [PairMetric; 8] = [
    PairMetric { name: "error", label: "errors", scale: Share, read: |side| Some(side.error.into()) },
    PairMetric { name: "ttft_ms", label: "first token", scale: Milliseconds, read: |side| side.ttft_ms },
    PairMetric {
        name: "duration_ms",
        label: "total time",
        scale: Milliseconds,
        read: |side| side.duration_ms,
    },
    PairMetric {
        name: "output_tokens",
        label: "output length",
        scale: Tokens,
        read: |side| side.output_tokens,
    },
    PairMetric { name: "cut_off", label: "cut off", scale: Share, read: |side| side.cut_off.map(f64::from) },
    PairMetric {
        name: "json_parses",
        label: "JSON parses",
        scale: Share,
        read: |side| side.json_parses.map(f64::from),
    },
    PairMetric {
        name: "calls_tool",
        label: "calls a tool",
        scale: Share,
        read: |side| side.calls_tool.map(f64::from),
    },
    PairMetric {
        name: "tool_calls_parse",
        label: "tool calls parse",
        scale: Share,
        read: |side| side.tool_calls_parse.map(f64::from),
    },
];

struct PairMetric {
    name: &'static str,
    label: &'static str,
    scale: MetricScale,
    read: fn(&PairSide) -> Option<f64>,
}

/// One phase of a mirror, as it is read.
#[derive(Default)]
pub struct MirrorTotals {
    phase: MirrorPhase,
    dropped: Counts,
    /// The pairs in which both were answered, and those of them that are known to have run differently.
    answered: u64,
    differing: u64,
    differ_in: Counts,
    original: Counts,
    copy: Counts,
    greedy: GreedyPairs,
    /// For each of [`METRICS`]: the originals' figures, the copies', and each copy's less its original's.
    samples: [[RunningStats; 3]; METRICS.len()],
}

#[derive(Clone, Default, Serialize)]
pub struct Counts(BTreeMap<String, u64>);

/// The result for one phase of one mirror. Its JSON form is what `report --json` prints.
#[derive(Serialize)]
pub struct MirrorReport {
    pub mirror: String,
    pub phase: MirrorPhase,
    pub other_phases: Vec<MirrorPhase>,
    pub verdict: ValidityVerdict,
    pub problems: Vec<ReportNote>,
    /// The copies that were not compared, by reason.
    pub dropped: Counts,
    /// For each setting, the number of answered pairs that differed in it.
    pub differ_in: Counts,
    /// The number of answered pairs for each pool, model and weights that the originals and the copies ran on.
    pub originals_ran_on: Counts,
    pub copies_ran_on: Counts,
    pub greedy: GreedyPairs,
    pub metrics: Vec<PairedResult>,
    pub notes: Vec<ReportNote>,
    pub log: ReadStats,
}

#[derive(Clone, Default, Serialize)]
pub struct MirrorPhase {
    pub id: String,
    pub first: String,
    pub last: String,
    pub pairs: u64,
}

/// The pairs in which both requests were greedy, and both answers could be read.
#[derive(Clone, Copy, Default, Serialize)]
pub struct GreedyPairs {
    pub pairs: u64,
    pub same_answer: u64,
}

#[derive(Serialize)]
pub struct PairedResult {
    pub name: &'static str,
    pub label: &'static str,
    pub scale: MetricScale,
    pub pairs: u64,
    pub original: f64,
    pub copy: f64,
    /// The copies' mean less the originals'.
    pub difference: Difference,
}

impl MirrorTotals {
    /// Adds a copy to its phase, and returns whether there was room for that.
    pub(super) fn add_to(phases: &mut Vec<Self>, copy: &MirrorRecord, time: &str) -> bool {
        let (id, time) = (clipped(&copy.phase), clipped(time));
        if phases.len() < MAX_PHASES && phases.iter().all(|known| known.phase.id != id) {
            let phase = MirrorPhase { id: id.into(), first: time.into(), last: time.into(), pairs: 0 };
            phases.push(Self { phase, ..Self::default() });
        }
        let Some(totals) = phases.iter_mut().find(|known| known.phase.id == id) else { return false };
        if time < &*totals.phase.first {
            time.clone_into(&mut totals.phase.first);
        } else if time > &*totals.phase.last {
            time.clone_into(&mut totals.phase.last);
        }
        match &copy.pair {
            Some(pair) => totals.add_pair(pair),
            None => totals.dropped.add(copy.dropped.as_deref().unwrap_or("unknown")),
        }
        true
    }

    fn add_pair(&mut self, Pair { original, copy, differ_in, greedy, same_answer }: &Pair) {
        self.phase.pairs += 1;
        for (metric, samples) in METRICS.iter().zip(&mut self.samples) {
            let read = |side| (metric.read)(side).filter(|value| value.abs() < MAX_MAGNITUDE);
            if let Some((original, copy)) = read(original).zip(read(copy)) {
                samples
                    .iter_mut()
                    .zip([original, copy, copy - original])
                    .for_each(|(sample, value)| sample.add(value));
            }
        }
        if original.error || copy.error {
            return;
        }
        self.answered += 1;
        self.differing += u64::from(!differ_in.is_empty());
        differ_in.iter().for_each(|setting| self.differ_in.add(setting));
        self.original.add(&format::place(original));
        self.copy.add(&format::place(copy));
        if let (true, Some(is_same)) = (greedy, same_answer) {
            self.greedy.pairs += 1;
            self.greedy.same_answer += u64::from(*is_same);
        }
    }

    fn results(&self) -> Vec<PairedResult> {
        let with_data = METRICS.iter().zip(&self.samples).filter(|(_, [original, ..])| original.units > 0);
        let confidence = Confidence::REPORT.split(with_data.clone().count());
        let result = |(metric, [original, copy, difference]): (&PairMetric, &[RunningStats; 3])| {
            let shape = if metric.scale == Share { MetricShape::Share } else { MetricShape::Unbounded };
            PairedResult {
                name: metric.name,
                label: metric.label,
                scale: metric.scale,
                pairs: difference.units,
                original: original.mean,
                copy: copy.mean,
                difference: Difference::of(difference.mean, difference.of_pairs(shape, confidence)),
            }
        };
        with_data.map(result).collect()
    }

    fn problem(&self) -> Option<ReportNote> {
        if self.answered == 0 {
            let message = "In no pair were both requests answered, so the rest is unproven. `audit list --mirror NAME` \
                           shows how the copies ended.";
            return Some(ReportNote::new("nothing_ran", message.into()));
        }
        let share = percent(self.differing as f64 / self.answered as f64);
        let message =
            format!("Only {share} of the copies are known to have run differently from their originals.");
        (self.differing * 2 < self.answered).then(|| ReportNote::new("copies_alike", message))
    }
}

impl MirrorReport {
    /// Returns whether the name that was read for is a mirror's. If it has been an experiment's too, the later use counts.
    pub fn suits(totals: &ExperimentTotals) -> bool {
        let last_copy = totals.mirror.iter().map(|totals| &totals.phase.last).max();
        last_copy > totals.phases.iter().filter_map(|phase| phase.last.as_ref()).max()
    }

    /// Reports on `phase`, or else on the phase with the newest copy.
    pub fn new(totals: ExperimentTotals, phase: Option<&str>) -> Result<Self, ReportError> {
        let latest =
            totals.mirror.iter().max_by_key(|totals| &totals.phase.last).map(|totals| &*totals.phase.id);
        let chosen =
            phase_named(&totals.mirror, phase.or(latest).unwrap_or_default(), |totals| &totals.phase.id)?;
        if chosen.phase.pairs == 0 {
            let why = super::format::reasons(&chosen.dropped.0);
            return Err(ReportError::NoPairs {
                name: totals.experiment,
                phase: chosen.phase.id.clone(),
                why,
            });
        }
        let problems = Vec::from_iter(chosen.problem());
        let mut notes = Vec::new();
        let dropped: u64 = chosen.dropped.0.values().sum();
        if dropped > chosen.phase.pairs {
            let message = format!(
                "{} copies were dropped, so the pairs are mostly of quiet times. Lower `share`, or raise `concurrency` if the pool has room.",
                count(dropped)
            );
            notes.push(ReportNote::new("mostly_dropped", message));
        }
        if chosen.answered > 0 && !chosen.differ_in.0.contains_key("pool") {
            let message =
                "Copies run in their originals' pool, and find its cache warm, which flatters their times.";
            notes.push(ReportNote::new("shared_backends", message.into()));
        }
        // Feedback is for experiments, and a mirror has none to miss.
        notes.extend(totals.log.notes().filter(|note| !note.code.starts_with("feedback")));
        let others = totals.mirror.iter().map(|other| other.phase.clone());
        Ok(Self {
            phase: chosen.phase.clone(),
            other_phases: others.filter(|other| other.id != chosen.phase.id).collect(),
            verdict: if problems.is_empty() { ValidityVerdict::Valid } else { ValidityVerdict::Unproven },
            problems,
            dropped: chosen.dropped.clone(),
            differ_in: chosen.differ_in.clone(),
            originals_ran_on: chosen.original.clone(),
            copies_ran_on: chosen.copy.clone(),
            greedy: chosen.greedy,
            metrics: chosen.results(),
            notes,
            mirror: totals.experiment,
            log: totals.log,
        })
    }
}

impl Counts {
    fn add(&mut self, name: &str) {
        if self.0.len() < MAX_NAMES || self.0.contains_key(name) {
            *self.0.entry(clipped(name).to_owned()).or_default() += 1;
        }
    }
}
