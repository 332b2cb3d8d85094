//! What SDKs, browsers, benchmarks and load balancers expect of a server that stands in for an engine.

mod browsers;
mod forms;
mod hops;
mod models;
mod pauses;
mod pooling;
mod probes;
mod root_path;
mod zstd_bodies;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::*;

const KEY_A: (&str, &str) = ("authorization", "Bearer secret-a");
const KEY_B: (&str, &str) = ("x-api-key", "secret-b");
const WHOLE: &str =
    r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}],"usage":{"prompt_tokens":3}}"#;

/// Looks like vLLM with these models, and answers every client with `WHOLE`.
fn serving(models: &[&str]) -> Scripted {
    let cards: Vec<_> =
        models.iter().map(|id| json!({"id": id, "owned_by": "vllm", "max_model_len": 2048})).collect();
    Scripted::new(move |request, socket| match request.path() {
        _ if request.is_clients() => answer(socket, 200, WHOLE),
        "/v1/models" => answer(socket, 200, &json!({"data": cards}).to_string()),
        _ => look_like_vllm(request, socket),
    })
}

fn pool(name: &str, engine: &Scripted) -> String {
    format!("[pools.{name}]\nbackends = ['{}']\n", engine.url)
}

/// The keys `a`, which may use only `models`, and `b`, which may use all.
fn keys(models: &[&str]) -> String {
    format!("[keys.a]\nsecrets = ['env:KEY_A']\nmodels = {models:?}\n[keys.b]\nsecrets = ['env:KEY_B']\n")
}

pub fn reload(gateway: &Gateway, config: &str) {
    std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    let reply = send("POST", &format!("{}/api/reload", gateway.admin), &[], "");
    assert_eq!(reply.status, 200, "{}", reply.text);
}

/// A reply to bytes that are not text, with its record.
struct Exchange {
    status: u16,
    head: String,
    record: Value,
}

fn post_bytes(gateway: &Gateway, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Exchange {
    let mut socket = TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head = format!(
        "POST {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let head = read_until(&mut socket, "\r\n\r\n");
    socket.read_to_end(&mut Vec::new()).unwrap();
    let id = head.lines().find_map(|line| line.strip_prefix("x-tokenweir-id: ")).unwrap();
    let record = eventually(|| gateway.entries("request").into_iter().find(|record| record["id"] == id));
    Exchange { status: head[9..12].parse().unwrap(), head, record }
}

impl Exchange {
    /// As "413 body_too_large: the body is over 1 KiB".
    fn refusal(&self) -> String {
        let text = |name: &str| self.record["error"][name].as_str().unwrap_or_default();
        format!("{} {}: {}", self.status, text("code"), text("message"))
    }
}
