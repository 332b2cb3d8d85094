//! Judges experiments without a look at any backend.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{ExperimentProblem, KnownBackend, verify};
use crate::core::config::{Config, Pool};
use crate::core::engine::EngineFamily;

/// What is wrong with the experiments, whichever of the engines in [`Pool::ASSUMED`] a pool turns out to run.
pub fn verify_offline(config: &Config) -> Vec<ExperimentProblem> {
    let [one, other] = Pool::ASSUMED.map(|family| {
        let known: BTreeMap<_, _> = config
            .pools
            .iter()
            .map(|(name, pool)| {
                (name.as_str(), KnownBackend { settings: Arc::new(pool.assumed(family)), models: Vec::new() })
            })
            .collect();
        verify(config, |pool| known.get(pool).cloned().into_iter().collect())
    });
    let fails = |all: &[ExperimentProblem], name: &str| {
        all.iter().any(|trouble| trouble.fatal && trouble.experiment == name)
    };
    let hedge = |(trouble, family): (&ExperimentProblem, EngineFamily)| match trouble.fatal
        && !(fails(&one, &trouble.experiment) && fails(&other, &trouble.experiment))
    {
        true => ExperimentProblem {
            fatal: false,
            message: format!("{}; if its pool runs {family}, `serve` will refuse it", trouble.message),
            ..trouble.clone()
        },
        false => trouble.clone(),
    };
    let all = [&one, &other]
        .into_iter()
        .zip(Pool::ASSUMED)
        .flat_map(|(all, family)| all.iter().map(move |trouble| (trouble, family)));
    all.map(hedge).collect()
}
