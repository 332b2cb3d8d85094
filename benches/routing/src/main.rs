//! tokenweir's scheduler against our models of other routers' rules, all on simulated engines.
//! `docs/routing-results.md` gives the method.

mod case;
mod contest;
mod fairness;
mod generate;
mod memo;
mod peers;
mod scale;
mod stress;
mod tables;
#[cfg(test)]
mod tests;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use crate::contest::Comparison;
use crate::memo::RunCache;
use crate::tables::Table;
use crate::workload::{Workload, WorkloadKind};
use tokenweir::unstable::simulate::hardware::Hardware;

/// Prints how tokenweir's routing compares with that of the best other routers, in simulation.
#[derive(Parser)]
struct Args {
    /// The folder of the traces, which docs/routing-results.md names. `hot` and `nosh` need none
    traces: Option<PathBuf>,
    /// [default: all, unless there is --trace]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<WorkloadKind>,
    /// Any other trace in Mooncake's format, as a workload of its own
    #[arg(long = "trace", value_name = "FILE")]
    others: Vec<PathBuf>,
    #[arg(long, value_delimiter = ',', default_value = "4,8,16", value_parser = clap::value_parser!(u16).range(1..=1000))]
    backends: Vec<u16>,
    /// Each draws the ties, the errors in token counts and the sessions of a closed loop
    #[arg(long, value_delimiter = ',', default_value = "0,1,2")]
    seeds: Vec<u64>,
    /// The seed of the generated workloads
    #[arg(long, default_value_t = 0)]
    draw: u64,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    tables: Vec<Table>,
    /// Where the peers' runs are kept for the next time
    #[arg(long, value_name = "DIR", default_value = "target/routing-bench")]
    keep: PathBuf,
    #[arg(long, default_value = "2")]
    threads: NonZeroUsize,
    /// Measure the scheduler's own time and memory instead
    #[arg(long, exclusive = true)]
    scale: bool,
    /// Simulate full engines, a slow engine and replicas instead, with the traffic of --draw
    #[arg(long)]
    stress: bool,
    /// Simulate keys that share a fleet instead, with the traffic of --draw
    #[arg(long)]
    fairness: bool,
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(args: &Args) -> Result<(), String> {
    if args.scale {
        println!("{}", scale::render()?);
        return Ok(());
    }
    if args.stress {
        println!("{}", stress::render(args.draw));
        return Ok(());
    }
    if args.fairness {
        println!("{}", fairness::render(args.draw));
        return Ok(());
    }
    let kinds = if args.others.is_empty() { or_all(&args.workloads) } else { &args.workloads };
    let known = kinds.iter().map(|&kind| Workload::of(kind, args.traces.as_deref(), args.draw));
    let others = args.others.iter().map(|path| Workload::other(path));
    let workloads = known.chain(others).collect::<Result<Vec<_>, _>>()?;
    let run_cache =
        &RunCache::in_folder(&args.keep).map_err(|error| format!("{}: {error}", args.keep.display()))?;
    let contests = Vec::from_iter(workloads.iter().flat_map(|workload| {
        args.backends.iter().map(move |&backends| Comparison {
            workload,
            hardware: Hardware::H100_8B,
            backends: backends.into(),
            seeds: &args.seeds,
            run_cache,
        })
    }));
    println!(
        "All figures are simulated, and the peers are models of their rules. Seeds: {:?}.\n",
        args.seeds
    );
    for table in or_all(&args.tables) {
        println!("{}", table.render(&contests, args.threads));
    }
    Ok(())
}

fn or_all<T: ValueEnum>(given: &[T]) -> &[T] {
    if given.is_empty() { T::value_variants() } else { given }
}
