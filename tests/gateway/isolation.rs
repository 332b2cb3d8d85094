//! What one key can learn of another's requests, or do to them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::commands::run;
use crate::harness::*;
use crate::scripted::*;

const RESPONSES: &str = "/v1/responses";
const KEYS: &str = "[keys.a]\nsecrets = ['env:KEY_A']\npriority = 5\n[keys.b]\nsecrets = ['env:KEY_B']\n";

fn ask(gateway: &Gateway, key: &str, method: &str, path: &str, body: &Value) -> Reply {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    gateway.send(method, path, &[("x-api-key", &format!("secret-{key}"))], &body)
}

fn continuing(id: &str) -> Value {
    json!({"model": "mock", "input": "Go on", "previous_response_id": id})
}

/// Tries every way to name a response, and returns the answers without the id that they quote.
fn attempts_at(gateway: &Gateway, key: &str, id: &str) -> Vec<(u16, String)> {
    let path = format!("{RESPONSES}/{id}");
    let replies = [
        ask(gateway, key, "GET", &path, &Value::Null),
        ask(gateway, key, "DELETE", &path, &Value::Null),
        ask(gateway, key, "POST", &format!("{path}/cancel"), &Value::Null),
        ask(gateway, key, "GET", &format!("{path}/input_items"), &Value::Null),
        ask(gateway, key, "POST", RESPONSES, &continuing(id)),
    ];
    replies.map(|reply| (reply.status, reply.text.split("(got").next().unwrap().to_owned())).into()
}

#[test]
fn a_stored_response_is_its_keys_on_any_replica_and_after_a_rotation() {
    let mocks = [(); 3].map(|()| Mock::start(&["--engine", "sglang"]));
    let urls = mocks.each_ref().map(|mock| &*mock.url);
    let first = Gateway::before(&urls, &format!("[routing]\npolicy = 'round_robin'\n{KEYS}"));
    // Here the two keys have each other's secret.
    let other =
        Gateway::before(&urls, "[keys.a]\nsecrets = ['env:KEY_B']\n[keys.b]\nsecrets = ['env:KEY_A']");
    let mut backends = BTreeSet::new();
    for n in 0..6 {
        let body = json!({"model": "mock", "input": format!("note {n}"), "stream": n % 2 == 0});
        let made = first.record(&ask(&first, "a", "POST", RESPONSES, &body));
        let id = made["response_id"].as_str().unwrap();
        backends.insert(made["backend"].to_string());

        let refused = attempts_at(&first, "b", id);
        assert!(refused.iter().all(|(status, _)| *status == 404), "{refused:?}");
        assert_eq!(refused, attempts_at(&first, "b", &format!("resp_{}", "0".repeat(56))));
        assert_eq!(refused, attempts_at(&other, "a", id));
        let overwrite = json!({"model": "mock", "input": "x", "instructions": "Mine", "request_id": id});
        assert_ne!(ask(&first, "b", "POST", RESPONSES, &overwrite).json()["id"], id);

        let read = ask(&other, "b", "GET", &format!("{RESPONSES}/{id}"), &Value::Null);
        assert_eq!([&read.json()["id"], &read.json()["instructions"]], [&json!(id), &Value::Null]);
        assert_eq!(other.record(&read)["response_id"], id);
        let next = other.record(&ask(&other, "b", "POST", RESPONSES, &continuing(id)));
        assert_eq!([&next["status"], &next["backend"]], [&json!(200), &made["backend"]]);
        assert_eq!(next["previous_response_id"], id);
        assert_eq!(first.get(&format!("/api/requests/{id}")).json()["lines"][0]["id"], made["id"]);
    }
    assert!(backends.len() > 1);
}

#[test]
fn an_id_that_the_engine_chose_is_its_keys_on_the_replica_that_saw_it() {
    const STORED: &str = r#"{"id":"resp_1","object":"response","status":"completed"}"#;
    let engine = Scripted::vllm(|_, socket| answer(socket, 200, STORED));
    let [gateway, other] = [(); 2].map(|()| Gateway::before(&[&engine.url], KEYS));
    assert_eq!(ask(&gateway, "a", "POST", RESPONSES, &json!({"model": "mock", "input": "Hi"})).text, STORED);
    let read = |gateway, key| ask(gateway, key, "GET", "/v1/responses/resp_1", &Value::Null).status;
    assert_eq!(
        [read(&gateway, "a"), read(&gateway, "b"), read(&other, "b"), read(&other, "a")],
        [200, 404, 404, 404]
    );
    assert_eq!(engine.received().len(), 2);
}

#[test]
fn a_prompt_hits_only_in_its_keys_cache_on_any_replica() {
    for engine in ["vllm", "sglang"] {
        let mock = Mock::start(&["--engine", engine]);
        let [first, other] = [(); 2].map(|()| Gateway::before(&[&mock.url], KEYS));
        let body = json!({"model": "mock", "prompt": "The PIN is 1234. ".repeat(20), "max_tokens": 1});
        let cached = |gateway: &Gateway, key| {
            let record = gateway.record(&ask(gateway, key, "POST", "/v1/completions", &body));
            assert_eq!(record["cache"], json!({"isolation": "salted"}));
            [&record["usage"]["cached_tokens"], &record["route"]["predicted_cached_tokens"]]
                .map(|tokens| tokens.as_u64().unwrap() > 0)
        };
        assert_eq!([cached(&first, "a"), cached(&first, "b")], [[false; 2]; 2]);
        assert_eq!([cached(&first, "a"), cached(&other, "a")], [[true, true], [true, false]]);
        assert!(first.finding("cache_shared").is_none());
    }
}

#[test]
fn a_request_on_a_route_without_a_salt_is_a_finding() {
    let engine = Scripted::vllm(|_, socket| answer(socket, 200, "{}"));
    let pool = format!("[pools.p]\nbackends = ['{}']\ncheck_every = '1s'", engine.url);
    let gateway = Gateway::with(&format!("pass_paths = ['/v1/decisions']\n{pool}\n{KEYS}"));
    let reply = ask(&gateway, "a", "POST", "/v1/decisions", &json!({"input": "Hi"}));
    assert_eq!(gateway.record(&reply)["cache"]["isolation"], "unsalted");
    let finding = eventually(|| gateway.finding("unsalted_requests"));
    assert!(finding["message"].as_str().unwrap().contains("/v1/decisions"), "{finding}");
}

#[test]
fn the_priority_reaches_the_engine_and_the_record_and_explain_shows_it() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], KEYS);
    let body = chat(json!({"priority": -999}));
    let reply = ask(&gateway, "a", "POST", CHAT, &body);
    assert_eq!(gateway.record(&reply)["priority"], json!({"key": 5, "requested": -999, "sent": -5}));
    assert!(reply.header("x-tokenweir-warnings").contains("replaced"));
    assert_eq!(ask(&gateway, "a", "POST", "/v1/messages", &chat(json!({}))).status, 200);
    let log = mock.log();
    assert!(log[0]["body"].as_str().unwrap().contains(r#""priority":-5"#));
    assert_eq!(log[1]["headers"]["x-vllm-priority"], "-5");

    let body = body.to_string();
    let files = [("a.toml", KEYS.as_bytes()), ("b.json", body.as_bytes())];
    let (_, said) = run("explain --config a.toml -H x-api-key:secret-a b.json", &files);
    assert!(said.contains("cache: salted for the key `a`"), "{said}");
    assert!(
        said.contains("priority: the key has 5; the client asked for -999; the engine is sent -5"),
        "{said}"
    );
}

#[test]
fn feedback_counts_from_the_requests_key_or_from_one_that_scores_others() {
    let mock = Mock::start(&[]);
    let experiment = "[experiments.e]\nunit = ['body:user']\narms.x.force.top_k = 1\narms.y.force.top_k = 2";
    let gateway = Gateway::before(&[&mock.url], &format!("{KEYS}scores_others = true\n{experiment}"));
    let [of_a, of_b] = ["a", "b"].map(|key| ask(&gateway, key, "POST", CHAT, &chat(json!({"user": key}))));
    for (key, reply, metric, value) in
        [("b", &of_b, "own", 1), ("a", &of_b, "own", 0), ("b", &of_a, "judged", 1)]
    {
        let score = json!({"id": reply.header("x-tokenweir-id"), "metric": metric, "value": value});
        let reply = ask(&gateway, key, "POST", "/tokenweir/feedback", &score);
        assert_eq!(gateway.record(&reply)["status"], 200);
    }
    let dir = gateway.process.dir.path().join("audit");
    let (_, report) = run(&format!("report e --json --dir {}", dir.display()), &[]);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!([&report["log"]["feedback_joined"], &report["log"]["feedback_foreign"]], [2, 1]);
    for metric in &report["metrics"].as_array().unwrap()[..2] {
        let means = metric["arms"].as_array().unwrap().iter().filter_map(|arm| arm["mean"].as_f64());
        assert_eq!(Vec::from_iter(means), [1.0], "{metric}");
    }
    assert!(report["notes"].to_string().contains("lacked scores_others: 1."));
}
