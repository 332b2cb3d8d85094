//! The routers in the race, each with its defaults. Only intervals change: they follow the engines' clock.

use anyhow::Result;
use clap::ValueEnum;
use live::server::Server;

use crate::name;
use crate::trial::Trial;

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
        // These are the defaults of the versions in benches/peers.sh, in seconds.
        let intervals: &[(&str, u32)] = match self {
            Self::Smg => &[("eviction-interval-secs", 60), ("load-monitor-interval", 10)],
            Self::Vllm => &[("eviction-interval-secs", 120)],
            Self::Sglang => &[("eviction-interval-secs", 60)],
            Self::Tokenweir => {
                let audit = format!("--audit-dir={}", trial.folder.join("audit").display());
                let config = trial.args.config.iter().flat_map(|file| ["--config", file]);
                return Server::gateway(
                    trial.tokenweir,
                    &Vec::from_iter(config.chain([&*audit])),
                    mocks,
                    &log,
                )
                .await;
            }
        };
        // Intervals are rounded down, so a peer never learns later than it would on real engines, up to a speed of 10.
        let scaled =
            |(flag, seconds): &(_, u32)| format!("--{flag} {} ", (seconds / trial.args.speed).max(1));
        let flags = String::from_iter(intervals.iter().map(scaled)) + &trial.args.peer_flags;
        Server::peer(&name(self), &flags, mocks, &log)
    }
}
