//! Engines that sleep or are paused.

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::sleep;
use tower::retry::budget::Budget;

use super::engines::{EngineSetup, Engines, Pause};
use super::harness::{Call, QUICK, SECOND, SGLANG, SLOW, TestGateway, reload, start};

const ONE: &str = "[pools.p]\nbackends = ['a']";
const TWO: &str = "[pools.p]\nbackends = ['a', 'b']\n[routing]\npolicy = 'round_robin'";
/// Each engine with each way in which it pauses.
const PAUSES: [(EngineSetup, Pause); 4] = [
    (QUICK, Pause::Refuses),
    (QUICK, Pause::RefusesInOtherWords),
    (QUICK, Pause::Holds),
    (SGLANG, Pause::Holds),
];

/// Sends short requests at once, the first two of every four as streams, and returns their records.
async fn burst(test: &TestGateway, count: usize) -> Vec<Value> {
    let call = |n: usize| Call { streams: n % 4 < 2, prompt_bytes: 50, ..Call::new(&format!("r{n}")) };
    join_all((0..count).map(|n| test.spawn(call(n)))).await;
    test.take_entries().into_iter().filter(|entry| entry["type"] == "request").collect()
}

fn all_served_by(records: &[Value], backend: &str) -> bool {
    !records.is_empty()
        && records.iter().all(|record| record["outcome"] == "ok" && record["backend"] == backend)
}

/// Pauses the engine, and waits until an idle gateway has seen that.
async fn pause(engines: &Engines, host: &str, pause: Pause) {
    engines.pause(host, pause);
    sleep(7 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_engine_that_pauses_gets_no_requests_and_is_not_called_down() {
    for (setup, how) in PAUSES {
        let (engines, test) = start(&[("a", setup), ("b", setup)], TWO).await;
        pause(&engines, "a", how).await;
        assert_eq!(test.outages(), ["backend_paused http://a"], "{how:?}");
        assert!(all_served_by(&burst(&test, 8).await, "http://b"));
        assert!(engines.take_deliveries().iter().all(|delivery| delivery.host == "b"));

        engines.resume("a");
        sleep(SECOND).await;
        assert_eq!(test.outages(), [""; 0]);
        assert!(burst(&test, 8).await.iter().any(|record| record["backend"] == "http://a"));
    }
}

#[tokio::test(start_paused = true)]
async fn requests_leave_an_engine_that_has_just_paused_though_the_retry_budget_is_spent() {
    for (setup, how) in PAUSES {
        let (engines, test) =
            start(&[("a", setup), ("b", setup)], &format!("{TWO}\n[queue]\norder = 'off'")).await;
        // With connections ready, all are sent before the first refusal is back.
        burst(&test, 500).await;
        while test.gateway.retry_budget.withdraw() {}
        engines.pause("a", how);
        let records = burst(&test, 500).await;
        assert!(all_served_by(&records, "http://b"), "{how:?}");
        let moved = records.iter().filter(|record| record["attempts"][0]["error"] == "paused");
        assert!(moved.count() > 200, "{how:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_marks_the_engine_though_its_scheduler_does_not_answer() {
    let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], TWO).await;
    engines.hang_route("a", "/health_generate");
    engines.pause("a", Pause::Refuses);
    let records = burst(&test, 2).await;
    assert!(records.iter().all(|record| record["ttft_ms"].as_f64() < Some(50.0)), "{records:?}");
    assert_eq!(test.outages(), ["backend_paused http://a"]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_a_paused_engine_has_only_opened_waits_in_the_queue() {
    for (setup, how) in PAUSES {
        let (engines, test) = start(&[("a", setup)], ONE).await;
        sleep(SECOND / 2).await;
        engines.pause("a", how);
        let waiting = test.spawn(Call { path: "/v1/responses", ..Call::new("r") });
        sleep(SECOND).await;
        assert_eq!(test.queued(), 1, "{how:?}");
        engines.resume("a");
        assert_eq!(waiting.await.unwrap().body.matches("event: response.created").count(), 1);
        let record = test.record("r");
        assert!(record["outcome"] == "ok" && record["attempts"][0]["error"] == "paused", "{record}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_wait_while_all_are_paused_and_go_to_the_first_that_wakes() {
    for (setup, how) in PAUSES {
        for order in ["hrrn", "off"] {
            let (engines, test) =
                start(&[("a", setup), ("b", setup)], &format!("{TWO}\n[queue]\norder = '{order}'")).await;
            engines.pause("a", how);
            pause(&engines, "b", how).await;
            let wake = async {
                sleep(10 * SECOND).await;
                assert_eq!((test.queued(), engines.take_deliveries().len()), (6, 0));
                engines.resume("b");
            };
            let (records, ()) = tokio::join!(burst(&test, 6), wake);
            assert!(all_served_by(&records, "http://b"), "{how:?}");
            assert!(
                records.iter().all(|record| record["duration_ms"].as_f64() < Some(10_500.0)),
                "{records:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_the_only_engine_refuses_or_holds_is_served_there_after_the_pause() {
    for (setup, how) in PAUSES {
        let (engines, test) = start(&[("a", setup)], ONE).await;
        engines.pause("a", how);
        let waiting = test.spawn(Call { streams: false, ..Call::new("r") });
        sleep(40 * SECOND).await;
        engines.resume("a");
        assert_eq!(waiting.await.unwrap().status, Some(200), "{how:?}");
        assert_eq!(engines.take_deliveries().len(), if how == Pause::Holds { 1 } else { 2 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_keeps_its_engine_when_the_whole_pool_pauses() {
    let config = "[pools.p]\nbackends = ['a', 'b']\ncheck_every = '60s'";
    let (engines, test) = start(&[("a", SLOW), ("b", SLOW)], config).await;
    let running = test.spawn(Call { streams: false, ..Call::new("r") });
    sleep(SECOND / 2).await;
    engines.pause("a", Pause::Holds);
    pause(&engines, "b", Pause::Holds).await;
    engines.resume("a");
    engines.resume("b");
    assert_eq!(running.await.unwrap().status, Some(200));
    assert_eq!(engines.take_deliveries().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_queues_bounds_hold_in_a_pause() {
    let (engines, test) =
        start(&[("a", QUICK)], &format!("{ONE}\n[queue]\nmax_requests = 1\nmax_wait = '3s'")).await;
    pause(&engines, "a", Pause::Refuses).await;
    let errors: Vec<_> = burst(&test, 2).await.iter().map(|record| record["error"].clone()).collect();
    assert_eq!([&errors[0]["code"], &errors[1]["code"]], ["queue_full", "queue_timeout"]);
    assert!(errors.iter().all(|error| error["message"].as_str().unwrap().contains("paused")), "{errors:?}");
}

#[tokio::test(start_paused = true)]
async fn an_engine_is_inspected_between_its_waking_and_its_first_request() {
    let (engines, test) = start(&[("a", QUICK)], &format!("{ONE}\ncheck_every = '600s'")).await;
    engines.pause("a", Pause::Refuses);
    let waiting = test.spawn(Call::new("r"));
    sleep(SECOND).await;
    // This restart gives no sign of its own.
    engines.close_idle_connections("a");
    engines.start("a", EngineSetup { default_temperature: 1.3, ..QUICK });
    waiting.await.unwrap();
    assert_eq!(test.record("r")["params"]["temperature"]["effective"], 1.3);
}

#[tokio::test(start_paused = true)]
async fn a_pause_empties_the_prefix_index() {
    let (engines, test) = start(&[("a", QUICK)], ONE).await;
    test.record_for(Call::new("r")).await;
    pause(&engines, "a", Pause::Holds).await;
    engines.resume("a");
    assert_eq!(test.record_for(Call::new("r")).await["route"]["predicted_cached_tokens"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_takes_a_backend_of_another_kind_that_wakes_joins_or_returns() {
    let other = EngineSetup { default_temperature: 1.0, second_model: Some("spare"), ..QUICK };
    for event in ["wakes", "joins", "returns"] {
        let config = if event == "joins" { ONE } else { TWO };
        let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], config).await;
        engines.kill("b");
        pause(&engines, "a", Pause::Holds).await;
        let waiting = test.spawn(Call::new("r"));
        sleep(SECOND).await;
        engines.start("b", other);
        if event == "wakes" {
            pause(&engines, "b", Pause::Holds).await;
            engines.resume("b");
        } else if event == "joins" {
            reload(&test.gateway, TWO).await.unwrap();
        }
        waiting.await.unwrap();
        assert!(all_served_by(&[test.record("r")], "http://b"), "{event}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_outlasts_a_reload_and_is_known_from_the_start() {
    let keys =
        "[keys.first]\nsecrets = ['env:first']\n[keys.second]\nsecrets = ['env:second']\nforce.seed = 7";
    for (setup, how) in PAUSES {
        let engines = Engines::default();
        engines.start("a", setup);
        engines.pause("a", how);
        let test = TestGateway::start(&engines, &format!("{ONE}\n{keys}")).await;
        assert_eq!(test.outages(), ["backend_paused http://a"], "{how:?}");
        let waiting = ["first", "second"].map(|key| test.spawn(Call { key: Some(key), ..Call::new(key) }));
        sleep(SECOND).await;
        reload(&test.gateway, &format!("{ONE}\ncheck_every = '9s'\n{keys}")).await.unwrap();
        reload(&test.gateway, &format!("[pools.p]\nbackends = ['empty']\n{keys}")).await.unwrap_err();
        assert_eq!((test.outages().len(), test.queued()), (1, 2));
        engines.resume("a");
        assert!(join_all(waiting).await.into_iter().all(|view| view.unwrap().body.contains("[DONE]")));
        for delivery in engines.take_deliveries() {
            assert_eq!(delivery.body["seed"].as_u64(), (delivery.request_id == "second").then_some(7));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_engine_that_dies_is_down_and_nothing_waits_for_it() {
    let (engines, test) = start(&[("a", QUICK)], ONE).await;
    pause(&engines, "a", Pause::Holds).await;
    let waiting = test.spawn(Call::new("r"));
    sleep(SECOND).await;
    engines.kill("a");
    assert!(waiting.await.unwrap().body.contains("no_backend"));
    assert_eq!(test.outages(), ["backend_down http://a"]);
}

#[tokio::test(start_paused = true)]
async fn an_sglang_that_starts_or_stops_is_down_and_its_health_route_is_never_asked() {
    for (ping, when_up, at_start) in
        [(503, "down", "down"), (401, "paused", "down"), (200, "paused", "paused")]
    {
        let (engines, test) = start(&[("a", SGLANG)], ONE).await;
        engines.override_route("a", "/ready", 503);
        engines.override_route("a", "/ping", ping);
        sleep(30 * SECOND).await;
        assert_eq!(test.outages(), [format!("backend_{when_up} http://a")], "{ping}");
        let later = TestGateway::start(&engines, ONE).await;
        assert_eq!(later.outages(), [format!("backend_{at_start} http://a")], "{ping}");
        assert_eq!(engines.take_count("a", "/health") + engines.take_count("a", "/health_generate"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vllm_without_the_schedulers_route_shows_its_sleep_by_its_gauge() {
    let (engines, test) = start(&[("a", QUICK)], ONE).await;
    engines.override_route("a", "/health_generate", 404);
    pause(&engines, "a", Pause::Holds).await;
    assert_eq!(test.outages(), ["backend_paused http://a"]);
    engines.resume("a");
    assert_eq!(test.record_for(Call::new("r")).await["outcome"], "ok");
}
