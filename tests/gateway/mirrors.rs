//! Copies of live requests, whose replies nobody sees.

use std::io::Read;

use serde_json::{Value, json};

use crate::commands::check;
use crate::experiments::reload;
use crate::harness::*;
use crate::routing::queue::{held, prompt};
use crate::scripted::{Scripted, answer};

/// The users' pool is `p`, and the mirror `next` copies into `q`. `more` goes on from its table.
fn mirrored(users: &str, copies: &str, more: &str) -> Gateway {
    let pools = format!("[pools.q]\nbackends = ['{copies}']\n[models.mock]\npool = 'p'");
    Gateway::before(&[users], &format!("{pools}\n[mirrors.next]\npool = 'q'\n{more}"))
}

/// Waits until there are at least `count` of them.
fn copies(gateway: &Gateway, count: usize) -> Vec<Value> {
    eventually(|| {
        let records = gateway.entries("request").into_iter().filter(|record| record["mirror"].is_object());
        Some(Vec::from_iter(records)).filter(|copies| copies.len() >= count)
    })
}

/// A backend that reads a request, and says nothing until the gateway hangs up.
fn hanging() -> Scripted {
    Scripted::vllm(|_, socket| drop(socket.read(&mut [0])))
}

fn question(number: usize, temperature: f64) -> Value {
    let messages = json!([{"role": "user", "content": format!("Question {number}")}]);
    json!({"messages": messages, "temperature": temperature, "max_tokens": 16, "stream": number % 2 == 1})
}

#[test]
fn other_weights_show_in_the_report_and_the_same_ones_do_not() {
    for (weights, same_answers) in [("0", 12), ("1", 0)] {
        let (old, new) = (Mock::start(&[]), Mock::start(&["--weights", weights]));
        let gateway = mirrored(&old.url, &new.url, "");
        let ask = |number| gateway.chat(question(number, if number < 12 { 0.0 } else { 1.0 }));
        let ids = Vec::from_iter((0..16).map(|number| json!(ask(number).header("x-tokenweir-id"))));
        assert!(
            copies(&gateway, 16)
                .iter()
                .all(|copy| copy["pool"] == "q" && ids.contains(&copy["mirror"]["original"]))
        );
        assert_eq!((old.log().len(), new.log().len()), (16, 16));

        let report = gateway.json_of("report next --dir audit --json");
        assert_eq!(report["greedy"], json!({"pairs": 12, "same_answer": same_answers}));
        assert_eq!((&report["verdict"], &report["differ_in"]), (&json!("valid"), &json!({"pool": 16})));
        let (status, said) = gateway.run("report next --dir audit --html next.html");
        assert!(status == 0 && said.contains(&format!("greedy: {same_answers} of 12")), "{said}");
        assert_eq!(gateway.run("audit verify --dir audit").0, 0);
    }
}

#[test]
fn broken_json_and_tool_calls_in_the_copies_are_harm() {
    let says = |text: &'static str| {
        Scripted::vllm(move |request, socket| {
            let calls = json!([{"type": "function", "function": {"name": "f", "arguments": text}}]);
            let message = json!({"role": "assistant", "content": text, "tool_calls": request.json().get("tools").map(|_| calls)});
            let choices = json!([{"index": 0, "message": message, "finish_reason": "stop"}]);
            answer(socket, 200, &json!({"choices": choices}).to_string());
        })
    };
    let (old, new) = (says(r#"{"a": 1}"#), says(r#"{"a": "#));
    let gateway = mirrored(&old.url, &new.url, "");
    for _ in 0..30 {
        gateway.chat(json!({"response_format": {"type": "json_object"}}));
        gateway.chat(json!({"tools": [{"type": "function", "function": {"name": "f"}}]}));
    }
    copies(&gateway, 60);
    let said = gateway.run("report next --dir audit").1;
    assert!(said.contains("HARM SHOWN") && said.contains("json_parses, tool_calls_parse"), "{said}");
}

#[test]
fn a_mirror_that_fails_or_hangs_fails_no_original_and_holds_only_its_own_places() {
    let (users, failing) = (Mock::start(&[]), Scripted::vllm(|_, socket| answer(socket, 500, "{}")));
    let gateway = mirrored(&users.url, &failing.url, "");
    assert!((0..40).all(|number| gateway.chat(question(number, 0.0)).status == 200));
    assert!(copies(&gateway, 40).iter().all(|copy| copy["outcome"] != "ok"));
    assert!(failing.received().len() <= 40);
    let said = gateway.run("report next --dir audit").1;
    assert!(said.contains("HARM SHOWN: the copies are worse than their originals in error"), "{said}");

    let hanging = hanging();
    let gateway = mirrored(&users.url, &hanging.url, "concurrency = 2");
    assert!((0..10).all(|number| gateway.chat(question(number, 0.0)).status == 200));
    assert!(copies(&gateway, 8).iter().all(|copy| copy["mirror"]["dropped"] == "load"));
    assert_eq!(gateway.metric("mirror_copies_total", &["outcome=\"dropped\""]), Some(8.0));

    // The two that hang do not hold up a stop, and get their records.
    gateway.process.signal("TERM");
    assert!(copies(&gateway, 10)[8..].iter().all(|copy| copy["mirror"]["dropped"] == "ended"));
    eventually(|| gateway.entries("stop").pop());
}

#[test]
fn a_mirror_whose_pool_is_down_leaves_the_gateway_ready() {
    let (users, gone) = (Mock::start(&[]), Mock::start(&[]).url);
    let gateway = mirrored(&users.url, &gone, "");
    assert_eq!((gateway.chat(json!({})).status, gateway.get("/readyz").status), (200, 200));
    assert_eq!(copies(&gateway, 1)[0]["mirror"]["pair"]["copy"]["error"], true);
}

#[test]
fn a_mirrors_pool_does_not_keep_the_gateway_ready() {
    let (gone, copies) = (Mock::start(&[]).url, Mock::start(&[]));
    assert_eq!(mirrored(&gone, &copies.url, "").get("/readyz").status, 503);
}

#[test]
fn a_request_that_an_engine_broke_under_is_not_copied_to_users_backends() {
    let (dying, apart) = (Scripted::vllm(|_, _| {}), Mock::start(&[]));
    let gateway = mirrored(&dying.url, &apart.url, "[mirrors.cold]\nforce.temperature = 0\n[audit.content]");
    gateway.chat(json!({}));
    for copy in copies(&gateway, 2) {
        assert_eq!(copy["mirror"]["dropped"] == "risky", copy["mirror"]["name"] == "cold");
    }
    gateway.process.signal("TERM");
    eventually(|| gateway.entries("stop").pop());
    assert_eq!(gateway.entries("content").len(), 1);
}

#[test]
fn a_copy_on_the_users_backend_gives_way_to_a_request_that_waits() {
    let (backend, go) = held();
    let gateway = Gateway::before(&[&backend.url], "[mirrors.cold]\nforce.temperature = 0");
    go.send(()).unwrap();
    assert_eq!(gateway.post(CHAT, &prompt("a", 5000)).status, 200);
    assert_eq!(eventually(|| backend.received().get(1).cloned()).json()["temperature"], 0.0);
    // The backend answers nothing more, so one of these has to wait.
    let _open = ["b", "c"].map(|user| gateway.open(&prompt(user, 5000)));
    assert_eq!(copies(&gateway, 1)[0]["mirror"]["dropped"], "load");
}

#[test]
fn a_copy_stores_nothing_and_a_request_with_state_is_not_copied() {
    let (users, new) = (Mock::start(&[]), Scripted::vllm(|_, socket| answer(socket, 200, "{}")));
    let gateway = mirrored(&users.url, &new.url, "");
    let body = json!({"model": "mock", "input": "Hi", "request_id": "mine"}).to_string();
    let first = gateway.send("POST", "/v1/responses", &[("x-request-id", "mine")], &body).json();
    let copy = eventually(|| new.received().pop());
    assert!(copy.json()["store"] == false && !format!("{}{}", copy.head, copy.json()).contains("mine"));
    gateway
        .post("/v1/responses", &json!({"model": "mock", "input": "Hi", "previous_response_id": first["id"]}));
    assert!(copies(&gateway, 2).iter().any(|copy| copy["mirror"]["dropped"] == "stateful"));
    assert_eq!(new.received().len(), 1);
}

#[test]
fn a_copy_is_in_no_keys_budget_bill_or_experiment_and_keeps_its_keys_cache() {
    let (users, new) = (Mock::start(&[]), Mock::start(&[]));
    let keys = "[keys]\na = { secrets = ['env:KEY_A'], tokens = '9000/day', concurrency = 1 }\nb.secrets = ['env:KEY_B']";
    let experiment = "[experiments.e]\nunit = ['key']\narms.x.force.top_k = 5\narms.y.force.top_k = 6";
    let gateway = mirrored(&users.url, &new.url, &format!("{keys}\n{experiment}"));
    let long = chat(json!({"messages": [{"role": "user", "content": "word ".repeat(99)}]})).to_string();
    let mut spent = 0;
    for (count, (key, is_warm)) in (1..).zip([("secret-a", false), ("secret-a", true), ("secret-b", false)]) {
        let usage = gateway.send("POST", CHAT, &[("x-api-key", key)], &long).json()["usage"].clone();
        spent += if key == "secret-a" { usage["total_tokens"].as_u64().unwrap() } else { 0 };
        let copy = copies(&gateway, count).pop().unwrap();
        assert_eq!((&copy["key"], &copy["experiments"]), (&Value::Null, &Value::Null));
        assert_eq!(copy["usage"]["cached_tokens"] != 0, is_warm);
        assert_eq!(new.log().pop().unwrap()["params"], users.log().pop().unwrap()["params"]);
    }
    assert_eq!(gateway.get("/api/state").json()["keys"][0]["tokens"][0]["used"], spent);
    assert_eq!(gateway.metric("key_requests_total", &[]), Some(3.0));
    assert_eq!(gateway.metric("arm_requests_total", &[]), Some(3.0));
    assert_eq!(gateway.json_of("usage --dir audit --json")["total"]["requests"], 3);
}

#[test]
fn a_share_is_copied_and_a_reload_ends_the_mirror() {
    let (users, new) = (Mock::start(&[]), Mock::start(&["--model", "newer"]));
    let gateway = mirrored(&users.url, &new.url, "served_as = 'newer'\nshare = 0.25");
    (0..200).for_each(|_| drop(gateway.chat(json!({}))));
    assert_eq!(copies(&gateway, 20)[0]["served_model"], "newer");
    assert_eq!(reload(&gateway, |text| text.split("[mirrors").next().unwrap().into()).status, 200);
    (0..200).for_each(|_| drop(gateway.chat(json!({}))));
    assert!(new.log().len() < 85);
    assert_eq!(gateway.metric("mirror_copies_total", &[]), None);
}

#[test]
fn a_mirror_that_changes_nothing_is_refused() {
    let fleet = "pools.p.backends = ['a:1']\npools.q.backends = ['b:1']\n[models.m]\nforce.top_k = 5\n";
    for (model, mirror, refusal) in [
        ("pool = 'p'", "pool = 'p'", "copies `m` into pool `p`"),
        ("", "pool = 'q'", "A model without `pool` is served by every pool"),
        ("pool = 'p'", "served_as = 'm'\nforce.top_k = 5", "just as their originals"),
        ("pool = 'p'", "pool = 'r'", "`r`"),
        ("pool = 'p'", "pool = 'q'\nshare = 10", "from 0 to 1"),
    ] {
        let (status, said) = check("", &format!("{fleet}{model}\n[mirrors.next]\n{mirror}"));
        assert!(status == 1 && said.contains(refusal), "{said}");
    }
    assert_eq!(check("", &format!("{fleet}pool = 'p'\n[mirrors.next]\npool = 'p'\nforce.top_k = 6")).0, 0);
}
