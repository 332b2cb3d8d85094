//! A backend that does just what a test says, byte by byte.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::harness::{Mock, send};

pub struct Scripted {
    pub url: String,
    received: Arc<Mutex<Vec<Received>>>,
    /// While a test holds it, no connection is accepted.
    pub door: Arc<Mutex<()>>,
}

#[derive(Clone)]
pub struct Received {
    /// The request line and the headers, as sent.
    pub head: String,
    pub body: Vec<u8>,
}

pub const VLLM_MODELS: &str = r#"{"data":[{"id":"mock","owned_by":"vllm","max_model_len":2048}]}"#;

impl Scripted {
    /// Looks like vLLM without render. `script` answers what comes from a client.
    pub fn vllm(script: impl Fn(&Received, &mut TcpStream) + Send + Sync + 'static) -> Self {
        Self::new(move |request, socket| match request.is_clients() {
            true => script(request, socket),
            false => look_like_vllm(request, socket),
        })
    }

    /// Passes each request on to `engine`, which then does not recognise this field of the body.
    pub fn dropping(field: &'static str, engine: &Mock) -> Self {
        let engine = engine.url.clone();
        Self::new(move |request, socket| {
            let body = String::from_utf8_lossy(&request.body).replace(&format!("\"{field}\""), "\"dropped\"");
            let method = if body.is_empty() { "GET" } else { "POST" };
            let reply = send(method, &format!("{engine}{}", request.path()), &[], &body);
            answer(socket, reply.status, &reply.text);
        })
    }

    pub fn new(script: impl Fn(&Received, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let scripted = Self { url, received: Arc::default(), door: Arc::default() };
        let (script, received, door) = (Arc::new(script), scripted.received.clone(), scripted.door.clone());
        std::thread::spawn(move || {
            for mut socket in listener.incoming().map_while(Result::ok) {
                drop(door.lock());
                let (script, received) = (script.clone(), received.clone());
                std::thread::spawn(move || {
                    let Some(request) = next_request(&mut socket) else { return };
                    received.lock().unwrap().push(request.clone());
                    socket.set_nodelay(true).ok();
                    script(&request, &mut socket);
                });
            }
        });
        scripted
    }

    /// What came from clients.
    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().iter().filter(|request| request.is_clients()).cloned().collect()
    }
}

impl Received {
    pub fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn is_clients(&self) -> bool {
        self.head.contains("x-request-id") && !self.head.contains("x-request-id: tokenweir-")
    }
}

/// Answers one of the gateway's own requests.
pub fn look_like_vllm(request: &Received, socket: &mut TcpStream) {
    match request.path() {
        "/v1/models" => answer(socket, 200, VLLM_MODELS),
        "/version" => answer(socket, 200, r#"{"version":"0.35.0"}"#),
        "/v1/messages" => answer(socket, 400, "{}"),
        _ => answer(socket, 404, "{}"),
    }
}

pub fn answer(socket: &mut TcpStream, status: u16, body: &str) {
    let head = format!(
        "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-type: application/json\r\nx-engine: kept"
    );
    write!(socket, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).ok();
}

pub fn begin_stream(socket: &mut TcpStream) {
    write!(socket, "HTTP/1.1 200 \r\nconnection: close\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n").ok();
}

/// An empty one ends the stream.
pub fn chunk(socket: &mut TcpStream, bytes: impl AsRef<[u8]>) {
    socket
        .write_all(&[format!("{:x}\r\n", bytes.as_ref().len()).as_bytes(), bytes.as_ref(), b"\r\n"].concat())
        .ok();
}

pub fn next_request(socket: &mut TcpStream) -> Option<Received> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte).ok()?;
        head.extend(byte);
    }
    let head = String::from_utf8(head).ok()?;
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    socket.read_exact(&mut body).ok()?;
    Some(Received { head, body })
}
