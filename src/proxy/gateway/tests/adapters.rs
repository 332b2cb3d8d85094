//! Models and adapters that an engine loads between two inspections.

use futures_util::future::join_all;
use tokio::time::sleep;

use super::engines::{EngineSetup, Pause};
use super::harness::{Call, QUICK, SECOND, SGLANG, SLOW, reload, start};

/// No inspection comes by itself while a test runs.
const POOL: &str =
    "[pools.p]\nbackends = ['a', 'b', 'c']\ncheck_every = '600s'\n[routing]\npolicy = 'round_robin'";
/// With a second model, an unknown name does not fall to the only one.
const TWO_MODELS: EngineSetup = EngineSetup { second_model: Some("spare"), ..QUICK };

fn three(setup: EngineSetup) -> [(&'static str, EngineSetup); 3] {
    ["a", "b", "c"].map(|host| (host, setup))
}

fn call(model: &'static str) -> Call {
    Call { model, streams: false, prompt_bytes: 50, ..Call::new("r") }
}

#[tokio::test(start_paused = true)]
async fn a_new_adapter_is_served_at_once_by_all_the_engines_that_have_it_and_no_other() {
    for (setup, name) in [(TWO_MODELS, "step-1"), (QUICK, "step-1"), (SGLANG, "m:step-1")] {
        let (engines, test) = start(&three(setup), POOL).await;
        engines.load_adapter("a", "step-1");
        engines.load_adapter("c", "step-1");
        for view in join_all((0..12).map(|_| test.spawn(call(name)))).await {
            let view = view.unwrap();
            assert!(view.status == Some(200) && view.longest_silence < SECOND / 20, "{view:?}");
        }
        let deliveries = engines.take_deliveries();
        let count = |host| deliveries.iter().filter(|delivery| delivery.host == host).count();
        assert_eq!(["a", "b", "c"].map(count), [6, 0, 6], "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_that_was_unknown_a_moment_ago_is_served_once_it_is_loaded() {
    let (engines, test) = start(&three(TWO_MODELS), POOL).await;
    for name in ["step-1", "step-2", "step-3"] {
        assert_eq!(test.record_for(call(name)).await["error"]["code"], "unknown_model");
        engines.load_adapter("b", name);
        assert_eq!(test.record_for(call(name)).await["backend"], "http://b");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_wrong_names_costs_an_engine_four_listings_a_second_and_nothing_else() {
    let (engines, test) = start(&three(TWO_MODELS), POOL).await;
    let take_counts = || ["/v1/models", "/metrics"].map(|path| engines.take_count("a", path));
    take_counts();
    let mut clients = Vec::new();
    for _ in 0..1000 {
        clients.push(test.spawn(call("wrong")));
        sleep(SECOND / 500).await;
    }
    for view in join_all(clients).await {
        let view = view.unwrap();
        assert!(view.status == Some(404) && view.longest_silence < SECOND / 3, "{view:?}");
    }
    let [listings, scrapes] = take_counts();
    assert!((8..=10).contains(&listings) && scrapes == 0, "{listings} {scrapes}");
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_does_not_list_its_models_holds_up_a_miss_once() {
    let (engines, test) = start(&three(TWO_MODELS), POOL).await;
    engines.hang_route("a", "/v1/models");
    for (name, longest) in [("step-1", 1100.0), ("step-2", 50.0)] {
        engines.load_adapter("b", name);
        let record = test.record_for(call(name)).await;
        assert!(record["outcome"] == "ok" && record["duration_ms"].as_f64() < Some(longest), "{record}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_engine_is_asked_about_a_name_that_the_configuration_or_the_key_rules_out() {
    let rules = "[models.m]\n[models.step-1]\n[keys.first]\nsecrets = ['env:first']\n\
        [keys.second]\nsecrets = ['env:second']\nmodels = ['m']";
    let (engines, test) = start(&three(TWO_MODELS), &format!("{POOL}\n{rules}")).await;
    engines.load_adapter("a", "step-1");
    engines.take_count("a", "/v1/models");
    for (key, name, status, listings) in [
        ("first", "wrong", 404, 0),
        ("second", "step-1", 403, 0),
        ("nobody", "step-1", 401, 0),
        ("second", "m", 200, 0),
        ("first", "step-1", 200, 1),
    ] {
        let record = test.record_for(Call { key: Some(key), ..call(name) }).await;
        assert_eq!(
            (record["status"].as_u64(), engines.take_count("a", "/v1/models")),
            (Some(status), listings)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_that_an_engine_answers_for_without_listing_it_waits_only_the_first_time() {
    let (engines, test) = start(&three(SGLANG), POOL).await;
    engines.take_count("a", "/v1/models");
    for _ in 0..5 {
        assert_eq!(test.record_for(call("any-name")).await["status"], 200);
    }
    assert_eq!(engines.take_count("a", "/v1/models"), 1);
}

#[tokio::test(start_paused = true)]
async fn an_inspection_that_began_before_the_adapter_was_loaded_does_not_take_it_away() {
    let (engines, test) =
        start(&[("a", TWO_MODELS)], "[pools.p]\nbackends = ['a']\ncheck_every = '600s'").await;
    engines.hang_route("a", "/v1/chat/completions/render");
    test.gateway.registry.snapshot().backends()[0].suspect_restart();
    sleep(SECOND).await;
    engines.load_adapter("a", "step-1");
    assert_eq!(test.record_for(call("step-1")).await["status"], 200);
    sleep(20 * SECOND).await;
    assert!(test.gateway.registry.snapshot().view.groups[0].lists("step-1"));
}

#[tokio::test(start_paused = true)]
async fn another_base_model_is_inspected_before_it_is_served() {
    let (engines, test) = start(&three(TWO_MODELS), POOL).await;
    sleep(SECOND / 2).await;
    engines.close_idle_connections("b");
    engines.start("b", EngineSetup { model: "another", default_temperature: 1.3, ..QUICK });
    assert_eq!(test.record_for(call("another")).await["params"]["temperature"]["effective"], 1.3);
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_is_loaded_in_a_pause_is_waited_for_across_a_reload() {
    let (engines, test) = start(&three(TWO_MODELS), POOL).await;
    engines.pause("b", Pause::Refuses);
    engines.load_adapter("b", "step-1");
    let waiting = test.spawn(call("step-1"));
    sleep(SECOND).await;
    reload(&test.gateway, &POOL.replace("600s", "500s")).await.unwrap();
    assert_eq!(test.queued(), 1);
    engines.resume("b");
    assert_eq!(waiting.await.unwrap().status, Some(200));
}

#[tokio::test(start_paused = true)]
async fn a_request_in_the_queue_is_still_served_after_its_backend_has_loaded_an_adapter() {
    let (engines, test) = start(&[("a", SLOW)], "[pools.p]\nbackends = ['a']").await;
    let waiting = test.queue(Call::new("waiting")).await;
    engines.load_adapter("a", "step-1");
    assert_eq!(test.record_for(call("step-1")).await["served_model"], "step-1");
    assert!(waiting.await.unwrap().body.contains("[DONE]"));
}
