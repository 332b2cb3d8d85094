//! A folder, an engine, and gateways in front of it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";

pub struct Rig {
    pub home: tempfile::TempDir,
    _engine: Option<Server>,
}

pub struct Server {
    pub child: Child,
    pub url: String,
    pub admin: String,
}

pub struct Reply {
    pub status: u16,
    pub id: String,
    pub body: String,
}

pub struct CommandOutput {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Rig {
    /// `audit` goes into the `[audit]` table.
    pub fn new(audit: &str) -> Self {
        Self::with_pace(audit, "0")
    }

    pub fn with_pace(audit: &str, token_ms: &str) -> Self {
        let engine =
            Server::start(command().args(["mock-engine", "--listen", "127.0.0.1:0", "--token-ms", token_ms]));
        let rig = Self::before(&engine.url, audit);
        Self { _engine: Some(engine), ..rig }
    }

    /// Returns a rig with no engine and no configuration.
    pub fn empty() -> Self {
        Self { home: tempfile::tempdir().unwrap(), _engine: None }
    }

    pub fn before(engine: &str, audit: &str) -> Self {
        let rig = Self::empty();
        let config = format!(
            "listen = '127.0.0.1:0'\nadmin = '127.0.0.1:0'\n[pools.a]\nbackends = ['{engine}']\nconfirm = 1.0\nmeasure = false\n[audit]\n{audit}"
        );
        fs::write(rig.path("t.toml"), config).unwrap();
        rig
    }

    /// Adds to the end of the configuration, which is the `[audit]` table at first.
    pub fn configure(&self, more: &str) {
        fs::write(self.path("t.toml"), format!("{}\n{more}", text(&self.path("t.toml")))).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn command(&self, args: &str) -> Command {
        let mut command = command();
        command.current_dir(self.home.path()).args(args.split(' '));
        command
    }

    pub fn serve(&self) -> Server {
        let stdout = fs::File::options().create(true).append(true).open(self.path("stdout")).unwrap();
        Server::start(self.command("serve --config t.toml").stdout(stdout))
    }

    /// Starts a gateway, sends it this many requests, and stops it.
    pub fn record(&self, requests: usize) {
        let gateway = self.serve();
        gateway.serves(requests);
        gateway.stop();
    }

    pub fn audit(&self, args: &str) -> CommandOutput {
        let output = self.command(&format!("audit {args}")).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        CommandOutput { code: output.status.code().unwrap(), out, err }
    }

    /// Asserts that the log is intact and that every line fits the schema, and returns what `verify` says.
    pub fn intact(&self) -> Value {
        let mut schemas = boon::Schemas::new();
        let mut compiler = boon::Compiler::new();
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/audit.schema.json");
        let schema = compiler.compile(path, &mut schemas).unwrap();
        for line in &parse(&self.text()) {
            schemas.validate(line, schema).unwrap();
        }
        assert!(schemas.validate(&json!({"v": 1, "type": "request"}), schema).is_err());
        let output = self.audit("verify --json --config t.toml");
        assert_eq!(output.code, 0, "{}{}", output.out, output.err);
        parse(&output.out).remove(0)
    }

    /// Returns one file for each segment.
    pub fn segments(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path("audit")).unwrap().map(|entry| entry.unwrap().path());
        let is_log =
            |path: &PathBuf| path.extension().is_some_and(|ending| ending == "jsonl" || ending == "zst");
        let mut files: Vec<_> =
            files.filter(|path| is_log(path) && !path.with_added_extension("zst").exists()).collect();
        files.sort();
        files
    }

    pub fn text(&self) -> String {
        self.segments().iter().map(|path| text(path)).collect()
    }

    pub fn lines(&self, kind: &str) -> Vec<Value> {
        parse(&self.text()).into_iter().filter(|line| line["type"] == kind).collect()
    }
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut server = Self { child, url: String::new(), admin: String::new() };
        let line = lines.find(|line| line.contains("listening on") || line.starts_with("error")).unwrap();
        let mut urls = line.split([' ', ',']).filter(|word| word.starts_with("http://")).map(str::to_owned);
        server.url = urls.next().expect(&line);
        server.admin = urls.next().unwrap_or_default();
        std::thread::spawn(|| lines.count());
        server
    }

    pub fn chat(&self, extra: Value) -> Option<Reply> {
        post(&self.url, &chat(extra), "theirs")
    }

    pub fn admin(&self, path: &str) -> String {
        agent().get(format!("{}{path}", self.admin)).call().unwrap().body_mut().read_to_string().unwrap()
    }

    /// Returns the message of the finding with this code, if it stands.
    pub fn finding(&self, code: &str) -> Option<String> {
        let findings: Vec<Value> = serde_json::from_str(&self.admin("/api/findings")).unwrap();
        let finding = findings.into_iter().find(|finding| finding["code"] == code)?;
        Some(finding["message"].as_str().unwrap().to_owned())
    }

    #[track_caller]
    pub fn await_finding(&self, code: &str, words: &str) {
        wait_until(|| self.finding(code).is_some_and(|message| message.contains(words)));
    }

    /// Returns the sum of a metric's series.
    pub fn metric(&self, name: &str) -> u64 {
        let text = self.admin("/metrics");
        let series = text.lines().filter(|line| line.starts_with(&format!("tokenweir_{name}")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Sends this many requests, all of which must be served.
    #[track_caller]
    pub fn serves(&self, requests: usize) {
        for _ in 0..requests {
            assert_eq!(self.chat(json!({})).unwrap().status, 200);
        }
    }

    pub fn reload(&self) {
        assert_eq!(agent().post(format!("{}/api/reload", self.admin)).send_empty().unwrap().status(), 200);
    }

    pub fn stop(mut self) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]).status().unwrap().success()
        );
        assert!(self.child.wait().unwrap().success());
    }
}

/// A server that was not stopped gets SIGKILL.
impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub fn chat(extra: Value) -> String {
    let mut body = json!({"model": "mock", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]});
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body.to_string()
}

/// Returns `None` unless the client saw the reply finish. A stream finishes with its last event, as SDKs see it.
pub fn post(url: &str, body: &str, request_id: &str) -> Option<Reply> {
    let request = agent().post(format!("{url}{CHAT}")).content_type("application/json");
    let request = request.header("x-request-id", request_id).header("authorization", "Bearer zebrafinch-key");
    let mut reply = request.send(body).ok()?;
    let id = reply.headers().get("x-tokenweir-id")?.to_str().ok()?.to_owned();
    let mut bytes = Vec::new();
    let whole = reply.body_mut().as_reader().read_to_end(&mut bytes).is_ok();
    let body = String::from_utf8_lossy(&bytes).into_owned();
    (whole || body.contains("[DONE]")).then(|| Reply { status: reply.status().as_u16(), id, body })
}

pub fn text(path: &Path) -> String {
    // It may have been compressed since it was listed.
    let bytes = fs::read(path).or_else(|_| fs::read(path.with_added_extension("zst"))).unwrap();
    String::from_utf8(zstd::decode_all(&bytes[..]).unwrap_or(bytes)).unwrap()
}

pub fn schema() -> Value {
    serde_json::from_str(include_str!("../../config/audit.schema.json")).unwrap()
}

pub fn parse(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(Duration::from_secs(30))).build().into()
}

fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokenweir"));
    // These tests count the log's lines, to which measurements would add.
    command.env("TOKENWEIR_MEASURE", "false");
    command
}
