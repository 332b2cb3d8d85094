//! `tokenweir simulate`: replays traffic through the real scheduler and modelled engines, to size a fleet.

mod input;
mod output;
mod plot;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

use self::input::ReplayInput;
use super::{CommandResult, Exit, print, printable};
use crate::core::config::time;
use crate::core::routing::{BalancePolicy, QueueOrder, SchedulerOptions};
use crate::tools::simulate::hardware::Hardware;
use crate::tools::simulate::study::{MAX_BACKENDS, Objective, Sizes, Study};

const DEFAULT_SIZES: [u16; 4] = [2, 4, 8, 16];
/// How much faster or slower than it was recorded a trace may be run.
const MAX_SPEED: f64 = 1e6;

#[derive(clap::Args)]
pub struct Args {
    /// A trace in Mooncake's format, plain or gzipped, or an audit log's file or folder
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The sizes of fleet to try [default: with an objective, search for the smallest; else 2,4,8,16]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_BACKENDS)))]
    backends: Vec<u16>,
    /// How many of a fleet's backends only prefill, while the rest decode. With 0, each does both
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    #[arg(value_parser = clap::value_parser!(u16).range(..i64::from(MAX_BACKENDS)))]
    prefill: Vec<u16>,
    /// The objective for 90% of first tokens, such as 2s
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    ttft_p90: Option<Duration>,
    /// The objective for 99% of first tokens
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    ttft_p99: Option<Duration>,
    /// The policies to compare
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = one_of::<BalancePolicy>())]
    #[arg(default_values = BalancePolicy::VARIANTS)]
    policy: Vec<BalancePolicy>,
    /// The queue orders to compare
    #[arg(long, value_name = "ORDER,...", value_delimiter = ',', value_parser = one_of::<QueueOrder>())]
    #[arg(default_values_t = [SchedulerOptions::default().order])]
    queue: Vec<QueueOrder>,
    /// Run the trace this many times as fast
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = positive)]
    speed: f64,
    /// Run the trace at this many requests a second, on average
    #[arg(long, value_name = "N", conflicts_with = "speed", value_parser = positive)]
    rate: Option<f64>,
    #[command(flatten)]
    hardware_args: HardwareArgs,
    /// The tokens that each of a trace's hash_ids stands for [default: 512]
    #[arg(long, value_name = "TOKENS")]
    block_size: Option<NonZeroU32>,
    /// The pool to replay, if an audit log has several
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The random seed for breaking ties, and for the scheduler's errors in counting tokens
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also draw it, as SVG
    #[arg(long, value_name = "FILE", value_parser = svg_file)]
    plot: Option<PathBuf>,
}

#[derive(clap::Args)]
struct HardwareArgs {
    /// The model of each backend
    #[arg(long, value_name = "NAME", default_value = "8b-h100")]
    hardware: HardwarePreset,
    /// Each backend's KV cache [default: the hardware's]
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    cache_tokens: Option<u64>,
    /// The tokens a second at which a backend prefills one cold prompt of 8,192 [default: the hardware's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(10..))]
    prefill_rate: Option<u32>,
    /// A backend's time for each token of one short request, such as 15ms [default: the hardware's]
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    token_time: Option<Duration>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum HardwarePreset {
    /// An 8B model in BF16 on one H100
    #[value(name = "8b-h100")]
    Small,
    /// A 32B model in BF16 on two H100s
    #[value(name = "32b-2xh100")]
    Large,
}

/// The inputs and results of a run, which `output` prints and `plot` draws.
struct SimulationResults<'a> {
    input: &'a ReplayInput,
    study: Study<'a>,
    objective: Option<Objective>,
    /// Whether the sizes come from a search for the smallest fleet, and not from a list.
    searched: bool,
    series: Vec<PolicySeries>,
}

/// The results of one policy, queue order and number of prefill workers, for each size of fleet that was tried.
struct PolicySeries {
    options: SchedulerOptions,
    prefill_workers: u16,
    sizes: Sizes,
}

pub fn run(args: Args) -> CommandResult {
    let hardware = args.hardware_args.hardware()?;
    let input = ReplayInput::read(&args.trace, args.block_size, args.pool.as_deref())
        .map_err(|error| printable(&error.to_string()))?;
    let longest = input.trace.requests.iter().map(|request| u64::from(request.prompt_tokens)).max();
    if let Some(longest) = longest.filter(|&longest| longest > hardware.cache_tokens) {
        let cache = hardware.cache_tokens;
        return Err(format!(
            "a prompt of {longest} tokens cannot run in a cache of {cache}: raise --cache-tokens"
        )
        .into());
    }
    let study = Study {
        trace: &input.trace,
        speed: args.speed(&input)?,
        hardware,
        seed: args.seed,
        prefill_workers: 0,
    };
    let objective = Objective { p90: args.ttft_p90, p99: args.ttft_p99 };
    let objective = (objective != Objective::default()).then_some(objective);
    let search_objective = if args.backends.is_empty() { objective } else { None };
    let listed = if args.backends.is_empty() { &DEFAULT_SIZES[..] } else { &args.backends };
    if search_objective.is_none()
        && let Some(workers) = args.prefill.iter().find(|&workers| listed.iter().all(|size| size <= workers))
    {
        return Err(
            format!("--prefill {workers} leaves no decode worker: give --backends a larger number").into()
        );
    }
    let simulate = |options, prefill_workers| {
        let study = Study { prefill_workers, ..study };
        let large_enough = listed.iter().filter(|&&size| size > prefill_workers);
        let sizes = match search_objective {
            Some(objective) => study.search(options, objective),
            None => large_enough.map(|&size| (size, study.run(options, size))).collect(),
        };
        PolicySeries { options, prefill_workers, sizes }
    };
    let mut series = Vec::new();
    for &workers in BTreeSet::from_iter(&args.prefill) {
        let runs: Result<Vec<_>, _> = std::thread::scope(|scope| {
            let start = |options| scope.spawn(move || simulate(options, workers));
            Vec::from_iter(args.options().into_iter().map(start)).into_iter().map(|run| run.join()).collect()
        });
        series.extend(runs.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
    }
    let results =
        SimulationResults { input: &input, study, objective, searched: search_objective.is_some(), series };

    print(if args.json { results.json().to_string() } else { results.text() })?;
    if let Some(path) = &args.plot {
        let cannot_write = |error| format!("cannot write {}: {error}", path.display());
        std::fs::write(path, results.plot()).map_err(cannot_write)?;
    }
    let is_met_by_some_fleet = |objective: Objective| {
        results.series.iter().any(|series| objective.smallest(&series.sizes).is_some())
    };
    Ok(if objective.is_none_or(is_met_by_some_fleet) { Exit::Fine } else { Exit::Findings })
}

impl Args {
    /// Returns each combination of a policy and a queue order, without repeats.
    fn options(&self) -> Vec<SchedulerOptions> {
        let mut all = Vec::new();
        for &policy in &self.policy {
            for &order in &self.queue {
                let options = SchedulerOptions { policy, order, ..SchedulerOptions::default() };
                if !all.contains(&options) {
                    all.push(options);
                }
            }
        }
        all
    }

    fn speed(&self, input: &ReplayInput) -> Result<f64, String> {
        let speed = match (self.rate, input.trace.rate()) {
            (Some(wanted), Some(recorded)) => wanted / recorded,
            (Some(_), None) => {
                return Err("--rate cannot scale a trace whose requests all have one time".into());
            }
            (None, _) => self.speed,
        };
        if !(1.0 / MAX_SPEED..=MAX_SPEED).contains(&speed) {
            return Err(format!(
                "that is {speed:e} times the trace's own rate; keep within a factor of a million"
            ));
        }
        Ok(speed)
    }
}

impl HardwareArgs {
    fn hardware(&self) -> Result<Hardware, String> {
        let mut hardware = match self.hardware {
            HardwarePreset::Small => Hardware::H100_8B,
            HardwarePreset::Large => Hardware::H100X2_32B,
        };
        hardware.cache_tokens = self.cache_tokens.unwrap_or(hardware.cache_tokens);
        hardware.calibrated(self.prefill_rate.map(f64::from), self.token_time).ok_or_else(|| {
            "no engine has that prefill rate with that time for a token: check --prefill-rate and --token-time".into()
        })
    }
}

impl PolicySeries {
    fn name(&self) -> String {
        let name = format!("{}, {}", self.options.policy, self.options.order);
        if self.prefill_workers == 0 { name } else { format!("{name}, {} prefill", self.prefill_workers) }
    }
}

fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

/// Checks `--plot` before the run, so that a mistake neither overwrites the trace nor shows only at the end.
fn svg_file(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("svg")) {
        return Err("write a name that ends in .svg");
    }
    super::in_existing_folder(path)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_normal() && *number > 0.0)
        .ok_or("write a number over 0")
}

fn positive_time(text: &str) -> Result<Duration, String> {
    time(text, Duration::from_micros(100)).map_err(|error| error.to_string())
}
