//! Matches lines that belong together: feedback and confirmations with their request, and an answer with the last
//! one to its prompt. They come in any order and their number follows the log's, so they wait on disk.

use std::io;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::aliases::{AliasTable, KeyHash};
use super::names::clipped;
use super::observed::ConfirmedSettings;
use super::spill::{PARTITIONS, SpillFile};
use crate::core::record::normal_id;
use crate::core::record::view::{FeedbackView, RequestView};

/// Scores of more metrics than this for one request are dropped.
const MAX_PER_REQUEST: usize = 64;

/// A partitioned hash join, which holds one partition in memory at a time.
#[derive(Default)]
pub struct DiskJoin {
    requests: SpillFile,
    aliases: AliasTable,
    scores: SpillFile,
    confirmations: SpillFile,
    answers: SpillFile,
}

/// The unit and the arm of a request, as indexes into the aggregator's lists.
#[derive(Clone, Copy)]
pub struct UnitArm {
    pub unit: u32,
    pub arm: u16,
}

pub enum JoinResult<'a> {
    /// The latest score for its request and metric.
    Score(UnitArm, &'a str, f64),
    /// A score beyond [`MAX_PER_REQUEST`].
    DroppedScore,
    /// This many scores are for no request that was added.
    Unmatched(u64),
    /// This many scores are from a key that may not score their request.
    ForeignScores(u64),
    /// A request whose id came before.
    DuplicateRequest,
    /// A confirmation, with its request's id.
    Confirmation(UnitArm, ConfirmedSettings, &'a str),
    /// Whether the answer was that of the arm's previous request with this prompt.
    RepeatedPrompt(UnitArm, bool),
}

/// What later lines say about one request.
#[derive(Default)]
struct FollowUps {
    scores: Vec<Score>,
    confirmation: Option<(ConfirmedSettings, String)>,
    dropped: u64,
    foreign: u64,
}

struct Score {
    metric: String,
    time: i64,
    value: f64,
}

impl DiskJoin {
    pub fn add_request(&mut self, request: &RequestView, time: Timestamp, owner: UnitArm) -> io::Result<()> {
        let (id, key) = (xxh3_128(request.id.as_bytes()), key_hash(request.key.as_deref()));
        for alias in request.aliases() {
            self.aliases.add(xxh3_128(alias.as_bytes()), key, time.as_microsecond(), id)?;
        }
        self.requests.push(id, &[&key, &owner.unit.to_le_bytes(), &owner.arm.to_le_bytes()])
    }

    pub fn add_answer(
        &mut self,
        prompt: &str,
        answer: &str,
        UnitArm { unit, arm }: UnitArm,
    ) -> io::Result<()> {
        let answer = xxh3_64(answer.as_bytes()).to_le_bytes();
        let key = xxh3_128_with_seed(prompt.as_bytes(), arm.into());
        self.answers.push(key, &[&unit.to_le_bytes(), &arm.to_le_bytes(), &answer])
    }

    pub fn add_score(&mut self, feedback: &FeedbackView) -> io::Result<()> {
        let FeedbackView { time, id, metric, value, key, scores_others } = feedback;
        let fields: [&[u8]; _] = [
            &key_hash(key.as_deref()),
            &[u8::from(*scores_others)],
            &time.as_microsecond().to_le_bytes(),
            &value.to_le_bytes(),
            clipped(metric).as_bytes(),
        ];
        self.scores.push(id_key(id), &fields)
    }

    pub fn add_confirmation(
        &mut self,
        id: &str,
        ConfirmedSettings { confirmed, mismatched }: ConfirmedSettings,
    ) -> io::Result<()> {
        self.confirmations
            .push(id_key(id), &[&confirmed.to_le_bytes(), &mismatched.to_le_bytes(), clipped(id).as_bytes()])
    }

    pub fn run(mut self, mut visit: impl FnMut(JoinResult)) -> io::Result<()> {
        self.scores = self.scores_by_own_id()?;
        for partition in 0..PARTITIONS {
            let mut keys = HashMap::default();
            self.requests.for_each_row(partition, |id, mut row| {
                if keys.insert(id, row.take()).is_some() {
                    visit(JoinResult::DuplicateRequest);
                }
            })?;
            let mut waiting = self.follow_ups(partition, &keys)?;
            self.requests.for_each_row(partition, |id, mut row| {
                let Some(FollowUps { scores, confirmation, dropped, foreign }) = waiting.remove(&id) else {
                    return;
                };
                visit(JoinResult::ForeignScores(foreign));
                let _key: KeyHash = row.take();
                let owner = UnitArm::from_bytes(row.take(), row.take());
                for score in &scores {
                    visit(JoinResult::Score(owner, &score.metric, score.value));
                }
                for _ in 0..dropped {
                    visit(JoinResult::DroppedScore);
                }
                if let Some((confirmed, id)) = confirmation {
                    visit(JoinResult::Confirmation(owner, confirmed, &id));
                }
            })?;
            visit(JoinResult::Unmatched(
                waiting.values().map(|left| left.scores.len() as u64 + left.dropped).sum(),
            ));
            let mut last = HashMap::default();
            self.answers.for_each_row(partition, |prompt, mut row| {
                let owner = UnitArm::from_bytes(row.take(), row.take());
                let answer = row.take::<8>();
                if let Some(previous) = last.insert(prompt, answer) {
                    visit(JoinResult::RepeatedPrompt(owner, previous == answer));
                }
            })?;
        }
        Ok(())
    }

    /// Returns the scores, each under our own id of its request.
    fn scores_by_own_id(&self) -> io::Result<SpillFile> {
        let mut resolved = SpillFile::default();
        for partition in 0..PARTITIONS {
            let mut unknown = HashSet::default();
            self.scores.for_each_row(partition, |id, _| _ = unknown.insert(id))?;
            if unknown.is_empty() {
                continue;
            }
            // Our own id wins, so that no client can draw another request's scores by taking its id.
            self.requests.for_each_row(partition, |id, _| _ = unknown.remove(&id))?;
            let index = self.aliases.index(partition, &unknown)?;
            let mut pushed = Ok(());
            self.scores.for_each_row(partition, |id, mut row| {
                let fields = row.bytes();
                let (key, _scores_others, time): (_, [u8; 1], _) = (row.take(), row.take(), row.take());
                if pushed.is_ok() {
                    pushed = resolved
                        .push(index.request(id, key, i64::from_le_bytes(time)).unwrap_or(id), &[fields]);
                }
            })?;
            pushed?;
        }
        Ok(resolved)
    }

    /// `keys` has each request's key. A foreign score neither replaces another nor counts towards the limit.
    fn follow_ups(
        &self,
        partition: usize,
        keys: &HashMap<u128, KeyHash>,
    ) -> io::Result<HashMap<u128, FollowUps>> {
        let mut waiting = HashMap::<_, FollowUps>::default();
        self.scores.for_each_row(partition, |id, mut row| {
            let (key, [scores_others]): (KeyHash, _) = (row.take(), row.take());
            let time = i64::from_le_bytes(row.take());
            let value = f64::from_le_bytes(row.take());
            let metric = row.text();
            let FollowUps { scores, dropped, foreign, .. } = waiting.entry(id).or_default();
            if scores_others == 0 && keys.get(&id).is_some_and(|own| *own != key) {
                *foreign += 1;
                return;
            }
            match scores.iter().position(|score| score.metric == metric) {
                Some(at) if scores[at].time <= time => {
                    scores[at].time = time;
                    scores[at].value = value;
                }
                Some(_) => {}
                None if scores.len() < MAX_PER_REQUEST => {
                    scores.push(Score { metric: metric.to_owned(), time, value });
                }
                None => *dropped += 1,
            }
        })?;
        self.confirmations.for_each_row(partition, |id, mut row| {
            let confirmed = u64::from_le_bytes(row.take());
            let mismatched = u64::from_le_bytes(row.take());
            waiting.entry(id).or_default().confirmation =
                Some((ConfirmedSettings { confirmed, mismatched }, row.text().into()));
        })?;
        Ok(waiting)
    }
}

impl UnitArm {
    fn from_bytes(unit: [u8; 4], arm: [u8; 2]) -> Self {
        Self { unit: u32::from_le_bytes(unit), arm: u16::from_le_bytes(arm) }
    }
}

fn key_hash(name: Option<&str>) -> KeyHash {
    name.map_or(0, |name| xxh3_64(name.as_bytes())).to_le_bytes()
}

/// Returns the key by which an id is joined.
fn id_key(id: &str) -> u128 {
    xxh3_128(normal_id(id).as_bytes())
}
