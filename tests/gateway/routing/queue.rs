//! Requests that wait at the gateway.

use std::net::TcpStream;
use std::sync::{Arc, Mutex, mpsc};

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::{Scripted, begin_stream, chunk};

const EVENTS: &str =
    "data: {\"choices\":[{\"delta\":{\"content\":\"a\"},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

/// A backend that answers one stream for each message on the channel.
pub fn held() -> (Scripted, mpsc::Sender<()>) {
    let (go, went) = mpsc::channel();
    let went = Arc::new(Mutex::new(went));
    let backend = Scripted::vllm(move |_, socket| {
        went.lock().unwrap().recv().ok();
        begin_stream(socket);
        chunk(socket, EVENTS);
        chunk(socket, "");
    });
    (backend, go)
}

pub fn prompt(name: &str, tokens: usize) -> Value {
    let content = name.repeat(4 * tokens);
    chat(json!({"user": name, "stream": true, "messages": [{"role": "user", "content": content}]}))
}

pub fn waiting(gateway: &Gateway, requests: usize) {
    let line = format!("\ntokenweir_queue_requests {requests}\n");
    eventually(|| gateway.get("/metrics").text.contains(&line).then_some(()));
}

/// One request in its prefill, and these behind it.
fn fill(gateway: &Gateway, backend: &Scripted, prompts: &[(&str, usize)]) -> Vec<TcpStream> {
    let mut open = vec![gateway.open(&prompt("a", 5000))];
    eventually(|| backend.received().pop());
    for &(name, tokens) in prompts {
        open.push(gateway.open(&prompt(name, tokens)));
        waiting(gateway, open.len() - 1);
    }
    open
}

#[test]
fn requests_leave_in_the_order_chosen_and_their_records_say_how_long_they_waited() {
    for (order, expected) in [("hrrn", "adcb"), ("fcfs", "abcd")] {
        let (backend, go) = held();
        let gateway = Gateway::before(&[&backend.url], &format!("[queue]\norder = '{order}'"));
        let _open = fill(&gateway, &backend, &[("b", 90_000), ("c", 20_000), ("d", 5000)]);
        (0..4).for_each(|_| go.send(()).unwrap());
        let records = gateway.records(4);
        let user =
            |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()["user"].as_str().unwrap().to_owned();
        assert_eq!(
            backend.received().iter().map(|request| user(&request.body)).collect::<String>(),
            expected
        );
        assert_eq!(records.iter().filter(|record| record["route"]["queue_ms"] != 0.0).count(), 3);
        assert!(gateway.metric("queue_time_seconds_sum", &[]).unwrap() > 0.0);
    }
}

#[test]
fn a_full_queue_gives_429_and_a_long_wait_503_and_short_requests_still_pass() {
    for (bound, status, code) in [
        ("max_requests = 1", 429, "queue_full"),
        ("max_bytes = '30 KiB'", 429, "queue_full"),
        ("max_wait = '50ms'", 503, "queue_timeout"),
    ] {
        let (backend, _go) = held();
        let gateway = Gateway::before(&[&backend.url], &format!("[queue]\n{bound}"));
        let _open = fill(&gateway, &backend, if status == 429 { &[("b", 5000)] } else { &[] });
        let reply = gateway.post(CHAT, &prompt("c", 5000));
        assert_eq!((reply.status, reply.header("retry-after")), (status, "1"), "{bound}");
        let record = gateway.record(&reply);
        assert_eq!((&record["outcome"], &record["error"]["code"]), (&json!("shed"), &json!(code)));
        assert!(
            record["pool"] == "p"
                && record["queue_ms"].as_f64().unwrap() >= if status == 503 { 50.0 } else { 0.0 }
        );
        assert_eq!(gateway.metric("queue_time_seconds_count", &[]), Some(1.0));
        let _short = gateway.open(&prompt("d", 100));
        eventually(|| (backend.received().len() == 2).then_some(()));
    }
}

#[test]
fn a_client_that_leaves_the_queue_never_reaches_the_engine() {
    let (backend, go) = held();
    let gateway = Gateway::before(&[&backend.url], "");
    let mut open = fill(&gateway, &backend, &[("b", 5000)]);
    open.pop();
    waiting(&gateway, 0);
    gateway.records(1);
    go.send(()).unwrap();
    let records = gateway.records(2);
    assert_eq!([&records[0]["outcome"], &records[1]["outcome"]], ["client_closed", "ok"]);
    assert_eq!(backend.received().len(), 1);
}

#[test]
fn those_that_wait_for_a_backend_that_a_reload_removes_go_to_its_successor() {
    let ((old, _go), new) = (held(), Mock::start(&[]));
    let gateway = Gateway::before(&[&old.url], "");
    let mut open = fill(&gateway, &old, &[("b", 5000), ("c", 5000)]);
    let config = format!("[pools.p]\nbackends = [{:?}]", new.url);
    std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    gateway.process.signal("HUP");
    for socket in &mut open[1..] {
        assert!(read_until(socket, "[DONE]").starts_with("HTTP/1.1 200"));
    }
    assert_eq!((old.received().len(), new.log().len()), (1, 2));
}

#[test]
fn those_that_wait_may_use_a_backend_that_is_added() {
    let ((old, _go), (new, _also)) = (held(), held());
    let gateway = Gateway::before(&[&old.url], "");
    let _open = fill(&gateway, &old, &[("b", 5000)]);
    let config = format!("[pools.p]\nbackends = {:?}", [&old.url, &new.url]);
    std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    gateway.process.signal("HUP");
    assert_eq!(eventually(|| new.received().pop()).json()["user"], "b");
}

#[test]
fn replies_that_are_not_streamed_do_not_hold_the_queue_until_they_end() {
    let mock = Mock::start(&["--token-ms", "60000"]);
    let gateway = Gateway::before(&[&mock.url], "");
    let unstreamed = |name| {
        let mut body = prompt(name, 5000);
        body["stream"] = false.into();
        gateway.open(&body)
    };
    let _open = ["a", "b", "c", "d", "e", "f"].map(unstreamed);
    eventually(|| (mock.log().len() == 6).then_some(()));
    assert!(gateway.entries("request").is_empty());
}
