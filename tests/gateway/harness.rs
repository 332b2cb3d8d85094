//! Processes that end with the test, and a client for them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
const PATIENCE: Duration = Duration::from_secs(60);

pub fn tokenweir(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokenweir"));
    command.args(args).env("KEY_A", "secret-a").env("KEY_B", "secret-b").stdin(Stdio::null());
    // Most tests count what an engine gets. Those about measuring say `measure = true`.
    command.env_remove("RUST_LOG").env("TOKENWEIR_MEASURE", "false");
    command
}

/// The exit status, and both outputs together.
pub fn ran(output: Output) -> (i32, String) {
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Polls until there is something.
#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Process {
    pub child: Child,
    stderr: Arc<Mutex<String>>,
    /// The addresses on its "listening on" line.
    urls: Vec<String>,
    pub dir: TempDir,
}

impl Process {
    fn start(command: &mut Command, dir: TempDir) -> Self {
        let mut child = command.current_dir(&dir).stderr(Stdio::piped()).spawn().unwrap();
        let (lines, stderr) =
            (BufReader::new(child.stderr.take().unwrap()).lines(), Arc::<Mutex<String>>::default());
        let kept = stderr.clone();
        let reader = std::thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *kept.lock().unwrap() += &(line + "\n"))
        });
        let mut process = Self { child, stderr, urls: Vec::new(), dir };
        process.urls = eventually(|| {
            let (ended, stderr) = (reader.is_finished(), process.stderr());
            let line = stderr.lines().find(|line| line.contains("listening on"));
            assert!(line.is_some() || !ended, "{stderr}");
            Some(line?.split([' ', ',']).filter(|word| word.starts_with("http")).map(str::to_owned).collect())
        });
        process
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub struct Mock {
    pub process: Process,
    pub url: String,
}

impl Mock {
    pub fn start(args: &[&str]) -> Self {
        Self::at("127.0.0.1:0", args)
    }

    pub fn at(address: &str, args: &[&str]) -> Self {
        let own = ["mock-engine", "--log", "log.jsonl", "--listen", address.trim_start_matches("http://")];
        let process = Process::start(&mut tokenweir(&[&own, args].concat()), TempDir::new().unwrap());
        Self { url: process.urls[0].clone(), process }
    }

    /// What it generated for, less the gateway's own requests.
    pub fn log(&self) -> Vec<Value> {
        lines(vec![self.process.dir.path().join("log.jsonl")])
            .into_iter()
            .filter(|line| line["request_id"].as_str().is_some_and(|id| !id.starts_with("tokenweir-")))
            .collect()
    }
}

pub struct Gateway {
    pub process: Process,
    pub url: String,
    pub admin: String,
}

pub struct Reply {
    pub status: u16,
    headers: ureq::http::HeaderMap,
    pub text: String,
    /// The body did not end properly.
    pub cut: bool,
}

impl Gateway {
    /// One pool named `p`; `config` goes on from its table.
    pub fn before(backends: &[&str], config: &str) -> Self {
        Self::with(&format!("[pools.p]\nbackends = {backends:?}\n{config}"))
    }

    pub fn with(config: &str) -> Self {
        let dir = TempDir::new().unwrap();
        std::fs::write(dir.path().join("gateway.toml"), config).unwrap();
        Self::start(&["--config", "gateway.toml"], dir)
    }

    pub fn start(args: &[&str], dir: TempDir) -> Self {
        Self::start_under(&[], args, dir)
    }

    pub fn start_under(variables: &[(&str, &str)], args: &[&str], dir: TempDir) -> Self {
        let mut serve = tokenweir(&["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        let process = Process::start(serve.args(args).envs(variables.iter().copied()), dir);
        Self { url: process.urls[0].clone(), admin: process.urls[1].clone(), process }
    }

    /// Kills it, and starts another with the same folder.
    pub fn restarted(mut self) -> Self {
        let dir = std::mem::replace(&mut self.process.dir, TempDir::new().unwrap());
        drop(self);
        Self::start(&["--config", "gateway.toml"], dir)
    }

    /// Runs a command in its folder.
    pub fn run(&self, command: &str) -> (i32, String) {
        ran(self.output_of(command))
    }

    pub fn json_of(&self, command: &str) -> Value {
        let output = self.output_of(command);
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{:?}", ran(output)))
    }

    fn output_of(&self, command: &str) -> Output {
        tokenweir(&Vec::from_iter(command.split(' '))).current_dir(&self.process.dir).output().unwrap()
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        send(method, &format!("{}{path}", self.url), headers, body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, &[], &body.to_string())
    }

    /// A short chat with the model `mock`, unless `fields` say otherwise.
    pub fn chat(&self, fields: Value) -> Reply {
        self.post(CHAT, &chat(fields))
    }

    /// Sends a request and leaves the reply to the caller, who may hang up.
    pub fn open(&self, body: &Value) -> TcpStream {
        self.open_at(CHAT, body)
    }

    pub fn open_at(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) =
            (TcpStream::connect(self.url.trim_start_matches("http://")).unwrap(), body.to_string());
        write!(socket, "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn entries(&self, kind: &str) -> Vec<Value> {
        let files = std::fs::read_dir(self.process.dir.path().join("audit"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl")).collect();
        files.sort();
        lines(files).into_iter().filter(|line| line["type"] == kind).collect()
    }

    /// Waits until there are at least `count` of them.
    pub fn records(&self, count: usize) -> Vec<Value> {
        eventually(|| Some(self.entries("request")).filter(|records| records.len() >= count))
    }

    pub fn record(&self, reply: &Reply) -> Value {
        eventually(|| {
            self.entries("request").into_iter().find(|record| record["id"] == reply.header("x-tokenweir-id"))
        })
    }

    pub fn get(&self, path: &str) -> Reply {
        send("GET", &format!("{}{path}", self.admin), &[], "")
    }

    /// The sum of the series whose line has all of `parts`; `None` if there is none.
    pub fn metric(&self, name: &str, parts: &[&str]) -> Option<f64> {
        let (scrape, start) = (self.get("/metrics").text, format!("tokenweir_{name}{{"));
        let series = scrape
            .lines()
            .filter(|line| line.starts_with(&start) && parts.iter().all(|part| line.contains(part)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    pub fn finding(&self, code: &str) -> Option<Value> {
        self.get("/api/findings")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["code"] == code)
            .cloned()
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{}", self.text))
    }
}

pub fn chat(fields: Value) -> Value {
    let mut body = json!({"model": "mock", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    let config =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
    let request =
        ureq::http::Request::builder().method(method).uri(url).header("content-type", "application/json");
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, body) = config.build().new_agent().run(request.body(body).unwrap()).unwrap().into_parts();
    let mut bytes = Vec::new();
    let cut = body.into_reader().read_to_end(&mut bytes).is_err();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        text: String::from_utf8(bytes).unwrap(),
        cut,
    }
}

/// Reads until `text` has come, and returns all that did.
pub fn read_until(socket: &mut impl Read, text: &str) -> String {
    let mut seen = Vec::new();
    while !seen.ends_with(text.as_bytes()) {
        let mut byte = [0];
        socket
            .read_exact(&mut byte)
            .unwrap_or_else(|error| panic!("{error} after {}", String::from_utf8_lossy(&seen)));
        seen.extend(byte);
    }
    String::from_utf8(seen).unwrap()
}

/// A line that is still being written does not count.
fn lines(files: Vec<PathBuf>) -> Vec<Value> {
    let texts: Vec<_> = files.iter().map(|path| std::fs::read_to_string(path).unwrap_or_default()).collect();
    let whole = texts.iter().flat_map(|text| text.split_inclusive('\n')).filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}
