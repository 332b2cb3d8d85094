//! Matches scores with the recent requests that they are for, by the rules of `report`: the latest score for a request and
//! a metric counts, and only one from a key that may give it.

use std::num::NonZeroUsize;

use jiff::Timestamp;
use lru::LruCache;

use super::observation::{ObservedRequest, ObservedScore, Place, hash};

/// A score for a request that is older than so many others counts only in `report`.
const MAX_REQUESTS: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();
/// A request has up to two other ids, and each is kept for its own key and for any.
const MAX_ALIASES: NonZeroUsize = NonZeroUsize::new(4 * MAX_REQUESTS.get()).unwrap();
/// So many ids may have scores that wait for their request, which still streams or is another replica's.
const MAX_EARLY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_SCORES_PER_REQUEST: usize = 16;

pub struct ScoreJoin {
    requests: LruCache<u64, RecentRequest>,
    /// The newest request that has each other id, by that id mixed with a key's hash, and by the id alone.
    aliases: LruCache<u64, u64>,
    early: LruCache<u64, Vec<ObservedScore>>,
}

struct RecentRequest {
    time: Timestamp,
    key: u64,
    places: Box<[Place]>,
    scores: Vec<GivenScore>,
}

struct GivenScore {
    metric: u64,
    millisecond: i64,
    value: f64,
}

/// A score in one of its request's arms.
pub struct JoinedScore {
    pub place: Place,
    /// When the request arrived.
    pub requested: Timestamp,
    pub score: ObservedScore,
    /// The earlier score that it takes the place of.
    pub replaces: Option<f64>,
}

impl Default for ScoreJoin {
    fn default() -> Self {
        Self {
            requests: LruCache::sparse(MAX_REQUESTS),
            aliases: LruCache::sparse(MAX_ALIASES),
            early: LruCache::sparse(MAX_EARLY),
        }
    }
}

impl ScoreJoin {
    pub fn has(&self, request: &ObservedRequest) -> bool {
        self.requests.contains(&request.id)
    }

    /// Returns the scores that have waited for this request.
    pub fn add_request(&mut self, request: ObservedRequest) -> Vec<JoinedScore> {
        let ObservedRequest { time, id, aliases, key, places, .. } = request;
        self.requests.put(id, RecentRequest { time, key, places: places.into(), scores: Vec::new() });
        for &alias in &aliases {
            self.aliases.put(alias, id);
            self.aliases.put(alias ^ key, id);
        }
        let early = Vec::from_iter(aliases.iter().chain([&id]).filter_map(|id| self.early.pop(id)).flatten());
        early.into_iter().flat_map(|score| self.add_score(score)).collect()
    }

    pub fn add_score(&mut self, score: ObservedScore) -> Vec<JoinedScore> {
        let by_alias = |alias: u64| self.aliases.peek(&alias).copied();
        let may_score =
            |id: &u64| self.requests.peek(id).is_some_and(|it| it.key == score.key || score.scores_others);
        let mut candidates =
            [Some(score.id), by_alias(score.id ^ score.key), by_alias(score.id)].into_iter().flatten();
        let Some(request) = candidates.find(may_score).and_then(|id| self.requests.peek_mut(&id)) else {
            let waiting = self.early.get_or_insert_mut(score.id, Vec::new);
            if waiting.len() < MAX_SCORES_PER_REQUEST {
                waiting.push(score);
            }
            return Vec::new();
        };
        // The log has times to the millisecond.
        let given = GivenScore {
            metric: hash(&score.metric),
            millisecond: score.time.as_millisecond(),
            value: score.value,
        };
        let has_room = request.scores.len() < MAX_SCORES_PER_REQUEST;
        let replaces = match request.scores.iter_mut().find(|known| known.metric == given.metric) {
            Some(known) if known.millisecond <= given.millisecond => {
                Some(std::mem::replace(known, given).value)
            }
            None if has_room => {
                request.scores.reserve_exact(1);
                request.scores.push(given);
                None
            }
            _ => return Vec::new(),
        };
        let joined =
            |&place: &Place| JoinedScore { place, requested: request.time, score: score.clone(), replaces };
        request.places.iter().map(joined).collect()
    }
}
