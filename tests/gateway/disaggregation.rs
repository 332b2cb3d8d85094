//! Prefill and decode on separate workers, by vLLM's protocol.

mod edges;
mod rooms;

use std::collections::BTreeSet;
use std::io::Read;
use std::net::TcpStream;
use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::commands::check;
use crate::experiments::reload;
use crate::harness::*;
use crate::routing::queue::waiting;
use crate::scripted::{Received, Scripted, answer};

fn paired(prefill: &[&str], decode: &[&str], more: &str) -> Gateway {
    Gateway::before(decode, &format!("prefill = 'pre'\n[pools.pre]\nbackends = {prefill:?}\n{more}"))
}

fn workers() -> [Mock; 2] {
    ["prefill", "decode"].map(|role| Mock::start(&["--role", role]))
}

fn document(number: usize) -> String {
    format!("{number} is what this is about. ").repeat(100)
}

fn about(number: usize, fields: Value) -> Value {
    let mut body = chat(fields);
    body["messages"][0]["content"] = document(number).into();
    body
}

/// Returns the script of a prefill worker that holds each request until the sender sends or is dropped.
fn held_prefill() -> (impl Fn(&Received, &mut TcpStream) + Send + Sync + 'static, mpsc::Sender<()>) {
    let (go, went) = mpsc::channel();
    let went = Mutex::new(went);
    let script = move |_: &Received, socket: &mut TcpStream| {
        went.lock().unwrap().recv().ok();
        answer(socket, 200, r#"{"kv_transfer_params": {"do_remote_prefill": true}}"#);
    };
    (script, go)
}

/// Returns a request whose prompt keeps a prefill worker busy by itself.
fn long(user: &str) -> Value {
    chat(json!({"user": user, "messages": [{"role": "user", "content": user.repeat(20_000)}]}))
}

fn last_body(mock: &Mock) -> Value {
    serde_json::from_str(mock.log().pop().unwrap()["body"].as_str().unwrap()).unwrap()
}

#[test]
fn each_route_has_both_legs_on_the_record_and_the_answer_of_an_undivided_run() {
    let ([prefill, decode], whole) = (workers(), Mock::start(&[]));
    let rules = "[models.mock]\nforce.temperature = 0";
    let (gateway, undivided) =
        (paired(&[&prefill.url], &[&decode.url], rules), Gateway::before(&[&whole.url], rules));
    for (number, stream) in [(0, false), (4, true)] {
        for (path, mut body) in [
            (CHAT, about(number, json!({}))),
            ("/v1/messages", about(number + 1, json!({}))),
            ("/v1/completions", json!({"model": "mock", "prompt": document(number + 2), "max_tokens": 4})),
            (
                "/v1/responses",
                json!({"model": "mock", "input": document(number + 3), "max_output_tokens": 4}),
            ),
        ] {
            body["stream"] = stream.into();
            let [record, expected] =
                [&gateway, &undivided].map(|gateway| gateway.record(&gateway.post(path, &body)));
            assert_eq!(
                (&record["backend"], &record["prefill"]["backend"]),
                (&json!(decode.url), &json!(prefill.url)),
                "{record}"
            );
            assert_eq!(
                (&record["params"], &record["usage"]),
                (&expected["params"], &expected["usage"]),
                "{path}"
            );
            let limits =
                [&prefill, &decode].map(|mock| mock.log().pop().unwrap()["params"]["max_tokens"].clone());
            assert_eq!(limits, [1, 4], "{path}");
            let [first, second] = [&record["prefill"]["attempts"][0], &record["attempts"][0]];
            assert!(first["start_ms"].as_f64() < second["start_ms"].as_f64() && first["error"].is_null());
            assert!(last_body(&decode)["kv_transfer_params"]["remote_request_id"].is_string());
        }
    }
    let id = gateway.records(8)[0]["id"].as_str().unwrap().to_owned();
    assert!(gateway.run(&format!("audit show {id} --dir audit")).1.contains(&prefill.url));
    assert!(gateway.run(&format!("audit list --dir audit --backend {}", prefill.url)).1.contains(&id));
    assert_eq!(gateway.metric("prefills_total", &["result=\"handed_over\""]), Some(8.0));
}

/// Other routers have lost a limit between the legs, left it at 1, or cut only one of its spellings.
#[test]
fn the_prefill_leg_has_a_limit_of_one_and_the_decode_leg_has_the_clients_own() {
    let [prefill, decode] = workers();
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let cases = [
        json!({}),
        json!({"max_tokens": 1}),
        json!({"max_completion_tokens": 9}),
        json!({"max_tokens": 9, "min_tokens": 8}),
        json!({"max_tokens": 9, "stream": true, "stream_options": {"include_usage": true}}),
    ];
    for (number, fields) in cases.into_iter().enumerate() {
        let mut body = fields;
        body["model"] = "mock".into();
        body["messages"] = json!([{"role": "user", "content": document(number)}]);
        let record = gateway.record(&gateway.post(CHAT, &body));
        assert!(record["outcome"] == "ok" && record["prefill"]["backend"].is_string(), "{record}");
        let first = last_body(&prefill);
        assert_eq!(prefill.log().pop().unwrap()["params"]["max_tokens"], 1);
        assert!(
            first["min_tokens"].is_null() && first["stream_options"].is_null() && first["stream"] == false
        );
        let mut second = last_body(&decode);
        second.as_object_mut().unwrap().remove("kv_transfer_params").unwrap();
        assert_eq!(second, body);
        assert!(body["max_tokens"] != 1 || record["usage"]["completion_tokens"] == 1);
    }
}

#[test]
fn what_a_handover_cannot_carry_or_is_not_worth_runs_on_the_decode_worker_alone() {
    let [prefill, decode] = workers();
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let first = gateway.post("/v1/responses", &json!({"model": "mock", "input": document(0)})).json();
    assert_eq!(last_body(&prefill)["store"], false);
    for (path, body, why) in [
        (CHAT, chat(json!({})), "short"),
        ("/v1/responses", json!({"model": "mock", "input": document(0)}), "cached"),
        (CHAT, about(1, json!({"n": 2})), "several_sequences"),
        (
            "/v1/completions",
            json!({"model": "mock", "prompt": [document(2), document(3)]}),
            "several_sequences",
        ),
        (CHAT, about(4, json!({"prompt_logprobs": 1})), "prompt_logprobs"),
        (
            "/v1/responses",
            json!({"model": "mock", "input": document(5), "previous_response_id": first["id"]}),
            "stateful",
        ),
    ] {
        assert_eq!(
            gateway.record(&gateway.post(path, &body))["prefill"],
            json!({"pool": "pre", "skipped": why})
        );
    }
    assert_eq!(prefill.log().len(), 1);
}

#[test]
fn prompts_follow_their_cache_among_prefill_workers_and_hits_count_there() {
    let [[one, decode], [two, other_decode]] = [workers(), workers()];
    let gateway = paired(&[&one.url, &two.url], &[&decode.url], "");
    let workers = || {
        let records = (0..6).map(|number| gateway.record(&gateway.post(CHAT, &about(number, json!({})))));
        Vec::from_iter(records.map(|record| record["prefill"]["backend"].as_str().unwrap().to_owned()))
    };
    let before = workers();
    // A new decode worker has nothing cached, so each prompt is handed over again.
    assert_eq!(reload(&gateway, |text| text.replace(&decode.url, &other_decode.url)).status, 200);
    assert_eq!((workers(), BTreeSet::from_iter(&before).len()), (before.clone(), 2));
    for worker in [&one, &two] {
        let page = send("GET", &format!("{}/metrics", worker.url), &[], "").text;
        let own = page.lines().find(|line| line.starts_with("vllm:prefix_cache_hits_total")).unwrap();
        let own: f64 = own.rsplit(' ').next().unwrap().parse().unwrap();
        let ours = gateway.metric("prefix_cache_hits_total", &[&format!("{}\"", worker.url)]).unwrap();
        assert!(ours > 0.0 && (own - ours).abs() <= 64.0, "{own} {ours}");
    }
    assert_eq!(gateway.metric("prefix_cache_queries_total", &["pool=\"p\""]), Some(0.0));
}

#[test]
fn both_legs_have_their_keys_salt_and_a_key_is_billed_once() {
    let [prefill, decode] = workers();
    let keys = "[keys]\na.secrets = ['env:KEY_A']\nb.secrets = ['env:KEY_B']";
    let gateway = paired(&[&prefill.url], &[&decode.url], keys);
    let [a, b] = ["secret-a", "secret-b"].map(|key| {
        let record = gateway.record(&gateway.send(
            "POST",
            CHAT,
            &[("x-api-key", key)],
            &about(0, json!({})).to_string(),
        ));
        assert_eq!(
            (&record["usage"]["cached_tokens"], &record["usage"]["completion_tokens"]),
            (&json!(0), &json!(4))
        );
        assert_eq!(last_body(&prefill)["cache_salt"], last_body(&decode)["cache_salt"]);
        last_body(&prefill)["cache_salt"].as_str().unwrap().to_owned()
    });
    assert_ne!(a, b);
    assert_eq!(gateway.metric("key_tokens_total", &["kind=\"output\""]), Some(8.0));
}

#[test]
fn a_prefill_worker_that_fails_is_replaced_or_done_without() {
    let [prefill, decode] = workers();
    let busy = Scripted::vllm(|_, socket| answer(socket, 503, "{}"));
    let gateway = paired(&[&busy.url, &prefill.url], &[&decode.url], "");
    for number in 0..8 {
        assert_eq!(
            gateway.record(&gateway.post(CHAT, &about(number, json!({}))))["prefill"]["backend"],
            prefill.url
        );
    }
    assert!(gateway.records(8).iter().any(|record| record["prefill"]["attempts"][0]["error"] == "declined"));

    let dying = [(); 2].map(|()| Scripted::vllm(|_, _| {}));
    let (gone, refusing) =
        (Mock::start(&[]).url, Mock::start(&["--role", "prefill", "--context-length", "99"]));
    for (workers, why, attempts) in [
        (vec![&*dying[0].url, &dying[1].url], "failed", 1),
        (vec![&refusing.url], "refused", 1),
        (vec![&gone], "no_worker", 0),
    ] {
        let gateway = paired(&workers, &[&decode.url], "");
        let record = gateway.record(&gateway.post(CHAT, &about(0, json!({}))));
        assert_eq!((&record["outcome"], &record["prefill"]["skipped"]), (&json!("ok"), &json!(why)));
        assert_eq!(record["prefill"]["attempts"].as_array().map_or(0, Vec::len), attempts);
        assert!(last_body(&decode)["kv_transfer_params"].is_null());
    }
}

#[test]
fn a_worker_without_a_connector_is_a_finding_and_a_prefill_pool_answers_nobody() {
    let (plain, decode) = (Mock::start(&[]), Mock::start(&["--role", "decode"]));
    let gateway = paired(&[&plain.url], &[&decode.url], "");
    assert_eq!(
        gateway.record(&gateway.post(CHAT, &about(0, json!({}))))["prefill"]["skipped"],
        "no_handover"
    );
    assert_eq!(gateway.finding("no_handover").unwrap()["backend"], plain.url);
    drop(decode);
    assert_eq!((gateway.chat(json!({})).status, gateway.get("/readyz").status), (503, 503));
    assert_eq!(plain.log().len(), 1);
    reload(&gateway, |text| text.replace("prefill = 'pre'", ""));
    eventually(|| gateway.finding("no_handover").is_none().then_some(()));
}

#[test]
fn a_decode_worker_that_fails_is_replaced_with_a_fresh_handover() {
    let ([prefill, decode], busy) = (workers(), Scripted::vllm(|_, socket| answer(socket, 503, "{}")));
    let gateway = paired(&[&prefill.url], &[&busy.url, &decode.url], "");
    // A new prompt's backend depends on the ports, so it may take many to reach the busy one.
    let sent = (1..=64).find(|&number| {
        assert_eq!(gateway.post(CHAT, &about(number, json!({}))).status, 200);
        !busy.received().is_empty()
    });
    assert_eq!(prefill.log().len(), sent.unwrap() + busy.received().len());
}

#[test]
fn a_hang_up_ends_the_prefill_leg_and_the_next_request_has_waited_for_it() {
    let (closed, was_closed) = mpsc::channel();
    let hanging = Scripted::vllm(move |_, socket| {
        socket.read_to_end(&mut Vec::new()).ok();
        closed.send(()).ok();
    });
    let decode = Mock::start(&["--role", "decode"]);
    let gateway = paired(&[&hanging.url], &[&decode.url], "");
    let first = gateway.open(&long("a"));
    eventually(|| hanging.received().pop());
    let _second = gateway.open(&long("b"));
    waiting(&gateway, 1);
    drop(first);
    eventually(|| was_closed.try_recv().ok());
    let record = &gateway.records(1)[0];
    assert_eq!(
        (&record["outcome"], &record["prefill"]["attempts"][0]["backend"]),
        (&json!("client_closed"), &json!(hanging.url))
    );
    assert!(record["usage"]["estimated"].is_array() && record["usage"]["completion_tokens"] == 0, "{record}");
    assert_eq!(record["pool"], "p");
    assert_eq!(gateway.json_of("usage --dir audit --json")["total"]["requests"], 1);
    eventually(|| hanging.received().get(1).cloned());
    assert!(decode.log().is_empty());
    assert_eq!(gateway.metric("requests_in_flight", &["pool=\"p\""]), Some(1.0));
}

#[test]
fn a_prompt_of_token_ids_is_handed_over_with_its_nested_limit_cut() {
    let says = |reply: &'static str| Scripted::vllm(move |_, socket| answer(socket, 200, reply));
    let (prefill, decode) =
        (says(r#"{"kv_transfer_params": {"do_remote_prefill": true, "new": [1.50]}}"#), says("{}"));
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let params = json!({"max_tokens": 9, "min_tokens": 8});
    let body = json!({"token_ids": vec![500; 400], "sampling_params": params});
    let record = gateway.record(&gateway.post("/inference/v1/generate", &body));
    assert_eq!(record["prefill"]["backend"], prefill.url, "{record}");
    assert_eq!(prefill.received()[0].json()["sampling_params"], json!({"max_tokens": 1}));
    assert_eq!(decode.received()[0].json()["sampling_params"], params);
    assert!(String::from_utf8_lossy(&decode.received()[0].body).contains(r#""new": [1.50]"#));
}

#[test]
fn a_pair_with_other_weights_is_a_finding_and_check_says_what_does_not_fit() {
    let decode = Mock::start(&["--role", "decode"]);
    let config = |prefill: &Mock| {
        let pool = |name, url: &str| format!("[pools.{name}]\nbackends = ['{url}']\nmeasure = true\n");
        format!("{}prefill = 'pre'\n{}", pool("p", &decode.url), pool("pre", &prefill.url))
    };
    for (flags, misfit) in [
        ("--role prefill", "pair_works"),
        ("--role prefill --weights 1", "weights_differ"),
        ("--role prefill --model other", "has no prefill worker with the model `mock`"),
        ("--role prefill --block-size 32", "blocks of 32"),
        ("--role prefill --context-length 500", "refuses those over 500"),
        ("--role prefill --engine sglang", "runs sglang"),
        ("", "runs no NIXL connector"),
        ("", "the prefill worker hands nothing over"),
    ] {
        let prefill = Mock::start(&Vec::from_iter(flags.split_whitespace()));
        let (status, said) = check("--live --json", &config(&prefill));
        assert!(status == i32::from(misfit != "pair_works") && said.contains(misfit), "{flags}: {said}");
        if misfit == "weights_differ" {
            let gateway = Gateway::with(&config(&prefill));
            eventually(|| gateway.finding("weights_differ"));
        }
    }
}

#[test]
fn a_request_that_the_prefill_pool_has_shed_is_not_taken_for_cached_when_it_comes_again() {
    let hanging = Scripted::vllm(|_, socket| drop(socket.read_to_end(&mut Vec::new())));
    let decode = Mock::start(&["--role", "decode"]);
    let gateway = paired(&[&hanging.url], &[&decode.url], "[queue]\nmax_wait = '100ms'");
    let _first = gateway.open(&long("a"));
    eventually(|| hanging.received().pop());
    for _ in 0..2 {
        let record = gateway.record(&gateway.post(CHAT, &long("b")));
        assert_eq!((&record["error"]["code"], &record["pool"]), (&json!("queue_timeout"), &json!("pre")));
    }
    assert!(decode.log().is_empty());
}

#[test]
fn a_request_that_waits_for_a_prefill_worker_goes_on_without_it_when_that_is_drained() {
    let hanging = Scripted::vllm(|_, socket| drop(socket.read_to_end(&mut Vec::new())));
    let decode = Mock::start(&["--role", "decode"]);
    let gateway = paired(&[&hanging.url], &[&decode.url], "");
    let _open = ["a", "b"].map(|word| gateway.open(&long(word)));
    waiting(&gateway, 1);
    let worker = hanging.url.replace('/', "%2F");
    assert_eq!(send("POST", &format!("{}/api/backends/{worker}/drain", gateway.admin), &[], "").status, 200);
    assert_eq!(gateway.records(1)[0]["prefill"]["skipped"], "no_worker");
}

#[test]
fn a_request_that_broke_a_prefill_worker_is_not_copied_onto_the_next() {
    let (dying, [decode, candidate]) =
        (Scripted::vllm(|_, _| {}), [(); 2].map(|()| Mock::start(&["--role", "decode"])));
    let mirror = format!(
        "[pools.q]\nbackends = ['{}']\nprefill = 'pre'\n[models.mock]\npool = 'p'\n[mirrors.m]\npool = 'q'",
        candidate.url
    );
    let gateway = paired(&[&dying.url], &[&decode.url], &mirror);
    assert_eq!(gateway.post(CHAT, &about(0, json!({}))).status, 200);
    assert!(gateway.records(2).iter().any(|record| record["mirror"]["dropped"] == "risky"));
}

#[test]
fn a_handover_outlasts_its_decode_worker_and_a_request_without_any_is_not_billed() {
    for is_replaced in [true, false] {
        let (script, go) = held_prefill();
        let prefill = Scripted::vllm(script);
        let [old, new] = [(); 2].map(|()| Mock::start(&["--role", "decode"]));
        let gateway = paired(&[&prefill.url], &[&old.url], "");
        let _open = gateway.open(&about(0, json!({})));
        eventually(|| prefill.received().pop());
        if is_replaced {
            assert_eq!(reload(&gateway, |text| text.replace(&old.url, &new.url)).status, 200);
        } else {
            drop(old);
            eventually(|| gateway.finding("backend_down"));
        }
        go.send(()).unwrap();
        let record = &gateway.records(1)[0];
        if is_replaced {
            assert_eq!((&record["prefill"]["backend"], prefill.received().len()), (&json!(prefill.url), 1));
            assert_eq!(last_body(&new)["kv_transfer_params"]["do_remote_prefill"], true);
        } else {
            assert_eq!((&record["status"], &record["usage"]), (&json!(503), &Value::Null));
        }
    }
}

#[test]
fn a_prefill_worker_that_fails_behind_a_good_health_route_is_set_aside() {
    let ([prefill, decode], busy) = (workers(), Scripted::vllm(|_, socket| answer(socket, 503, "{}")));
    let gateway = paired(&[&busy.url, &prefill.url], &[&decode.url], "");
    assert!((0..60).all(|number| gateway.post(CHAT, &about(number, json!({}))).status == 200));
    assert_eq!(eventually(|| gateway.finding("backend_failing"))["backend"], busy.url);
    assert!(busy.received().len() < 15, "{}", busy.received().len());
}

#[test]
fn each_leg_has_a_span_of_its_own() {
    let ([prefill, decode], collector) = (workers(), Scripted::new(|_, socket| answer(socket, 200, "{}")));
    let gateway =
        paired(&[&prefill.url], &[&decode.url], &format!("[traces]\nendpoint = '{}'", collector.url));
    gateway.post(CHAT, &about(0, json!({})));
    let [first, second] =
        [prefill, decode].map(|mock| mock.log()[0]["headers"]["traceparent"].as_str().unwrap().to_owned());
    assert!(first[..36] == second[..36] && first != second, "{first} {second}");
}
