use std::cell::Cell;
use std::ptr;

use super::*;
use crate::core::config::tests::generated::{many_alike, random_config, random_settings};
use crate::core::config::tests::parse;
use crate::core::engine::EngineFamily;
use crate::core::experiment::{BackendClass, fatal_problems_offline, verify_offline};

type Pools = BTreeMap<String, Vec<KnownBackend>>;

/// Plans for every key, model and backend, whatever they have in common.
fn verify_naively(config: &Config, pools: &Pools) -> Vec<ExperimentProblem> {
    let mut problems = BTreeSet::new();
    for experiment in &config.experiments {
        for (name, model) in experiment.models(&config.models) {
            let mut is_main = experiment.adapter_in(name).is_none();
            for endpoint in
                Endpoint::generating().filter(|endpoint| experiment.covers_surface(endpoint.surface))
            {
                let look_up =
                    |treatment: &Treatment| classes_naively(config, pools, name, endpoint, treatment);
                if look_up(&Treatment::default()).is_none() {
                    continue;
                }
                let (obstacles, blocks_all) =
                    obstacles_naively(config, experiment, model, endpoint, &look_up);
                let fatal = std::mem::take(&mut is_main) && blocks_all;
                for obstacle in &obstacles {
                    problems.insert(ExperimentProblem::new(experiment, name, endpoint, obstacle, fatal));
                }
            }
        }
    }
    problems.into_iter().collect()
}

fn classes_naively(
    config: &Config,
    pools: &Pools,
    name: &str,
    endpoint: &Endpoint,
    treatment: &Treatment,
) -> Option<Vec<BackendClass>> {
    let (entry, model) = config.model(name).unwrap();
    let served = served_name(name, entry, model, treatment);
    let pools = pools.iter().filter(|(pool, _)| treatment.pools().unwrap_or(&model.pools).contains(pool));
    let all: Vec<_> =
        pools.flat_map(|(pool, backends)| backends.iter().map(move |known| (pool, known))).collect();
    let is_listed = all.iter().any(|(_, known)| known.models.contains(&served));
    let mut classes = Vec::new();
    for (pool, KnownBackend { settings, models }) in &all {
        if (!is_listed || models.contains(&served)) && settings.dialect.route(endpoint).is_some() {
            classes.push(BackendClass::new(pool, settings, models, Some(&served)));
        }
    }
    let all_can_serve = classes.iter().all(|class| class.can_serve(endpoint));
    (all.is_empty() || !classes.is_empty() && all_can_serve).then_some(classes)
}

fn obstacles_naively<'c>(
    config: &'c Config,
    experiment: &'c Experiment,
    model: &'c Model,
    endpoint: &'static Endpoint,
    look_up: &dyn Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> (Vec<EnrolmentObstacle>, bool) {
    let mut obstacles = Vec::new();
    let mut blocks_all = true;
    let keys = config.keys.iter().filter(|(_, key)| !key.exact);
    let callers = keys.map(|(name, key)| (Some(name.as_str()), Some(key))).chain([(None, None)]);
    for (key_name, key) in callers.filter(|(name, _)| experiment.covers_key(*name)) {
        for body in minimal_bodies(endpoint, Some(model)) {
            let request = RequestBody::read(endpoint, body.as_bytes()).unwrap();
            let context = RuleContext { model: Some(model), key, lenient: true, ..RuleContext::default() };
            let compare_beside = |others: &Treatment<'c>| {
                compare_arms(experiment, others, &mut ClassCache::new(look_up), |treatment, settings| {
                    SamplingBehaviour::of(
                        &SamplingPlan::new(&request, &treatment.applied_to(&context), settings),
                        Some(model),
                    )
                })
            };
            if let Err(obstacle) = compare_beside(&Treatment::default()) {
                obstacles.push(obstacle);
                continue;
            }
            blocks_all = false;
            for other in &config.experiments {
                let shares_traffic = other.name != experiment.name
                    && other.covers_surface(endpoint.surface)
                    && other.covers_key(key_name)
                    && other.models(&config.models).into_iter().any(|(_, theirs)| ptr::eq(theirs, model));
                if !shares_traffic {
                    continue;
                }
                for arm in other.arms() {
                    if let Err(EnrolmentObstacle { reason, message }) =
                        compare_beside(&Treatment::default().with(other, arm))
                    {
                        let message =
                            format!("in arm `{}` of experiment `{}`, {message}", arm.name, other.name);
                        obstacles.push(EnrolmentObstacle { reason, message });
                    }
                }
            }
        }
    }
    (obstacles, blocks_all)
}

fn random_pools(rng: &mut fastrand::Rng) -> Pools {
    let settings = [random_settings(rng), random_settings(rng)];
    let lists: [&[&str]; 5] = [&[], &["a"], &["b"], &["a", "b"], &["a", "b", "c", "a:x"]];
    let mut pools = Pools::new();
    for pool in ["p", "q"] {
        let backends = (0..rng.usize(0..4)).map(|_| KnownBackend {
            settings: Arc::new(EngineSettings::clone(&settings[rng.usize(..2)])),
            models: lists[rng.usize(..lists.len())].iter().map(|name| name.to_string()).collect(),
        });
        pools.insert(pool.into(), backends.collect());
    }
    pools
}

fn only_fatal(mut problems: Vec<ExperimentProblem>) -> Vec<ExperimentProblem> {
    problems.retain(|problem| problem.fatal);
    problems
}

#[test]
fn the_problems_are_those_of_planning_for_every_key_model_and_backend() {
    let mut kinds = BTreeSet::new();
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let config = random_config(&mut rng);
        let pools = random_pools(&mut rng);
        let expected = verify_naively(&config, &pools);
        kinds.extend(expected.iter().map(|it| (it.fatal, it.alike, it.message.contains("of experiment"))));
        assert_eq!(verify(&config, |pool| pools[pool].clone()), expected, "seed {seed}");
        assert_eq!(fatal_problems(&config, |pool| pools[pool].clone()), only_fatal(expected), "seed {seed}");
        assert_eq!(fatal_problems_offline(&config), only_fatal(verify_offline(&config)), "seed {seed}");
    }
    assert_eq!(kinds.len(), 6, "{kinds:?}");
}

#[test]
fn where_two_experiments_set_one_parameter_each_is_hidden_by_the_other() {
    let config = parse(
        "[pools.p]\nbackends = ['a:1']\n[models.'*']\n\
         [experiments.e]\nunit = ['key']\nmodels = ['x']\narms.a.force.top_k = 5\narms.b.force.top_k = 6\n\
         [experiments.f]\nunit = ['key']\nmodels = ['y']\narms.a.force.top_k = 7\narms.b.force.top_k = 8",
    )
    .unwrap();
    let settings = Arc::new(config.pools["p"].assumed(EngineFamily::Vllm));
    let pools = Pools::from([("p".into(), vec![KnownBackend { settings, models: Vec::new() }])]);
    let problems = verify(&config, |pool| pools[pool].clone());
    assert!(!problems.is_empty());
    assert_eq!(problems, verify_naively(&config, &pools));
}

/// Returns experiments that each set a parameter of their own, on all keys and models.
fn overlapping_experiments(count: usize, arms: usize) -> String {
    let params = [
        ("temperature", 0.1, 0.05),
        ("top_p", 0.2, 0.04),
        ("top_k", 5.0, 1.0),
        ("min_p", 0.01, 0.01),
        ("presence_penalty", 0.1, 0.1),
        ("frequency_penalty", 0.1, 0.1),
        ("repetition_penalty", 1.01, 0.01),
        ("seed", 1.0, 1.0),
        ("max_tokens", 100.0, 10.0),
        ("min_tokens", 1.0, 1.0),
    ];
    let mut text = String::new();
    for (param, first, step) in params.into_iter().take(count) {
        text += &format!("[experiments.{param}]\nunit = ['key']\n");
        for arm in 0..arms {
            text += &format!("arms.a{arm}.force.{param} = {}\n", first + step * arm as f64);
        }
    }
    text
}

/// Returns the number of plans made, before `backends` alike backends that each list every model.
fn plans_made(config: &Config, backends: usize, filter: ProblemFilter) -> usize {
    let plans = Cell::new(0);
    let lookups = Cell::new(0);
    let known = |pool: &str| {
        lookups.set(lookups.get() + 1);
        let backend = |_| KnownBackend {
            settings: Arc::new(config.pools[pool].assumed(EngineFamily::Vllm)),
            models: config.models.keys().cloned().collect(),
        };
        (0..backends).map(backend).collect()
    };
    find_problems(config, known, filter, &|request, context, settings| {
        plans.set(plans.get() + 1);
        SamplingPlan::new(request, context, settings)
    });
    assert_eq!(lookups.get(), 1);
    plans.get()
}

#[test]
fn more_keys_models_and_backends_that_are_alike_take_no_more_plans() {
    let experiments = overlapping_experiments(10, 2);
    let for_one = plans_made(&many_alike(1, 1, &experiments), 1, ProblemFilter::Any);
    assert!(for_one > 0);
    assert_eq!(plans_made(&many_alike(2000, 500, &experiments), 200, ProblemFilter::Any), for_one);
}

#[test]
fn each_pair_of_arms_is_planned_once_and_none_is_needed_to_find_fatal_problems() {
    let experiments = overlapping_experiments(3, 16).replace("unit", "surfaces = ['chat']\nunit");
    let config = many_alike(1, 1, &experiments);
    assert_eq!(plans_made(&config, 1, ProblemFilter::Any), 3 * 16 + 3 * 16 * 16);
    assert_eq!(
        plans_made(&many_alike(1, 1, &overlapping_experiments(10, 16)), 1, ProblemFilter::Fatal),
        10 * 16
    );
}
