//! Streams whose head goes out while they wait in the queue.

use serde_json::Value;
use tokio::time::sleep;

use super::engines::{EngineSetup, Engines, Fault, Pause};
use super::harness::{Call, ClientView, EXPERIMENT, QUICK, SECOND, TestGateway, reload, start};

const POOL: &str = "[pools.p]\nbackends = ['a']";
const COMMENT: &str = ": keep-alive\n\n";

/// Starts a gateway whose backend `a` is known to be paused, so that every request waits.
async fn start_paused(config: &str) -> (Engines, TestGateway) {
    let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], config).await;
    engines.pause("a", Pause::Holds);
    sleep(7 * SECOND).await;
    (engines, test)
}

/// Has `call` wait for 40 s, and then runs `then` and wakes the backend.
async fn wait_and(
    config: &str,
    call: Call,
    then: impl AsyncFnOnce(&Engines, &TestGateway),
) -> (ClientView, Value) {
    let (engines, test) = start_paused(config).await;
    let waiting = test.spawn(call);
    sleep(40 * SECOND).await;
    then(&engines, &test).await;
    engines.resume("a");
    (waiting.await.unwrap(), test.record("r"))
}

fn last_event(view: &ClientView) -> Value {
    serde_json::from_str(view.body.rsplit_once("data: ").unwrap().1).unwrap()
}

/// Returns the status that the client got, the one that it would have got, and the outcome.
fn ending(record: &Value) -> String {
    format!("{} {} {}", record["status"], record["late_status"], record["outcome"].as_str().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_stream_behind_a_long_prefill_hears_from_the_gateway_every_15_s() {
    let (_, test) = start(&[("a", EngineSetup { prefill_time: 50 * SECOND, ..QUICK })], POOL).await;
    let view = test.queue(Call::new("r")).await.await.unwrap();
    assert_eq!(view.longest_silence, 15 * SECOND);
    assert!(view.body.starts_with(&COMMENT.repeat(5)) && view.body.ends_with("data: [DONE]\n\n"), "{view:?}");
    assert_eq!(view.header("content-type"), Some("text/event-stream; charset=utf-8"));
    let record = test.record("r");
    assert_eq!(ending(&record), "200 200 ok");
    assert_eq!(view.header("x-tokenweir-id"), record["id"].as_str());
}

#[tokio::test(start_paused = true)]
async fn only_a_stream_that_has_waited_for_the_interval_gets_comments() {
    let with_interval = |interval| format!("{POOL}\n[queue]\nkeep_alive = '{interval}'");
    for (config, call, comments) in [
        (with_interval("9s"), Call::new("r"), 4),
        (with_interval("60s"), Call::new("r"), 0),
        (with_interval("off"), Call::new("r"), 0),
        (POOL.into(), Call { streams: false, ..Call::new("r") }, 0),
    ] {
        let (view, record) = wait_and(&config, call, async |_, _| {}).await;
        assert_eq!(view.body.matches(COMMENT).count(), comments, "{config}");
        assert_eq!(record.get("late_status").is_some(), comments > 0);
        assert_eq!(view.header("x-tokenweir-params").is_some(), comments == 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_shed_gets_the_error_event_of_its_api() {
    let config = format!("{POOL}\n[queue]\nmax_wait = '20s'");
    for (path, code_at) in
        [("/v1/chat/completions", "/error/code"), ("/v1/messages", "/error/code"), ("/v1/responses", "/code")]
    {
        let (view, record) = wait_and(&config, Call { path, ..Call::new("r") }, async |_, _| {}).await;
        assert_eq!((view.status, view.was_cut), (Some(200), false));
        assert_eq!(last_event(&view).pointer(code_at).unwrap(), "queue_timeout", "{view:?}");
        assert_eq!(view.body.contains("event: error\n"), path != "/v1/chat/completions");
        assert!(view.body.contains(": retry-after: 1\n\n"));
        assert_eq!(ending(&record), "200 503 shed");
    }
}

#[tokio::test(start_paused = true)]
async fn an_engines_error_comes_as_an_event_and_a_broken_stream_is_still_cut() {
    for (fault, code, expected, is_cut) in [
        (Fault::Status(400), Value::from(400), "200 400 engine_error", false),
        (Fault::Status(500), Value::from(500), "200 500 engine_error", false),
        (Fault::CutAfter(2), Value::from("broken_reply"), "200 200 truncated", true),
    ] {
        let fail = async |engines: &Engines, _: &TestGateway| engines.fail_next_request("a", fault);
        let (view, record) = wait_and(POOL, Call::new("r"), fail).await;
        assert_eq!((&last_event(&view)["error"]["code"], view.was_cut), (&code, is_cut), "{view:?}");
        assert_eq!(ending(&record), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_still_works_after_the_head() {
    let fail = async |engines: &Engines, _: &TestGateway| engines.fail_next_request("a", Fault::CutAfter(0));
    let (view, record) = wait_and(POOL, Call::new("r"), fail).await;
    assert!(view.body.ends_with("data: [DONE]\n\n") && !view.body.contains("error"), "{view:?}");
    assert_eq!((ending(&record).as_str(), record["route"]["attempts"].as_u64()), ("200 200 ok", Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_after_the_head_frees_the_place_in_the_queue_and_the_keys() {
    let config = format!("{POOL}\n[keys.first]\nsecrets = ['env:first']\nconcurrency = 1");
    let (engines, test) = start_paused(&config).await;
    for _ in 0..2 {
        let record =
            test.record_for(Call { key: Some("first"), hangs_up_after: 20 * SECOND, ..Call::new("r") }).await;
        assert_eq!((ending(&record).as_str(), test.queued()), ("200 null client_closed", 0));
    }
    assert!(engines.take_deliveries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_head_names_the_arm_and_the_values_that_ran_follow_as_a_comment() {
    let restart = async |engines: &Engines, _: &TestGateway| {
        engines.start("a", EngineSetup { default_temperature: 1.3, ..QUICK });
    };
    let (view, _) = wait_and(POOL, Call::new("r"), restart).await;
    assert!(view.body.contains(": x-tokenweir-params: temperature=1.3;"), "{view:?}");

    let (view, record) = wait_and(&format!("{POOL}\n{EXPERIMENT}"), Call::new("r"), async |_, _| {}).await;
    let arm = record["experiments"]["e"]["arm"].as_str().unwrap();
    assert_eq!(view.header("x-tokenweir-arm"), Some(&*format!("e={arm}")));
}

#[tokio::test(start_paused = true)]
async fn a_blind_experiment_stays_blind() {
    let (view, record) =
        wait_and(&format!("{POOL}\n{EXPERIMENT}\nblind = true"), Call::new("r"), async |_, _| {}).await;
    assert_eq!(ending(&record), "200 200 ok");
    assert!(view.header("x-tokenweir-arm").is_none() && !view.body.contains("x-tokenweir"), "{view:?}");
}

#[tokio::test(start_paused = true)]
async fn after_a_reload_a_stream_runs_in_the_arm_that_it_was_told_or_not_at_all() {
    for (experiment, expected) in [(EXPERIMENT, "200 200 ok"), ("", "200 503 unavailable")] {
        let (engines, test) = start_paused(&format!("{POOL}\n{EXPERIMENT}")).await;
        // Other defaults keep the request from going there under its old plan.
        engines.start("b", EngineSetup { default_temperature: 1.0, ..QUICK });
        let waiting = test.spawn(Call::new("r"));
        sleep(20 * SECOND).await;
        reload(&test.gateway, &format!("[pools.p]\nbackends = ['b']\n{experiment}")).await.unwrap();
        assert!(waiting.await.unwrap().header("x-tokenweir-arm").is_some());
        assert_eq!(ending(&test.record("r")), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_may_read_an_early_head_as_it_may_the_gateways_other_replies() {
    let page = Call { origin: Some("https://chat.example"), key: Some("first"), ..Call::new("r") };
    let with_keys = format!("{POOL}\n[keys.first]\nsecrets = ['env:first']");
    let (view, _) = wait_and(&with_keys, page.clone(), async |_, _| {}).await;
    assert!(view.body.starts_with(COMMENT) && view.header("access-control-allow-origin").is_some());
    let (view, _) = wait_and(&format!("origins = ['*']\n{POOL}"), page, async |_, _| {}).await;
    assert!(view.body.starts_with(COMMENT) && view.body.contains("[DONE]"), "{view:?}");
    assert_eq!((view.header("access-control-allow-origin"), view.header("vary")), (None, Some("Origin")));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_still_waits_at_the_end_of_the_drain_is_told() {
    let (view, record) = wait_and(POOL, Call::new("r"), async |_, test| test.gateway.cut_off().await).await;
    assert_eq!(last_event(&view)["error"]["code"], "shutting_down");
    assert_eq!(ending(&record), "200 503 truncated");
}
