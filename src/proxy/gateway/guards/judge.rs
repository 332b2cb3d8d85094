//! The task that owns the evidence, tests the guards on it, and keeps their findings.

use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use super::Guards;
use crate::core::config::{Config, Experiment};
use crate::core::drift::join;
use crate::core::experiment::{ArmState, ArmStatus, Stops};
use crate::core::guard::{Evidence, Observation};
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::services::{Subject, run_blocking};

const JUDGE_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Judge {
    evidence: Evidence,
    /// The configuration and the stops that the evidence was last set up for.
    known: Option<(Weak<Config>, Arc<Stops>)>,
}

pub async fn judge_guards(guards: Weak<Guards>, mut waiting: Receiver<Observation>) {
    let mut judge = Judge::default();
    loop {
        sleep(JUDGE_EVERY).await;
        let Some(guards) = guards.upgrade() else { return };
        // These come first, so that the configuration is at least as new as any of them.
        let observations = Vec::from_iter((0..waiting.len()).map_while(|_| waiting.try_recv().ok()));
        let (config, stops) = (guards.registry.snapshot().config().clone(), guards.stops());
        let has_changed = judge.follow(&config, &stops);
        if !config.experiments.is_empty() && !observations.is_empty() {
            run_blocking(|| judge.judge(&guards, &config, &stops, observations));
        } else if has_changed {
            judge.judge(&guards, &config, &stops, Vec::new());
        }
    }
}

impl Judge {
    /// Returns whether the configuration or the stops have changed.
    fn follow(&mut self, config: &Arc<Config>, stops: &Arc<Stops>) -> bool {
        let is_known = |(known_config, known_stops): &(Weak<Config>, Arc<Stops>)| {
            known_config.as_ptr() == Arc::as_ptr(config) && Arc::ptr_eq(known_stops, stops)
        };
        if self.known.as_ref().is_some_and(is_known) {
            return false;
        }
        self.evidence.configure(&config.experiments, stops);
        self.known = Some((Arc::downgrade(config), stops.clone()));
        true
    }

    fn judge(&mut self, guards: &Guards, config: &Config, stops: &Stops, observations: Vec<Observation>) {
        let services = &guards.registry.services;
        for score in observations.into_iter().flat_map(|observation| self.evidence.add(observation)) {
            services.metrics.experiments.count_score(&score);
        }
        let readings = |experiment: &Experiment| {
            let readings = self.evidence.readings(experiment);
            for reading in &readings {
                if let Some((status, reason)) = reading.harm(&experiment.baseline)
                    && status > stops.status(&experiment.name, &reading.arm)
                {
                    let state =
                        stops.changed(&experiment.name, &reading.arm, status, reason, Timestamp::now());
                    guards.merge(&Stops::key(&experiment.name, &reading.arm), &state);
                    guards.folder.get().inspect(|folder| folder.save_soon());
                }
            }
            (experiment.name.clone(), readings)
        };
        let readings = config.experiments.iter().map(readings).collect();
        *lock(&guards.readings) = readings;

        let stops = guards.stops();
        let mut harmful = Vec::new();
        for experiment in &config.experiments {
            for arm in experiment.arms() {
                services.metrics.experiments.show_status(
                    &experiment.name,
                    &arm.name,
                    stops.status(&experiment.name, &arm.name),
                );
                harmful.extend(
                    stops
                        .state(&experiment.name, &arm.name)
                        .and_then(|state| describe(experiment, &arm.name, state, &stops)),
                );
            }
        }
        services.findings.set(&Subject::Gateway, FindingCode::ArmHarmful, join(harmful.into_iter()));
        let without_data = config.experiments.iter().flat_map(|it| self.evidence.guards_without_data(it));
        services.findings.set(&Subject::Gateway, FindingCode::GuardWithoutData, join(without_data));
    }
}

fn describe(experiment: &Experiment, arm: &str, state: &ArmState, stops: &Stops) -> Option<String> {
    let Experiment { name, baseline, .. } = experiment;
    let baseline_runs = experiment.arms().any(|arm| arm.name == *baseline)
        && stops.status(name, baseline) != ArmStatus::Stopped;
    let what = match state.status {
        ArmStatus::Running => return None,
        ArmStatus::Warned => "is harmful, and still runs, as its guard only warns".to_owned(),
        ArmStatus::Stopped if !baseline_runs => "is stopped, and its users run as if not enrolled".to_owned(),
        ArmStatus::Stopped => format!("is stopped, and its users get `{baseline}`"),
    };
    Some(format!(
        "experiment `{name}`: arm `{arm}` {what}: {}. End it with retired = true, or lift this with \
         DELETE /api/experiments/{name}/arms/{arm}/stop",
        state.reason
    ))
}
