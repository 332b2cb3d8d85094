//! Single cases at the seams of the queue, a reload and a restart, each with the exact outcome that it must have.

use tokio::time::sleep;

use super::engines::{EngineSetup, Fault, LATENCY};
use super::harness::{Call, EXPERIMENT, QUICK, SECOND, SLOW, reload, start};

#[tokio::test(start_paused = true)]
async fn a_queued_request_passes_over_a_backend_that_returns_with_another_model() {
    let (engines, test) = start(&[("a", QUICK), ("b", SLOW)], "[pools.p]\nbackends = ['a', 'b']").await;
    engines.kill("a");
    sleep(2 * SECOND).await;
    let waiting = test.queue(Call::new("r")).await;
    engines.start("a", EngineSetup { model: "another", ..QUICK });
    assert_eq!(waiting.await.unwrap().status, Some(200));
    assert_eq!(test.record("r")["backend"], "http://b");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_planned_again_loses_its_old_arm_and_keeps_its_wait() {
    let config = format!("[pools.p]\nbackends = ['a']\n{EXPERIMENT}");
    let (_, test) =
        start(&[("a", SLOW), ("b", EngineSetup { default_temperature: 1.0, ..QUICK })], &config).await;
    let waiting = test.queue(Call { temperature: Some(1.5), ..Call::new("r") }).await;
    reload(&test.gateway, "[pools.p]\nbackends = ['b']").await.unwrap();
    assert_eq!(waiting.await.unwrap().header("x-tokenweir-arm"), None);
    let record = test.record("r");
    assert_eq!(record.get("experiments"), None);
    assert_eq!(record["config"], *test.gateway.config().digest);
    assert_eq!(record["params"]["temperature"]["effective"], 1.5);
    assert!(record["route"]["queue_ms"].as_f64() >= Some(1000.0), "{record}");
}

#[tokio::test(start_paused = true)]
async fn a_refused_reload_takes_no_backend_out_and_raises_no_finding_on_one() {
    let config =
        |extra, second| format!("[pools.p]\nbackends = ['a']\n{extra}\n[pools.q]\nbackends = ['{second}']");
    let (_, test) =
        start(&[("a", QUICK), ("b", EngineSetup { model: "n", ..QUICK })], &config("", "b")).await;
    test.take_entries();
    let excluding = config("exclude_drifted = true\nexpect.defaults.temperature = 0.1", "empty");
    reload(&test.gateway, &excluding).await.unwrap_err();
    let entries = test.take_entries();
    let findings: Vec<_> = entries.iter().filter_map(|entry| entry["code"].as_str()).collect();
    assert_eq!(findings, ["reload_failed"]);
    assert_eq!(test.record_for(Call::new("r")).await["outcome"], "ok");
}

#[tokio::test(start_paused = true)]
async fn a_shed_request_names_the_pool_that_it_waited_for_and_keeps_its_values() {
    let config = "[pools.p]\nbackends = ['a']\nexclude_drifted = true\nexpect.context_length = 7\n\
        [pools.q]\nbackends = ['b']\n[queue]\nmax_wait = '2s'";
    let (_, test) = start(&[("a", QUICK), ("b", SLOW)], config).await;
    test.queue(Call { temperature: Some(0.77), ..Call::new("r") }).await.await.unwrap();
    let record = test.record("r");
    assert_eq!(record["error"]["code"], "queue_timeout");
    assert_eq!(record["pool"], "q");
    assert_eq!(record["params"]["temperature"]["requested"], 0.77);
    assert_eq!(record["params"]["temperature"]["source"], "client");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_while_the_gateway_connects_has_had_nothing_sent() {
    let (engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    sleep(SECOND / 2).await;
    // This one takes the only idle connection.
    tokio::spawn(Call::new("first").send(test.gateway.clone()));
    sleep(LATENCY).await;
    let record =
        test.record_for(Call { temperature: Some(0.5), hangs_up_after: LATENCY / 2, ..Call::new("r") }).await;
    assert!(engines.take_deliveries().iter().all(|delivery| delivery.request_id != "r"));
    assert_eq!(record["attempts"][0]["backend"], "http://a");
    assert_eq!(record["params"]["temperature"]["requested"], 0.5);
    assert_eq!(record["params"]["temperature"].get("sent"), None);
}

#[tokio::test(start_paused = true)]
async fn an_error_event_leaves_no_prompt_in_the_prefix_index() {
    let (engines, test) = start(&[("a", QUICK)], "[pools.p]\nbackends = ['a']").await;
    engines.fail_next_request("a", Fault::ErrorEvent);
    assert_eq!(test.record_for(Call::new("r")).await["attempts"][0]["error"], "declined");
    assert_eq!(test.record_for(Call::new("r")).await["route"]["predicted_cached_tokens"], 0);
    assert!(test.record_for(Call::new("r")).await["route"]["predicted_cached_tokens"].as_u64() > Some(500));
}

#[tokio::test(start_paused = true)]
async fn a_backend_keeps_its_prefix_index_when_its_settings_or_its_scheduler_change() {
    let config = |extra, pools| {
        format!(
            "[pools.p]\nbackends = ['a']\n{extra}\n[pools.q]\nbackends = ['b']\n[models.m]\npool = {pools}"
        )
    };
    let (_, test) = start(&[("a", QUICK), ("b", QUICK)], &config("", "'p'")).await;
    test.record_for(Call::new("r")).await;
    for changed in [config("check_every = '9s'", "'p'"), config("", "['q', 'p']"), config("", "'p'")] {
        reload(&test.gateway, &changed).await.unwrap();
        let record = test.record_for(Call::new("r")).await;
        assert!(record["route"]["predicted_cached_tokens"].as_u64() > Some(500), "{changed}\n{record}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_request_after_a_restart_between_two_health_checks_states_the_new_default() {
    let (engines, test) = start(&[("a", QUICK)], "[pools.p]\nbackends = ['a']").await;
    sleep(SECOND / 2).await;
    engines.start("a", EngineSetup { default_temperature: 1.3, ..QUICK });
    let record = test.record_for(Call::new("r")).await;
    assert_eq!(record["params"]["temperature"]["effective"], 1.3);
    assert_eq!(record["params"]["temperature"]["evidence"], "probed");
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_noticed_though_a_refused_reload_finds_the_dropped_connection() {
    let (engines, test) = start(&[("a", QUICK)], "[pools.p]\nbackends = ['a']").await;
    sleep(SECOND / 2).await;
    engines.start("a", EngineSetup { default_temperature: 1.3, ..QUICK });
    reload(&test.gateway, "[pools.p]\nbackends = ['empty']\n[pools.q]\nbackends = ['a']").await.unwrap_err();
    assert_eq!(test.record_for(Call::new("r")).await["params"]["temperature"]["effective"], 1.3);
}

#[tokio::test(start_paused = true)]
async fn the_record_lists_each_attempt_with_its_backend_cause_and_time() {
    let config = "[pools.p]\nbackends = ['a', 'b']\n[routing]\npolicy = 'round_robin'";
    let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], config).await;
    engines.fail_next_request("a", Fault::CutAfter(0));
    engines.fail_next_request("b", Fault::Status(503));
    let record = test.record_for(Call::new("r")).await;
    let attempts = record["attempts"].as_array().unwrap();
    let mut causes: Vec<_> =
        attempts.iter().map(|one| format!("{} {}", one["backend"], one["error"])).collect();
    causes.sort();
    assert_eq!(causes[0], r#""http://a" "no_reply""#, "{record}");
    assert_eq!(causes.last().unwrap(), r#""http://b" "declined""#);
    let end_of_first =
        attempts[0]["start_ms"].as_f64().unwrap() + attempts[0]["duration_ms"].as_f64().unwrap();
    assert!(end_of_first > 0.0 && attempts[1]["start_ms"].as_f64() >= Some(end_of_first), "{record}");
}

#[tokio::test(start_paused = true)]
async fn a_record_states_no_default_if_the_engine_turns_out_to_have_restarted_unnoticed() {
    let (engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    sleep(SECOND / 2).await;
    engines.close_idle_connections("a");
    engines.start("a", EngineSetup { default_temperature: 1.3, ..SLOW });
    let record = test.record_for(Call::new("r")).await;
    assert_eq!(record["outcome"], "ok");
    assert_eq!(record["params"]["temperature"]["evidence"], "unknown");
}

#[tokio::test(start_paused = true)]
async fn an_inspection_that_keeps_failing_holds_up_requests_only_once() {
    let (engines, test) = start(&[("a", QUICK)], "[pools.p]\nbackends = ['a']").await;
    engines.hang_route("a", "/version");
    engines.fail_next_request("a", Fault::CutAfter(2));
    assert_eq!(test.record_for(Call::new("cut")).await["attempts"][0]["detail"], "connection reset");
    sleep(5 * SECOND).await;
    let record = test.record_for(Call::new("r")).await;
    assert!(record["ttft_ms"].as_f64() < Some(100.0), "{record}");
    assert_eq!(record["params"]["temperature"]["evidence"], "unknown");
}

#[tokio::test(start_paused = true)]
async fn the_only_backend_gets_the_retry_though_it_has_restarted_with_other_defaults() {
    let (engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    let waiting = tokio::spawn(Call::new("r").send(test.gateway.clone()));
    sleep(SECOND / 2).await;
    engines.start("a", EngineSetup { default_temperature: 1.3, ..QUICK });
    assert_eq!(waiting.await.unwrap().status, Some(200));
    assert_eq!(test.record("r")["params"]["temperature"]["effective"], 1.3);
}

#[tokio::test(start_paused = true)]
async fn an_inspection_does_not_bring_back_a_backend_that_has_died_during_it() {
    let (engines, test) = start(&[("a", QUICK)], "[pools.p]\nbackends = ['a']").await;
    engines.hang_route("a", "/v1/chat/completions/render");
    sleep(5 * SECOND).await;
    engines.freeze("a", 60 * SECOND);
    sleep(30 * SECOND).await;
    let entries = test.take_entries();
    let changes = entries.iter().filter(|entry| entry["code"] == "backend_down");
    assert_eq!(changes.map(|entry| &entry["cleared"]).collect::<Vec<_>>(), [false]);
}

#[tokio::test(start_paused = true)]
async fn a_model_that_is_gone_is_not_left_to_the_engine_until_the_change_is_accepted() {
    let (engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    assert_eq!(test.record_for(Call { model: "never-listed", ..Call::new("any") }).await["status"], 200);
    let waiting = test.queue(Call::new("r")).await;
    engines.start("a", EngineSetup { model: "another", ..QUICK });
    assert_eq!(waiting.await.unwrap().status, Some(404));
    assert_eq!(test.record_for(Call::new("later")).await["error"]["code"], "unknown_model");
    test.gateway.registry.accept_changes();
    assert_eq!(test.record_for(Call::new("accepted")).await["status"], 200);
}

#[tokio::test(start_paused = true)]
async fn a_retry_under_a_later_configuration_names_the_earlier_one_or_why_it_was_refused() {
    let config = |rules| format!("[pools.p]\nbackends = ['a']\n[models.m]\n{rules}");
    for (rules, status) in [("force.temperature = 0.2", 200), ("forbid = ['temperature']", 502)] {
        let (engines, test) = start(&[("a", SLOW)], &config("")).await;
        let earlier = test.gateway.config().digest.clone();
        let waiting =
            tokio::spawn(Call { temperature: Some(0.5), ..Call::new("r") }.send(test.gateway.clone()));
        sleep(SECOND / 2).await;
        reload(&test.gateway, &config(rules)).await.unwrap();
        engines.start("a", QUICK);
        let view = waiting.await.unwrap();
        assert_eq!(view.status, Some(status));
        if status == 200 {
            assert_eq!(test.record("r")["attempts"][0]["config"], *earlier);
        } else {
            assert!(view.body.contains("a retry was refused: temperature"), "{}", view.body);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shorter_max_wait_holds_for_a_waiting_request_and_is_the_one_that_it_is_told() {
    let (_, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    let waiting = test.queue(Call::new("r")).await;
    reload(&test.gateway, "[pools.p]\nbackends = ['a']\n[queue]\nmax_wait = '2s'").await.unwrap();
    let body = waiting.await.unwrap().body;
    assert!(body.contains("after 2s in the queue"), "{body}");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_two_engines_went_down_under_tells_its_client_not_to_retry() {
    let config = "[pools.p]\nbackends = ['a', 'b']";
    for (faults, status, should_retry) in [
        ([Fault::CutAfter(0); 2], 502, Some("false")),
        ([Fault::Status(502); 2], 502, Some("false")),
        ([Fault::Status(503); 2], 503, None),
    ] {
        let (engines, test) = start(&[("a", QUICK), ("b", QUICK)], config).await;
        engines.fail_next_request("a", faults[0]);
        engines.fail_next_request("b", faults[1]);
        let view = Call::new("r").send(test.gateway.clone()).await;
        assert_eq!((view.status, view.header("x-should-retry")), (Some(status), should_retry), "{faults:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_one_backend_declines_and_another_refuses_waits_for_a_paused_third() {
    let hosts = [("a", QUICK), ("b", QUICK), ("c", QUICK)];
    let (engines, test) = start(&hosts, "[pools.p]\nbackends = ['a', 'b', 'c']").await;
    engines.pause("c", super::engines::Pause::Refuses);
    sleep(10 * SECOND).await;
    assert_eq!(test.outages(), ["backend_paused http://c"]);
    // The first backend to get the request declines it, and the other dies at that moment.
    for (host, other) in [("a", "b"), ("b", "a")] {
        let shared = engines.clone();
        engines.fail_requests(host, move |_, _| {
            let engines = shared.clone();
            tokio::spawn(async move { engines.kill(other) });
            Some(Fault::Status(429))
        });
    }
    let waiting = test.spawn(Call::new("r"));
    sleep(SECOND).await;
    engines.resume("c");
    assert_eq!(waiting.await.unwrap().status, Some(200));
    let record = test.record("r");
    assert!(
        record["backend"] == "http://c" && record["attempts"][1]["error"] == "connect_refused",
        "{record}"
    );
}
