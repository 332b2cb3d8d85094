//! Starts mock engines, the gateway and its peers, all on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::client::Client;
use crate::process::Process;
use tokenweir::unstable::wire::exposition::samples;

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../peers.sh");
/// The number of worker threads of every router.
const THREADS: &str = "2";

pub struct Server {
    pub url: String,
    /// Where `/metrics` is.
    pub admin: String,
    pub process: Process,
}

impl Server {
    pub async fn mock(tokenweir: &Path, args: &[&str], log: &Path) -> Result<Self> {
        let mut command = Command::new(tokenweir);
        command.args(["mock-engine", "--listen=127.0.0.1:0"]).args(args).env("TOKIO_WORKER_THREADS", "1");
        let mut process = Process::spawn(&mut command, log)?;
        let url = logged_address(&mut process, "listening on ").await?;
        Ok(Self { admin: url.clone(), url, process })
    }

    /// Starts a gateway, and returns once it listens. Its backends may not be up yet.
    pub async fn gateway(tokenweir: &Path, args: &[&str], backends: &[Self], log: &Path) -> Result<Self> {
        let mut command = Command::new(tokenweir);
        command.args(["serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]).args(args);
        command.args(backends.iter().map(|backend| format!("--backend={}", backend.url)));
        // Measurements would count among the engines' cache queries.
        command.env("TOKENWEIR_MEASURE", "false");
        let mut process = Process::spawn(command.env("TOKIO_WORKER_THREADS", THREADS), log)?;
        let url = logged_address(&mut process, "listening on ").await?;
        Ok(Self { url, admin: logged_address(&mut process, "admin on ").await?, process })
    }

    /// Starts a router that `benches/peers.sh` knows, before backends of which the last `prefill` are prefill workers.
    /// It may not listen yet.
    pub fn peer(name: &str, args: &str, backends: &[Self], prefill: u8, log: &Path) -> Result<Self> {
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let (port, admin) = (free[0].local_addr()?.port(), free[1].local_addr()?.port());
        drop(free);
        let mut command = Command::new(PEERS);
        command.args(["serve", name, &port.to_string()]).args(backends.iter().map(|backend| &backend.url));
        command.env("METRICS_PORT", admin.to_string()).env("PEER_THREADS", THREADS).env("PEER_ARGS", args);
        command.env("PEER_PREFILL", prefill.to_string());
        let [url, admin] = [port, admin].map(|port| format!("http://127.0.0.1:{port}"));
        Ok(Self { url, admin, process: Process::spawn(&mut command, log)? })
    }

    /// Returns the sum of each metric's series, from one scrape. A metric without any counts as zero.
    pub async fn metrics<const N: usize>(&self, client: &Client, names: [&str; N]) -> Result<[f64; N]> {
        let scrape = client.get(&format!("{}/metrics", self.admin)).await?;
        Ok(names.map(|name| samples(&scrape, name).map(|sample| sample.value).sum()))
    }
}

/// Waits until the process prints `words`, and returns the address that follows them.
async fn logged_address(process: &mut Process, words: &str) -> Result<String> {
    let address = async |process: &Process| {
        let output = process.output()?;
        let address = output.split_once(words).and_then(|(_, rest)| rest.split_once([',', '\n']));
        Ok(address.with_context(|| format!("it has not printed `{words}`"))?.0.to_owned())
    };
    process.retry_until_ok(address).await
}
