//! The mock engine's options, which are also the flags of `tokenweir mock-engine`.

use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::value_parser;
use serde_json::{Map, Value, json};

use super::MockFaults;
use crate::tools::simulate::hardware::Hardware;
use crate::tools::simulate::trace::MAX_TOKENS;

const MODEL: &str = "mock";
const CONTEXT_LENGTH: usize = 32_768;
const CACHE_TOKENS: usize = 262_144;
const DEFAULT_NAMES: [&str; 8] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
];

#[derive(Clone, Debug, clap::Args)]
pub struct MockOptions {
    /// The engine to imitate
    #[arg(long, value_enum, default_value_t)]
    pub engine: MockKind,
    /// A model name to serve (repeatable)
    #[arg(long = "model", value_name = "NAME", default_value = MODEL)]
    pub models: Vec<String>,
    /// A value of the model's generation config (repeatable) [default: temperature=0.6 top_p=0.95 top_k=20]
    #[arg(long = "default", value_name = "NAME=VALUE", value_parser = parse_default)]
    pub defaults: Vec<(String, f64)>,
    /// The model's generation_config.json; --default overrides its values
    #[arg(long, value_name = "FILE")]
    pub generation_config: Option<PathBuf>,
    /// The most tokens that a prompt and its output may have together
    #[arg(long, value_name = "TOKENS", default_value_t = CONTEXT_LENGTH)]
    pub context_length: usize,
    /// The size of a cache block [default: 16 for vllm, 1 for sglang]
    #[arg(long, value_name = "TOKENS")]
    pub block_size: Option<NonZeroUsize>,
    /// The size of the prefix cache; 0 turns it off
    #[arg(long, value_name = "TOKENS", default_value_t = CACHE_TOKENS)]
    pub cache_tokens: usize,
    /// Data-parallel ranks, each with a cache of that size
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    pub ranks: u16,
    /// Uncached tokens that a rank prefills in a second, one request at a time [default: no delay]
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..))]
    pub prefill_rate: Option<u32>,
    /// Queue, batch and take the time of an 8B model on one H100, on a clock that is this many times as fast
    #[arg(long, value_name = "TIMES", value_parser = parse_speed, conflicts_with_all = ["prefill_rate", "token_ms"])]
    pub speed: Option<f64>,
    /// The most sequences that a rank runs at once; the others wait [default: 512]
    #[arg(long, value_name = "N", requires = "speed")]
    pub max_num_seqs: Option<NonZeroUsize>,
    /// The pause before each output token
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub token_ms: u64,
    /// Act as a server without --enable-prompt-tokens-details or --enable-cache-report
    #[arg(long)]
    pub no_cache_report: bool,
    /// Answer 403 on the render routes, as vLLM does without --enable-scale-out
    #[arg(long)]
    pub no_render: bool,
    /// Be one side of a disaggregated pair, by the engine's own protocol
    #[arg(long)]
    pub role: Option<MockRole>,
    /// Append a JSON line for each generation: the request, its headers and what the sampler ran
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// As vLLM: what ends the system_fingerprint, in place of a hash of the configuration
    #[arg(long, value_name = "TEXT", default_value = MODEL)]
    pub config_hash: String,
    #[command(flatten)]
    pub faults: MockFaults,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum MockKind {
    #[default]
    Vllm,
    Sglang,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum MockRole {
    Prefill,
    Decode,
}

impl Default for MockOptions {
    fn default() -> Self {
        Self {
            engine: MockKind::default(),
            models: vec![MODEL.into()],
            defaults: Vec::new(),
            generation_config: None,
            context_length: CONTEXT_LENGTH,
            block_size: None,
            cache_tokens: CACHE_TOKENS,
            ranks: 1,
            prefill_rate: None,
            speed: None,
            max_num_seqs: None,
            token_ms: 0,
            no_cache_report: false,
            no_render: false,
            role: None,
            log: None,
            config_hash: MODEL.into(),
            faults: MockFaults::default(),
        }
    }
}

impl MockOptions {
    pub(super) fn first_model(&self) -> &str {
        self.models.first().map_or(MODEL, String::as_str)
    }

    pub(super) fn block_size(&self) -> usize {
        self.block_size.map_or(self.engine.pick(16, 1), NonZeroUsize::get)
    }

    pub(super) fn max_num_seqs(&self) -> usize {
        self.max_num_seqs.map_or(Hardware::H100_8B.batch, NonZeroUsize::get)
    }

    pub(super) fn cache_blocks(&self) -> usize {
        self.cache_tokens / self.block_size()
    }

    /// Returns the size of a rank's cache in tokens, rounded down to whole blocks.
    pub(super) fn capacity(&self) -> usize {
        self.cache_blocks() * self.block_size()
    }

    pub(super) fn check(&self) -> io::Result<()> {
        let problem = match self.speed {
            Some(_) if self.cache_blocks() == 0 => {
                "--speed needs --cache-tokens of at least one block: requests run in that memory".into()
            }
            Some(_) if self.context_length.max(self.block_size()) > MAX_TOKENS as usize => {
                format!("--speed needs a --context-length and a --block-size of at most {MAX_TOKENS}")
            }
            _ => return Ok(()),
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }

    pub(super) fn model_defaults(&self) -> io::Result<Value> {
        let read = |path| Ok(serde_json::from_str(&encoding_rs::UTF_8.decode(&fs::read(path)?).0)?);
        let mut defaults: Map<String, Value> = match &self.generation_config {
            Some(path) => read(path).map_err(|error| cannot_use(path, error))?,
            None if self.defaults.is_empty() => {
                return Ok(json!({"temperature": 0.6, "top_p": 0.95, "top_k": 20}));
            }
            None => Map::new(),
        };
        defaults.extend(self.defaults.iter().map(|(name, value)| (name.clone(), json!(value))));
        Ok(defaults.into())
    }

    pub(super) fn open_log(&self) -> io::Result<Option<File>> {
        let Some(path) = &self.log else { return Ok(None) };
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .map(Some)
            .map_err(|error| cannot_use(path, error))
    }
}

impl MockKind {
    pub(super) fn version(self) -> &'static str {
        self.pick("0.35.0", "1.0.1")
    }

    /// Returns the first value for vLLM and the second for SGLang.
    pub(super) fn pick<T>(self, vllm: T, sglang: T) -> T {
        match self {
            Self::Vllm => vllm,
            Self::Sglang => sglang,
        }
    }
}

fn parse_default(text: &str) -> Result<(String, f64), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as temperature=0.6")?;
    if !DEFAULT_NAMES.contains(&name) {
        return Err(format!("`{name}` is not one of {}", DEFAULT_NAMES.join(", ")));
    }
    let number = value.parse().ok().filter(|number: &f64| number.is_finite());
    Ok((name.into(), number.ok_or_else(|| format!("`{value}` is not a number"))?))
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|speed| (0.01..=1000.0).contains(speed))
        .ok_or("write a number from 0.01 to 1000")
}

fn cannot_use(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
}
