//! The processes of one setup.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use live::client::Client;
use live::process::{self, Process};
use live::server::Server;
use serde_json::Value;

use crate::Setup;

/// How many times as fast as the wall clock the engines' clock runs.
pub const SPEED: u32 = 10;

pub struct Rig {
    setup: Setup,
    pub client: Client,
    pub gateways: Vec<Server>,
    valkey: Option<Process>,
    mocks: Vec<Server>,
}

impl Rig {
    pub async fn start(tokenweir: &Path, setup: Setup, backends: u16, folder: &Path) -> Result<Self> {
        let client = Client::default();
        let mut mocks = Vec::new();
        let mut gateways = Vec::new();
        let mock = [
            &format!("--speed={SPEED}"),
            "--cache-tokens=420000",
            "--block-size=64",
            "--context-length=262144",
        ];
        for nth in 0..backends {
            mocks.push(Server::mock(tokenweir, &mock, &folder.join(format!("mock-{nth}.log"))).await?);
        }
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let has_valkey = matches!(setup, Setup::Sharing | Setup::ValkeyKilled | Setup::GatewayKilled);
        let mut command = Command::new("valkey-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]).current_dir(folder);
        let mut valkey =
            has_valkey.then(|| Process::spawn(&mut command, &folder.join("valkey.log"))).transpose()?;
        if let Some(valkey) = &mut valkey {
            valkey.retry_until_ok(async |_| Ok(std::net::TcpStream::connect(("127.0.0.1", port))?)).await?;
        }
        let file = folder.join("gateway.toml");
        let shares = has_valkey || setup == Setup::ValkeyDown;
        let share = if shares { format!("share.url = '127.0.0.1:{port}'") } else { String::new() };
        std::fs::write(&file, format!("audit.dir = 'audit'\n{share}"))?;
        let replicas = if setup == Setup::One { 1 } else { 3 };
        for nth in 0..replicas {
            let config = format!("--config={}", file.display());
            let log = folder.join(format!("gateway-{nth}.log"));
            gateways.push(Server::gateway(tokenweir, &[&config], &mocks, &log).await?);
        }
        for gateway in &mut gateways {
            let url = format!("{}/api/state", gateway.admin);
            let is_ready = async |_: &_| {
                let state: Value = serde_json::from_str(&client.get(&url).await?)?;
                let mut backends = state["backends"].as_array().into_iter().flatten();
                ensure!(backends.all(|backend| backend["up"] == true), "a backend is not up");
                ensure!(!has_valkey || state["other_replicas"] == 2, "it does not hear the others");
                Ok(())
            };
            gateway.process.retry_until_ok(is_ready).await?;
        }
        Ok(Self { setup, client, gateways, valkey, mocks })
    }

    /// Sends SIGKILL to the process that the setup loses half way. Returns its address, if it is a gateway.
    pub fn kill_half_way(&mut self) -> Option<String> {
        if self.setup == Setup::ValkeyKilled {
            self.valkey = None;
        }
        if self.setup != Setup::GatewayKilled {
            return None;
        }
        self.gateways.pop().map(|killed| killed.url)
    }

    /// Returns the prompt tokens and the cached ones, by the engines' own counters.
    pub async fn cache_counters(&self) -> Result<[f64; 2]> {
        let mut sums = [0.0; 2];
        for mock in &self.mocks {
            let counts = mock
                .metrics(&self.client, ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"])
                .await?;
            sums = [sums[0] + counts[0], sums[1] + counts[1]];
        }
        Ok(sums)
    }

    /// Returns the CPU time of the gateways together, and that of Valkey.
    pub fn cpu(&self) -> Result<[Duration; 2]> {
        let gateways =
            self.gateways.iter().map(|gateway| process::cpu(gateway.process.id())).sum::<Result<_>>()?;
        Ok([gateways, self.valkey.iter().map(|valkey| process::cpu(valkey.id())).sum::<Result<_>>()?])
    }

    /// Returns the codes of the findings that any gateway has.
    pub async fn findings(&self) -> Result<String> {
        let mut codes = BTreeSet::new();
        for gateway in &self.gateways {
            let findings: Vec<Value> =
                serde_json::from_str(&self.client.get(&format!("{}/api/findings", gateway.admin)).await?)?;
            codes.extend(findings.iter().filter_map(|finding| Some(finding["code"].as_str()?.to_owned())));
        }
        Ok(Vec::from_iter(codes).join(", "))
    }
}
