//! Reads the traffic: a trace, or the requests of an audit log.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use memchr::memmem;
use serde::Serialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::core::engine::Outcome;
use crate::core::record::view::RequestView;
use crate::proxy::audit::{SkippedLines, UnreadableLine, for_each_line};
use crate::tools::simulate::logged::{Logged, reconstruct};
use crate::tools::simulate::trace::{self, MAX_REQUESTS, MAX_TOKENS, MOONCAKE_BLOCK_SIZE, Trace};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
const MAX_POOLS_NAMED: usize = 20;

pub struct ReplayInput {
    pub trace: Trace,
    pub log: Option<LogCoverage>,
}

/// What a replay of an audit log rests on.
#[derive(Default, Serialize)]
pub struct LogCoverage {
    /// The number of requests without the token counts of a generation, such as refused and abandoned ones.
    pub left_out: u64,
    /// The number of those that a larger fleet might have served.
    pub turned_away: u64,
    /// The number of requests for which the engine gave no cached tokens, so that the gateway's prediction stands in.
    pub predicted: u64,
    /// The ratio of cached tokens to prompt tokens, as logged.
    pub hit_ratio: f64,
}

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}: {source}", path.display())]
    Unusable { path: PathBuf, source: TrafficError },
}

/// Why a file that can be read cannot be replayed.
#[derive(Debug, thiserror::Error)]
pub enum TrafficError {
    #[error("it is an audit log, and --block-size is for a trace")]
    BlockSizeForLog,
    #[error("give an audit log as a file or a folder")]
    LogFromPipe,
    #[error("it is no audit log, so it has no --pool")]
    PoolForTrace,
    #[error("choose one of its pools with --pool: {}", .0.join(", "))]
    PoolNeeded(Vec<String>),
    #[error("it holds no request with token counts, and {0} without")]
    NoRequests(u64),
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error(transparent)]
    Log(#[from] io::Error),
}

impl ReplayInput {
    pub fn read(path: &Path, block_size: Option<NonZeroU32>, pool: Option<&str>) -> Result<Self, InputError> {
        let unreadable = |source| InputError::Unreadable { path: path.to_owned(), source };
        let source: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ => Box::new(File::open(path).map_err(unreadable)?),
        };
        let mut source = BufReader::new(source);
        let is_log = path.is_dir() || begins_a_log(source.fill_buf().map_err(unreadable)?);
        let read = if !is_log {
            match pool {
                Some(_) => Err(TrafficError::PoolForTrace),
                None => Self::from_trace(source, block_size.map_or(MOONCAKE_BLOCK_SIZE, NonZeroU32::get)),
            }
        } else if block_size.is_some() {
            Err(TrafficError::BlockSizeForLog)
        } else if !path.is_dir() && !path.is_file() {
            Err(TrafficError::LogFromPipe)
        } else {
            Self::from_log(path, pool)
        };
        read.map_err(|source| InputError::Unusable { path: path.to_owned(), source })
    }

    fn from_trace(source: impl BufRead, block_size: u32) -> Result<Self, TrafficError> {
        let mut trace = Trace::mooncake(source, block_size)?;
        trace.spread();
        Ok(Self { trace, log: None })
    }

    fn from_log(path: &Path, wanted_pool: Option<&str>) -> Result<Self, TrafficError> {
        let mut requests = Vec::new();
        let mut log = LogCoverage::default();
        let mut pools = BTreeSet::new();
        let mut skipped = SkippedLines::default();
        let read = for_each_line(&[path.to_owned()], |location, raw_line| {
            match skipped.complete(location, raw_line).map(parse_timed) {
                Some(Ok(Some((request, time)))) => {
                    let pool = request.pool.as_deref().unwrap_or_default();
                    if !pool.is_empty() && pools.len() < MAX_POOLS_NAMED {
                        pools.insert(pool.to_owned());
                    }
                    if wanted_pool.is_none_or(|wanted| wanted == pool) {
                        requests.extend(replayable(&request, time, &mut log));
                    }
                }
                Some(Err(why)) => skipped.warn(location, why),
                _ => {}
            }
            if requests.len() > MAX_REQUESTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        read?;

        let needs_a_pool = match wanted_pool {
            Some(wanted) => requests.is_empty() && !pools.contains(wanted),
            None => pools.len() > 1,
        };
        if needs_a_pool {
            return Err(TrafficError::PoolNeeded(Vec::from_iter(pools)));
        }
        if requests.len() > MAX_REQUESTS {
            return Err(trace::Error::Large.into());
        }
        if requests.is_empty() {
            return Err(TrafficError::NoRequests(log.left_out));
        }
        let sum =
            |tokens: fn(&Logged) -> u32| requests.iter().map(|logged| f64::from(tokens(logged))).sum::<f64>();
        log.hit_ratio = sum(|logged| logged.cached_tokens) / sum(|logged| logged.prompt_tokens);
        Ok(Self { trace: reconstruct(requests)?, log: Some(log) })
    }
}

/// Returns a request and the time of its arrival, or `None` for a line of another type.
fn parse_timed(line: &[u8]) -> Result<Option<(RequestView<'_>, Timestamp)>, UnreadableLine> {
    let Some(request) = RequestView::parse(str::from_utf8(line)?).map_err(UnreadableLine::Foreign)? else {
        return Ok(None);
    };
    // A mirror's copies are no demand on the fleet, since they are dropped under load.
    if request.mirror.is_some() {
        return Ok(None);
    }
    let time = request.time.parse().map_err(UnreadableLine::Time)?;
    Ok(Some((request, time)))
}

/// Returns what a replay needs of a request, and counts in `log` what the request lacks.
fn replayable(request: &RequestView, time: Timestamp, log: &mut LogCoverage) -> Option<Logged> {
    let usage = request.usage.reported();
    let tokens =
        |count: Option<u64>| u32::try_from(count?).ok().filter(|count| (1..=MAX_TOKENS).contains(count));
    let (Some(prompt_tokens), Some(output_tokens), Ok(at)) = (
        tokens(usage.prompt_tokens),
        tokens(usage.completion_tokens),
        Duration::try_from(time.as_duration()),
    ) else {
        log.left_out += 1;
        if let Some(Outcome::Shed | Outcome::Unavailable | Outcome::ClientClosed | Outcome::Timeout) =
            request.outcome.known()
        {
            log.turned_away += 1;
        }
        return None;
    };
    log.predicted += u64::from(usage.cached_tokens.is_none());
    let cached =
        usage.cached_tokens.or(request.route.as_ref().and_then(|route| route.predicted_cached_tokens));
    let model = xxh3_64(request.served_model.as_deref().unwrap_or_default().as_bytes());
    Some(Logged {
        at,
        cache: xxh3_64_with_seed(request.backend.as_deref().unwrap_or_default().as_bytes(), model),
        digest: request.prompt_digest.as_ref().map(|digest| xxh3_64_with_seed(digest.as_bytes(), model)),
        prompt_tokens,
        cached_tokens: cached.unwrap_or(0).min(prompt_tokens.into()) as u32,
        output_tokens,
        streams: request.stream,
    })
}

fn begins_a_log(start: &[u8]) -> bool {
    let has = |key: &[u8]| memmem::find(start, key).is_some();
    start.starts_with(&ZSTD_MAGIC) || has(b"\"instance\"") && has(b"\"seq\"") && !has(b"\"hash_ids\"")
}
