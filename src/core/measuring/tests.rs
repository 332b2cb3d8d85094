use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::*;
use crate::core::config::tests::parse;
use crate::core::engine::{Defaults, Dialect, Engine, EngineFamily, EngineSettings, Param, Value};
use crate::core::fleet::{ActiveConfig, BackendInfo, BackendView, FleetView, ModelList, SamplingChoice};
use crate::core::health::HealthStatus;
use crate::core::measure::logprobs::Completion;
use crate::core::measure::sampler::SamplerVerdict;
use crate::core::routing::{BackendId, BackendLoad};

const POOLS: &str = "[pools.p]\nbackends = ['p:1']\n[pools.q]\nbackends = ['q:1']\n";
const EVERY: Duration = Duration::from_secs(120);
const IDLE: BackendLoad = BackendLoad { sequences: 0, places: None, has_waiters: false };

/// Each pool has one backend, which lists `m` and `adapter`. On vLLM its default temperature is known.
fn fleet(engine: &str, rules: &str) -> Arc<FleetView> {
    let declared = (engine == "vllm").then(|| Defaults::declared(r#"{"temperature":0.6}"#).unwrap());
    let backend = |pool: &str| {
        let dialect = Arc::new(Dialect::of(engine.parse().unwrap()));
        let mut info = BackendInfo::assumed(EngineSettings::new(dialect, declared.as_ref()));
        info.profile.models = Some(Arc::new(ModelList::new(vec!["m".into(), "adapter".into()])));
        let status = HealthStatus::HEALTHY;
        BackendView {
            id: BackendId::of(pool),
            pool: pool.into(),
            name: pool.into(),
            status,
            info: Some(info.into()),
        }
    };
    let config = Arc::new(parse(&format!("{POOLS}{rules}")).unwrap());
    Arc::new(FleetView::new(ActiveConfig::new(config), ["p", "q"].map(backend)))
}

fn planner<'f>(fleet: &'f Arc<FleetView>, pool: &'f str) -> ProfilePlanner<'f> {
    ProfilePlanner::new(fleet, fleet.backends_in(pool).next().unwrap()).unwrap()
}

fn configured(engine: &str, rules: &str, pool: &str) -> Vec<String> {
    let describe = |it: &SamplerProfile| format!("{}: {}; {}", it.title(), it.claim, json!(it.planned));
    planner(&fleet(engine, rules), pool).configured().iter().map(describe).collect()
}

fn asking_for(temperature: f64) -> SamplingChoice {
    let requested = vec![(Param::Temperature, Value::Number(temperature))];
    SamplingChoice { model: Some("m".into()), requested, ..SamplingChoice::default() }
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn a_shorter_interval_refills_the_idle_budget_faster() {
    let requests_in_40_seconds = |every: u64| {
        let mut budget = TokenBudget::new(Duration::ZERO);
        budget.follow_interval(Duration::from_secs(every));
        let mut funded_at = |second: u64| {
            budget.observe(Duration::from_secs(second), IDLE);
            std::iter::from_fn(|| budget.fund(64, false)).count()
        };
        funded_at(0);
        funded_at(1);
        funded_at(41)
    };
    assert_eq!([3600, 120, 12].map(requests_in_40_seconds), [5, 5, 50]);
}

#[test]
fn a_default_is_claimed_and_left_out_of_the_request() {
    assert_eq!(configured("vllm", "", "p"), [r#"model `m`: temperature 0.6; {"model":"m"}"#]);
}

#[test]
fn arms_come_first_and_alike_values_are_one_profile_whichever_requests_an_experiment_covers() {
    let rules = "[keys.k]\nsecrets = ['env:K']\n[models.chat]\nserved_as = 'm'\npool = 'p'\n\
        [experiments.e]\nkeys = ['k']\nunit = ['key']\n\
        arms.a.force.top_p = 0.8\narms.b = {}\narms.c = { pool = 'q', force.top_k = 5 }";
    let on_p = [
        r#"model `m`, arm e=a: temperature 0.6, top_p 0.8; {"model":"m","top_p":0.8}"#,
        r#"model `m`, arm e=b: temperature 0.6; {"model":"m"}"#,
    ];
    assert_eq!(configured("vllm", rules, "p"), on_p);
    assert_eq!(
        configured("vllm", rules, "q"),
        [r#"model `m`, arm e=c: temperature 0.6, top_k 5; {"model":"m","top_k":5}"#]
    );
}

#[test]
fn each_mode_has_its_values_and_its_switch() {
    let profiles = planner(&fleet("vllm", "[models.m]\npreset = 'qwen3'"), "p").configured();
    let of = |it: &SamplerProfile| {
        (it.claim.temperature, it.planned["chat_template_kwargs"]["enable_thinking"].as_bool())
    };
    assert_eq!(Vec::from_iter(profiles.iter().map(of)), [(Some(0.6), Some(true)), (Some(0.7), Some(false))]);
}

#[test]
fn a_filter_that_is_sent_is_claimed_beside_a_temperature_that_the_engine_hides() {
    let claim = planner(&fleet("sglang", "[models.m]\nforce.top_p = 0.8"), "p").configured()[0].claim;
    assert_eq!([claim.temperature, claim.top_p, claim.top_k], [None, Some(0.8), None]);
}

#[test]
fn a_clients_values_are_planned_under_its_keys_rules_and_its_name_for_the_model_is_not_sent() {
    let fleet =
        fleet("vllm", "[keys.k]\nsecrets = ['env:K']\nexpires = 2001-01-01\nclamp.temperature.max = 0.9");
    let choice = SamplingChoice { key: Some("k".into()), model: Some("m:made up".into()), ..asking_for(1.5) };
    assert_eq!(
        json!(planner(&fleet, "p").plan(&choice).unwrap().planned),
        json!({"model": "m", "temperature": 0.9})
    );
}

/// Returns the temperature of the profile whose turn it is.
fn next_temperature(schedule: &mut SamplerSchedule, now: u64) -> Option<f64> {
    schedule.next_due(seconds(now), EVERY)?.profile.claim.temperature
}

/// Answers the profile whose turn it is until its measurement ends, and returns the verdict.
fn answer(schedule: &mut SamplerSchedule, now: u64, turn: fn() -> Turn) -> SamplerVerdict {
    let scheduled = schedule.next_due(seconds(now), EVERY).unwrap();
    scheduled.measurement(&Engine::new(EngineFamily::Vllm), || (String::new(), 1));
    (0..20).find_map(|_| scheduled.add(seconds(now), turn())).unwrap().1.verdict
}

#[test]
fn values_in_use_come_first_and_an_engine_without_logprobs_is_left_alone_until_it_changes() {
    let fleet = fleet("vllm", "");
    let planner = planner(&fleet, "p");
    let mut schedule = SamplerSchedule::default();
    schedule.replan(seconds(0), planner.configured(), |_| None);
    schedule.add_traffic(seconds(5), planner.plan(&asking_for(0.3)).unwrap(), asking_for(0.3), 1);
    for temperature in [0.3, 0.6] {
        assert_eq!(next_temperature(&mut schedule, 6), Some(temperature));
        assert_eq!(
            answer(&mut schedule, 6, || Turn::Reply(Completion::default())),
            SamplerVerdict::NotObservable
        );
    }
    schedule.replan(seconds(7), planner.configured(), |choice| planner.plan(choice));
    assert_eq!(next_temperature(&mut schedule, 3000), None);
    schedule.start_over(seconds(3000));
    assert_eq!(next_temperature(&mut schedule, 3000), Some(0.3));
    schedule.forget_unused(seconds(3605));
    assert_eq!(next_temperature(&mut schedule, 3605), Some(0.6));
}

#[test]
fn requests_that_keep_failing_are_no_match_and_come_ever_more_rarely() {
    let mut schedule = SamplerSchedule::default();
    schedule.replan(seconds(0), planner(&fleet("vllm", ""), "p").configured(), |_| None);
    let fail = || Turn::Failed("it answers 500".into());
    for now in [0, 120, 240] {
        assert_eq!(answer(&mut schedule, now, fail), SamplerVerdict::TooLittleEvidence);
    }
    assert_eq!([360, 368].map(|now| next_temperature(&mut schedule, now)), [None, Some(0.6)]);
}

#[test]
fn values_that_change_with_each_request_displace_none_and_common_ones_do() {
    let fleet = fleet("vllm", "");
    let mut schedule = SamplerSchedule::default();
    let mut add = |temperature: f64, requests| {
        let profile = planner(&fleet, "p").plan(&asking_for(temperature)).unwrap();
        schedule.add_traffic(seconds(1), profile, asking_for(temperature), requests);
        let is_kept = schedule.profiles().iter().any(|it| it.profile.claim.temperature == Some(temperature));
        (is_kept, schedule.profiles().len())
    };
    for step in 1..=100 {
        assert_eq!(add(step as f64 / 100.0, 1), (step <= 8, step.min(8)));
    }
    assert_eq!(add(1.5, 5), (true, 8));
}

/// Returns the tokens that an hour allows, for a measurer that always wants more, on a backend that serves so many
/// tokens a second.
fn spent_in_an_hour(load: BackendLoad, served: u64) -> u64 {
    let mut budget = TokenBudget::new(Duration::ZERO);
    let mut spent = 0;
    for second in 0..3600 {
        budget.observe(seconds(second), load);
        budget.add_served(served);
        while let Some(funding) = budget.fund(64, false) {
            budget.settle(funding, 64);
            spent += 64 + 16;
        }
    }
    spent
}

#[test]
fn an_idle_backend_spends_by_the_clock_a_busy_one_by_what_it_serves_and_a_full_one_nothing() {
    let busy = |sequences, places| BackendLoad { sequences, places, has_waiters: false };
    assert!((41_900..=42_000).contains(&spent_in_an_hour(IDLE, 0)));
    assert!((41_900..=42_000).contains(&spent_in_an_hour(busy(1, Some(4)), 0)));
    for places in [None, Some(64)] {
        assert!((17_900..=18_000).contains(&spent_in_an_hour(busy(2, places), 1000)));
    }
    for full in [busy(1, Some(1)), busy(63, Some(64)), BackendLoad { has_waiters: true, ..IDLE }] {
        assert_eq!(spent_in_an_hour(full, 1000), 0, "{full:?}");
    }
}

#[test]
fn a_request_gives_way_to_traffic_and_the_next_waits_for_a_longer_lull() {
    let one_slot = BackendLoad { places: Some(1), ..IDLE };
    for (before, during) in [
        (one_slot, BackendLoad { sequences: 1, ..one_slot }),
        (IDLE, BackendLoad { sequences: 2, ..IDLE }),
        (IDLE, BackendLoad { sequences: 1, has_waiters: true, ..IDLE }),
    ] {
        let mut budget = TokenBudget::new(Duration::ZERO);
        let fund_at = |budget: &mut TokenBudget, now| {
            budget.observe(seconds(now), before);
            budget.fund(64, false)
        };
        assert_eq!(fund_at(&mut budget, 0), None);
        let mut funding = fund_at(&mut budget, 1).unwrap();
        assert!(budget.may_continue(&mut funding));
        budget.observe(seconds(2), during);
        budget.observe(seconds(3), during);
        assert!(!budget.may_continue(&mut funding), "{during:?}");
        assert_eq!([4, 5, 6].map(|now| fund_at(&mut budget, now).is_some()), [false, false, true]);
    }
}

#[test]
fn repeats_leave_tokens_for_new_values() {
    let mut budget = TokenBudget::new(Duration::ZERO);
    budget.observe(seconds(0), IDLE);
    budget.observe(seconds(1), IDLE);
    let mut count = |is_repeat| std::iter::from_fn(|| budget.fund(84, is_repeat)).count();
    assert_eq!([count(true), count(false)], [40, 20]);
}
