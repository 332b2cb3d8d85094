//! Judges an experiment before any request, by what it makes of one that says nothing.

use std::sync::Arc;

use super::alike::{self, Obstacle};
use super::{BackendClass, EnrolmentReason, Treatment};
use crate::core::config::{Config, Experiment, Model};
use crate::core::engine::{Endpoint, EngineSettings};
use crate::core::sampling::{RequestBody, RuleContext, silent_bodies};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExperimentProblem {
    pub experiment: String,
    pub message: String,
    /// It holds on the experiment's main route, in every mode and for every caller, so the experiment
    /// cannot work. Otherwise only some requests are left out.
    pub fatal: bool,
    /// Two arms would run alike.
    pub alike: bool,
}

/// What is known of one kind of backend.
#[derive(Clone)]
pub struct KnownBackend {
    pub settings: Arc<EngineSettings>,
    /// Empty if they are not known.
    pub models: Vec<String>,
}

/// `known` describes a pool's backends.
pub fn verify(config: &Config, known: impl Fn(&str) -> Vec<KnownBackend>) -> Vec<ExperimentProblem> {
    let mut troubles = Vec::new();
    for experiment in &config.experiments {
        for (name, model) in experiment.models(&config.models) {
            let adapter =
                config.model(name).and_then(|(entry, _)| name.strip_prefix(entry)).unwrap_or_default();
            // An adapter that cannot take part does not keep its base from it.
            let mut is_main = experiment.adapter_in(name).is_none();
            for endpoint in
                Endpoint::generating().filter(|endpoint| experiment.covers_surface(endpoint.surface))
            {
                let venues = |treatment: &Treatment| {
                    let own = model.served_as.as_ref().map(|served| format!("{served}{adapter}"));
                    let renamed = treatment.served_as(name).or(own);
                    let served = renamed.as_deref().unwrap_or(name);
                    let pools = config
                        .pools
                        .keys()
                        .filter(|pool| treatment.pools().unwrap_or(&model.pools).contains(pool));
                    let all: Vec<_> = pools
                        .flat_map(|pool| known(pool).into_iter().map(move |known| (pool, known)))
                        .collect();
                    let venue = |(pool, KnownBackend { settings, models }): &(&String, KnownBackend)| {
                        settings.dialect.route(endpoint)?;
                        Some(BackendClass::new(pool, settings, models, Some(served)))
                    };
                    let lists = |(_, known): &&(&String, KnownBackend)| {
                        known.models.iter().any(|listed| listed == served)
                    };
                    let any_lists = all.iter().any(|backend| lists(&backend));
                    let venues: Vec<_> =
                        all.iter().filter(|backend| !any_lists || lists(backend)).filter_map(venue).collect();
                    (all.is_empty() || !venues.is_empty()).then_some(venues)
                };
                if venues(&Treatment::default()).is_none() {
                    continue;
                }
                let (obstacles, all_fail) = obstacles(config, experiment, model, endpoint, &venues);
                let fatal = std::mem::take(&mut is_main) && all_fail;
                troubles.extend(obstacles.into_iter().map(|Obstacle { reason, message: why }| {
                    let consequence = if fatal { "" } else { "; such requests are not enrolled" };
                    let message = format!("model `{name}` on {}: {why}{consequence}", endpoint.path);
                    ExperimentProblem {
                        experiment: experiment.name.clone(),
                        message,
                        fatal,
                        alike: reason == EnrolmentReason::ArmsAlike,
                    }
                }));
            }
        }
    }
    troubles.sort();
    troubles.dedup();
    troubles
}

/// Also returns whether every request met one.
fn obstacles<'c>(
    config: &'c Config,
    experiment: &'c Experiment,
    model: &'c Model,
    endpoint: &'static Endpoint,
    venues: &impl Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> (Vec<Obstacle>, bool) {
    let (mut obstacles, mut all_fail) = (Vec::new(), true);
    for key in experiment.callers(&config.keys) {
        for body in silent_bodies(endpoint, Some(model)) {
            let Ok(request) = RequestBody::read(endpoint, body.as_bytes()) else { continue };
            let policy = RuleContext { model: Some(model), key, lenient: true, ..RuleContext::default() };
            match alike::compare(experiment, &Treatment::default(), &request, &policy, venues) {
                Ok(()) => all_fail = false,
                Err(obstacle) => {
                    obstacles.push(obstacle);
                    continue;
                }
            }
            let shares_traffic = |other: &&Experiment| {
                other.name != experiment.name
                    && other.covers_surface(endpoint.surface)
                    && other.models(&config.models).into_iter().any(|(_, theirs)| std::ptr::eq(theirs, model))
                    && other
                        .callers(&config.keys)
                        .into_iter()
                        .any(|theirs| theirs.map(std::ptr::from_ref) == key.map(std::ptr::from_ref))
            };
            for other in config.experiments.iter().filter(shares_traffic) {
                obstacles.extend(other.arms.iter().filter_map(|arm| {
                    let beside = Treatment::default().with(other, arm);
                    let obstacle = alike::compare(experiment, &beside, &request, &policy, venues).err()?;
                    let message =
                        format!("in arm `{}` of experiment `{}`, {}", arm.name, other.name, obstacle.message);
                    Some(Obstacle { message, ..obstacle })
                }));
            }
        }
    }
    (obstacles, all_fail)
}

impl std::fmt::Display for ExperimentProblem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "experiment `{}`, {}", self.experiment, self.message)?;
        if self.fatal && self.alike {
            f.write_str("; change an arm, or write aa = true if that is meant")?;
        }
        Ok(())
    }
}
