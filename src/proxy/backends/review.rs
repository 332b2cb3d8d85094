//! Checks the rules and the experiments against the backends, and turns the results into findings. This can take long,
//! so it runs after a change and never as part of one: off the async workers, and under no lock that a request needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{BackendRegistry, ExperimentMonitor, FleetSnapshot};
use crate::core::config::{ANY_MODEL, Config};
use crate::core::engine::EngineSettings;
use crate::core::experiment::ExperimentProblem;
use crate::core::fleet::{
    ActiveConfig, BackendInfo, BackendProfile, BackendView, FindingUpdate, FleetView, PoolWeights,
    UnservedModel,
};
use crate::core::planner::failing_experiments;
use crate::core::record::FindingCode;
use crate::core::sampling::{RuleRemark, review};
use crate::proxy::services::run_blocking;
use crate::proxy::telemetry::OTHER_MODEL;

/// Beyond this many pairs of a backend and a model, a backend with many models gets its cache counters only as requests
/// use them.
const MAX_PAIRS_AT_ZERO: usize = 2048;
const FEW_MODELS: usize = 2;

pub struct FleetReviewer {
    registry: Arc<BackendRegistry>,
    experiments: Arc<ExperimentMonitor>,
    /// Reviews take turns on it, so the last one to write its findings has seen the latest snapshot.
    cache: tokio::sync::Mutex<ReviewCache>,
}

/// The results for one configuration. A backend that returns unchanged needs no new ones.
#[derive(Default)]
struct ReviewCache {
    active: Option<Arc<ActiveConfig>>,
    remarks: Vec<PoolRemarks>,
    experiments: Option<(BackendKinds, Vec<ExperimentProblem>)>,
}

/// The pool and the profile of each group of backends that experiments are judged on.
type BackendKinds = Vec<(Arc<str>, BackendProfile)>;

struct PoolRemarks {
    pool: String,
    settings: Arc<EngineSettings>,
    remarks: BTreeSet<RuleRemark>,
}

impl FleetReviewer {
    pub fn new(registry: Arc<BackendRegistry>, experiments: Arc<ExperimentMonitor>) -> Arc<Self> {
        Arc::new(Self { registry, experiments, cache: tokio::sync::Mutex::default() })
    }

    /// Reviews the fleet after each change, for as long as the gateway runs. Changes in a burst get one review.
    pub async fn follow(self: Arc<Self>) {
        loop {
            self.registry.review_wanted.notified().await;
            self.review().await;
        }
    }

    pub async fn review(&self) {
        let cache = &mut *self.cache.lock().await;
        let snapshot = self.registry.snapshot();
        run_blocking(|| {
            self.start_counters(&snapshot);
            cache.keep_only(&snapshot.view);
            self.review_pools();
            for pool in snapshot.config().pools.keys() {
                self.review_backends(&snapshot, pool, cache);
            }
            self.experiments.set_problems(cache.failing_experiments(&snapshot.view));
        });
    }

    /// Returns an experiment that would fail on `staged`, unless it fails with the same arms now: a backend that has
    /// drifted must not keep a key from being revoked.
    pub async fn newly_failing_experiment(&self, staged: &FleetView) -> Option<ExperimentProblem> {
        let cache = &mut *self.cache.lock().await;
        let current = self.registry.snapshot();
        let phase = |config: &Config, name: &str| {
            config
                .experiments
                .iter()
                .find(|experiment| experiment.name == name)
                .map(|experiment| experiment.phase.clone())
        };
        run_blocking(|| {
            let standing = cache.failing_experiments(&current.view);
            cache.failing_experiments(staged).into_iter().find(
                |ExperimentProblem { experiment: name, .. }| {
                    let fails_now = standing.iter().any(|problem| problem.experiment == *name);
                    !fails_now || phase(staged.config(), name) != phase(current.config(), name)
                },
            )
        })
    }

    /// Returns a model that no backend of `staged` would serve, unless none serves it now either.
    pub fn newly_unserved_model(&self, staged: &FleetView) -> Option<UnservedModel> {
        let now = self.registry.snapshot().view.unserved_models();
        let is_new =
            |model: &UnservedModel| !now.iter().any(|it| it.user == model.user && it.name == model.name);
        staged.unserved_models().into_iter().find(is_new)
    }

    /// Sets the findings that are about whole pools.
    fn review_pools(&self) {
        let view = &self.registry.snapshot().view;
        let unserved = view.unserved_models();
        for pool in view.config().pools.keys() {
            let updates = [
                (FindingCode::PairUnfit, view.pair_misfit(pool)),
                (FindingCode::PoolDown, view.pool_down(pool)),
                (FindingCode::ModelUnserved, UnservedModel::in_pool(&unserved, pool)),
            ];
            self.registry.set_pool_findings(pool, updates);
        }
    }

    fn review_backends(&self, snapshot: &FleetSnapshot, pool: &str, cache: &mut ReviewCache) {
        let config = snapshot.config();
        let up = snapshot.view.backends_in(pool).filter(|backend| backend.status.is_up);
        let up: Vec<_> = up.filter_map(|backend| Some((&*backend.name, backend.info.as_deref()?))).collect();
        let in_pool = snapshot
            .backends()
            .iter()
            .filter(|backend| config.weights_group(&backend.pool) == config.weights_group(pool));
        let weights: Vec<_> = in_pool.map(|backend| (&*backend.name, backend.state().weights)).collect();
        let pool_weights: PoolWeights = weights.iter().map(|(name, weights)| (*name, &**weights)).collect();
        let now = self.registry.services.uptime();
        // Each backend is compared with all the others, and most are alike.
        let mut reviewed: Vec<(&BackendInfo, bool, Vec<FindingUpdate>)> = Vec::new();
        for view in snapshot.view.backends_in(pool) {
            let (Some(info), Some(backend)) = (view.info.as_deref(), snapshot.backend(view.id)) else {
                continue;
            };
            let is_up = view.status.is_up;
            let known = reviewed
                .iter()
                .position(|(other, was_up, _)| *was_up == is_up && is_reviewed_alike(other, info));
            let index = known.unwrap_or(reviewed.len());
            if known.is_none() {
                let remarks = cache.remarks(config, pool, info.settings());
                reviewed.push((
                    info,
                    is_up,
                    info.findings(config, pool, if is_up { &up } else { &[] }, remarks),
                ));
            }
            let mut updates = reviewed[index].2.clone();
            let state = backend.state();
            if !state.pool.is_prefill {
                updates.push((FindingCode::NoHandover, None));
            }
            state.weights.add_findings(now, &backend.name, &state.pool, &pool_weights, &mut updates);
            self.registry.set_findings(backend, updates);
        }
    }

    /// Starts the backends' cache counters at 0, so that the first request shows in a rate.
    fn start_counters(&self, snapshot: &FleetSnapshot) {
        let metrics = &self.registry.services.metrics;
        let mut labelled = Vec::new();
        for group in &snapshot.view.groups {
            let labels = model_labels(snapshot.config(), &group.members[0]);
            metrics.allow_models(&labels);
            labelled.push((group, labels));
        }
        let pairs: usize = labelled.iter().map(|(group, labels)| group.members.len() * labels.len()).sum();
        for (group, labels) in
            labelled.iter().filter(|(_, labels)| pairs <= MAX_PAIRS_AT_ZERO || labels.len() <= FEW_MODELS)
        {
            for backend in group.members.iter().filter_map(|view| snapshot.backend(view.id)) {
                self.registry.if_installed(backend, || {
                    metrics.start_cache_counters(&group.pool, &backend.name, labels)
                });
            }
        }
    }
}

impl ReviewCache {
    fn switch_to(&mut self, fleet: &FleetView) {
        if !self.active.as_ref().is_some_and(|active| Arc::ptr_eq(active, &fleet.active)) {
            *self = Self { active: Some(fleet.active.clone()), ..Self::default() };
        }
    }

    /// Drops the results for other configurations, and for settings that no backend has any more.
    fn keep_only(&mut self, fleet: &FleetView) {
        self.switch_to(fleet);
        let profiles = || fleet.groups.iter().filter_map(|group| group.profile.as_ref());
        self.remarks.retain(|known| profiles().any(|profile| profile.has_settings(&known.settings)));
    }

    fn remarks(
        &mut self,
        config: &Config,
        pool: &str,
        settings: &Arc<EngineSettings>,
    ) -> &BTreeSet<RuleRemark> {
        let known = self.remarks.iter().position(|known| known.pool == pool && known.settings == *settings);
        let index = known.unwrap_or(self.remarks.len());
        if known.is_none() {
            let remarks = review(config, pool, settings);
            self.remarks.push(PoolRemarks { pool: pool.to_owned(), settings: settings.clone(), remarks });
        }
        &self.remarks[index].remarks
    }

    fn failing_experiments(&mut self, fleet: &FleetView) -> Vec<ExperimentProblem> {
        self.switch_to(fleet);
        let groups = fleet.groups.iter().filter(|group| !group.is_wholly_excluded());
        let kinds: BackendKinds =
            groups.filter_map(|group| Some((group.pool.clone(), group.profile.clone()?))).collect();
        self.experiments.take_if(|(known, _)| *known != kinds);
        self.experiments.get_or_insert_with(|| (kinds, failing_experiments(fleet))).1.clone()
    }
}

/// Returns whether the two have all in common that [`BackendInfo::findings`] reads.
fn is_reviewed_alike(a: &BackendInfo, b: &BackendInfo) -> bool {
    a.profile == b.profile
        && a.running == b.running
        && a.reports_cached == b.reports_cached
        && a.key_refusal == b.key_refusal
}

/// Returns the values of the label `model` under which this backend's requests can be counted.
fn model_labels<'a>(config: &'a Config, backend: &'a BackendView) -> BTreeSet<&'a str> {
    let has_pool = |pools: &[String]| pools.iter().any(|pool| **pool == *backend.pool);
    let entries = config.models.iter().filter(|(_, model)| has_pool(&model.pools));
    let mut labels: BTreeSet<_> = entries.map(|(name, _)| name.as_str()).collect();
    for experiment in &config.experiments {
        if experiment.arms().any(|arm| arm.pools.as_deref().is_some_and(has_pool)) {
            labels.extend(experiment.models(&config.models).into_iter().map(|(name, _)| name));
        }
    }
    if labels.remove(ANY_MODEL) || config.models.is_empty() {
        match backend.info.as_ref().and_then(|info| info.profile.models.as_ref()) {
            Some(models) => labels.extend(models.names().iter().map(String::as_str)),
            None => labels.extend([OTHER_MODEL]),
        }
    }
    labels
}
