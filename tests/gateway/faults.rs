//! Backends that fail and clients that leave.

use std::io::Read;
use std::sync::mpsc;

use serde_json::json;

use crate::harness::*;
use crate::scripted::*;

const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";

#[test]
fn a_backend_that_is_down_gives_503_and_is_used_once_it_is_back() {
    let url = Mock::start(&[]).url;
    let gateway = Gateway::before(&[&url], "");
    let reply = gateway.chat(json!({}));
    assert_eq!(
        (reply.status, &gateway.record(&reply)["outcome"], gateway.get("/readyz").status),
        (503, &json!("unavailable"), 503)
    );
    assert!(!reply.text.contains("127.0.0.1") && gateway.finding("backend_down").is_some());
    let mock = Mock::at(&url, &[]);
    eventually(|| (gateway.chat(json!({})).status == 200).then_some(()));
    assert_eq!((gateway.finding("backend_down"), gateway.get("/readyz").status), (None, 200));
    drop(mock);
    assert_eq!(gateway.chat(json!({})).status, 503);
}

#[test]
fn one_dead_backend_of_two_fails_no_request() {
    let [kept, killed] = [Mock::start(&[]), Mock::start(&[])];
    let gateway = Gateway::before(&[&kept.url, &killed.url], "");
    drop(killed);
    for n in 0..20 {
        assert_eq!(
            gateway.chat(json!({"messages": [{"role": "user", "content": n.to_string()}]})).status,
            200
        );
    }
}

#[test]
fn a_frozen_backend_gives_503_not_a_hang() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], "");
    mock.process.signal("STOP");
    assert_eq!(gateway.chat(json!({})).status, 503);
    mock.process.signal("CONT");
    eventually(|| (gateway.chat(json!({})).status == 200).then_some(()));
}

#[test]
fn a_stream_from_a_backend_that_freezes_is_ended() {
    let mock = Mock::start(&["--token-ms", "50"]);
    let gateway = Gateway::before(&[&mock.url], "");
    let mut socket = gateway.open(&chat(json!({"stream": true, "max_tokens": 1000, "ignore_eos": true})));
    read_until(&mut socket, "data: ");
    mock.process.signal("STOP");
    socket.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
    read_until(&mut socket, "broken_reply");
    assert_eq!(gateway.records(1)[0]["outcome"], "truncated");
    mock.process.signal("CONT");
}

#[test]
fn errors_that_a_request_causes_eject_no_backend() {
    let backend =
        Scripted::vllm(|_, socket| answer(socket, 500, r#"{"error":{"message":"no such effort: canary"}}"#));
    let gateway = Gateway::before(&[&backend.url], "");
    assert!((0..50).all(|_| gateway.chat(json!({"reasoning_effort": "high"})).status == 500));
    assert_eq!((backend.received().len(), gateway.finding("backend_down")), (50, None));
    assert!(
        gateway
            .records(50)
            .iter()
            .all(|record| record["outcome"] == "engine_error" && !record.to_string().contains("canary"))
    );
}

#[test]
fn a_stream_that_breaks_is_not_retried_and_the_client_can_tell() {
    for ends_cleanly in [false, true] {
        let backend = Scripted::vllm(move |_, socket| {
            begin_stream(socket);
            chunk(socket, [TOKEN, "data: {\"choices\":[{\"del"].concat());
            if ends_cleanly {
                chunk(socket, "");
            }
        });
        let gateway = Gateway::before(&[&backend.url], "");
        let reply = gateway.chat(json!({"stream": true}));
        assert!(
            reply.cut
                && reply.text.starts_with(&format!("{TOKEN}data: {{\"error\""))
                && !reply.text.contains("DONE"),
            "{}",
            reply.text
        );
        assert_eq!((&gateway.record(&reply)["outcome"], backend.received().len()), (&json!("truncated"), 1));
    }
}

#[test]
fn a_hang_up_reaches_the_engine_and_leaves_one_record() {
    for stream in [false, true] {
        let (closed, closings) = mpsc::channel();
        let backend = Scripted::vllm(move |_, socket| {
            if stream {
                begin_stream(socket);
                chunk(socket, TOKEN);
            }
            closed.send(socket.read(&mut [0]).unwrap_or(0)).ok();
        });
        let gateway = Gateway::before(&[&backend.url], "");
        let mut socket = gateway.open(&chat(json!({"stream": stream})));
        eventually(|| backend.received().pop());
        if stream {
            read_until(&mut socket, TOKEN);
        }
        assert_eq!(gateway.metric("requests_in_flight", &[]), Some(1.0));
        drop(socket);
        assert_eq!(eventually(|| closings.try_recv().ok()), 0);
        assert!(gateway.records(1).iter().map(|record| &record["outcome"]).eq(["client_closed"]));
        assert_eq!(gateway.metric("requests_in_flight", &[]), Some(0.0));
    }
}

#[test]
fn sigterm_fails_readiness_lets_a_stream_finish_and_closes_the_log() {
    let (go_on, wait) = mpsc::channel();
    let wait = std::sync::Mutex::new(wait);
    let backend = Scripted::vllm(move |_, socket| {
        begin_stream(socket);
        chunk(socket, TOKEN);
        wait.lock().unwrap().recv().ok();
        ["data: [DONE]\n\n", ""].into_iter().for_each(|piece| chunk(socket, piece));
    });
    let mut gateway = Gateway::before(&[&backend.url], "");
    let mut socket = gateway.open(&chat(json!({"stream": true})));
    read_until(&mut socket, TOKEN);
    gateway.process.signal("TERM");
    eventually(|| (gateway.get("/readyz").status == 503).then_some(()));
    go_on.send(()).unwrap();
    read_until(&mut socket, "[DONE]");
    assert!(gateway.process.child.wait().unwrap().success());
    assert_eq!((&gateway.entries("request")[0]["outcome"], gateway.entries("stop").len()), (&json!("ok"), 1));
}
