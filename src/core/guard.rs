//! Tests the experiments' guards while they run, with the statistics of `report` and in bounded memory.
//!
//! Every replica folds the same [`Observation`]s into its [`Evidence`], its own and those of the others. Their order does
//! not matter, and one that comes again soon changes nothing.

mod observation;
mod scores;
#[cfg(test)]
mod tests;
mod unit_table;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::Serialize;

pub use self::observation::Observation;
use self::observation::{ArmId, ObservedRequest};
use self::scores::{JoinedScore, ScoreJoin};
use self::unit_table::UnitTable;
use crate::core::config::{Experiment, Guard};
use crate::core::experiment::{ArmStatus, Stops};
use crate::core::metric::{BuiltInMetric, WeightedSum};
use crate::core::stats::{Confidence, ConfidenceInterval, MetricShape, RunningStats};
use crate::core::words::{count, rounded};

/// A guard without a single value after so many requests is taken to have the wrong name.
const REQUESTS_WITHOUT_DATA: u64 = 100;
/// So many names of feedback are kept for an arm, to show what came in place of a guard's.
const MAX_OTHER_METRICS: usize = 8;

/// What the arms of the running phases have shown so far.
#[derive(Default)]
pub struct Evidence {
    arms: HashMap<ArmId, ArmEvidence>,
    scores: ScoreJoin,
}

struct ArmEvidence {
    experiment: String,
    arm: String,
    /// Earlier requests do not count, because an operator has lifted a stop since.
    since: Option<Timestamp>,
    requests: u64,
    /// There is one table for each guard, by its metric.
    tables: BTreeMap<String, UnitTable>,
    other_metrics: BTreeSet<String>,
}

/// A score that this replica was sent, with the arm of its request.
pub struct ArmScore {
    pub experiment: String,
    pub arm: String,
    pub metric: String,
    pub value: f64,
}

/// How one arm stands by one guard.
#[derive(Clone, Serialize)]
pub struct GuardReading {
    pub arm: String,
    #[serde(flatten)]
    pub guard: Guard,
    pub units: u64,
    pub mean: Option<f64>,
    pub baseline_units: u64,
    pub baseline_mean: Option<f64>,
    /// Where the arm's mean less the baseline's lies.
    pub difference: Option<ConfidenceInterval>,
}

impl Evidence {
    /// Makes these the running experiments. What is known of a phase that goes on is kept, unless a stop was lifted.
    pub fn configure(&mut self, experiments: &[Experiment], stops: &Stops) {
        let mut known = std::mem::take(&mut self.arms);
        for experiment in experiments {
            let since = stops.last_lift(&experiment.name);
            for arm in experiment.arms() {
                let id = ArmId::of(&experiment.name, &experiment.phase, &arm.name);
                let mut evidence =
                    known.remove(&id).filter(|known| known.since == since).unwrap_or_else(|| ArmEvidence {
                        experiment: experiment.name.clone(),
                        arm: arm.name.clone(),
                        since,
                        requests: 0,
                        tables: BTreeMap::new(),
                        other_metrics: BTreeSet::new(),
                    });
                evidence.watch(&experiment.guards);
                self.arms.insert(id, evidence);
            }
        }
        if self.arms.is_empty() {
            self.scores = ScoreJoin::default();
        }
    }

    /// Returns the scores to count in this replica's metrics.
    pub fn add(&mut self, observation: Observation) -> Vec<ArmScore> {
        let joined = match observation {
            Observation::Request(request) if self.scores.has(&request) => return Vec::new(),
            Observation::Request(request) => {
                self.add_request(&request);
                self.scores.add_request(request)
            }
            Observation::Score(score) => self.scores.add_score(score),
        };
        joined.into_iter().filter_map(|score| self.add_score(score)).collect()
    }

    /// Compares each arm with the baseline, by each guard.
    pub fn readings(&mut self, experiment: &Experiment) -> Vec<GuardReading> {
        let arms = experiment.arms().filter(|arm| arm.name != experiment.baseline);
        let confidence = Confidence::GUARD.split(experiment.guards.len() * arms.clone().count());
        let mut readings = Vec::new();
        for guard in &experiment.guards {
            let baseline = self.sample(experiment, &experiment.baseline, guard);
            for arm in arms.clone() {
                let own = self.sample(experiment, &arm.name, guard);
                let shape = BuiltInMetric::named(&guard.metric)
                    .map_or_else(|| MetricShape::of_scores([&own, &baseline]), BuiltInMetric::shape);
                readings.push(GuardReading {
                    arm: arm.name.clone(),
                    guard: guard.clone(),
                    units: own.units,
                    mean: (own.units > 0).then_some(own.mean),
                    baseline_units: baseline.units,
                    baseline_mean: (baseline.units > 0).then_some(baseline.mean),
                    difference: own
                        .minus(&baseline, shape, confidence)
                        .ok()
                        .map(|contrast| contrast.interval),
                });
            }
        }
        readings
    }

    /// Returns a sentence for each of the experiment's guards whose metric has never come.
    pub fn guards_without_data(&self, experiment: &Experiment) -> Vec<String> {
        let arms = || self.arms.values().filter(|arm| arm.experiment == experiment.name);
        let has_no_data = |guard: &&Guard| {
            let tables = || arms().filter_map(|arm| Some((arm.requests, arm.tables.get(&guard.metric)?)));
            tables().all(|(_, table)| table.is_empty())
                && tables().map(|(requests, table)| requests - table.began_at).sum::<u64>()
                    >= REQUESTS_WITHOUT_DATA
        };
        let describe = |guard: &Guard| {
            let others = BTreeSet::from_iter(arms().flat_map(|arm| &arm.other_metrics).map(String::as_str));
            let hint = match (BuiltInMetric::named(&guard.metric), others.is_empty()) {
                (Some(_), _) => "no reply has had it".to_owned(),
                (None, true) => "it is not a built-in metric, and no feedback has come".to_owned(),
                (None, false) => format!("feedback has come only as {}", Vec::from_iter(others).join(", ")),
            };
            format!(
                "experiment `{}`: the guard on `{}` has had no value in {REQUESTS_WITHOUT_DATA} requests or more, and \
                 protects nobody; {hint}",
                experiment.name, guard.metric
            )
        };
        experiment.guards.iter().filter(has_no_data).map(describe).collect()
    }

    fn add_request(&mut self, request: &ObservedRequest) {
        for place in &request.places {
            let Some(arm) = self.arm_at(place.arm, request.time) else { continue };
            arm.requests += 1;
            for &(metric, value) in &request.values {
                if let Some(table) = arm.tables.get_mut(<&str>::from(metric)) {
                    table.add(place.unit, value);
                }
            }
        }
    }

    fn add_score(
        &mut self,
        JoinedScore { place, requested, score, replaces }: JoinedScore,
    ) -> Option<ArmScore> {
        let arm = self.arm_at(place.arm, requested)?;
        // A client's score must not pass for a figure of the gateway's own.
        match arm.tables.get_mut(&score.metric).filter(|_| BuiltInMetric::named(&score.metric).is_none()) {
            Some(table) => match replaces {
                Some(old) => table.replace(place.unit, old, score.value),
                None => table.add(place.unit, WeightedSum::one(score.value)),
            },
            None if arm.other_metrics.len() < MAX_OTHER_METRICS => {
                _ = arm.other_metrics.insert(score.metric.clone())
            }
            None => {}
        }
        score.was_posted_here.then(|| ArmScore {
            experiment: arm.experiment.clone(),
            arm: arm.arm.clone(),
            metric: score.metric,
            value: score.value,
        })
    }

    /// Returns the arm if it runs, and a request of this time counts for it.
    fn arm_at(&mut self, id: ArmId, time: Timestamp) -> Option<&mut ArmEvidence> {
        self.arms.get_mut(&id).filter(|arm| arm.since <= Some(time))
    }

    fn sample(&mut self, experiment: &Experiment, arm: &str, guard: &Guard) -> RunningStats {
        let arm = self.arms.get_mut(&ArmId::of(&experiment.name, &experiment.phase, arm));
        arm.and_then(|arm| arm.tables.get_mut(&guard.metric)).map(UnitTable::sample).unwrap_or_default()
    }
}

impl ArmEvidence {
    fn watch(&mut self, guards: &[Guard]) {
        self.tables.retain(|metric, _| guards.iter().any(|guard| guard.metric == *metric));
        for guard in guards {
            self.tables.entry(guard.metric.clone()).or_insert_with(|| UnitTable::new(self.requests));
        }
    }
}

impl GuardReading {
    /// Returns what is to become of the arm and why, if it is worse than the baseline by more than the margin.
    pub fn harm(&self, baseline: &str) -> Option<(ArmStatus, String)> {
        let Guard { metric, better, margin, warn_only } = &self.guard;
        if better.shortfall(self.difference?) <= *margin {
            return None;
        }
        let reason = format!(
            "{metric} is {} over {} units, against {} over {} in {baseline}",
            rounded(self.mean?),
            count(self.units),
            rounded(self.baseline_mean?),
            count(self.baseline_units),
        );
        Some((if *warn_only { ArmStatus::Warned } else { ArmStatus::Stopped }, reason))
    }
}
