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
        let (client, mut mocks, mut gateways) = (Client::default(), Vec::new(), Vec::new());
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
            valkey.until(async |_| Ok(std::net::TcpStream::connect(("127.0.0.1", port))?)).await?;
        }
        let (file, shares) = (folder.join("gateway.toml"), has_valkey || setup == Setup::ValkeyDown);
        let share = if shares { format!("share.url = '127.0.0.1:{port}'") } else { String::new() };
        std::fs::write(&file, format!("audit.dir = 'audit'\n{share}"))?;
        for nth in 0..if setup == Setup::One { 1 } else { 3 } {
            let (config, log) =
                (format!("--config={}", file.display()), folder.join(format!("gateway-{nth}.log")));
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
            gateway.process.until(is_ready).await?;
        }
        Ok(Self { setup, client, gateways, valkey, mocks })
    }

    /// With SIGKILL. Returns the address of the gateway, if it is one that is killed.
    pub fn kill_what_is_due(&mut self) -> Option<String> {
        self.valkey.take_if(|_| self.setup == Setup::ValkeyKilled);
        self.gateways.pop_if(|_| self.setup == Setup::GatewayKilled).map(|killed| killed.url)
    }

    /// The prompt tokens and the cached ones, by the engines' own counters.
    pub async fn counted(&self) -> Result<[f64; 2]> {
        let mut sums = [0.0; 2];
        for mock in &self.mocks {
            let counts = mock
                .metrics(&self.client, ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"])
                .await?;
            sums = [sums[0] + counts[0], sums[1] + counts[1]];
        }
        Ok(sums)
    }

    /// Of the gateways together, and of Valkey.
    pub fn cpu(&self) -> Result<[Duration; 2]> {
        let gateways =
            self.gateways.iter().map(|gateway| process::cpu(gateway.process.id())).sum::<Result<_>>()?;
        Ok([gateways, self.valkey.iter().map(|valkey| process::cpu(valkey.id())).sum::<Result<_>>()?])
    }

    /// The codes that stand on any gateway.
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
