//! What needs two records: feedback and confirmations with their request, an answer with the last
//! one to its prompt. They come in any order and their number follows the log's, so they wait on disk.

use std::io;

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::line::Feedback;
use super::names::clipped;
use super::ran::Checked;
use super::spill::{PARTS, Spill};

/// Scores of more metrics than this for one request are dropped.
const MAX_PER_REQUEST: usize = 64;

#[derive(Default)]
pub struct Join {
    requests: Spill,
    scores: Spill,
    checks: Spill,
    answers: Spill,
}

/// Whose request it was, as places in the tally's lists.
#[derive(Clone, Copy)]
pub struct Owner {
    pub unit: u32,
    pub arm: u16,
}

pub enum Joined<'a> {
    /// The latest for its request and metric.
    Score(Owner, &'a str, f64),
    DroppedScore,
    /// So many scores are for no request that was given.
    Unmatched(u64),
    /// A request whose id came before.
    Twin,
    /// With the request's id.
    Check(Owner, Checked, &'a str),
    /// Whether the answer was that of the arm's previous request with this prompt.
    Repeat(Owner, bool),
}

#[derive(Default)]
struct Afterwards {
    scores: Vec<Score>,
    check: Option<(Checked, String)>,
    dropped: u64,
}

struct Score {
    metric: String,
    time: i64,
    value: f64,
}

impl Join {
    pub fn request(&mut self, id: &str, owner: Owner) -> io::Result<()> {
        self.requests.push(xxh3_128(id.as_bytes()), &[&owner.unit.to_le_bytes(), &owner.arm.to_le_bytes()])
    }

    pub fn answer(&mut self, prompt: &str, answer: &str, Owner { unit, arm }: Owner) -> io::Result<()> {
        let answer = xxh3_64(answer.as_bytes()).to_le_bytes();
        let key = xxh3_128_with_seed(prompt.as_bytes(), arm.into());
        self.answers.push(key, &[&unit.to_le_bytes(), &arm.to_le_bytes(), &answer])
    }

    pub fn score(&mut self, Feedback { time, id, metric, value }: &Feedback) -> io::Result<()> {
        let fields: [&[u8]; _] =
            [&time.as_microsecond().to_le_bytes(), &value.to_le_bytes(), clipped(metric).as_bytes()];
        self.scores.push(id_key(id), &fields)
    }

    pub fn check(&mut self, id: &str, Checked { confirmed, mismatched }: Checked) -> io::Result<()> {
        self.checks
            .push(id_key(id), &[&confirmed.to_le_bytes(), &mismatched.to_le_bytes(), clipped(id).as_bytes()])
    }

    pub fn run(self, mut visit: impl FnMut(Joined)) -> io::Result<()> {
        for part in 0..PARTS {
            let (mut waiting, mut ids) = (self.afterwards(part)?, HashSet::default());
            self.requests.each(part, |id, mut row| {
                if !ids.insert(id) {
                    return visit(Joined::Twin);
                }
                let Some(Afterwards { scores, check, dropped }) = waiting.remove(&id) else { return };
                let owner = Owner::from_bytes(row.take(), row.take());
                scores.iter().for_each(|score| visit(Joined::Score(owner, &score.metric, score.value)));
                (0..dropped).for_each(|_| visit(Joined::DroppedScore));
                if let Some((checked, id)) = check {
                    visit(Joined::Check(owner, checked, &id));
                }
            })?;
            visit(Joined::Unmatched(
                waiting.values().map(|left| left.scores.len() as u64 + left.dropped).sum(),
            ));
            let mut last = HashMap::default();
            self.answers.each(part, |prompt, mut row| {
                let (owner, answer) = (Owner::from_bytes(row.take(), row.take()), row.take::<8>());
                if let Some(previous) = last.insert(prompt, answer) {
                    visit(Joined::Repeat(owner, previous == answer));
                }
            })?;
        }
        Ok(())
    }

    fn afterwards(&self, part: usize) -> io::Result<HashMap<u128, Afterwards>> {
        let mut waiting = HashMap::<_, Afterwards>::default();
        self.scores.each(part, |id, mut row| {
            let (time, value) = (i64::from_le_bytes(row.take()), f64::from_le_bytes(row.take()));
            let (metric, Afterwards { scores, dropped, .. }) = (row.text(), waiting.entry(id).or_default());
            match scores.iter().position(|score| score.metric == metric) {
                Some(at) if scores[at].time <= time => (scores[at].time, scores[at].value) = (time, value),
                Some(_) => {}
                None if scores.len() < MAX_PER_REQUEST => {
                    scores.push(Score { metric: metric.to_owned(), time, value });
                }
                None => *dropped += 1,
            }
        })?;
        self.checks.each(part, |id, mut row| {
            let (confirmed, mismatched) = (u64::from_le_bytes(row.take()), u64::from_le_bytes(row.take()));
            waiting.entry(id).or_default().check =
                Some((Checked { confirmed, mismatched }, row.text().into()));
        })?;
        Ok(waiting)
    }
}

impl Owner {
    fn from_bytes(unit: [u8; 4], arm: [u8; 2]) -> Self {
        Self { unit: u32::from_le_bytes(unit), arm: u16::from_le_bytes(arm) }
    }
}

/// A ULID means the same in lower case, and a client may hand it back so.
fn id_key(id: &str) -> u128 {
    xxh3_128(id.trim().to_ascii_uppercase().as_bytes())
}
