//! Checks experiments before any request, by what they make of requests that set no parameter.
//!
//! The work grows with the number of distinct rule sets, not with keys times models. Keys with equal rules are one
//! [`CallerGroup`]. Models with equal rules are checked together, and those whose backends are alike too (see
//! [`CheckInputs`]) share one result, to which only the model's name is added.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use super::classes::ClassCache;
use super::compare::{ArmOutcome, EnrolmentObstacle, SamplingBehaviour, compare_arms};
use super::pool_index::{KnownBackend, PoolIndex};
use super::{EnrolmentReason, Treatment};
use crate::core::config::{Arm, Config, Experiment, Key, Mode, Model, RuleSetId};
use crate::core::engine::{Endpoint, EngineSettings};
use crate::core::sampling::{PlanFn, RequestBody, RuleContext, SamplingPlan, minimal_bodies};

/// A reason why some or all of an experiment's requests cannot be enrolled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExperimentProblem {
    pub experiment: String,
    pub message: String,
    /// The problem holds on the experiment's main route, in every mode and for every caller, so the experiment
    /// cannot work. Otherwise only some requests are left out.
    pub fatal: bool,
    /// Two arms would run alike.
    pub alike: bool,
}

/// Returns every problem of the experiments, sorted. `backends_of` describes a pool's backends, and is called once for
/// each pool.
pub fn verify(config: &Config, backends_of: impl Fn(&str) -> Vec<KnownBackend>) -> Vec<ExperimentProblem> {
    find_problems(config, backends_of, ProblemFilter::Any, &SamplingPlan::new)
}

/// Returns only the fatal problems that [`verify`] would. It is much cheaper where experiments overlap, because it
/// need not try each arm beside each arm of the others.
pub fn fatal_problems(
    config: &Config,
    backends_of: impl Fn(&str) -> Vec<KnownBackend>,
) -> Vec<ExperimentProblem> {
    find_problems(config, backends_of, ProblemFilter::Fatal, &SamplingPlan::new)
}

/// Which problems a check looks for.
#[derive(Clone, Copy, PartialEq)]
enum ProblemFilter {
    Any,
    Fatal,
}

/// One experiment on one of its models, which is the target of a check.
struct ExperimentModel<'c> {
    /// The experiment's index in the configuration.
    experiment: usize,
    /// The name that clients ask for.
    name: &'c str,
    /// The name in `[models]` that `name` falls under.
    entry: &'c str,
    model: &'c Model,
    /// The next route that has backends is the main one, on which a problem can be fatal.
    awaits_main_route: bool,
}

/// All of an experiment's callers that have one rule set.
struct CallerGroup<'c> {
    key: Option<&'c Key>,
    /// The indices of the experiments that cover at least one of them.
    experiments: BTreeSet<usize>,
}

/// Everything besides the model's rules and the route that a target's obstacles depend on.
#[derive(PartialEq, Eq, Hash)]
struct CheckInputs {
    experiment: usize,
    /// The indices of the other experiments on this model and route.
    overlapping: Vec<usize>,
    /// The classes at each destination that the arms can give.
    destinations: Vec<Option<Vec<ClassShape>>>,
}

/// A class of backend without the name of its model, of which only equality with other names matters.
#[derive(PartialEq, Eq, Hash)]
struct ClassShape {
    pool: String,
    served_index: usize,
    settings: *const EngineSettings,
}

/// What an experiment's requests meet on one model and route.
struct RouteObstacles {
    distinct: Vec<EnrolmentObstacle>,
    /// Every request meets one, whatever other experiments do.
    blocks_all: bool,
}

/// Checks the targets that have one model rule set, on one route.
struct RouteCheck<'c, 'a> {
    config: &'c Config,
    /// The callers of each experiment.
    callers: &'a [Vec<CallerGroup<'c>>],
    model: &'c Model,
    requests: Vec<RequestBody<'a>>,
    plan: PlanFn<'a>,
    /// Two experiments' arms meet twice, once in the check of each, and are planned the first time.
    outcomes: HashMap<OutcomeKey, ArmOutcome>,
}

/// When [`RouteCheck::outcomes`] has this many entries it is emptied, which only costs time.
const MAX_OUTCOMES: usize = 32_768;

#[derive(PartialEq, Eq, Hash)]
struct OutcomeKey {
    key: RuleSetId,
    request: usize,
    settings: *const EngineSettings,
    arms: Vec<RuleSetId>,
    mode: Option<Mode>,
    isolates_cache: bool,
}

fn find_problems(
    config: &Config,
    backends_of: impl Fn(&str) -> Vec<KnownBackend>,
    filter: ProblemFilter,
    plan: PlanFn,
) -> Vec<ExperimentProblem> {
    if config.experiments.is_empty() {
        return Vec::new();
    }
    let pool_index = PoolIndex::new(config, backends_of);
    let callers = callers(config);
    let mut targets = targets(config);
    let mut experiments_by_entry: HashMap<&str, BTreeSet<usize>> = HashMap::new();
    for target in &targets {
        experiments_by_entry.entry(target.entry).or_default().insert(target.experiment);
    }
    targets.sort_by_key(|target| target.model.rule_set);

    let mut problems = Vec::new();
    for group in targets.chunk_by_mut(|a, b| a.model.rule_set == b.model.rule_set) {
        let model = group[0].model;
        for endpoint in Endpoint::generating() {
            let bodies = minimal_bodies(endpoint, Some(model));
            let requests =
                bodies.iter().filter_map(|body| RequestBody::read(endpoint, body.as_bytes()).ok()).collect();
            let mut check =
                RouteCheck { config, callers: &callers, model, requests, plan, outcomes: HashMap::new() };
            let mut by_inputs = HashMap::new();
            let is_on_route = |index: usize| config.experiments[index].covers_surface(endpoint.surface);
            for target in group.iter_mut() {
                let is_main_route = target.awaits_main_route;
                if !is_on_route(target.experiment) || (filter == ProblemFilter::Fatal && !is_main_route) {
                    continue;
                }
                let ExperimentModel { name, entry, model, .. } = *target;
                let look_up = |treatment: &Treatment| {
                    let pools = treatment.pools().unwrap_or(&model.pools);
                    pool_index.classes(pools, served_name(name, entry, model, treatment), endpoint)
                };
                let mut classes = ClassCache::new(&look_up);
                if classes.get(&Treatment::default()).is_none() {
                    continue;
                }
                target.awaits_main_route = false;

                let mut overlapping = Vec::new();
                if filter == ProblemFilter::Any {
                    let on_model = experiments_by_entry[entry].iter().copied();
                    overlapping
                        .extend(on_model.filter(|&other| other != target.experiment && is_on_route(other)));
                }
                let inputs = CheckInputs::new(config, target.experiment, overlapping, &mut classes);
                let obstacles = by_inputs
                    .entry(inputs)
                    .or_insert_with_key(|inputs| check.obstacles(inputs, &mut classes));
                let fatal = is_main_route && obstacles.blocks_all;
                if fatal || filter == ProblemFilter::Any {
                    let experiment = &config.experiments[target.experiment];
                    for obstacle in &obstacles.distinct {
                        problems.push(ExperimentProblem::new(experiment, name, endpoint, obstacle, fatal));
                    }
                }
            }
        }
    }
    problems.sort();
    problems.dedup();
    problems
}

fn targets(config: &Config) -> Vec<ExperimentModel<'_>> {
    let mut targets = Vec::new();
    for (index, experiment) in config.experiments.iter().enumerate() {
        for (name, model) in experiment.models(&config.models) {
            let entry = config.model(name).map_or(name, |(entry, _)| entry);
            // An adapter that cannot take part does not keep its base from it.
            let awaits_main_route = experiment.adapter_in(name).is_none();
            targets.push(ExperimentModel { experiment: index, name, entry, model, awaits_main_route });
        }
    }
    targets
}

/// Returns the distinct callers of each experiment. Exact keys are never enrolled.
fn callers(config: &Config) -> Vec<Vec<CallerGroup<'_>>> {
    let keys = config.keys.iter().filter(|(_, key)| !key.exact);
    let keys = keys.map(|(name, key)| (Some(name.as_str()), Some(key)));
    let mut distinct = BTreeMap::new();
    for (name, key) in keys.chain([(None, None)]) {
        let covering: Vec<_> = (0..config.experiments.len())
            .filter(|&index| config.experiments[index].covers_key(name))
            .collect();
        distinct.entry((RuleSetId::of_caller(key), covering)).or_insert(key);
    }
    let mut callers: Vec<BTreeMap<RuleSetId, CallerGroup>> =
        config.experiments.iter().map(|_| BTreeMap::new()).collect();
    for ((rule_set, covering), key) in distinct {
        for &index in &covering {
            let caller =
                callers[index].entry(rule_set).or_insert(CallerGroup { key, experiments: BTreeSet::new() });
            caller.experiments.extend(&covering);
        }
    }
    callers.into_iter().map(|by_rule_set| by_rule_set.into_values().collect()).collect()
}

/// Returns the name that the engine is asked for when a client asks for `name`, which falls under `entry`.
fn served_name(name: &str, entry: &str, model: &Model, treatment: &Treatment) -> String {
    if let Some(renamed) = treatment.served_as(name) {
        return renamed;
    }
    match &model.served_as {
        Some(served) => format!("{served}{}", name.strip_prefix(entry).unwrap_or_default()),
        None => name.to_owned(),
    }
}

impl CheckInputs {
    fn new<'c>(
        config: &'c Config,
        index: usize,
        overlapping: Vec<usize>,
        classes: &mut ClassCache<'c, '_>,
    ) -> Self {
        // This visits each destination that `RouteCheck::obstacles` can, in an order that no model changes.
        let redirects = |arm: &&Arm| arm.pools.is_some() || arm.served_as.is_some();
        let mut other_treatments = vec![Treatment::default()];
        for other in overlapping.iter().map(|&other| &config.experiments[other]) {
            other_treatments
                .extend(other.arms().filter(redirects).map(|arm| Treatment::default().with(other, arm)));
        }
        let experiment = &config.experiments[index];
        for others in &other_treatments {
            classes.get(others);
            for arm in experiment.arms().filter(redirects) {
                classes.get(&others.with(experiment, arm));
            }
        }

        let mut served_indices = HashMap::new();
        let mut destinations = Vec::new();
        for found in classes.found() {
            let Some(found) = found else {
                destinations.push(None);
                continue;
            };
            let mut shapes = Vec::new();
            for class in found.iter() {
                let next = served_indices.len();
                let served_index = *served_indices.entry(&class.served).or_insert(next);
                shapes.push(ClassShape {
                    pool: class.pool.clone(),
                    served_index,
                    settings: Arc::as_ptr(&class.settings),
                });
            }
            destinations.push(Some(shapes));
        }
        Self { experiment: index, overlapping, destinations }
    }
}

impl<'c> RouteCheck<'c, '_> {
    fn obstacles(&mut self, inputs: &CheckInputs, classes: &mut ClassCache<'c, '_>) -> RouteObstacles {
        let experiments = &self.config.experiments;
        let experiment = &experiments[inputs.experiment];
        let mut found = Vec::new();
        let mut blocks_all = true;
        for caller in &self.callers[inputs.experiment] {
            for request in 0..self.requests.len() {
                let mut compare_beside = |others: &Treatment<'c>| {
                    compare_arms(experiment, others, classes, |treatment, settings| {
                        self.outcome(caller.key, request, treatment, settings)
                    })
                };
                if let Err(obstacle) = compare_beside(&Treatment::default()) {
                    found.push(obstacle);
                    continue;
                }
                blocks_all = false;
                for index in inputs.overlapping.iter().filter(|index| caller.experiments.contains(index)) {
                    let other = &experiments[*index];
                    for arm in other.arms() {
                        if let Err(EnrolmentObstacle { reason, message }) =
                            compare_beside(&Treatment::default().with(other, arm))
                        {
                            let message =
                                format!("in arm `{}` of experiment `{}`, {message}", arm.name, other.name);
                            found.push(EnrolmentObstacle { reason, message });
                        }
                    }
                }
            }
        }
        found.sort_by(|a, b| a.message.cmp(&b.message));
        found.dedup();
        RouteObstacles { distinct: found, blocks_all }
    }

    fn outcome(
        &mut self,
        key: Option<&'c Key>,
        request: usize,
        treatment: &Treatment<'c>,
        settings: &Arc<EngineSettings>,
    ) -> ArmOutcome {
        let mut arms: Vec<_> = treatment.arms.iter().map(|(_, arm)| arm.rules.id).collect();
        // The order of two arms matters only if both set one parameter.
        if let [(_, a), (_, b)] = treatment.arms[..]
            && a.rules.force.keys().all(|param| !b.rules.force.contains_key(param))
        {
            arms.sort_unstable();
        }
        let outcome_key = OutcomeKey {
            key: RuleSetId::of_caller(key),
            request,
            settings: Arc::as_ptr(settings),
            arms,
            mode: treatment.mode(),
            isolates_cache: treatment.arms.iter().any(|(experiment, _)| experiment.isolate_cache),
        };
        if self.outcomes.len() >= MAX_OUTCOMES {
            self.outcomes.clear();
        }
        let outcome = self.outcomes.entry(outcome_key).or_insert_with(|| {
            let context =
                RuleContext { model: Some(self.model), key, lenient: true, ..RuleContext::default() };
            let plan = (self.plan)(&self.requests[request], &treatment.applied_to(&context), settings);
            SamplingBehaviour::of(&plan, Some(self.model))
        });
        outcome.clone()
    }
}

impl ExperimentProblem {
    fn new(
        experiment: &Experiment,
        model: &str,
        endpoint: &Endpoint,
        obstacle: &EnrolmentObstacle,
        fatal: bool,
    ) -> Self {
        let consequence = if fatal { "" } else { "; such requests are not enrolled" };
        Self {
            experiment: experiment.name.clone(),
            message: format!("model `{model}` on {}: {}{consequence}", endpoint.path, obstacle.message),
            fatal,
            alike: obstacle.reason == EnrolmentReason::ArmsAlike,
        }
    }
}

impl fmt::Display for ExperimentProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "experiment `{}`, {}", self.experiment, self.message)?;
        if self.fatal && self.alike {
            f.write_str("; change an arm, or write aa = true if that is meant")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
