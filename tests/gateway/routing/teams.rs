//! Keys that meet in the queue.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::queue::{held, prompt, waiting};
use crate::harness::*;
use crate::scripted::Scripted;

fn secret(key: &str) -> String {
    format!("the-secret-of-team-{key}")
}

/// `config` follows the table of key `b`.
fn two_keys(backend: &str, config: &str) -> String {
    format!(
        "[pools.p]\nbackends = [{backend:?}]\n[keys.a]\nsecrets = ['file:a']\n[keys.b]\nsecrets = ['file:b']\n{config}"
    )
}

fn start(config: &str) -> Gateway {
    let dir = TempDir::new().unwrap();
    for (name, text) in [("gateway.toml", config), ("a", &secret("a")), ("b", &secret("b"))] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    Gateway::start(&["--config", "gateway.toml"], dir)
}

fn open(gateway: &Gateway, key: &str, body: &Value) -> TcpStream {
    let (address, body) = (gateway.url.trim_start_matches("http://"), body.to_string());
    let mut socket = TcpStream::connect(address).unwrap();
    let head = format!("host: {address}\r\nauthorization: Bearer {}\r\nconnection: close", secret(key));
    write!(socket, "POST {CHAT} HTTP/1.1\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    socket
}

/// Key `a` has one request in its prefill, and three behind it.
fn flood(gateway: &Gateway, backend: &Scripted) -> Vec<TcpStream> {
    let mut sockets = vec![open(gateway, "a", &prompt("w", 5000))];
    eventually(|| backend.received().pop());
    for name in ["x", "y", "z"] {
        sockets.push(open(gateway, "a", &prompt(name, 5000)));
        waiting(gateway, sockets.len() - 1);
    }
    sockets
}

fn users(backend: &Scripted) -> String {
    let user =
        |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()["user"].as_str().unwrap().to_owned();
    backend.received().iter().map(|request| user(&request.body)).collect()
}

fn reply(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn another_keys_request_goes_by_its_priority_and_a_reload_sets_that() {
    for (priority, order) in [(1, "wbxyz"), (0, "wbxyz"), (-1, "wxyzb")] {
        let (backend, go) = held();
        let gateway = start(&two_keys(&backend.url, "priority = 7"));
        let _flood = flood(&gateway, &backend);
        let config = two_keys(&backend.url, &format!("priority = {priority}"));
        std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
        assert_eq!(send("POST", &format!("{}/api/reload", gateway.admin), &[], "").status, 200);
        let _other = open(&gateway, "b", &prompt("b", 9000));
        waiting(&gateway, 4);
        (0..5).for_each(|_| go.send(()).unwrap());
        gateway.records(5);
        assert_eq!(users(&backend), order, "priority {priority}");
    }
}

#[test]
fn a_full_queue_sheds_the_newest_request_of_the_key_that_holds_most_of_it() {
    for bound in ["max_requests = 3", "max_bytes = '70 KiB'"] {
        let (backend, go) = held();
        let gateway = start(&two_keys(&backend.url, &format!("[queue]\n{bound}")));
        let mut flood = flood(&gateway, &backend);
        let _other = open(&gateway, "b", &prompt("b", 5000));
        let displaced = reply(flood.pop().unwrap());
        assert!(
            displaced.starts_with("HTTP/1.1 429") && displaced.contains("this key held the most"),
            "{displaced}"
        );
        waiting(&gateway, 3);
        assert!(reply(open(&gateway, "a", &prompt("v", 5000))).contains("queue_full"));
        (0..4).for_each(|_| go.send(()).unwrap());
        let records = gateway.records(6);
        assert_eq!((&records[0]["key"], &records[0]["outcome"]), (&json!("a"), &json!("shed")));
        assert_eq!(users(&backend), "wbxy");
    }
}

#[test]
fn a_key_that_fills_the_queue_for_one_pool_does_not_shut_another_pool() {
    let ((first, _go), (second, go)) = (held(), held());
    let rest = format!(
        "[pools.q]\nbackends = [{:?}]\n[models.mock]\npool = 'p'\n[models.other]\npool = 'q'\nserved_as = 'mock'\n[queue]\nmax_requests = 3",
        second.url
    );
    let gateway = start(&two_keys(&first.url, &rest));
    let mut flood = flood(&gateway, &first);
    let to_second = |name| {
        let mut body = prompt(name, 5000);
        body["model"] = json!("other");
        open(&gateway, "b", &body)
    };
    let _sent = to_second("b");
    eventually(|| second.received().pop());
    let queued = to_second("c");
    assert!(reply(flood.pop().unwrap()).starts_with("HTTP/1.1 429"));
    (0..2).for_each(|_| go.send(()).unwrap());
    assert!(reply(queued).starts_with("HTTP/1.1 200"));
}

#[test]
fn the_places_are_those_that_the_engine_states_or_else_its_pool() {
    for (engine, places) in [("sglang", 12), ("vllm", 20)] {
        let mock = Mock::start(&["--engine", engine, "--speed", "1", "--max-num-seqs", "12"]);
        let gateway = Gateway::before(&[&mock.url], "max_sequences = 20");
        eventually(|| {
            gateway.get("/api/state").text.contains(&format!(r#""places":{places}"#)).then_some(())
        });
    }
}
