//! The race: each router in turn, before fresh mock engines, replays the same part of a trace.
//! docs/routing-results.md has the method.

mod prompts;
mod replay;
mod router;
mod table;
mod trial;

use std::fs::{self, File};
use std::io::BufReader;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum, value_parser};
use flate2::read::MultiGzDecoder;
use routing_bench::sessions;
use tokenweir::unstable::simulate::trace::{MOONCAKE_BLOCK_SIZE, Trace};

use router::Router;
use trial::Trial;

const USUAL_REQUESTS: usize = 1500;

/// Replays a trace through real routers in front of mock engines, and prints a table
#[derive(Parser)]
struct Args {
    /// The folder of the traces, which docs/routing-results.md names
    traces: PathBuf,
    #[arg(long, value_enum, default_value = "conversation")]
    trace: Workload,
    /// How many of its requests to replay [default: all of synthetic, 1500 of the others]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(20..))]
    requests: Option<u32>,
    /// How many to pass over first
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: usize,
    /// Draws the sessions of code
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// For each backend: requests a second on the engines' clock, or sessions of code [default: two that suit the trace]
    #[arg(long, value_delimiter = ',', value_parser = positive)]
    loads: Vec<f64>,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "streamed,whole")]
    replies: Vec<ReplyMode>,
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "smg,vllm-router,sglang-router,tokenweir"
    )]
    routers: Vec<Router>,
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..=64))]
    backends: u8,
    /// How many of the backends are prefill workers, for the rest to decode
    #[arg(long, value_name = "N", default_value_t = 0)]
    prefill: u8,
    /// The engine that the mocks imitate
    #[arg(long, value_enum, default_value = "vllm")]
    engine: Engine,
    /// How many times as fast as the wall clock the engines' clock runs. Above 1, the routers' own timers fall behind
    #[arg(long, value_name = "TIMES", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    speed: u32,
    /// The gateway's binary, which is the mock engine's too [default: beside this one]
    #[arg(long, value_name = "FILE")]
    tokenweir: Option<PathBuf>,
    /// A configuration for the gateway, without pools
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// More flags for each of the other routers
    #[arg(long, value_name = "FLAGS", default_value = "", allow_hyphen_values = true)]
    peer_flags: String,
    /// Keep every process's output and the gateway's audit log in this folder
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    Conversation,
    Synthetic,
    /// Agents' sessions in a closed loop.
    Code,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ReplyMode {
    Streamed,
    Whole,
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    Vllm,
    Sglang,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    live::process::until_signal(race(&Args::parse())).await
}

async fn race(args: &Args) -> Result<()> {
    ensure!(args.prefill < args.backends, "--prefill leaves no decode worker");
    let (trace, requests) = match args.trace {
        Workload::Code => {
            (read_sessions(args)?, args.requests.map_or(USUAL_REQUESTS, |count| count as usize))
        }
        Workload::Conversation | Workload::Synthetic => {
            let trace = read_requests(args)?;
            let requests = trace.requests.len();
            (trace, requests)
        }
    };
    let scratch = tempfile::tempdir()?;
    let tokenweir = args.tokenweir.clone().unwrap_or(std::env::current_exe()?.with_file_name("tokenweir"));
    let usual = args.trace.usual_loads();
    table::heading(args, requests);
    let loads = if args.loads.is_empty() { &usual } else { args.loads.as_slice() };
    for &load in loads {
        for &replies in &args.replies {
            for &router in &args.routers {
                let title = format!("{}-{}-{load:.2}", name(router), name(replies));
                let folder = args.logs.as_deref().unwrap_or(scratch.path()).join(&title);
                fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
                let trial = Trial { args, tokenweir: &tokenweir, folder, router, replies, load };
                table::row(&trial, &trial.run(&trace, requests).await.context(title)?);
            }
        }
    }
    Ok(())
}

fn read_sessions(args: &Args) -> Result<Trace> {
    let path = args.traces.join(sessions::FILE);
    let trace = || {
        sessions::read(BufReader::new(MultiGzDecoder::new(File::open(&path)?)))
            .map_err(|error| anyhow!(error))
    };
    trace().with_context(|| format!("cannot read {}", path.display()))
}

fn read_requests(args: &Args) -> Result<Trace> {
    let path = args.traces.join(format!("mooncake_{}.jsonl.gz", name(args.trace)));
    let trace = || anyhow::Ok(Trace::mooncake(BufReader::new(File::open(&path)?), MOONCAKE_BLOCK_SIZE)?);
    let mut trace = trace().with_context(|| format!("cannot read {}", path.display()))?;
    trace.spread();
    let all = trace.requests.len();
    // The synthetic trace grows heavier as it goes, so its start alone is nowhere near the knee.
    let usual = if matches!(args.trace, Workload::Synthetic) {
        all.saturating_sub(args.skip)
    } else {
        USUAL_REQUESTS
    };
    let wanted = args.requests.map_or(usual, |wanted| wanted as usize);
    let part = Vec::from_iter(trace.requests.into_iter().skip(args.skip).take(wanted));
    ensure!(part.len() == wanted, "{} has only {all} requests: lower --requests or --skip", path.display());
    let part = Trace::of(part, MOONCAKE_BLOCK_SIZE)?;
    ensure!(!part.span().is_zero(), "those requests of {} all have the same time", path.display());
    Ok(part)
}

impl Workload {
    /// Returns a load below saturation and one at or past it, with four backends.
    fn usual_loads(self) -> [f64; 2] {
        match self {
            Self::Conversation => [0.96, 1.28],
            Self::Synthetic => [0.98, 1.31],
            Self::Code => [4.5, 10.0],
        }
    }
}

/// Returns a value's name on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|load| (0.01..=1000.0).contains(load)).ok_or("write a number from 0.01 to 1000")
}
