//! Backends that fail and clients that leave. `docs/faults.md` describes the behaviour.

mod deadlines;
mod drains;
mod hang_ups;
mod health;
mod outliers;
mod pauses;
mod process;
mod retries;
mod streams;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::*;

const ROLE: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n";
const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const PING: &str = ": ping\n\n";
const WHOLE: &str = r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}]}"#;

/// A gateway before scripted backends.
struct Rig {
    gateway: Gateway,
    backends: Vec<Scripted>,
}

impl Rig {
    fn one(config: &str, script: impl Fn(&Received, &mut TcpStream) + Send + Sync + 'static) -> Self {
        Self::of(1, config, move |_, request, socket| script(request, socket))
    }

    /// `script` also learns how many attempts came before, on any backend.
    fn of(
        count: usize,
        config: &str,
        script: impl Fn(usize, &Received, &mut TcpStream) + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new((script, AtomicUsize::new(0)));
        let backend = |_| {
            let shared = shared.clone();
            Scripted::vllm(move |request, socket| {
                shared.0(shared.1.fetch_add(1, Ordering::SeqCst), request, socket)
            })
        };
        Self::before((0..count).map(backend).collect(), config)
    }

    fn before(backends: Vec<Scripted>, config: &str) -> Self {
        let urls: Vec<_> = backends.iter().map(|backend| backend.url.as_str()).collect();
        Self { gateway: Gateway::before(&urls, config), backends }
    }

    /// How many requests each backend has had, the most first.
    fn attempts(&self) -> Vec<usize> {
        let mut attempts: Vec<_> = self.backends.iter().map(|backend| backend.received().len()).collect();
        attempts.sort_by(|a, b| b.cmp(a));
        attempts
    }
}

/// A whole and good reply, streamed if the request asks for that.
fn serve(request: &Received, socket: &mut TcpStream) {
    match request.json()["stream"] == true {
        true => stream(socket, &[TOKEN, DONE, ""]),
        false => answer(socket, 200, WHOLE),
    }
}

fn stream(socket: &mut TcpStream, chunks: &[&str]) {
    begin_stream(socket);
    chunks.iter().for_each(|piece| chunk(socket, piece));
}

/// Says nothing until the gateway closes the connection.
fn stay_silent(socket: &mut TcpStream) {
    while socket.read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
}

/// A chat that shares no prefix with another.
fn nth_chat(n: usize, streams: bool) -> Value {
    chat(json!({"messages": [{"role": "user", "content": format!("{n} is the number")}], "stream": streams}))
}

fn reload(gateway: &Gateway, config: &str) {
    std::fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    gateway.process.signal("HUP");
    eventually(|| gateway.entries("reload").pop());
}

/// Sends them all at once.
fn chat_at_once(gateway: &Gateway, chats: impl Iterator<Item = Value>) -> Vec<Reply> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = chats.map(|body| scope.spawn(move || gateway.post(CHAT, &body))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The record's outcome and the gateway's error code, as `outcome code`.
fn ending(gateway: &Gateway, reply: &Reply) -> String {
    let record = gateway.record(reply);
    [&record["outcome"], &record["error"]["code"]]
        .into_iter()
        .filter_map(Value::as_str)
        .collect::<Vec<_>>()
        .join(" ")
}

/// The stream brought `passed`, then one error event of ours, then a cut.
#[track_caller]
fn assert_cut_after(reply: &Reply, passed: &str, code: &str) {
    let rest = reply.text.strip_prefix(passed).unwrap_or_else(|| panic!("{}", reply.text));
    let data = rest.trim_start_matches("event: error\n").strip_prefix("data: ");
    let event: Value = serde_json::from_str(data.unwrap_or_else(|| panic!("{rest}"))).unwrap();
    assert_eq!((reply.status, reply.cut, &event["error"]["code"]), (200, true, &json!(code)));
}

/// An engine that writes a stream of 210 MB as fast as it can.
#[derive(Default)]
struct Flood {
    written: AtomicUsize,
    /// A write has found no room for two seconds.
    is_blocked: AtomicBool,
    is_closed: AtomicBool,
}

impl Flood {
    fn rig(config: &str) -> (Arc<Self>, Rig) {
        let flood = Arc::new(Self::default());
        (flood.clone(), Rig::one(config, move |_, socket| flood.write(socket)))
    }

    fn write(&self, socket: &mut TcpStream) {
        let event = TOKEN.replace("\"a\"", &format!("\"{}\"", "a".repeat(16_000)));
        let framed = format!("{:x}\r\n{event}\r\n", event.len());
        begin_stream(socket);
        socket.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
        let mut at = 0;
        while at < 210_000_000 {
            match socket.write(&framed.as_bytes()[at % framed.len()..]) {
                Ok(written) => at += written,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.is_blocked.store(true, Ordering::SeqCst)
                }
                Err(_) => return self.is_closed.store(true, Ordering::SeqCst),
            }
            self.written.store(at, Ordering::SeqCst);
        }
    }

    /// Waits until the engine is blocked, and returns how much it could write.
    fn blocked(&self) -> usize {
        eventually(|| self.is_blocked.load(Ordering::SeqCst).then(|| self.written.load(Ordering::SeqCst)))
    }
}
