//! Every request that reached an engine has usage, and the bill and the counters agree on it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::*;

const KEYS: &str = "[keys.a]\nsecrets = ['env:KEY_A']\n[keys.b]\nsecrets = ['env:KEY_B']";
const RESPONSES: &str = "/v1/responses";
const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const ESTIMATES: [&str; 2] = ["prompt_tokens", "completion_tokens"];

/// Returns the total of `tokenweir usage`.
fn bill(gateway: &Gateway) -> Value {
    let output = tokenweir(&["usage", "--json"]).current_dir(&gateway.process.dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["total"].take()
}

fn figures<const N: usize>(total: &Value, names: [&str; N]) -> [u64; N] {
    names.map(|name| total[name].as_u64().unwrap())
}

fn post_as(gateway: &Gateway, secret: &str, path: &str, body: &Value) -> Reply {
    gateway.send("POST", path, &[("x-api-key", secret)], &body.to_string())
}

fn stay_silent(socket: &mut TcpStream) {
    while socket.read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
}

/// An engine whose one background response runs until `has_ended`, and then is `ended`.
pub struct BackgroundEngine {
    pub backend: Scripted,
    has_ended: Arc<AtomicBool>,
    readings: Arc<AtomicUsize>,
}

impl BackgroundEngine {
    pub fn start(status: u16, ended: Value) -> Self {
        let (has_ended, readings) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (is_over, count) = (has_ended.clone(), readings.clone());
        let backend = Scripted::new(move |request, socket| {
            let queued =
                json!({"object": "response", "id": "resp_1", "status": "queued", "background": true});
            match request.path() {
                RESPONSES if request.is_clients() => answer(socket, 200, &queued.to_string()),
                "/v1/responses/resp_1" if is_over.load(Ordering::SeqCst) => {
                    answer(socket, status, &ended.to_string())
                }
                "/v1/responses/resp_1" => {
                    count.fetch_add(1, Ordering::SeqCst);
                    answer(socket, 200, &queued.to_string());
                }
                _ => look_like_vllm(request, socket),
            }
        });
        Self { backend, has_ended, readings }
    }

    /// Returns the reply to the request once the gateway has seen its response run.
    pub fn begin(&self, gateway: &Gateway) -> Reply {
        let reply = post_as(gateway, "secret-a", RESPONSES, &background_request());
        assert_eq!(reply.status, 200, "{}", reply.text);
        eventually(|| (self.readings.load(Ordering::SeqCst) > 0).then_some(()));
        reply
    }

    pub fn end(&self, gateway: &Gateway) -> Value {
        self.has_ended.store(true, Ordering::SeqCst);
        eventually(|| gateway.entries("usage").pop())
    }
}

fn background_request() -> Value {
    json!({"model": "mock", "input": "Hi", "background": true, "max_output_tokens": 50})
}

#[test]
fn closed_broken_and_silent_streams_have_their_events_and_a_prompt_like_finished_ones() {
    let backend = Scripted::vllm(|request, socket| {
        let body = request.json();
        if body["stream"] != true {
            let text = body["messages"][0]["content"].as_str().unwrap();
            let usage = json!({"prompt_tokens": 10 + text.len() / 2, "completion_tokens": 1});
            let choice = json!({"message": {"content": "a"}, "finish_reason": "stop"});
            return answer(socket, 200, &json!({"choices": [choice], "usage": usage}).to_string());
        }
        begin_stream(socket);
        chunk(socket, TOKEN.repeat(3));
        if body["user"] != "broken" {
            stay_silent(socket);
        }
    });
    let gateway = Gateway::before(&[&backend.url], "[deadlines]\nsilence = '2s'");
    let ask = |bytes: usize, user: &str| {
        let messages = json!([{"role": "user", "content": "x".repeat(bytes)}]);
        chat(json!({"messages": messages, "stream": !user.is_empty(), "user": user}))
    };
    for bytes in [100, 900, 2000] {
        assert_eq!(gateway.record(&gateway.post(CHAT, &ask(bytes, "")))["usage"].get("estimated"), None);
    }
    read_until(&mut gateway.open(&ask(1400, "leaves")), &TOKEN.repeat(3));
    gateway.records(4);
    gateway.post(CHAT, &ask(1400, "broken"));
    gateway.post(CHAT, &ask(1400, "silent"));

    let mut estimated = 0;
    for (record, outcome) in gateway.records(6)[3..].iter().zip(["client_closed", "truncated", "timeout"]) {
        let [prompt, output] = figures(&record["usage"], ESTIMATES);
        assert!(record["outcome"] == outcome && prompt.abs_diff(710) <= 7 && output == 3, "{record}");
        assert_eq!(record["usage"]["estimated"], json!(ESTIMATES));
        estimated += prompt;
    }
    let names =
        ["requests", "input_tokens", "estimated_input_tokens", "output_tokens", "estimated_output_tokens"];
    assert_eq!(figures(&bill(&gateway), names), [6, 1530 + estimated, estimated, 12, 9]);
}

#[test]
fn an_unstreamed_call_that_times_out_is_billed_up_to_its_limit_and_a_refusal_is_free() {
    let backend = Scripted::vllm(|request, socket| match request.json()["user"] == "refused" {
        true => answer(socket, 400, r#"{"error":{"message":"no"}}"#),
        false => {
            write!(socket, "HTTP/1.1 200 \r\ncontent-length: 9\r\n\r\n{{").ok();
            stay_silent(socket);
        }
    });
    let gateway = Gateway::before(&[&backend.url], "[deadlines]\nsilence = '1s'");
    let refused = gateway.record(&gateway.chat(json!({"user": "refused"})));
    assert_eq!(refused["usage"], json!({"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}));
    let record = gateway.record(&gateway.chat(json!({})));
    let [prompt, output] = figures(&record["usage"], ESTIMATES);
    assert!(record["outcome"] == "timeout" && prompt > 0 && output == 4, "{record}");
    assert_eq!(record["usage"]["estimated"], json!(ESTIMATES));
}

#[test]
fn a_background_response_holds_its_seat_and_is_billed_once_however_often_it_is_read() {
    let usage =
        json!({"input_tokens": 30, "input_tokens_details": {"cached_tokens": 16}, "output_tokens": 7});
    let ended = json!({"object": "response", "id": "resp_1", "status": "completed", "usage": usage});
    let engine = BackgroundEngine::start(200, ended);
    let gateway =
        Gateway::before(&[&engine.backend.url], "[keys.a]\nsecrets = ['env:KEY_A']\nconcurrency = 1");
    let record = gateway.record(&engine.begin(&gateway));
    assert_eq!(figures(&bill(&gateway), ["requests", "requests_without_usage"]), [1, 1]);
    assert_eq!(post_as(&gateway, "secret-a", RESPONSES, &background_request()).status, 429);
    let read = || gateway.send("GET", "/v1/responses/resp_1", &[("x-api-key", "secret-a")], "");
    assert_eq!(read().json()["status"], "queued", "a key at its limit can still ask how its response is");

    let line = engine.end(&gateway);
    assert_eq!(
        [&line["id"], &line["arrived"], &line["key"]],
        [&record["id"], &record["time"], &record["key"]]
    );
    assert_eq!(line["end"], "finished");
    for reply in [read(), read()] {
        assert_eq!(reply.json()["usage"]["output_tokens"], 7);
        assert_eq!(gateway.record(&reply).get("usage"), None);
    }
    let names = ["requests", "input_tokens", "cached_tokens", "output_tokens", "requests_without_usage"];
    assert_eq!(figures(&bill(&gateway), names), [1, 30, 16, 7, 0]);
    assert_eq!(gateway.metric("key_tokens_total", &["key=\"a\"", "kind=\"output\""]), Some(7.0));
}

#[test]
fn a_background_response_without_counts_at_its_end_gets_an_estimate() {
    for (status, ended, end) in [(200, json!({"status": "cancelled"}), "cancelled"), (404, json!({}), "lost")]
    {
        let engine = BackgroundEngine::start(status, ended);
        let gateway = Gateway::before(&[&engine.backend.url], KEYS);
        engine.begin(&gateway);
        let line = engine.end(&gateway);
        assert_eq!((&line["end"], &line["usage"]["estimated"]), (&json!(end), &json!(ESTIMATES)));
    }
}

#[test]
fn a_background_response_that_fails_is_free_like_any_other_unstreamed_one() {
    let engine = BackgroundEngine::start(200, json!({"status": "failed"}));
    let gateway = Gateway::before(&[&engine.backend.url], KEYS);
    engine.begin(&gateway);
    assert_eq!(figures(&engine.end(&gateway)["usage"], ESTIMATES), [0, 0]);
}

#[test]
fn a_background_response_that_ends_with_its_stream_is_billed_for_its_events() {
    let backend = Scripted::new(|request, socket| match request.path() {
        RESPONSES if request.is_clients() => {
            let response = json!({"object": "response", "id": "resp_1", "background": true});
            let delta = json!({"type": "response.output_text.delta", "delta": "a"});
            begin_stream(socket);
            chunk(socket, format!("data: {}\n\n", json!({"type": "response.created", "response": response})));
            chunk(socket, format!("data: {delta}\n\n").repeat(37) + "data: {\"last\":1}\n\n");
            stay_silent(socket);
        }
        "/v1/responses/resp_1" => answer(socket, 404, "{}"),
        _ => look_like_vllm(request, socket),
    });
    let gateway = Gateway::before(&[&backend.url], "");
    let mut request = background_request();
    request["stream"] = true.into();
    read_until(&mut gateway.open_at(RESPONSES, &request), "\"last\"");
    let [prompt, output] = figures(&eventually(|| gateway.entries("usage").pop())["usage"], ESTIMATES);
    assert!(prompt > 0 && output == 37, "{prompt} {output}");
}

#[test]
fn a_stream_that_opens_with_a_count_of_zero_is_not_free_to_leave() {
    let backend = Scripted::new(|request, socket| {
        if request.path() != "/v1/messages" || !request.is_clients() {
            return look_like_vllm(request, socket);
        }
        let message = json!({"usage": {"input_tokens": 0, "output_tokens": 0}});
        begin_stream(socket);
        chunk(socket, format!("data: {}\n\n", json!({"type": "message_start", "message": message})));
        chunk(socket, "data: {\"type\":\"content_block_delta\",\"delta\":{\"text\":\"last\"}}\n\n");
        stay_silent(socket);
    });
    let gateway = Gateway::before(&[&backend.url], "");
    read_until(&mut gateway.open_at("/v1/messages", &chat(json!({"stream": true}))), "\"last\"");
    let usage = &gateway.records(1)[0]["usage"];
    let [prompt, output] = figures(usage, ESTIMATES);
    assert!(prompt > 0 && output == 1 && usage["estimated"] == json!(ESTIMATES), "{usage}");
}

#[test]
fn a_stop_bills_a_background_response_by_estimate() {
    let engine = BackgroundEngine::start(200, json!({}));
    let mut gateway = Gateway::before(&[&engine.backend.url], KEYS);
    engine.begin(&gateway);
    gateway.process.signal("TERM");
    assert!(gateway.process.child.wait().unwrap().success());
    let [line] = &gateway.entries("usage")[..] else { panic!("{:?}", gateway.entries("usage")) };
    assert_eq!(line["end"], "shutting_down");
    assert_eq!(figures(&bill(&gateway), ["estimated_requests", "requests_without_usage"]), [1, 0]);
}

#[test]
fn a_keys_counters_start_at_zero_follow_its_records_and_go_with_it() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], KEYS);
    let of = |name, key: &str, label| gateway.metric(name, &[&format!("key=\"{key}\""), label]);
    assert_eq!(of("key_tokens_total", "a", "kind=\"input\""), Some(0.0));
    let usage = gateway.record(&post_as(&gateway, "secret-a", CHAT, &chat(json!({}))))["usage"].take();
    gateway.record(&post_as(&gateway, "wrong", CHAT, &chat(json!({}))));
    assert_eq!(of("key_tokens_total", "a", "kind=\"input\""), usage["prompt_tokens"].as_f64());
    assert_eq!(of("key_tokens_total", "a", "kind=\"output\""), Some(4.0));
    assert_eq!(of("key_tokens_total", "a", "estimated=\"true\""), Some(0.0));
    assert_eq!(["a", "b"].map(|key| of("key_requests_total", key, "outcome=\"ok\"")), [Some(1.0), Some(0.0)]);
    assert_eq!(of("key_requests_total", "", "outcome=\"refused\""), Some(1.0));

    let config = format!("pools.p.backends = ['{}']\nkeys.b.secrets = ['env:KEY_B']", mock.url);
    std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    gateway.process.signal("HUP");
    eventually(|| gateway.entries("reload").pop());
    assert_eq!(["a", "b"].map(|key| of("key_requests_total", key, "")), [None, Some(0.0)]);
    assert_eq!(of("key_tokens_total", "a", ""), None);
}
