//! The six workloads, with their objectives and what we aim for on each.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use routing_bench::sessions;

use crate::generate::TraceGenerator;
use tokenweir::unstable::simulate::trace::{MOONCAKE_BLOCK_SIZE, Trace, link};

const CONVERSATION: &str = "mooncake_conversation.jsonl.gz";
const SYNTHETIC: &str = "mooncake_synthetic.jsonl.gz";
const LONG_PROMPTS: Objective = Objective { p90: 5.0, p99: 20.0 };
const SHORT_PROMPTS: Objective = Objective { p90: 1.0, p99: 4.0 };

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum WorkloadKind {
    /// Mooncake's conversation trace
    Conv,
    /// That, with generated tool calls behind two hot prefixes
    Tool,
    /// Mooncake's synthetic trace
    Synth,
    /// Claude Code sessions, in a closed loop
    Code,
    /// Generated chat behind one long system prompt
    Hot,
    /// Generated, with nothing shared and long replies
    Nosh,
}

pub struct Workload {
    pub name: String,
    pub trace: Trace,
    /// A hash of the whole trace.
    pub digest: u64,
    /// Whether the workload is a closed loop. Its load is then sessions for each backend, and not requests a second.
    pub is_closed: bool,
    pub objective: Objective,
    /// Where the search for a knee starts.
    pub usual_load: f64,
}

/// The most seconds to the first token.
#[derive(Clone, Copy)]
pub struct Objective {
    pub p90: f64,
    pub p99: f64,
}

impl Workload {
    /// Loads or generates one of the six workloads. `draw` seeds whatever is generated.
    pub fn of(kind: WorkloadKind, folder: Option<&Path>, draw: u64) -> Result<Self, String> {
        let file =
            |name| folder.map(|folder| folder.join(name)).ok_or(format!("{kind} needs the folder of {name}"));
        let mut generator = TraceGenerator::new(link(draw, kind as u64));
        let trace = match kind {
            WorkloadKind::Conv => mooncake(&file(CONVERSATION)?)?,
            WorkloadKind::Tool => generator.with_tools(mooncake(&file(CONVERSATION)?)?),
            WorkloadKind::Synth => mooncake(&file(SYNTHETIC)?)?,
            WorkloadKind::Code => read(&file(sessions::FILE)?, |file| {
                sessions::read(BufReader::new(MultiGzDecoder::new(file)))
            })?,
            WorkloadKind::Hot => generator.chat(5000),
            WorkloadKind::Nosh => generator.unshared(16_000),
        };
        Ok(Self::like(kind, trace))
    }

    /// Loads any trace in Mooncake's format. It is judged as the conversation trace is.
    pub fn other(path: &Path) -> Result<Self, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().replace('|', "\\|");
        Ok(Self { name, ..Self::like(WorkloadKind::Conv, mooncake(path)?) })
    }

    /// Returns a workload of `trace`, with the objective of `kind`.
    pub fn like(kind: WorkloadKind, trace: Trace) -> Self {
        let (objective, usual_load) = match kind {
            WorkloadKind::Conv => (LONG_PROMPTS, 1.4),
            WorkloadKind::Tool => (LONG_PROMPTS, 2.7),
            WorkloadKind::Synth => (LONG_PROMPTS, 1.3),
            WorkloadKind::Code => (LONG_PROMPTS, 4.5),
            WorkloadKind::Hot => (SHORT_PROMPTS, 4.0),
            WorkloadKind::Nosh => (SHORT_PROMPTS, 12.0),
        };
        let facts = trace.requests.iter().flat_map(|request| {
            let last = request.blocks.last().copied().unwrap_or(0);
            [request.at.as_nanos() as u64, request.prompt_tokens.into(), request.output_tokens.into(), last]
        });
        let digest = facts.fold(trace.block_size.into(), link);
        Self {
            name: kind.to_string(),
            trace,
            digest,
            is_closed: kind == WorkloadKind::Code,
            objective,
            usual_load,
        }
    }
}

fn mooncake(path: &Path) -> Result<Trace, String> {
    let parse =
        |file| Trace::mooncake(BufReader::new(file), MOONCAKE_BLOCK_SIZE).map_err(|error| error.to_string());
    let mut trace = read(path, parse)?;
    trace.spread();
    if trace.span().is_zero() {
        return Err(format!("{}: its requests all have one timestamp, so it has no rate", path.display()));
    }
    Ok(trace)
}

fn read(path: &Path, parse: impl FnOnce(File) -> Result<Trace, String>) -> Result<Trace, String> {
    let trace = File::open(path).map_err(|error| error.to_string()).and_then(parse);
    trace.map_err(|why| format!("{}: {why}", path.display()))
}
