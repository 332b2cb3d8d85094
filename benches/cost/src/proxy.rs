//! Starts a proxy before backends of its own, and checks afterwards that tokenweir did all its work.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::backend::Backends;
use crate::chat::{ChatKind, ChatRequest, KEY};
use crate::http::Connection;
use crate::load;
use crate::process::ProcessTree;
use crate::secure::{HttpVersion, SecureClient};

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const THREADS: &str = "2";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Contender {
    Peer(String),
    Tokenweir(PathBuf),
}

/// How a proxy is configured.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Usual,
    TenExperiments,
    Tls,
}

pub struct Proxy {
    pub port: u16,
    pub backends: Backends,
    /// The requests that it has answered.
    pub answered: u64,
    /// It is there if the proxy speaks TLS.
    pub secure: Option<SecureClient>,
    contender: Contender,
    metrics_port: u16,
    child: Child,
    dir: TempDir,
}

impl Setup {
    /// Returns whether the comparison has this contender. Of the peers, only nginx is given a certificate.
    pub fn has(self, contender: &Contender) -> bool {
        match (self, contender) {
            (Self::Usual, _) | (_, Contender::Tokenweir(_)) => true,
            (setup, Contender::Peer(name)) => setup == Self::Tls && name == "nginx",
        }
    }

    fn more_config(self) -> &'static str {
        match self {
            Self::Usual => "",
            Self::TenExperiments => include_str!("../experiments.toml"),
            Self::Tls => "[tls]\ncertificate = 'cert.pem'\nkey = 'key.pem'\n",
        }
    }
}

impl Proxy {
    /// Returns once it has answered a request. A peer makes room for `streams`, if it has to be told.
    pub async fn start(contender: &Contender, setup: Setup, streams: usize) -> Result<Self> {
        let backends = Backends::start()?;
        let dir = TempDir::new()?;
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let (port, metrics_port) = (free[0].local_addr()?.port(), free[1].local_addr()?.port());
        drop(free);
        let urls = backends.ports.iter().map(|port| format!("http://127.0.0.1:{port}"));
        let secure =
            (setup == Setup::Tls).then(|| SecureClient::with_certificate_in(dir.path())).transpose()?;
        let mut command;
        match contender {
            Contender::Peer(name) => {
                command = Command::new(format!("{HERE}/../peers.sh"));
                command.args(["serve", name, &port.to_string()]).args(urls);
                command.env("METRICS_PORT", metrics_port.to_string()).env("PEER_THREADS", THREADS);
                command.env("PEER_CONNECTIONS", (2 * streams + 100).max(8192).to_string());
                command.envs(secure.as_ref().map(|_| ("PEER_TLS", dir.path())));
            }
            Contender::Tokenweir(binary) => {
                command = Command::new(binary);
                let config = dir.path().join("tokenweir.toml");
                fs::write(&config, include_str!("../tokenweir.toml").to_owned() + setup.more_config())?;
                command.args(["serve", "--config"]).arg(config);
                command.env("BATCH_KEY", KEY).env("CHAT_KEY", "sk-local-test-only-chat");
                command.args([
                    format!("--listen=127.0.0.1:{port}"),
                    format!("--admin=127.0.0.1:{metrics_port}"),
                ]);
                command.args(urls.map(|url| format!("--backend={url}")));
                // The backends give one canned reply, and have nothing to measure.
                command.env("TOKENWEIR_MEASURE", "false");
                command.arg("--audit-dir").arg(dir.path().join("audit")).env("TOKIO_WORKER_THREADS", THREADS);
            }
        }
        let log = File::create(dir.path().join("log"))?;
        let child = command.stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut proxy = Self {
            port,
            backends,
            answered: 0,
            secure,
            contender: contender.clone(),
            metrics_port,
            child,
            dir,
        };
        proxy.await_first_answer().await?;
        Ok(proxy)
    }

    async fn await_first_answer(&mut self) -> Result<()> {
        let start = Instant::now();
        let mut chat = ChatRequest::new(0, 1 << 10, ChatKind::Plain);
        loop {
            let ask = async {
                match &self.secure {
                    Some(client) => client.requests(self.port, HttpVersion::One, Duration::ZERO).await,
                    None => load::exchange(&mut Connection::connect(self.port).await?, &mut chat, |_| {})
                        .await
                        .map(|()| 1),
                }
            };
            let error = match tokio::time::timeout(START_TIMEOUT, ask).await? {
                Ok(answered) => {
                    self.answered = answered;
                    return Ok(());
                }
                Err(error) => error,
            };
            if start.elapsed() > START_TIMEOUT || self.child.try_wait()?.is_some() {
                bail!("it does not start: {error}\n{}", fs::read_to_string(self.dir.path().join("log"))?);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn processes(&self) -> Result<ProcessTree> {
        ProcessTree::of(self.child.id())
    }

    /// Stops the proxy. For tokenweir, it checks that rules, arms, metrics and the audit log covered every request.
    pub async fn stop(mut self) -> Result<()> {
        let Contender::Tokenweir(binary) = self.contender.clone() else { return Ok(()) };
        let requests = self.answered;
        let [top_k, control, cool] = self.backends.shared.forced.each_ref().map(|count| count.load(Relaxed));
        ensure!(top_k == requests, "{top_k} of {requests} requests arrived with the forced top_k");
        ensure!(
            control + cool == requests && control.min(cool) > 0,
            "of {requests} requests, {control} and {cool} arrived with the arms' temperatures"
        );
        let counted = self.metric("tokenweir_requests_total", r#"outcome="ok""#).await?;
        ensure!(counted == requests, "its metrics count {counted} of {requests} requests");
        let by_prefix = self.metric("tokenweir_routes_total", r#"reason="prefix""#).await?;
        ensure!(by_prefix > 0, "it routed no request by its prefix");
        self.terminate();
        let records = records(&binary, &self.dir.path().join("audit"))?;
        ensure!(records == requests, "its log has {records} records of {requests} requests");
        Ok(())
    }

    /// Returns the sum of the series that have `label`.
    async fn metric(&self, name: &str, label: &str) -> Result<u64> {
        let mut connection = Connection::connect(self.metrics_port).await?;
        let mut text = Vec::new();
        connection.send(b"GET /metrics HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n").await?;
        let head = connection.head().await?;
        connection.body(&head, |piece| text.extend(piece)).await?;
        let series =
            str::from_utf8(&text)?.lines().filter(|line| line.starts_with(name) && line.contains(label));
        Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
    }

    /// Sends SIGTERM before SIGKILL, because nginx's workers would outlive a killed master.
    fn terminate(&mut self) {
        let start = Instant::now();
        let child = &mut self.child;
        if matches!(child.try_wait(), Ok(None)) {
            Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().ok();
        }
        while matches!(child.try_wait(), Ok(None)) && start.elapsed() < STOP_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        child.kill().and_then(|()| child.wait()).ok();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.terminate();
    }
}

/// Verifies the audit log, and returns the number of requests in it.
fn records(binary: &Path, dir: &Path) -> Result<u64> {
    let verified = Command::new(binary).args(["audit", "verify", "--dir"]).arg(dir).output()?;
    ensure!(
        verified.status.success(),
        "its log does not verify: {}",
        String::from_utf8_lossy(&verified.stdout)
    );
    let mut list = Command::new(binary);
    let mut list = list.args(["audit", "list", "--json", "--dir"]).arg(dir).stdout(Stdio::piped()).spawn()?;
    let count = list.stdout.take().map_or(0, |lines| BufReader::new(lines).split(b'\n').count());
    ensure!(list.wait()?.success(), "its log cannot be listed");
    Ok(count as u64)
}
