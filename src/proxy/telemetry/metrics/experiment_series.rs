//! The series of experiments, arms and mirrors. Only those of the configuration have any.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{PoisonError, RwLock};

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{CounterVec, IntCounterVec, IntGaugeVec};

use super::key_series::OUTCOMES;
use crate::core::config::Config;
use crate::core::experiment::{ArmStatus, EnrolmentReason};
use crate::core::guard::ArmScore;
use crate::core::metric::BuiltInMetric;
use crate::core::record::RequestRecord;

/// The label of the feedback whose name has no series of its own.
const OTHER_METRICS: &str = "(other)";
/// Clients choose the names of feedback, so an experiment has series for only so many, those that it names first.
const MAX_METRICS: usize = 16;

pub struct ExperimentSeries {
    pub enrolments: IntCounterVec,
    pub requests: IntCounterVec,
    pub outcomes: IntCounterVec,
    pub queries: IntCounterVec,
    pub hits: IntCounterVec,
    pub scores: IntCounterVec,
    pub score_values: CounterVec,
    pub harmful: IntGaugeVec,
    pub copies: IntCounterVec,
    /// A request that outlives its arm or mirror must not bring the series back.
    pub running: RwLock<Running>,
}

#[derive(Default)]
pub struct Running {
    experiments: BTreeMap<String, Labels>,
    mirrors: BTreeSet<String>,
}

struct Labels {
    arms: BTreeSet<String>,
    metrics: BTreeSet<String>,
}

impl ExperimentSeries {
    /// Starts the counters of the running arms at 0, and removes the series of all that has ended.
    pub fn configure(&self, config: &Config) {
        let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
        let mut before = std::mem::take(&mut running.experiments);
        running.mirrors = config.mirrors.iter().map(|mirror| mirror.name.clone()).collect();
        for experiment in &config.experiments {
            let named = experiment.guards.iter().map(|guard| &guard.metric).chain(&experiment.primary);
            let mut metrics =
                BTreeSet::from_iter(named.filter(|name| BuiltInMetric::named(name).is_none()).cloned());
            let seen = before.remove(&experiment.name).into_iter().flat_map(|labels| labels.metrics);
            for name in seen {
                if metrics.len() < MAX_METRICS {
                    metrics.insert(name);
                }
            }
            let arms = BTreeSet::from_iter(experiment.arms().map(|arm| arm.name.clone()));
            for arm in &arms {
                self.start_arm(&experiment.name, arm, &metrics);
            }
            running.experiments.insert(experiment.name.clone(), Labels { arms, metrics });
        }
        for counter in [&self.enrolments, &self.requests, &self.outcomes, &self.queries, &self.hits] {
            retain(counter, &running);
        }
        retain(&self.scores, &running);
        retain(&self.score_values, &running);
        retain(&self.harmful, &running);
        retain(&self.copies, &running);
    }

    pub fn count_request(&self, record: &RequestRecord) {
        let running = self.running.read().unwrap_or_else(PoisonError::into_inner);
        for (experiment, exposure) in &record.experiments {
            let Some(Labels { arms, .. }) = running.experiments.get(experiment) else { continue };
            self.enrolments.with_label_values(&[&**experiment, exposure.reason.into()]).inc();
            let Some(arm) = &exposure.arm else { continue };
            if exposure.reason != EnrolmentReason::Hashed || !arms.contains(arm) {
                continue;
            }
            let usage = record.usage.reported();
            let (prompt, cached) = usage.prompt_tokens.zip(usage.cached_tokens).unwrap_or_default();
            let labels = [experiment, arm];
            self.requests.with_label_values(&labels).inc();
            self.outcomes.with_label_values(&[experiment, &**arm, record.outcome.into()]).inc();
            self.queries.with_label_values(&labels).inc_by(prompt);
            self.hits.with_label_values(&labels).inc_by(cached.min(prompt));
        }
    }

    pub fn count_score(&self, ArmScore { experiment, arm, metric, value }: &ArmScore) {
        let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
        let Some(labels) = running.experiments.get_mut(experiment).filter(|it| it.arms.contains(arm)) else {
            return;
        };
        if labels.metrics.len() < MAX_METRICS {
            labels.metrics.insert(metric.clone());
        }
        let metric = if labels.metrics.contains(metric) { metric } else { OTHER_METRICS };
        self.scores.with_label_values(&[experiment, arm, metric]).inc();
        // A counter cannot go down, so negative scores have their own.
        let sign = if *value < 0.0 { "negative" } else { "positive" };
        self.score_values.with_label_values(&[experiment, arm, metric, sign]).inc_by(value.abs());
    }

    pub fn count_copy(&self, mirror: &str, outcome: &str) {
        if self.running.read().unwrap_or_else(PoisonError::into_inner).mirrors.contains(mirror) {
            self.copies.with_label_values(&[mirror, outcome]).inc();
        }
    }

    pub fn show_status(&self, experiment: &str, arm: &str, status: ArmStatus) {
        let running = self.running.read().unwrap_or_else(PoisonError::into_inner);
        let is_running = running.experiments.get(experiment).is_some_and(|labels| labels.arms.contains(arm));
        for (label, shown) in [("warned", ArmStatus::Warned), ("stopped", ArmStatus::Stopped)] {
            if is_running && status == shown {
                self.harmful.with_label_values(&[experiment, arm, label]).set(1);
            } else {
                self.harmful.remove_label_values(&[experiment, arm, label]).ok();
            }
        }
    }

    fn start_arm(&self, experiment: &str, arm: &str, metrics: &BTreeSet<String>) {
        for counter in [&self.queries, &self.hits, &self.requests] {
            counter.with_label_values(&[experiment, arm]);
        }
        for outcome in OUTCOMES {
            self.outcomes.with_label_values(&[experiment, arm, outcome.into()]);
        }
        for metric in metrics {
            self.scores.with_label_values(&[experiment, arm, metric]);
            self.score_values.with_label_values(&[experiment, arm, metric, "positive"]);
        }
    }
}

impl Running {
    fn has(&self, labels: &HashMap<&str, &str>) -> bool {
        if let Some(&mirror) = labels.get("mirror") {
            return self.mirrors.contains(mirror);
        }
        labels.get("experiment").and_then(|&name| self.experiments.get(name)).is_some_and(|own| {
            labels.get("arm").is_none_or(|&arm| own.arms.contains(arm))
                && labels
                    .get("metric")
                    .is_none_or(|&metric| metric == OTHER_METRICS || own.metrics.contains(metric))
        })
    }
}

/// Removes the series that are about nothing that runs.
fn retain<B: MetricVecBuilder>(metric: &MetricVec<B>, running: &Running) {
    for series in metric.collect().iter().flat_map(|family| family.get_metric()) {
        let labels = series.get_label().iter().map(|label| (label.name(), label.value())).collect();
        if !running.has(&labels) {
            metric.remove(&labels).ok();
        }
    }
}
