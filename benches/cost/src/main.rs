//! What tokenweir costs, beside other proxies in the same run. `docs/performance.md` has the method.

mod backend;
mod chat;
mod http;
mod load;
mod process;
mod proxy;
mod secure;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use crate::backend::{Output, Pace};
use crate::chat::ChatKind;
use crate::load::OpenStreams;
use crate::process::ProcessTree;
use crate::proxy::{Contender, Proxy, Setup};
use crate::secure::HttpVersion;
use crate::table::{Row, Table, percentile};

/// The streams that measure the cost of an event, and the time between the events of each.
const PACED_STREAMS: usize = 128;
const PACED_GAP: Duration = Duration::from_millis(20);
const MEMORY_STREAMS: usize = 2000;
const CROWD_STREAMS: usize = 10_000;
const SLOW_GAP: Duration = Duration::from_secs(1);
/// The files that a process needs besides two for each stream. tokenweir sets 512 aside.
const SPARE_FILES: usize = 600;
const WARM_UP: Duration = Duration::from_millis(300);

/// Prints CPU time, latency and memory as a Markdown table.
#[derive(Parser)]
struct Args {
    /// The builds of tokenweir to compare; the ratios are those of the last [default: the one beside this program]
    binaries: Vec<PathBuf>,
    /// Measure only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Names that benches/peers.sh knows; leave the list empty for none
    #[arg(long, value_delimiter = ',', num_args = 0..=1, default_value = "nginx,smg,sglang-router")]
    peers: Vec<String>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of each run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    seconds: u8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    #[value(name = "1kb")]
    Small,
    #[value(name = "32kb")]
    Medium,
    #[value(name = "512kb")]
    Large,
    /// 1 KB, each with a seed of its own
    Seeded,
    /// 1 KB, under ten experiments
    Experiments,
    /// 1 KB over TLS
    Tls,
    /// 1 KB over TLS and HTTP/2
    Http2,
    Event,
    /// An event of reasoning
    Reasoning,
    /// An event of a tool call
    ToolCall,
    Latency,
    /// Memory for each of 2,000 streams
    Streams,
    /// 10,000 streams at once
    Crowd,
}

impl Scenario {
    /// Returns `None` for those that start proxies of their own.
    fn setup(self) -> Option<Setup> {
        match self {
            Self::Streams | Self::Crowd => None,
            Self::Experiments => Some(Setup::TenExperiments),
            Self::Tls | Self::Http2 => Some(Setup::Tls),
            _ => Some(Setup::Usual),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = Args::parse();
    if args.binaries.is_empty() {
        args.binaries.push(std::env::current_exe()?.with_file_name("tokenweir"));
    }
    if args.only.is_empty() {
        args.only = Scenario::value_variants().into();
    }
    let peers = args.peers.iter().cloned().map(Contender::Peer);
    let contenders: Vec<_> = peers.chain(args.binaries.iter().cloned().map(Contender::Tokenweir)).collect();
    let mut table = Table::new(&contenders);
    let measure = async {
        let files = rlimit::increase_nofile_limit(u64::MAX)? as usize;
        load_runs(&args, &contenders, &mut table).await?;
        stream_runs(&args, &contenders, files, &mut table).await
    };
    // Dropping `measure` stops the proxies.
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        measured = measure => measured?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        _ = terminated.recv() => bail!("terminated"),
    }
    print!("{table}");
    Ok(())
}

/// All proxies run throughout, and take turns at each scenario.
async fn load_runs(args: &Args, contenders: &[Contender], table: &mut Table<'_>) -> Result<()> {
    let mut proxies = Vec::new();
    for setup in [Setup::Usual, Setup::TenExperiments, Setup::Tls] {
        let is_wanted = args.only.iter().any(|scenario| scenario.setup() == Some(setup));
        for (index, contender) in contenders.iter().enumerate().filter(|(_, it)| is_wanted && setup.has(it)) {
            let mut proxy =
                Proxy::start(contender, setup, PACED_STREAMS).await.context(contender.to_string())?;
            let warm_up = if setup == Setup::Tls { Scenario::Tls } else { Scenario::Small };
            load_run(warm_up, &mut proxy, WARM_UP).await.context(contender.to_string())?;
            proxies.push((setup, index, proxy));
        }
    }
    for round in 0..args.rounds {
        eprintln!("round {} of {}", round + 1, args.rounds);
        for &scenario in &args.only {
            let mut turns =
                Vec::from_iter(proxies.iter_mut().filter(|(setup, ..)| scenario.setup() == Some(*setup)));
            // The order rotates, so that no proxy is always the first.
            let first = usize::from(round).checked_rem(turns.len()).unwrap_or(0);
            turns.rotate_left(first);
            for (_, index, proxy) in turns {
                let figures = load_run(scenario, proxy, Duration::from_secs(args.seconds.into())).await;
                for (row, figure) in figures.context(contenders[*index].to_string())? {
                    table.add(row, *index, figure);
                }
            }
        }
    }
    for (setup, index, proxy) in proxies {
        if setup == Setup::Usual {
            table.add(Row::MemoryAfterLoad, index, proxy.processes()?.memory()? / 1024.0);
        }
        proxy.stop().await.context(contenders[index].to_string())?;
    }
    Ok(())
}

async fn load_run(scenario: Scenario, proxy: &mut Proxy, time: Duration) -> Result<Vec<(Row, f64)>> {
    let (row, size, kind) = match scenario {
        Scenario::Small => (Row::Request(1), 1, ChatKind::Plain),
        Scenario::Medium => (Row::Request(32), 32, ChatKind::Plain),
        Scenario::Large => (Row::Request(512), 512, ChatKind::Plain),
        Scenario::Seeded => (Row::Seeded, 1, ChatKind::Seeded),
        Scenario::Experiments => (Row::TenExperiments, 1, ChatKind::Plain),
        Scenario::Tls => (Row::Secure(HttpVersion::One), 1, ChatKind::Plain),
        Scenario::Http2 => (Row::Secure(HttpVersion::Two), 1, ChatKind::Plain),
        Scenario::Event => return events(proxy, Output::Text, time).await,
        Scenario::Reasoning => return events(proxy, Output::Reasoning, time).await,
        Scenario::ToolCall => return events(proxy, Output::ToolCall, time).await,
        _ => {
            let direct = load::latencies(proxy.backends.ports[0], time / 4).await?;
            let through = load::latencies(proxy.port, time).await?;
            proxy.answered += through.len() as u64;
            let added = |at| (Row::Latency(at), percentile(&through, at) - percentile(&direct, at));
            return Ok([50, 99].map(added).into());
        }
    };
    let processes = proxy.processes()?;
    let before = processes.cpu()?;
    let requests = match (row, &proxy.secure) {
        (Row::Secure(version), Some(client)) => client.requests(proxy.port, version, time).await?,
        _ => load::requests(proxy.port, size << 10, kind, time).await?,
    };
    proxy.answered += requests;
    Ok(vec![(row, micros_each(cpu_at_rest(&processes).await? - before, requests)?)])
}

async fn events(proxy: &mut Proxy, output: Output, time: Duration) -> Result<Vec<(Row, f64)>> {
    let (cpu, _) = streams(proxy, PACED_STREAMS, Pace { gap: PACED_GAP, output }, time).await?;
    Ok(vec![(Row::Event(output), cpu)])
}

/// Each run has a new process, so that no memory is left over from the last.
async fn stream_runs(
    args: &Args,
    contenders: &[Contender],
    files: usize,
    table: &mut Table<'_>,
) -> Result<()> {
    for (scenario, wanted, rounds) in
        [(Scenario::Streams, MEMORY_STREAMS, args.rounds.min(3)), (Scenario::Crowd, CROWD_STREAMS, 1)]
    {
        if !args.only.contains(&scenario) {
            continue;
        }
        // tokenweir keeps the last eighth of its connections for other keys.
        let count = wanted.min(files.saturating_sub(SPARE_FILES) / 2 * 7 / 8);
        if count < wanted {
            eprintln!("{count} streams in place of {wanted}: a process may open {files} files");
        }
        let turns = (0..rounds).flat_map(|_| contenders.iter().enumerate());
        for (index, contender) in turns {
            eprintln!("{count} streams through {contender}");
            let run = async {
                let mut proxy = Proxy::start(contender, Setup::Usual, count).await?;
                let idle = proxy.processes()?.memory()?;
                let time = if scenario == Scenario::Crowd { 4 * SLOW_GAP } else { SLOW_GAP };
                let (event, memory) =
                    streams(&mut proxy, count, Pace { gap: SLOW_GAP, output: Output::Text }, time).await?;
                proxy.stop().await.map(|()| (event, memory, idle))
            };
            match run.await.context(contender.to_string()) {
                Ok((_, memory, idle)) if scenario == Scenario::Streams => {
                    table.add(Row::StreamMemory, index, (memory - idle) / count as f64);
                }
                Ok((event, memory, _)) => {
                    table.add(Row::CrowdMemory(count), index, memory / 1024.0);
                    table.add(Row::CrowdEvent(count), index, event);
                }
                // That a peer cannot hold so many is a result.
                Err(error) if scenario == Scenario::Crowd && matches!(contender, Contender::Peer(_)) => {
                    eprintln!("{error:#}");
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// Returns the microseconds of CPU time for an event, and the KB of memory, while the streams are open.
async fn streams(proxy: &mut Proxy, count: usize, pace: Pace, time: Duration) -> Result<(f64, f64)> {
    let streams = OpenStreams::open(proxy.port, count, pace, &proxy.backends).await?;
    let processes = proxy.processes()?;
    let before = processes.cpu()?;
    let events = streams.watch(time).await;
    let cpu = processes.cpu()? - before;
    let memory = processes.memory()?;
    streams.end(&proxy.backends).await?;
    proxy.answered += count as u64;
    Ok((micros_each(cpu, events)?, memory))
}

/// Waits for what the requests left to do, such as writing and compressing their records.
async fn cpu_at_rest(processes: &ProcessTree) -> Result<Duration> {
    let mut last = processes.cpu()?;
    for _ in 0..50 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let now = processes.cpu()?;
        if now == last {
            break;
        }
        last = now;
    }
    Ok(last)
}

fn micros_each(time: Duration, count: u64) -> Result<f64> {
    ensure!(count > 0, "nothing came through");
    Ok(time.as_secs_f64() * 1e6 / count as f64)
}
