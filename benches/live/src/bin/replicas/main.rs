//! The same conversations through one gateway and through three, with and without Valkey, and with parts killed.
//! docs/replicas.md has the method.

mod rig;
mod traffic;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};

use rig::Rig;

/// Sends conversations through replicas of the gateway, at random, and prints a table
#[derive(Parser)]
struct Args {
    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    setups: Vec<Setup>,
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=512))]
    backends: u16,
    /// How many talk at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u64).range(1..=4096))]
    clients: u64,
    /// How many each of them has, one after another
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u64).range(1..=1000))]
    conversations: u64,
    /// Draws the texts, the pauses and each request's gateway
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The gateway's binary, which is the mock engine's too [default: beside this one]
    #[arg(long, value_name = "FILE")]
    tokenweir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Setup {
    /// One gateway
    One,
    /// Three, with Valkey
    Sharing,
    /// Three that know nothing of each other
    Unaware,
    /// Three, whose Valkey never answers
    ValkeyDown,
    /// Three, whose Valkey is killed half way
    ValkeyKilled,
    /// Three with Valkey, of which one is killed half way
    GatewayKilled,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    live::process::until_signal(compare(&Args::parse())).await
}

async fn compare(args: &Args) -> Result<()> {
    let tokenweir = args.tokenweir.clone().unwrap_or(std::env::current_exe()?.with_file_name("tokenweir"));
    println!(
        "| setup | requests | hit ratio | of the first row | mean latency (s) | failed: killed gateway / others | CPU µs a request: gateways / Valkey | findings |"
    );
    println!("|{}", "---|".repeat(8));
    let mut first = None;
    let setups = if args.setups.is_empty() { Setup::value_variants() } else { &args.setups };
    for &setup in setups {
        let folder = tempfile::tempdir()?;
        let mut rig = Rig::start(&tokenweir, setup, args.backends, folder.path())
            .await
            .with_context(|| format!("{setup:?}"))?;
        let [prompts_before, hits_before] = rig.cache_counters().await?;
        let cpu_before = rig.cpu()?;
        let totals = traffic::run(args, &mut rig).await?;
        let [prompts, hits] = rig.cache_counters().await?;
        let cpu = rig.cpu()?;
        let ratio = (hits - hits_before) / (prompts - prompts_before);
        // What a killed process had spent went with it.
        let cpu_per_request = |whose: usize| match setup {
            Setup::ValkeyKilled | Setup::GatewayKilled => "-".to_owned(),
            _ => {
                format!("{:.0}", 1e6 * (cpu[whose] - cpu_before[whose]).as_secs_f64() / totals.served as f64)
            }
        };
        println!(
            "| {setup:?} | {} | {:.1}% | {:.3} | {:.2} | {} / {} | {} / {} | {} |",
            totals.served,
            100.0 * ratio,
            ratio / *first.get_or_insert(ratio),
            totals.latency.as_secs_f64() / totals.served as f64,
            totals.failed_on_killed,
            totals.failed.len(),
            cpu_per_request(0),
            cpu_per_request(1),
            rig.findings().await?,
        );
        if let Some(error) = totals.failed.first() {
            eprintln!("The first failure: {error:#}");
        }
    }
    Ok(())
}
