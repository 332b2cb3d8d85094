//! The gateway as its callers and its operator meet it: keys, TLS, limits, reloads and stops.

mod admin;
mod bodies;
mod budgets;
mod delivery;
mod http2;
mod issued_keys;
mod keyless;
mod keys;
mod limits;
mod pages;
mod reload;
mod secrets;
mod shared_bounds;
mod shutdown;
mod tls;
mod tokens;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::scripted::*;

const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const END: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
const WHOLE: &str = r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}]}"#;
const KEY_A: (&str, &str) = ("authorization", "Bearer secret-a");

/// A stream gets one token, one more for each message on the channel, and its end when that closes.
fn engine() -> (Scripted, mpsc::Sender<()>) {
    let (more, wanted) = mpsc::channel();
    let wanted = Mutex::new(wanted);
    let engine = Scripted::vllm(move |request, socket| {
        if !String::from_utf8_lossy(&request.body).contains("\"stream\":true") {
            return answer(socket, 200, WHOLE);
        }
        begin_stream(socket);
        chunk(socket, TOKEN);
        wanted.lock().unwrap().iter().for_each(|()| chunk(socket, TOKEN));
        [END, ""].into_iter().for_each(|piece| chunk(socket, piece));
    });
    (engine, more)
}

/// `config`, and then one pool named `p`.
fn pooled(config: &str, backend: &str) -> String {
    format!("{config}\n[pools.p]\nbackends = ['{backend}']\n")
}

fn folder(config: &str, files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, text) in files.iter().chain(&[("gateway.toml", config)]) {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    dir
}

fn start(config: &str, files: &[(&str, &str)]) -> Gateway {
    Gateway::start(&["--config", "gateway.toml"], folder(config, files))
}

fn save(gateway: &Gateway, name: &str, text: &str) {
    std::fs::write(gateway.process.dir.path().join(name), text).unwrap();
}

fn reload(gateway: &Gateway) -> Reply {
    send("POST", &format!("{}/api/reload", gateway.admin), &[], "")
}

fn ask(gateway: &Gateway, headers: &[(&str, &str)]) -> Reply {
    gateway.send("POST", CHAT, headers, &chat(json!({})).to_string())
}

fn address(url: &str) -> &str {
    url.split_once("://").unwrap().1
}

fn connect(url: &str) -> TcpStream {
    let socket = TcpStream::connect(address(url)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// Each of `headers` ends in CRLF.
fn head(headers: &str) -> String {
    format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n{headers}\r\n")
}

fn post(socket: &mut impl Write, headers: &str, body: impl AsRef<[u8]>) {
    let head = head(&format!("{headers}content-length: {}\r\n", body.as_ref().len()));
    socket.write_all(&[head.as_bytes(), body.as_ref()].concat()).unwrap();
}

/// The status and the body of a reply that has a length.
fn hear(socket: &mut impl Read) -> (u16, String) {
    let head = read_until(socket, "\r\n\r\n");
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    socket.read_exact(&mut body).unwrap();
    (head[9..12].parse().unwrap(), String::from_utf8(body).unwrap())
}

/// As "413 body_too_large: the body is over 1 KiB".
fn refusal((status, body): (u16, String)) -> String {
    let error = &serde_json::from_str::<Value>(&body).unwrap()["error"];
    let text = |name: &str| error[name].as_str().unwrap_or_default();
    format!("{status} {}: {}", text("code"), text("message"))
}

/// A stream that has had its first token.
fn streaming(gateway: &Gateway, headers: &str) -> TcpStream {
    let mut socket = connect(&gateway.url);
    post(&mut socket, headers, chat(json!({"stream": true})).to_string());
    read_until(&mut socket, TOKEN);
    socket
}

fn finish(socket: &mut impl Read) {
    read_until(socket, "[DONE]\n\n\r\n0\r\n\r\n");
}

/// A chat of exactly `size` bytes.
fn padded(size: usize) -> String {
    let bare = chat(json!({"padding": ""})).to_string();
    format!("{}{}\"}}", bare.strip_suffix("\"}").unwrap(), "x".repeat(size - bare.len()))
}

/// What comes until the gateway closes the connection.
fn rest(socket: &mut impl Read) -> String {
    let mut rest = String::new();
    socket.read_to_string(&mut rest).unwrap();
    rest
}
