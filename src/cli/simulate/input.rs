//! Reads the traffic: a trace, or the requests of an audit log.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use memchr::memmem;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::proxy::audit::{Skipped, each_piece, foreign};
use crate::tools::simulate::logged::{Logged, reconstruct};
use crate::tools::simulate::trace::{self, MAX_REQUESTS, MAX_TOKENS, MOONCAKE_BLOCK_SIZE, Trace};

const ZSTD: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
const MAX_POOLS_NAMED: usize = 20;

pub struct Input {
    pub trace: Trace,
    pub log: Option<Basis>,
}

/// What a replay of an audit log rests on.
#[derive(Default, Serialize)]
pub struct Basis {
    /// Requests without the token counts of a generation, such as refused and abandoned ones.
    pub left_out: u64,
    /// Those of them that a larger fleet might have served.
    pub turned_away: u64,
    /// Requests for which the engine gave no cached tokens, so that the gateway's prediction stands in.
    pub predicted: u64,
    /// Cached over prompt tokens, as logged.
    pub hit_ratio: f64,
}

#[derive(Deserialize)]
struct Kind {
    v: u32,
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct Record {
    time: Timestamp,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    pool: String,
    #[serde(default)]
    backend: String,
    #[serde(default)]
    served_model: String,
    #[serde(default)]
    outcome: String,
    prompt_digest: Option<String>,
    #[serde(default)]
    usage: Usage,
    route: Option<Route>,
}

#[derive(Default, Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    completion_tokens: Option<u64>,
}

#[derive(Deserialize)]
struct Route {
    predicted_cached_tokens: Option<u64>,
}

impl Input {
    pub fn read(path: &Path, block_size: Option<NonZeroU32>, pool: Option<&str>) -> Result<Self, String> {
        let unreadable = |error: io::Error| format!("cannot read {}: {error}", path.display());
        let source: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ => Box::new(File::open(path).map_err(unreadable)?),
        };
        let mut source = BufReader::new(source);
        let is_log = path.is_dir() || begins_a_log(source.fill_buf().map_err(unreadable)?);
        let read = match (is_log, block_size, pool) {
            (true, Some(_), _) => Err("it is an audit log, and --block-size is for a trace".into()),
            (true, ..) if !path.is_dir() && !path.is_file() => {
                Err("give an audit log as a file or a folder".into())
            }
            (true, ..) => Self::of_log(path, pool),
            (false, _, Some(_)) => Err("it is no audit log, so it has no --pool".into()),
            (false, size, None) => Self::of_trace(source, size.map_or(MOONCAKE_BLOCK_SIZE, NonZeroU32::get)),
        };
        read.map_err(|why| format!("{}: {why}", path.display()))
    }

    fn of_trace(source: impl BufRead, block_size: u32) -> Result<Self, String> {
        let mut trace = Trace::mooncake(source, block_size).map_err(|error| error.to_string())?;
        trace.spread();
        Ok(Self { trace, log: None })
    }

    fn of_log(path: &Path, wanted: Option<&str>) -> Result<Self, String> {
        let (mut requests, mut log, mut pools) = (Vec::new(), Basis::default(), BTreeSet::new());
        let mut skipped = Skipped::default();
        let read = each_piece(&[path.to_owned()], |place, piece| {
            match skipped.line(place, piece).map(Record::of) {
                Some(Ok(Some(record))) => {
                    if !record.pool.is_empty() && pools.len() < MAX_POOLS_NAMED {
                        pools.insert(record.pool.clone());
                    }
                    if wanted.is_none_or(|wanted| wanted == record.pool) {
                        requests.extend(record.logged(&mut log));
                    }
                }
                Some(Err(why)) => skipped.warn(place, why),
                _ => {}
            }
            if requests.len() > MAX_REQUESTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        read.map_err(|error| error.to_string())?;

        if wanted.map_or(pools.len() > 1, |wanted| requests.is_empty() && !pools.contains(wanted)) {
            return Err(format!("choose one of its pools with --pool: {}", Vec::from_iter(pools).join(", ")));
        }
        if requests.len() > MAX_REQUESTS {
            return Err(trace::Error::Large.to_string());
        }
        if requests.is_empty() {
            return Err(format!("it holds no request with token counts, and {} without", log.left_out));
        }
        let sum =
            |tokens: fn(&Logged) -> u32| requests.iter().map(|logged| f64::from(tokens(logged))).sum::<f64>();
        log.hit_ratio = sum(|logged| logged.cached_tokens) / sum(|logged| logged.prompt_tokens);
        Ok(Self { trace: reconstruct(requests).map_err(|error| error.to_string())?, log: Some(log) })
    }
}

impl Record {
    /// None for a line of another type.
    fn of(line: &[u8]) -> serde_json::Result<Option<Self>> {
        let Kind { v, kind } = serde_json::from_slice(line)?;
        if let Some(why) = foreign(v, &kind) {
            return Err(serde::de::Error::custom(why));
        }
        (kind == "request").then(|| serde_json::from_slice(line)).transpose()
    }

    /// Counts in `log` what it lacks.
    fn logged(self, log: &mut Basis) -> Option<Logged> {
        let tokens =
            |count: Option<u64>| u32::try_from(count?).ok().filter(|count| (1..=MAX_TOKENS).contains(count));
        let (Some(prompt_tokens), Some(output_tokens), Ok(at)) = (
            tokens(self.usage.prompt_tokens),
            tokens(self.usage.completion_tokens),
            Duration::try_from(self.time.as_duration()),
        ) else {
            log.left_out += 1;
            log.turned_away +=
                u64::from(matches!(&*self.outcome, "shed" | "unavailable" | "client_closed" | "timeout"));
            return None;
        };
        log.predicted += u64::from(self.usage.cached_tokens.is_none());
        let cached = self.usage.cached_tokens.or(self.route.and_then(|route| route.predicted_cached_tokens));
        let model = xxh3_64(self.served_model.as_bytes());
        Some(Logged {
            at,
            cache: xxh3_64_with_seed(self.backend.as_bytes(), model),
            digest: self.prompt_digest.map(|digest| xxh3_64_with_seed(digest.as_bytes(), model)),
            prompt_tokens,
            cached_tokens: cached.unwrap_or(0).min(prompt_tokens.into()) as u32,
            output_tokens,
            streams: self.stream,
        })
    }
}

fn begins_a_log(start: &[u8]) -> bool {
    let has = |key: &[u8]| memmem::find(start, key).is_some();
    start.starts_with(&ZSTD) || has(b"\"instance\"") && has(b"\"seq\"") && !has(b"\"hash_ids\"")
}
