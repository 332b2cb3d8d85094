//! Checks experiments without inspecting any backend, once for each of the engines in [`Pool::ASSUMED`].

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{ExperimentProblem, KnownBackend, fatal_problems, verify};
use crate::core::config::{Config, Pool};
use crate::core::engine::EngineFamily;

/// Returns every problem of the experiments. One is fatal only if its experiment fails whichever engine the pools
/// turn out to run.
pub fn verify_offline(config: &Config) -> Vec<ExperimentProblem> {
    merge(Pool::ASSUMED.map(|family| verify(config, |pool| assumed_backends(config, pool, family))))
}

/// Returns only the fatal problems that [`verify_offline`] would, at the lower cost of [`fatal_problems`].
pub fn fatal_problems_offline(config: &Config) -> Vec<ExperimentProblem> {
    let by_family =
        Pool::ASSUMED.map(|family| fatal_problems(config, |pool| assumed_backends(config, pool, family)));
    let mut problems = merge(by_family);
    problems.retain(|problem| problem.fatal);
    problems
}

fn assumed_backends(config: &Config, pool: &str, family: EngineFamily) -> Vec<KnownBackend> {
    let Some(pool) = config.pools.get(pool) else { return Vec::new() };
    vec![KnownBackend { settings: Arc::new(pool.assumed(family)), models: Vec::new() }]
}

/// Joins the problems found for each assumed engine. One that is fatal on only one of them becomes a warning.
fn merge(by_family: [Vec<ExperimentProblem>; 2]) -> Vec<ExperimentProblem> {
    let failing = by_family.each_ref().map(|problems| {
        let fatal = problems.iter().filter(|problem| problem.fatal);
        fatal.map(|problem| problem.experiment.clone()).collect::<BTreeSet<_>>()
    });
    let mut merged = Vec::new();
    for (problems, family) in by_family.into_iter().zip(Pool::ASSUMED) {
        for mut problem in problems {
            if problem.fatal && !failing.iter().all(|names| names.contains(&problem.experiment)) {
                problem.fatal = false;
                problem.message += &format!("; if its pool runs {family}, `serve` will refuse it");
            }
            merged.push(problem);
        }
    }
    merged
}
