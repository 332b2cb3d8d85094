//! Backends that pass their health checks and fail requests, and requests that fail on every backend.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::engines::{EngineSetup, Engines, Fault, Pause};
use super::harness::*;
use crate::core::record::FindingCode;

const ERROR: &str = r#"{"error":{"message":"CUDA error","code":500}}"#;
const ABORT: &str = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}"#;
const ROUND_ROBIN: &str = "[routing]\npolicy = 'round_robin'\n[pools.p]\nbackends = ['a', 'b']";
/// The faults that a client need not see, each with the words that the finding has for it.
const EARLY_FAULTS: [(Fault, &str); 16] = [
    (Fault::Status(500), "server error"),
    (Fault::Status(504), "server error"),
    (Fault::Status(503), "429 or 503"),
    (Fault::Status(429), "429 or 503"),
    (Fault::Status(404), "404"),
    (Fault::Status(401), "401"),
    (Fault::Status(400), "refusal"),
    (Fault::Status(307), "redirect"),
    (Fault::Body(ERROR), "inside"),
    (Fault::Body(""), "broke off"),
    (Fault::Body("{}"), "no answer"),
    (Fault::Body("<html>"), "no answer"),
    (Fault::NotHttp, "not valid HTTP"),
    (Fault::CutAfter(0), "closed connection"),
    (Fault::CutAfter(1), "broke off"),
    (Fault::NeverAnswers, "no answer in time"),
];
const LATE_FAULTS: [(Fault, &str); 3] = [
    (Fault::EventAfterOutput(ERROR), "inside"),
    (Fault::EventAfterOutput(ABORT), "abort"),
    (Fault::CutAfter(2), "broke off"),
];

/// A pool of engines `h0`, `h1` and so on, under a steady load.
struct Pool {
    engines: Engines,
    test: TestGateway,
    hosts: Vec<String>,
    config: String,
}

#[derive(Debug)]
struct LoadResult {
    sent: usize,
    failed: usize,
    /// When `backend_failing` first stood, and its message.
    finding: Option<(Duration, String)>,
}

impl Pool {
    async fn start(size: usize, reply_time: Duration, config: &str) -> Self {
        let hosts = Vec::from_iter((0..size).map(|number| format!("h{number}")));
        let setup = EngineSetup { prefill_time: reply_time, second_model: Some("n"), ..QUICK };
        let setups = Vec::from_iter(hosts.iter().map(|host| (host.as_str(), setup)));
        let config = format!("[pools.p]\nbackends = {hosts:?}\n{config}");
        let (engines, test) = start(&setups, &config).await;
        Self { engines, test, hosts, config }
    }

    async fn of_four() -> Self {
        Self::start(4, SECOND / 2, "").await
    }

    fn break_host(&self, host: &str, fault: Fault) {
        // Only an engine that says that it runs nothing can be taken for silent.
        if fault == Fault::NeverAnswers {
            self.engines.report_running(host);
        }
        self.engines.fail_requests(host, move |_, _| Some(fault));
    }

    /// Sends so many requests a second. Those with the id `bad` are not counted.
    async fn load(&self, rate: u32, seconds: u32, call: impl Fn(u32) -> Call) -> LoadResult {
        let began = Instant::now();
        let mut calls = Vec::new();
        let mut finding = None;
        for number in 0..rate * seconds {
            let call = call(number);
            let is_counted = call.id != "bad";
            calls.extend(Some(self.test.spawn(call)).filter(|_| is_counted));
            sleep(SECOND / rate).await;
            finding = finding.or_else(|| Some((began.elapsed(), self.message()?)));
        }
        let views = join_all(calls).await;
        let is_served = |view: &ClientView| {
            !view.was_cut && (view.body.contains(r#""finish_reason":"stop""#) && !view.hung_up)
        };
        let failed = views.iter().filter(|view| !is_served(view.as_ref().unwrap())).count();
        LoadResult { sent: views.len(), failed, finding }
    }

    fn message(&self) -> Option<String> {
        let mut findings = self.test.gateway.services.findings.list().into_iter();
        findings.find(|finding| finding.code == FindingCode::BackendFailing).map(|finding| finding.message)
    }

    /// Returns the bodies that `host` has been sent since the last call.
    fn take_bodies(&self, host: &str) -> Vec<Value> {
        let deliveries = self.engines.take_deliveries().into_iter();
        deliveries.filter(|delivery| delivery.host == host).map(|delivery| delivery.body).collect()
    }
}

impl LoadResult {
    #[track_caller]
    fn assert_contained(&self, words: &str, case: &str) {
        println!("{case}: {self:?}");
        let (after, message) = self.finding.as_ref().unwrap_or_else(|| panic!("{case}: {self:?}"));
        assert!(100 * self.failed < 3 * self.sent, "{case}: {self:?}");
        assert!(*after <= 5 * SECOND && message.contains(words), "{case}: {self:?}");
    }
}

fn whole(number: u32) -> Call {
    Call { streams: false, ..stream(number) }
}

fn long(number: u32) -> Call {
    Call { prompt_bytes: LONG_PROMPT, ..stream(number) }
}

fn stream(number: u32) -> Call {
    Call { prompt_bytes: 400, hangs_up_after: 60 * SECOND, ..Call::new(&format!("r{number}")) }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_before_its_output_costs_at_most_one_request_and_is_named() {
    for (fault, words) in EARLY_FAULTS {
        let pool = Pool::of_four().await;
        pool.break_host("h0", fault);
        let result = pool.load(10, 5, whole).await;
        result.assert_contained(words, &format!("{fault:?}"));
        assert_eq!(pool.test.outages(), ["backend_failing http://h0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_in_mid_stream_fails_under_three_in_a_hundred_and_is_named() {
    for (fault, words) in LATE_FAULTS {
        let pool = Pool::of_four().await;
        pool.break_host("h0", fault);
        pool.load(10, 30, stream).await.assert_contained(words, &format!("{fault:?}"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_backend_is_found_among_sixteen_and_under_every_policy() {
    for ((fault, words), seconds) in [(EARLY_FAULTS[0], 5), (EARLY_FAULTS[15], 5), (LATE_FAULTS[0], 30)] {
        for (size, policy) in [(16, "prefix"), (4, "round_robin"), (4, "least_requests")] {
            let pool = Pool::start(size, SECOND / 2, &format!("[routing]\npolicy = '{policy}'")).await;
            pool.break_host("h0", fault);
            let result = pool.load(10, seconds, stream).await;
            result.assert_contained(words, &format!("{fault:?}, 1 of {size}, {policy}"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_finding_does_not_wait_for_slow_replies() {
    for call in [whole, stream] {
        let pool = Pool::start(4, 8 * SECOND, "").await;
        pool.break_host("h0", Fault::Status(500));
        pool.load(10, 6, call).await.assert_contained("server error", "slow replies");
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_half_its_requests_is_set_aside() {
    for (fault, words) in [EARLY_FAULTS[0], LATE_FAULTS[0]] {
        let pool = Pool::of_four().await;
        let mut fails = false;
        pool.engines.fail_requests("h0", move |_, _| {
            fails = !fails;
            fails.then_some(fault)
        });
        pool.load(20, 30, stream).await.assert_contained(words, &format!("half {fault:?}"));
    }
}

#[tokio::test(start_paused = true)]
async fn two_broken_backends_of_four_are_both_set_aside() {
    for (fault, words) in [EARLY_FAULTS[0], EARLY_FAULTS[3], EARLY_FAULTS[6], LATE_FAULTS[0]] {
        let pool = Pool::of_four().await;
        pool.break_host("h0", fault);
        pool.break_host("h1", fault);
        pool.load(20, if fault == LATE_FAULTS[0].0 { 30 } else { 8 }, stream)
            .await
            .assert_contained(words, &format!("two {fault:?}"));
        assert_eq!(pool.test.outages(), ["backend_failing http://h0", "backend_failing http://h1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_one_model_keeps_the_other() {
    let pool = Pool::of_four().await;
    pool.engines.fail_requests("h0", |_, body| (body["model"] == "n").then_some(Fault::Status(404)));
    let call = |number| Call { model: if number % 3 == 0 { "n" } else { "m" }, ..whole(number) };
    pool.load(20, 30, call).await.assert_contained("requests for n on /v1/chat/completions", "one model");
    let bodies = pool.take_bodies("h0");
    let count = |model| bodies.iter().filter(|body| body["model"] == model).count();
    assert!(count("m") > 80 && count("n") < 12, "{} and {}", count("m"), count("n"));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_every_kind_of_request_is_set_aside_as_a_whole() {
    let pool = Pool::of_four().await;
    pool.break_host("h0", Fault::Status(500));
    let call = |n| Call { model: if n % 3 == 0 { "n" } else { "m" }, streams: n % 2 == 0, ..whole(n) };
    pool.load(10, 30, call).await.assert_contained("server error", "all scopes");
    assert!(pool.message().unwrap().contains("It gets no requests"), "{:?}", pool.message());
    pool.engines.mend("h0");
    assert_eq!((pool.load(4, 60, call).await.failed, pool.message()), (0, None));
}

#[tokio::test(start_paused = true)]
async fn a_mended_backend_is_back_within_a_minute_though_affinity_prefers_another() {
    for fault in [Fault::Status(500), Fault::NeverAnswers] {
        let pool = Pool::of_four().await;
        pool.break_host("h0", fault);
        pool.load(10, 10, whole).await;
        pool.take_bodies("h0");
        let session = |_| Call { streams: false, ..Call::new("session") };
        assert_eq!(pool.load(1, 200, session).await.failed, 0, "a trial has cost a client its reply");
        let trials = pool.take_bodies("h0").len();
        assert!((7..=12).contains(&trials) && pool.message().is_some(), "{trials} trials");
        pool.engines.mend("h0");
        pool.load(1, 50, session).await;
        assert_eq!(pool.message(), None);
        pool.take_bodies("h0");
        pool.load(10, 10, |number| whole(1000 + number)).await;
        assert!(pool.take_bodies("h0").len() >= 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_requests_that_fail_everywhere_sets_nobody_aside() {
    let faults = [Fault::Status(400), Fault::Status(500), Fault::CutAfter(0), Fault::EventAfterOutput(ERROR)];
    for (fault, size) in faults.into_iter().flat_map(|fault| [(fault, 2), (fault, 8)]) {
        for one_in in [1, 5] {
            let pool = Pool::start(size, SECOND / 2, "").await;
            for host in &pool.hosts {
                pool.engines.fail_requests(host, move |id, _| (id == "bad").then_some(fault));
            }
            let call = |number| if number % one_in == 0 { Call::new("bad") } else { stream(number) };
            let result = pool.load(10, 8, call).await;
            assert!(result.failed == 0 && result.finding.is_none(), "{fault:?} {size} {one_in}: {result:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_bad_requests_does_not_hide_a_broken_backend() {
    let pool = Pool::of_four().await;
    for host in &pool.hosts {
        pool.engines.fail_requests(host, |id, _| (id == "bad").then_some(Fault::Status(400)));
    }
    pool.break_host("h0", Fault::Status(500));
    let call = |number| if number % 2 == 0 { Call::new("bad") } else { stream(number) };
    pool.load(20, 10, call).await.assert_contained("server error", "under a flood");
    assert_eq!(pool.test.outages(), ["backend_failing http://h0"]);
}

#[tokio::test(start_paused = true)]
async fn an_overload_of_all_backends_sets_nobody_aside() {
    for (size, share) in [(4, 1.0), (4, 0.5), (16, 0.5)] {
        let pool = Pool::start(size, SECOND / 2, "").await;
        pool.load(20, 3, whole).await;
        for (seed, host) in pool.hosts.iter().enumerate() {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            pool.engines.fail_requests(host, move |_, _| (rng.f64() < share).then_some(Fault::Status(429)));
        }
        let result = pool.load(40, 5, whole).await;
        assert!(result.failed > 0 && result.finding.is_none(), "{size} {share}: {result:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn hang_ups_and_pauses_are_no_failures() {
    let pool = Pool::of_four().await;
    let call = |n| Call { hangs_up_after: if n % 2 == 0 { SECOND / 4 } else { 60 * SECOND }, ..stream(n) };
    assert!(pool.load(20, 10, call).await.finding.is_none());
    for pause in [Pause::Refuses, Pause::RefusesInOtherWords, Pause::Holds] {
        pool.engines.pause("h0", pause);
        let result = pool.load(20, 10, whole).await;
        assert!(result.failed == 0 && result.finding.is_none(), "{pause:?}: {result:?}");
        pool.engines.resume("h0");
        sleep(SECOND).await;
    }
    assert!(!pool.test.gateway.services.metrics.render().contains("backend_failures_total"));
}

#[tokio::test(start_paused = true)]
async fn the_last_backend_gets_requests_though_it_is_set_aside() {
    let pool = Pool::start(2, SECOND / 2, "").await;
    pool.break_host("h0", Fault::Status(500));
    assert!(pool.load(10, 4, whole).await.finding.is_some());
    pool.engines.kill("h1");
    sleep(2 * SECOND).await;
    assert_eq!(pool.test.spawn(whole(0)).await.unwrap().status, Some(500));
    pool.engines.mend("h0");
    assert_eq!((pool.load(10, 2, whole).await.failed, pool.message()), (0, None));
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_a_backend_aside_and_its_restart_or_removal_ends_that() {
    let pool = Pool::of_four().await;
    pool.break_host("h0", Fault::Status(500));
    pool.break_host("h1", Fault::Status(500));
    pool.load(20, 5, whole).await;
    let config = pool.config.replace("[pools.p]", "[pools.p]\ncheck_every = '2s'");
    reload(&pool.test.gateway, &config).await.unwrap();
    sleep(SECOND).await;
    assert_eq!(pool.test.outages(), ["backend_failing http://h0", "backend_failing http://h1"]);

    pool.engines.start("h0", QUICK);
    reload(&pool.test.gateway, &config.replace(r#""h1", "#, "")).await.unwrap();
    sleep(3 * SECOND).await;
    assert_eq!(pool.test.outages(), [""; 0]);
    assert!(!pool.test.gateway.services.metrics.render().contains("http://h1"));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_breaks_under_a_long_queue_does_not_fail_the_queue() {
    let pool = Pool::start(2, SECOND / 5, "").await;
    let calls = Vec::from_iter((0..200).map(|number| pool.test.spawn(long(number))));
    sleep(SECOND).await;
    assert!(pool.test.queued() > 150);
    pool.engines.take_deliveries();
    pool.break_host("h0", Fault::Status(500));
    let statuses = Vec::from_iter(join_all(calls).await.into_iter().map(|view| view.unwrap().body));
    assert!(statuses.iter().filter(|body| body.contains("error")).count() <= 2);
    let failed_there = pool.engines.take_deliveries().into_iter().filter(|delivery| delivery.host == "h0");
    assert!(BTreeSet::from_iter(failed_there.map(|delivery| delivery.request_id)).len() < 10);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_delays_neither_retries_nor_the_finding_nor_a_backends_return() {
    for size in [2, 3] {
        let pool = Pool::start(size, SECOND / 5, "").await;
        let calls = Vec::from_iter((0..250).map(|number| pool.test.spawn(long(number))));
        sleep(SECOND).await;
        let broken = &pool.hosts[1..];
        broken.iter().for_each(|host| pool.break_host(host, Fault::Status(500)));
        sleep(5 * SECOND).await;
        assert_eq!(pool.test.outages().len(), broken.len());
        broken.iter().for_each(|host| pool.engines.mend(host));
        pool.take_bodies("h1");
        let views = join_all(calls).await;
        let failed = views.iter().filter(|view| !view.as_ref().unwrap().body.contains("stop")).count();
        assert!(failed <= 2 * broken.len(), "{failed} failed with {size}");
        let served = pool.take_bodies("h1").len();
        assert!(served > 30 && pool.message().is_none(), "{served} of {size}");
        let records = pool.test.take_entries();
        let retries =
            records.iter().filter_map(|record| record["attempts"].as_array()).flat_map(|all| all.windows(2));
        let start = |attempt: &Value| attempt["start_ms"].as_f64().unwrap();
        let longest_wait = retries.map(|pair| start(&pair[1]) - start(&pair[0])).reduce(f64::max).unwrap();
        assert!(longest_wait < 2000.0, "{longest_wait} ms with {size}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_backend_without_gauges_is_not_taken_for_silent() {
    for status in [404, 200] {
        let (engines, test) = start(&[("a", SLOW), ("b", QUICK)], ROUND_ROBIN).await;
        engines.override_route("a", "/metrics", status);
        let mut calls = Vec::new();
        for number in 0..30 {
            calls.push(test.spawn(whole(number)));
            sleep(SECOND / 4).await;
            assert!(test.gateway.registry.outliers().is_calm(), "{status}");
        }
        join_all(calls).await;
        assert_eq!(engines.take_deliveries().len(), 30);
    }
}

#[tokio::test(start_paused = true)]
async fn bad_requests_for_a_model_that_one_backend_has_cost_it_no_other_model() {
    let with_n = EngineSetup { second_model: Some("n"), ..QUICK };
    let (engines, test) = start(&[("a", with_n), ("b", QUICK)], ROUND_ROBIN).await;
    engines.fail_requests("a", |id, _| (id == "bad").then_some(Fault::Status(400)));
    for streams in [true, false, true, false] {
        test.spawn(Call { model: "n", streams, ..Call::new("bad") }).await.unwrap();
    }
    engines.take_deliveries();
    join_all((0..8).map(|number| test.spawn(stream(number)))).await;
    assert_eq!(engines.take_deliveries().iter().filter(|delivery| delivery.host == "a").count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_trial_leaves_a_backend_that_has_no_room() {
    let with_n = EngineSetup { second_model: Some("n"), ..SLOW };
    let (engines, test) = start(&[("a", with_n), ("b", QUICK)], ROUND_ROBIN).await;
    engines.fail_requests("a", |_, body| (body["model"] == "m").then_some(Fault::Status(500)));
    join_all((0..4).map(|number| test.spawn(stream(number)))).await;
    test.spawn(Call { model: "n", ..long(4) });
    sleep(SECOND).await;
    let record = test.record_for(Call::new("trial")).await;
    assert_eq!((&record["backend"], &record["route"]["attempts"]), (&"http://b".into(), &1.into()));
    assert!((1000.0..1100.0).contains(&record["route"]["queue_ms"].as_f64().unwrap()), "{record}");
}

#[tokio::test(start_paused = true)]
async fn requests_that_a_pause_aborts_are_no_failures_and_do_not_run_again() {
    let aborted = r#"{"choices":[{"index":0,"message":{"content":"a"},"finish_reason":"abort"}]}"#;
    for (fault, streams) in [(Fault::Body(aborted), false), (Fault::EventAfterOutput(ABORT), true)] {
        let pool = Pool::start(2, SECOND / 2, "[routing]\npolicy = 'round_robin'").await;
        pool.break_host("h0", fault);
        pool.engines.pause("h0", Pause::Holds);
        let views = join_all((0..6).map(|number| pool.test.spawn(Call { streams, ..stream(number) }))).await;
        sleep(2 * SECOND).await;
        assert_eq!(views.iter().filter(|view| view.as_ref().unwrap().body.contains("abort")).count(), 3);
        assert_eq!(pool.engines.take_deliveries().len(), 6);
        assert!(!pool.test.gateway.services.metrics.render().contains("backend_failures_total"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_retry_is_shed_gets_the_engines_reply() {
    let pool = Pool::start(2, 10 * SECOND, "[queue]\nmax_wait = '2s'").await;
    for host in &pool.hosts {
        pool.engines.fail_requests(host, |id, _| (id == "bad").then_some(Fault::Status(400)));
    }
    pool.test.spawn(long(0));
    sleep(SECOND / 2).await;
    for waits in [false, true] {
        let record = pool.test.record_for(Call::new("bad")).await;
        assert_eq!(record["status"], 400, "{record}");
        assert_eq!(record["duration_ms"].as_f64().unwrap() >= 2000.0, waits, "{record}");
    }
}
