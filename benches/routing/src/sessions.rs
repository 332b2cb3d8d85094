//! Agents' sessions, replayed in a closed loop: each turn waits for the reply before it.

use std::io::BufRead;
use std::iter::Cycle;
use std::time::Duration;
use std::vec::IntoIter;

use serde::Deserialize;

use tokenweir::unstable::simulate::driver::Traffic;
use tokenweir::unstable::simulate::trace::{Request, Trace, link};

/// The name of the recordings in the folder of the traces.
pub const FILE: &str = "claude_code_sessions.jsonl.gz";
const BLOCK_SIZE: u32 = 256;
/// The recordings have blocks of 64 tokens.
const RECORDED_PER_BLOCK: usize = 4;
/// Ids are local to a session. We take it that the first 8k tokens of all sessions are the same.
const SHARED_BLOCKS: usize = 32;
const MAX_PROMPT: u32 = 131_072;
const MAX_OUTPUT: u32 = 8000;
const MAX_TURNS: usize = 150;
const MIN_TURNS: usize = 3;
const MAX_PAUSE: Duration = Duration::from_secs(120);
const TURNAROUND: Duration = Duration::from_millis(50);
const BETWEEN_SESSIONS: Duration = Duration::from_secs(1);

/// Clients that each play one session after another.
pub struct ClosedLoop<'t> {
    /// The turns of each session. A request's `session` is its position here.
    sessions: Vec<&'t [Request]>,
    clients: usize,
    /// The requests that are still to be sent.
    left: usize,
    /// The sessions' places, in the order in which they are played. Neighbours in the file are alike.
    order: Cycle<IntoIter<usize>>,
    random: fastrand::Rng,
}

#[derive(Deserialize)]
struct Session {
    requests: Vec<Turn>,
}

#[derive(Deserialize)]
struct Turn {
    #[serde(rename = "in")]
    prompt_tokens: u32,
    #[serde(rename = "out")]
    output_tokens: u32,
    think_time: Option<f64>,
    /// The first id and the length of each run of consecutive ids.
    hash_runs: Vec<(u64, u64)>,
}

/// Reads one session from each line, as recorded by kv-cache-tester with runs in place of lists of ids.
pub fn read(source: impl BufRead) -> Result<Trace, String> {
    let mut requests = Vec::new();
    let mut sessions = 0;
    for (line, text) in (1..).zip(source.lines()) {
        let parsed = text.and_then(|text| Ok(serde_json::from_str::<Session>(&text)?));
        let turns = parsed.map_err(|error| format!("line {line}: {error}"))?.requests;
        let turns = turns.iter().take(MAX_TURNS).take_while(|turn| turn.prompt_tokens <= MAX_PROMPT);
        let turns = Vec::from_iter(turns.map(|turn| turn.request(sessions)));
        if turns.len() >= MIN_TURNS {
            requests.extend(turns);
            sessions += 1;
        }
    }
    if requests.is_empty() {
        return Err(format!("it holds no session of {MIN_TURNS} turns"));
    }
    Ok(Trace { block_size: BLOCK_SIZE, requests })
}

impl Turn {
    fn request(&self, session: u64) -> Request {
        let ids = self.hash_runs.iter().flat_map(|&(first, count)| first..first.saturating_add(count));
        let ids = ids.skip(RECORDED_PER_BLOCK - 1).step_by(RECORDED_PER_BLOCK);
        let mut hash = 0;
        let mut shared = true;
        let blocks = ids.take((self.prompt_tokens / BLOCK_SIZE) as usize).enumerate().map(|(nth, id)| {
            // A session numbers its first prompt's blocks from 1.
            shared &= nth < SHARED_BLOCKS && id == ((nth + 1) * RECORDED_PER_BLOCK) as u64;
            hash = link(hash, if shared { id } else { link(session, id) });
            hash
        });
        let pause = self.think_time.unwrap_or(0.0).clamp(0.0, MAX_PAUSE.as_secs_f64());
        Request {
            at: Duration::from_secs_f64(pause),
            session,
            blocks: blocks.collect(),
            prompt_tokens: self.prompt_tokens.max(1),
            output_tokens: self.output_tokens.clamp(1, MAX_OUTPUT),
            streams: true,
        }
    }
}

impl<'t> ClosedLoop<'t> {
    pub fn new(trace: &'t Trace, clients: usize, requests: usize, seed: u64) -> Self {
        let sessions = Vec::from_iter(trace.requests.chunk_by(|a, b| a.session == b.session));
        let mut random = fastrand::Rng::with_seed(seed);
        let mut order = Vec::from_iter(0..sessions.len());
        random.shuffle(&mut order);
        let order = order.into_iter().cycle();
        Self { sessions, clients, left: requests.saturating_sub(clients), order, random }
    }

    fn open(&mut self) -> &'t Request {
        &self.sessions[self.order.next().unwrap_or(0)][0]
    }
}

impl<'t> Traffic<'t> for ClosedLoop<'t> {
    fn start(&mut self) -> Vec<(Duration, &'t Request)> {
        (0..self.clients).map(|_| (MAX_PAUSE.mul_f64(self.random.f64()), self.open())).collect()
    }

    fn follow(&mut self, now: Duration, ended: &'t Request) -> Option<(Duration, &'t Request)> {
        self.left = self.left.checked_sub(1)?;
        let turns = self.sessions[ended.session as usize];
        Some(match turns.iter().skip_while(|turn| !std::ptr::eq(*turn, ended)).nth(1) {
            Some(turn) => (now + TURNAROUND + turn.at, turn),
            None => (now + BETWEEN_SESSIONS, self.open()),
        })
    }
}
