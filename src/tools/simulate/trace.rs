//! Traffic to replay, and the Mooncake format for it: one JSON object a line, plain or gzipped.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const MOONCAKE_BLOCK_SIZE: u32 = 512;
/// A block with this many successors ends a shared prefix. The short turns of one conversation give it fewer.
const MANY_BRANCHES: usize = 16;
pub const MAX_REQUESTS: usize = 2_000_000;
/// The most blocks in all requests together, which take 800 MB.
pub const MAX_BLOCKS: usize = 100_000_000;
pub const MAX_TOKENS: u32 = 1 << 24;
const MAX_LINE: u64 = 16 << 20;
/// Milliseconds since 1970 are well below this.
const MAX_TIMESTAMP: f64 = 1e14;

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub block_size: u32,
    pub requests: Vec<Request>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The time since the first request. In a closed loop, it is the time since the session's last reply.
    pub at: Duration,
    pub session: u64,
    /// The prompt's blocks, each hashed with all before it. The last may be partial, or left out.
    pub blocks: Arc<[u64]>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub streams: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: LineError },
    #[error("it holds no requests")]
    Empty,
    #[error("it is over {MAX_REQUESTS} requests or {MAX_BLOCKS} blocks; use a part of it")]
    Large,
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("{0}")]
    Unreadable(#[from] io::Error),
    #[error("it is over {} MiB; a trace has one request on each line", MAX_LINE >> 20)]
    Long,
    #[error("it is not a JSON object: {0}")]
    Json(String),
    #[error(
        "`{0}` is missing; a trace has timestamp, input_length, output_length and hash_ids, and an audit log is not gzipped"
    )]
    Missing(&'static str),
    #[error("`{field}` has {found}, but takes {wanted}")]
    Value { field: &'static str, found: String, wanted: &'static str },
    #[error("{ids} `hash_ids` do not fit {tokens} tokens in blocks of {size}; is the block size right?")]
    Blocks { ids: usize, tokens: u32, size: u32 },
}

impl Trace {
    /// Reads `timestamp` (ms), `input_length`, `output_length` and `hash_ids` from each line.
    pub fn mooncake<'a>(mut source: impl BufRead + 'a, block_size: u32) -> Result<Self, Error> {
        let gzipped = source.fill_buf().is_ok_and(|start| start.starts_with(&[0x1f, 0x8b]));
        let source: Box<dyn Read + 'a> =
            if gzipped { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        let mut source =
            BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source));
        let mut requests = Vec::new();
        let mut blocks = 0;
        let mut text = Vec::new();
        for line in 1.. {
            let bad = |cause| Error::Line { line, cause };
            text.clear();
            match source.by_ref().take(MAX_LINE).read_until(b'\n', &mut text) {
                Ok(0) => break,
                Ok(length) if length as u64 == MAX_LINE => return Err(bad(LineError::Long)),
                Ok(_) => {}
                Err(error) => return Err(bad(error.into())),
            }
            let Some(request) = parse_line(&text, block_size).map_err(bad)? else { continue };
            blocks += request.blocks.len();
            requests.push(request);
            if requests.len() > MAX_REQUESTS || blocks > MAX_BLOCKS {
                return Err(Error::Large);
            }
        }
        let mut trace = Self::of(requests, block_size)?;
        trace.infer_sessions();
        Ok(trace)
    }

    /// Puts `requests` in order of time, from zero.
    pub fn of(mut requests: Vec<Request>, block_size: u32) -> Result<Self, Error> {
        requests.sort_by_key(|request| request.at);
        let start = requests.first().ok_or(Error::Empty)?.at;
        for request in &mut requests {
            request.at -= start;
        }
        Ok(Self { block_size, requests })
    }

    /// Undoes a coarse clock, as Mooncake's of 3 s: requests that share a timestamp arrive at random
    /// before the next, in their order. No gap counts as longer than the median one.
    pub fn spread(&mut self) {
        let stamps = Vec::from_iter(self.requests.chunk_by(|a, b| a.at == b.at).map(|clump| clump[0].at));
        let gaps = Vec::from_iter(stamps.windows(2).map(|pair| pair[1] - pair[0]));
        let mut sorted = gaps.clone();
        sorted.sort();
        let Some(&tick) = sorted.get(sorted.len() / 2) else { return };
        for (nth, clump) in self.requests.chunk_by_mut(|a, b| a.at == b.at).enumerate() {
            if clump.len() > 1 {
                let gap = gaps.get(nth).map_or(tick, |gap| tick.min(*gap));
                let delay = |request| gap.mul_f64(fraction(link(nth as u64, request)));
                let mut delays = Vec::from_iter((0..clump.len() as u64).map(delay));
                delays.sort();
                for (request, delay) in clump.iter_mut().zip(delays) {
                    request.at += delay;
                }
            }
        }
    }

    /// Returns the time from the first request to the last.
    pub fn span(&self) -> Duration {
        self.requests.last().map_or(Duration::ZERO, |request| request.at)
    }

    /// Returns the requests a second, or `None` if they all come at once.
    pub fn rate(&self) -> Option<f64> {
        Some(self.requests.len() as f64 / self.span().as_secs_f64()).filter(|rate| rate.is_finite())
    }

    /// Gives each request a session, which the format lacks: the first block beyond what many requests share.
    fn infer_sessions(&mut self) {
        // A hash stands for all the blocks before it too.
        let pairs = self.requests.iter().flat_map(|request| request.blocks.windows(2));
        let mut branches = HashMap::<u64, usize>::default();
        for (_, parent) in HashMap::<u64, u64>::from_iter(pairs.map(|pair| (pair[1], pair[0]))) {
            *branches.entry(parent).or_default() += 1;
        }
        let is_fork = |block: &u64| branches.get(block).is_some_and(|&count| count >= MANY_BRANCHES);
        for (nth, request) in self.requests.iter_mut().enumerate() {
            let shared = request.blocks.iter().rposition(is_fork).map_or(0, |at| at + 1);
            request.session = request.blocks.get(shared).copied().unwrap_or(nth as u64);
        }
    }
}

/// Returns the hash of the block `id` after the block `parent`.
pub fn link(parent: u64, id: u64) -> u64 {
    xxh3_64_with_seed(&id.to_le_bytes(), parent)
}

/// Returns a hash as a number in `0..1`.
pub fn fraction(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1u64 << 53) as f64
}

/// Parses one line of a trace. A blank line holds no request.
fn parse_line(line: &[u8], size: u32) -> Result<Option<Request>, LineError> {
    let line = line.trim_ascii_end();
    if line.is_empty() {
        return Ok(None);
    }
    let not_json = |error: serde_json::Error| {
        LineError::Json(abbreviate(error).replace(" at line 1 column", " at column"))
    };
    let object: Map<String, Value> = serde_json::from_slice(line).map_err(not_json)?;
    let member = |field| object.get(field).ok_or(LineError::Missing(field));
    let wrong = |field, found: &Value, wanted| LineError::Value { field, found: abbreviate(found), wanted };
    let tokens = |field| {
        let found = member(field)?;
        let count = found.as_f64().filter(|n| n.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(n));
        count
            .map(|count| count as u32)
            .ok_or_else(|| wrong(field, found, "a count of tokens, up to 16,777,216"))
    };

    let stamp = member("timestamp")?;
    let millis = stamp.as_f64().filter(|millis| (0.0..MAX_TIMESTAMP).contains(millis));
    let millis = millis.ok_or_else(|| wrong("timestamp", stamp, "milliseconds, from 0 to 1e14"))?;
    let prompt_tokens = tokens("input_length")?;
    let output_tokens = tokens("output_length")?;
    let ids = member("hash_ids")?;
    let ids = ids.as_array().ok_or_else(|| wrong("hash_ids", ids, "a list of whole numbers"))?;
    if !(prompt_tokens / size..=prompt_tokens.div_ceil(size)).contains(&(ids.len() as u32)) {
        return Err(LineError::Blocks { ids: ids.len(), tokens: prompt_tokens, size });
    }
    // Some traces name a block by its own content alone, and a cache knows it only in its place.
    let mut hash = 0;
    let blocks = ids.iter().map(|id| {
        let number = id.as_u64().or(id.as_i64().map(i64::cast_unsigned));
        hash = link(hash, number.ok_or_else(|| wrong("hash_ids", id, "whole numbers"))?);
        Ok(hash)
    });
    Ok(Some(Request {
        at: Duration::from_micros((millis * 1e3).round() as u64),
        session: 0,
        blocks: blocks.collect::<Result<_, LineError>>()?,
        prompt_tokens: prompt_tokens.max(1),
        output_tokens: output_tokens.max(1),
        streams: true,
    }))
}

fn abbreviate(text: impl ToString) -> String {
    let text = text.to_string();
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
