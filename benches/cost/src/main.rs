//! What tokenweir costs, beside other proxies in the same run. `docs/performance.md` has the method.

mod backend;
mod chat;
mod http;
mod load;
mod process;
mod proxy;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use crate::chat::Kind;
use crate::load::Streams;
use crate::process::Family;
use crate::proxy::{Contender, Proxy};
use crate::table::{Row, Table, percentile};

/// How many streams, and the time between the events of each.
const PACED: (usize, Duration) = (128, Duration::from_millis(20));
const HELD: usize = 2000;
const CROWD: usize = 10_000;
const SLOW: Duration = Duration::from_secs(1);
/// Files that a process needs besides two for each stream. tokenweir sets 512 aside.
const SPARE_FILES: usize = 600;
const WARM_UP: Duration = Duration::from_millis(300);

/// Prints CPU time, latency and memory as a Markdown table.
#[derive(Parser)]
struct Args {
    /// The builds of tokenweir to compare; the targets judge the last [default: the one beside this program]
    binaries: Vec<PathBuf>,
    /// Measure only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Names that benches/peers.sh knows; leave the list empty for none
    #[arg(long, value_delimiter = ',', num_args = 0..=1, default_value = "nginx,smg,sglang-router")]
    peers: Vec<String>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Of each run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    seconds: u8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    #[value(name = "1kb")]
    Small,
    #[value(name = "32kb")]
    Medium,
    #[value(name = "512kb")]
    Large,
    /// 1 KB, each with a seed of its own
    Seeded,
    Event,
    Latency,
    /// Memory for each of 2,000 streams
    Streams,
    /// 10,000 streams at once
    Crowd,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = Args::parse();
    if args.binaries.is_empty() {
        args.binaries.push(std::env::current_exe()?.with_file_name("tokenweir"));
    }
    if args.only.is_empty() {
        args.only = Part::value_variants().into();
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

/// All proxies run throughout, and take turns at each part.
async fn load_runs(args: &Args, contenders: &[Contender], table: &mut Table<'_>) -> Result<()> {
    let parts: Vec<_> =
        args.only.iter().filter(|part| ![Part::Streams, Part::Crowd].contains(part)).collect();
    if parts.is_empty() {
        return Ok(());
    }
    let mut proxies = Vec::new();
    for contender in contenders {
        let mut proxy = Proxy::start(contender, PACED.0).await.context(contender.to_string())?;
        proxy.answered +=
            load::requests(proxy.port, 1 << 10, Kind::Plain, WARM_UP).await.context(contender.to_string())?;
        proxies.push(proxy);
    }
    for round in 0..args.rounds {
        eprintln!("round {} of {}", round + 1, args.rounds);
        for &&part in &parts {
            // None is always the first.
            for index in (0..proxies.len()).map(|turn| (turn + usize::from(round)) % contenders.len()) {
                let figures =
                    load_run(part, &mut proxies[index], Duration::from_secs(args.seconds.into())).await;
                for (row, figure) in figures.context(contenders[index].to_string())? {
                    table.add(row, index, figure);
                }
            }
        }
    }
    for (index, proxy) in proxies.iter().enumerate() {
        table.add(Row::MemoryAfterLoad, index, proxy.processes()?.memory()? / 1024.0);
    }
    for (proxy, contender) in proxies.into_iter().zip(contenders) {
        proxy.stop().await.context(contender.to_string())?;
    }
    Ok(())
}

async fn load_run(part: Part, proxy: &mut Proxy, time: Duration) -> Result<Vec<(Row, f64)>> {
    let (row, size, kind) = match part {
        Part::Small => (Row::Request(1), 1, Kind::Plain),
        Part::Medium => (Row::Request(32), 32, Kind::Plain),
        Part::Large => (Row::Request(512), 512, Kind::Plain),
        Part::Seeded => (Row::Seeded, 1, Kind::Seeded),
        Part::Event => return Ok(vec![(Row::Event, streams(proxy, PACED, time).await?.0)]),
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
    let requests = load::requests(proxy.port, size << 10, kind, time).await?;
    proxy.answered += requests;
    Ok(vec![(row, micros_each(cpu_at_rest(&processes).await? - before, requests)?)])
}

/// Each run has a new process, so that no memory is left over from the last.
async fn stream_runs(
    args: &Args,
    contenders: &[Contender],
    files: usize,
    table: &mut Table<'_>,
) -> Result<()> {
    for (part, wanted, rounds) in [(Part::Streams, HELD, args.rounds.min(3)), (Part::Crowd, CROWD, 1)] {
        let count = wanted.min(files.saturating_sub(SPARE_FILES) / 2);
        if args.only.contains(&part) && count < wanted {
            eprintln!("{count} streams in place of {wanted}: a process may open {files} files");
        }
        let turns = (0..rounds).flat_map(|_| contenders.iter().enumerate());
        for (index, contender) in turns.filter(|_| args.only.contains(&part)) {
            eprintln!("{count} streams through {contender}");
            let run = async {
                let mut proxy = Proxy::start(contender, count).await?;
                let idle = proxy.processes()?.memory()?;
                let time = if part == Part::Crowd { 4 * SLOW } else { SLOW };
                let (event, memory) = streams(&mut proxy, (count, SLOW), time).await?;
                proxy.stop().await.map(|()| (event, memory, idle))
            };
            match run.await.context(contender.to_string()) {
                Ok((_, memory, idle)) if part == Part::Streams => {
                    table.add(Row::StreamMemory, index, (memory - idle) / count as f64);
                }
                Ok((event, memory, _)) => {
                    table.add(Row::CrowdMemory(count), index, memory / 1024.0);
                    table.add(Row::CrowdEvent(count), index, event);
                }
                // That a peer cannot hold so many is a result.
                Err(error) if part == Part::Crowd && matches!(contender, Contender::Peer(_)) => {
                    eprintln!("{error:#}");
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// The microseconds of CPU time for an event, and the KB of memory, while the streams are open.
async fn streams(proxy: &mut Proxy, (count, gap): (usize, Duration), time: Duration) -> Result<(f64, f64)> {
    let (streams, processes) =
        (Streams::open(proxy.port, count, gap, &proxy.backends).await?, proxy.processes()?);
    let before = processes.cpu()?;
    let events = streams.watch(time).await;
    let (cpu, memory) = (processes.cpu()? - before, processes.memory()?);
    streams.end(&proxy.backends).await?;
    proxy.answered += count as u64;
    Ok((micros_each(cpu, events)?, memory))
}

/// Waits for what the requests left to do, such as writing and compressing their records.
async fn cpu_at_rest(processes: &Family) -> Result<Duration> {
    let mut last = processes.cpu()?;
    for _ in 0..50 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if std::mem::replace(&mut last, processes.cpu()?) == last {
            break;
        }
    }
    Ok(last)
}

fn micros_each(time: Duration, count: u64) -> Result<f64> {
    ensure!(count > 0, "nothing came through");
    Ok(time.as_secs_f64() * 1e6 / count as f64)
}
