//! What the gateway believes of each backend's load and cache.

use serde_json::{Value, json};

use crate::harness::*;

fn in_flight(gateway: &Gateway, requests: f64) {
    eventually(|| (gateway.metric("requests_in_flight", &[]) == Some(requests)).then_some(()));
}

fn turn(conversation: usize, turns: usize) -> Value {
    let said = (0..2 * turns - 1)
        .map(|n| json!({"role": "user", "content": format!("{conversation}: {n} ").repeat(60)}));
    json!({"messages": said.collect::<Vec<_>>()})
}

#[test]
fn clients_that_hang_up_leave_no_load_behind() {
    let mocks = [(); 2].map(|()| Mock::start(&["--token-ms", "60000"]));
    let gateway = Gateway::before(&[&mocks[0].url, &mocks[1].url], "");
    for streams in [false, true] {
        let mut open: Vec<_> = (0..300).map(|_| gateway.open(&chat(json!({"stream": streams})))).collect();
        in_flight(&gateway, 300.0);
        if streams {
            for socket in &mut open {
                read_until(socket, "data: ");
            }
        }
        drop(open);
        in_flight(&gateway, 0.0);
    }
    assert!(gateway.records(600).iter().all(|record| record["outcome"] == "client_closed"));
    let state = gateway.get("/api/state").json();
    assert!(state["backends"].as_array().unwrap().iter().all(|backend| backend["pending_tokens"] == 0));
    assert!(
        state["backends"].as_array().unwrap().iter().all(|backend| backend["ranks"][0]["sequences"] == 0)
    );
}

#[test]
fn one_prefix_in_a_burst_is_shared_out_on_every_surface() {
    let mocks = [(); 4].map(|()| Mock::start(&["--token-ms", "60000"]));
    let gateway = Gateway::before(&mocks.each_ref().map(|mock| &*mock.url), "");
    for (path, field) in [
        (CHAT, "messages"),
        ("/v1/completions", "prompt"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
    ] {
        let send = |n: usize| {
            // More at once could overflow a small backlog.
            if n.is_multiple_of(20) && n > 0 {
                in_flight(&gateway, n as f64);
            }
            let text = format!("{} {n}", path.repeat(100));
            let prompt =
                if field == "messages" { json!([{"role": "user", "content": text}]) } else { text.into() };
            gateway.open_at(path, &json!({"model": "mock", "max_tokens": 4, field: prompt}))
        };
        let open: Vec<_> = (0..200).map(send).collect();
        in_flight(&gateway, 200.0);
        for mock in &mocks {
            let share = gateway.metric("requests_in_flight", &[&format!("{}\"", mock.url)]).unwrap();
            assert!(share <= 1.5 * 50.0, "{share} of 200 on {path}");
        }
        drop(open);
        in_flight(&gateway, 0.0);
    }
}

#[test]
fn a_restarted_engine_is_not_expected_to_hold_anything_and_each_choice_is_counted() {
    let mocks = [Mock::start(&[]), Mock::start(&[])];
    let gateway = Gateway::before(&[&mocks[0].url, &mocks[1].url], "check_every = '50ms'");
    let route = |turns| gateway.record(&gateway.chat(turn(0, turns)));
    let (first, second) = (route(1), route(2));
    assert_eq!(first["backend"], second["backend"]);
    let (home, _other): (Vec<_>, Vec<_>) = mocks.into_iter().partition(|mock| first["backend"] == mock.url);
    let url = home[0].url.clone();
    drop(home);
    let _again = Mock::at(&url, &[]);
    eventually(|| (gateway.process.stderr().matches(&format!("{url} is up")).count() >= 2).then_some(()));
    eventually(|| (!gateway.get("/api/state").text.contains("\"up\":false")).then_some(()));
    assert_eq!(route(3)["route"]["predicted_cached_tokens"], 0);
    let counted = |reason: &str| gateway.metric("routes_total", &[reason]);
    assert_eq!([counted("cold"), counted("prefix")], [Some(2.0), Some(1.0)]);
}

#[test]
fn sglangs_native_route_gets_the_recorded_rank_in_its_body() {
    use crate::scripted::{Scripted, answer};
    let engine = Scripted::new(|request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, r#"{"data":[{"id":"m","owned_by":"sglang"}]}"#),
        "/server_info" => answer(socket, 200, r#"{"version":"1.0.1","dp_size":2}"#),
        _ => answer(socket, 200, "{}"),
    });
    let gateway = Gateway::before(&[&engine.url], "");
    let rank = gateway.record(&gateway.post("/generate", &json!({"text": "Hi"})))["route"]["rank"].clone();
    assert!(rank.is_u64());
    assert_eq!(engine.received()[0].json(), json!({"text": "Hi", "routed_dp_rank": rank}));
}

#[test]
fn a_conversation_returns_to_its_data_parallel_rank() {
    for engine in ["vllm", "sglang"] {
        let mock = Mock::start(&["--engine", engine, "--ranks", "3"]);
        let gateway = Gateway::before(&[&mock.url], "");
        let route = |conversation, turns| gateway.record(&gateway.chat(turn(conversation, turns)));
        let first: Vec<_> =
            (0..30).map(|conversation| route(conversation, 1)["route"]["rank"].clone()).collect();
        assert!((0..3).all(|rank| first.contains(&rank.into())), "{first:?}");
        for conversation in (0..30).step_by(2) {
            let second = route(conversation, 2);
            assert_eq!(second["route"]["rank"], first[conversation]);
            assert!(second["usage"]["cached_tokens"].as_u64().unwrap() >= 64, "{second}");
        }
    }
}

#[test]
fn the_other_policies_can_be_chosen() {
    let mocks = [Mock::start(&[]), Mock::start(&[])];
    let routes = |policy: &str| {
        let gateway =
            Gateway::before(&[&mocks[0].url, &mocks[1].url], &format!("[routing]\npolicy = '{policy}'"));
        let records = [(); 4].map(|()| gateway.record(&gateway.chat(json!({"user": "u"}))));
        let moves = records.windows(2).filter(|pair| pair[0]["backend"] != pair[1]["backend"]).count();
        (records[3]["route"]["reason"].as_str().unwrap().to_owned(), moves)
    };
    assert_eq!(
        ["round_robin", "least_requests", "session_hash"].map(routes),
        [("round_robin".into(), 3), ("least_requests".into(), 3), ("session".into(), 0)]
    );
}
