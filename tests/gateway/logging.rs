//! The log on standard error: its formats, its filter, and a reader that stalls.

use std::fs::OpenOptions;
use std::io::{BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::demo::shell;
use crate::harness::*;
use crate::scripted::{Scripted, answer, look_like_vllm};

const O_NONBLOCK: i32 = 0o4000;
/// More lines than can wait for a write that is blocked.
const OVERFLOWING_LINES: usize = 4200;

/// A gateway whose standard error is a pipe that is read only when the test says so.
struct PipedGateway {
    child: Child,
    stderr: BufReader<PipeReader>,
    /// A second writing end, with which the test fills the pipe.
    pipe: PipeWriter,
    url: String,
    admin: String,
    _dir: TempDir,
}

impl PipedGateway {
    fn start(mut command: Command, backend: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let (reader, pipe) = std::io::pipe().unwrap();
        command.args(["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--backend", backend]);
        command.current_dir(&dir).stdout(pipe.try_clone().unwrap()).stderr(pipe.try_clone().unwrap());
        let child = command.spawn().unwrap();
        let stderr = BufReader::new(reader);
        let mut gateway = Self { child, stderr, pipe, url: String::new(), admin: String::new(), _dir: dir };
        let log = gateway.read_through("listening on");
        let mut urls = log.lines().last().unwrap().split([' ', ',']).filter(|word| word.starts_with("http"));
        gateway.url = urls.next().unwrap().into();
        gateway.admin = urls.next().unwrap().into();
        gateway
    }

    /// Returns the lines up to and with the first that has `text`.
    fn read_through(&mut self, text: &str) -> String {
        let mut log = String::new();
        loop {
            let mut line = String::new();
            self.stderr.read_line(&mut line).unwrap();
            assert!(!line.starts_with("error"), "{line}");
            log += &line;
            if line.contains(text) {
                return log;
            }
        }
    }

    fn fill_pipe(&self) {
        // Opened anew, so that the gateway's own end stays in blocking mode.
        let path = format!("/proc/self/fd/{}", self.pipe.as_raw_fd());
        let mut pipe = OpenOptions::new().write(true).custom_flags(O_NONBLOCK).open(path).unwrap();
        let full = std::iter::repeat_with(|| pipe.write(b"\n")).find_map(Result::err).unwrap();
        assert_eq!(full.kind(), ErrorKind::WouldBlock);
    }

    /// At `debug`, each connection logs a line.
    fn connect_and_ask(&self) {
        let mut socket = TcpStream::connect(self.admin.trim_start_matches("http://")).unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        read_until(&mut socket, "200 OK");
    }

    fn terminate(&mut self) -> Option<i32> {
        assert_eq!(shell(&format!("kill -TERM {}", self.child.id())).0, 0);
        eventually(|| self.child.try_wait().unwrap()).code()
    }
}

impl Drop for PipedGateway {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// A backend whose model's name tries to forge a line and to steer the terminal.
fn backend_with_a_hostile_name() -> Scripted {
    Scripted::new(|request, socket| match request.path() {
        "/v1/models" => {
            let model = json!({"id": "a\nERROR forged\u{1b}[2J\u{202e}\"", "owned_by": "vllm"});
            answer(socket, 200, &json!({"data": [model]}).to_string());
        }
        _ => look_like_vllm(request, socket),
    })
}

/// Stops the gateway, and returns its log up to the line that says so.
fn log_until_stop(mut gateway: Gateway) -> String {
    gateway.process.signal("TERM");
    assert!(gateway.process.child.wait().unwrap().success());
    eventually(|| Some(gateway.process.stderr()).filter(|log| log.contains("stopping, within")))
}

fn start(variables: &[(&str, &str)], args: &[&str]) -> Gateway {
    Gateway::start_under(variables, args, TempDir::new().unwrap())
}

#[test]
fn a_text_line_has_a_time_and_a_level_and_an_engine_forges_none() {
    let backend = backend_with_a_hostile_name();
    let log = log_until_stop(start(&[], &["--backend", &backend.url]));
    assert!(log.contains("ERROR forged") && !log.contains(['\u{1b}', '\u{202e}']), "{log}");
    assert!(log.contains("Z  INFO listening on http://"), "{log}");
    for line in log.lines() {
        let mut words = line.split_whitespace();
        assert!(words.next().unwrap().parse::<jiff::Timestamp>().is_ok(), "{line}");
        assert!(["INFO", "WARN"].contains(&words.next().unwrap()), "{line}");
    }
}

#[test]
fn a_json_line_is_one_flat_object() {
    let backend = backend_with_a_hostile_name();
    let log = log_until_stop(start(&[], &["--backend", &backend.url, "--log-format", "json"]));
    assert!(log.contains("ERROR forged"), "{log}");
    for line in log.lines() {
        let event: serde_json::Map<String, Value> = serde_json::from_str(line).expect(line);
        assert!(event.values().all(|value| !value.is_object() && !value.is_array()), "{line}");
        assert!(event["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok(), "{line}");
        assert!(event["level"] == "INFO" || event["level"] == "WARN", "{line}");
        assert!(event["target"].as_str().unwrap().starts_with("tokenweir::"), "{line}");
        assert!(!event["message"].as_str().unwrap().contains(['\n', '\u{1b}', '\u{202e}']), "{line}");
    }
}

#[test]
fn rust_log_chooses_the_lines() {
    // At `warn` no line says that the gateway has started, so the test waits until the backend hears from it.
    let log_under = |filter| {
        let (heard, has_heard) = std::sync::mpsc::channel();
        let backend = Scripted::new(move |request, socket| {
            heard.send(()).ok();
            look_like_vllm(request, socket);
        });
        let dir = TempDir::new().unwrap();
        let mut command = tokenweir(&["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        command.args(["--backend", &backend.url]).env("RUST_LOG", filter).current_dir(&dir);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        eventually(|| has_heard.try_recv().ok());
        assert_eq!(shell(&format!("kill -TERM {}", child.id())).0, 0);
        let (status, log) = ran(child.wait_with_output().unwrap());
        assert_eq!(status, 0, "{log}");
        log
    };
    assert!(log_under("").contains("INFO stopping"));
    assert!(log_under("error,tokenweir=info").contains("INFO stopping"));
    assert!(!log_under("warn").contains("INFO"));
}

#[test]
fn the_error_at_exit_is_in_the_chosen_format_whatever_the_filter() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = busy.local_addr().unwrap().to_string();
    let dir = TempDir::new().unwrap();
    for (filter, expected) in [("off", "cannot listen on"), ("info,verbose", "RUST_LOG has \"verbose\"")] {
        let serve = |format| {
            let mut command = tokenweir(&["serve", "--listen", &address, "--log-format", format]);
            command.args(["--admin", "127.0.0.1:0", "--backend", &format!("http://{address}")]);
            let (status, said) = ran(command.env("RUST_LOG", filter).current_dir(&dir).output().unwrap());
            assert_eq!(status, 2, "{said}");
            said
        };
        let text = serve("text");
        assert!(text.starts_with(&format!("error: {expected}")), "{text}");
        let event: Value = serde_json::from_str(&serve("json")).unwrap();
        assert!(event["level"] == "ERROR" && event["message"].as_str().unwrap().starts_with(expected));
    }
}

#[test]
fn at_trace_a_library_neither_quotes_a_request_nor_repeats_itself() {
    let backend = Scripted::new(look_like_vllm);
    let gateway = start(&[("RUST_LOG", "trace,h2=trace")], &["--backend", &backend.url]);
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let path = b"/a b?key=canary";
    // In HPACK: GET, http, and a literal path. At `debug`, h2 quotes a path that has a space.
    let headers = frame(1, 5, 1, &[&[0x82, 0x86, 0x04, path.len() as u8], &path[..]].concat());
    let settings = frame(4, 0, 0, &[]);
    let stray_ping_ack = frame(6, 1, 0, b"12345678");
    let ping = frame(6, 0, 0, b"all read");
    let mut socket = TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    socket.write_all(&[preface, settings, headers, stray_ping_ack.repeat(20), ping].concat()).unwrap();
    let mut received = Vec::new();
    while !received.ends_with(b"all read") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        received.extend(byte);
    }
    drop(socket);
    let log = log_until_stop(gateway);
    assert_eq!(log.matches("WARN h2::").count(), 1, "{log}");
    assert!(!log.contains("canary"), "{log}");
}

#[test]
fn a_full_pipe_holds_up_no_request_and_no_stop_and_its_reader_learns_what_it_lost() {
    let engine = Mock::start(&[]);
    let mut verbose = tokenweir(&[]);
    verbose.env("RUST_LOG", "debug");
    let mut gateway = PipedGateway::start(verbose, &engine.url);
    gateway.fill_pipe();
    for _ in 0..OVERFLOWING_LINES {
        gateway.connect_and_ask();
    }
    let reply = send("POST", &format!("{}{CHAT}", gateway.url), &[], &chat(json!({})).to_string());
    assert_eq!(reply.status, 200);

    let log = gateway.read_through("log lines were dropped");
    let dropped: usize = log.trim_end().rsplit_once("dropped=").unwrap().1.parse().unwrap();
    let written = log.matches("accepted a connection").count();
    assert!(dropped > 0 && written > 2000 && written + dropped >= OVERFLOWING_LINES, "{written}, {dropped}");

    gateway.fill_pipe();
    gateway.connect_and_ask();
    assert_eq!(gateway.terminate(), Some(0));
}

#[test]
fn failures_to_accept_are_logged_at_a_bounded_rate() {
    let engine = Mock::start(&[]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 48 && exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_tokenweir")]);
    limited.env_remove("RUST_LOG").env("TOKENWEIR_MEASURE", "false").stdin(Stdio::null());
    let mut gateway = PipedGateway::start(limited, &engine.url);
    let started = Instant::now();
    let connect = |_| TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
    let mut sockets = Vec::from_iter((0..60).map(connect));
    assert!(gateway.read_through("cannot accept a connection").contains("Too many open files"));
    // This one is past the limit on connections, and is closed after 2 s. Meanwhile accepting fails 40 times.
    assert_eq!(sockets[20].read(&mut [0]).unwrap(), 0);
    drop(sockets);
    assert_eq!(gateway.terminate(), Some(0));
    let repeats = gateway.read_through("stopping, within").matches("cannot accept").count();
    assert!(repeats as u64 <= started.elapsed().as_secs() / 10, "{repeats}");
}

#[test]
fn the_demo_shows_its_gateways_log_only_when_asked() {
    let log_under = |filter| {
        let dir = TempDir::new().unwrap();
        let mut demo = tokenweir(&["demo", "--requests", "1", "--audit-dir", "audit"]);
        let output = demo.env("RUST_LOG", filter).current_dir(&dir).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(log_under(""), "");
    assert!(log_under("info").contains("is up"));
}
