//! The routers in the race, each with its defaults or with better settings. Intervals follow the engines' clock.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use live::server::Server;

use crate::name;
use crate::trial::Trial;

/// smg diverts requests to backends that are new, and in a race all are.
const SMG_WITHOUT_WARM_UP: &str = "--worker-warmup-secs 0 --worker-warmup-divert-every 0 ";

#[derive(Clone, Copy, ValueEnum)]
pub enum Router {
    Smg,
    #[value(name = "vllm-router")]
    Vllm,
    #[value(name = "sglang-router")]
    Sglang,
    Tokenweir,
}

impl Router {
    pub async fn start(self, trial: &Trial<'_>, mocks: &[Server]) -> Result<Server> {
        let log = trial.folder.join("router.log");
        // These are in seconds. smg's default of 10 for its load monitor leaves it no better than round robin.
        let intervals: &[(&str, u32)] = match self {
            Self::Smg => &[("eviction-interval-secs", 60), ("load-monitor-interval", 1)],
            Self::Vllm => &[("eviction-interval-secs", 120)],
            Self::Sglang => &[("eviction-interval-secs", 60)],
            Self::Tokenweir => return start_gateway(trial, mocks, &log).await,
        };
        // No peer takes less than a second, so smg is at its best only at a speed of 1.
        let scaled =
            |(flag, seconds): &(_, u32)| format!("--{flag} {} ", (seconds / trial.args.speed).max(1));
        let own = if matches!(self, Self::Smg) { SMG_WITHOUT_WARM_UP } else { "" };
        let flags = String::from_iter(intervals.iter().map(scaled)) + own + &trial.args.peer_flags;
        Server::peer(&name(self), &flags, mocks, trial.args.prefill, &log)
    }
}

async fn start_gateway(trial: &Trial<'_>, mocks: &[Server], log: &Path) -> Result<Server> {
    let audit = format!("--audit-dir={}", trial.folder.join("audit").display());
    let mut config = trial.args.config.iter().map(fs::read_to_string).collect::<Result<String, _>>()?;
    let (decode, prefill) = mocks.split_at(mocks.len() - usize::from(trial.args.prefill));
    let urls = |mocks: &[Server]| Vec::from_iter(mocks.iter().map(|mock| mock.url.clone()));
    config += &format!("\n[pools.main]\nbackends = {:?}\n", urls(decode));
    if !prefill.is_empty() {
        config += &format!("prefill = 'prefill'\n[pools.prefill]\nbackends = {:?}\n", urls(prefill));
    }
    let file = trial.folder.join("gateway.toml");
    fs::write(&file, config)?;
    Server::gateway(trial.tokenweir, &[&format!("--config={}", file.display()), &audit], &[], log).await
}
