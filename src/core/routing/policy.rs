//! Selects the best target for one request. The default policy weighs cache against load, in tokens of
//! prefill:
//!
//! ```text
//! cost = pending + uncached × (4 + 2 × usage + in flight / 8 + recency) + 50 × in flight + leaving
//!        + wait for room + slowness
//! ```
//!
//! `docs/routing.md` explains each term.

use std::time::Duration;

use serde::Serialize;
use strum::IntoStaticStr;

use super::gate::Opening;
use super::headroom::{Footprint, Restraint};
use super::sessions::MIN_TOKENS;
use super::speed::{Fastest, Slowdown, TOKENS_PER_STEP};
use super::targets::{Target, TargetId, Targets};
use super::{Arrival, BackendId, BalancePolicy};

/// Recomputing a token costs this many times as much as waiting behind one.
const RECOMPUTE_WEIGHT: f64 = 4.0;
/// The weight of KV memory in use: a prompt may have to wait for memory, and long contexts slow each other.
const USAGE_WEIGHT: f64 = 2.0;
/// The weight of each request in the batch, all of which a prefill stalls.
const STALL_WEIGHT: f64 = 0.125;
/// Stalls and evictions are costs to other requests. An overdue request gives them only this share of their
/// weight, or the largest requests would all wait for the one backend with a small batch.
const OVERDUE_DISCOUNT: f64 = 0.3;
const COST_PER_REQUEST: f64 = 50.0;
/// The cost of moving a conversation off its target, which has cached the last answer too. The prefix index
/// holds prompts only.
const LEAVING_COST: f64 = 2048.0;
/// The factor on uncached tokens at a new prefix's place on the ring. Replicas that do not hear of each other
/// all expect the prefix there, and so put it there.
const RING_HOME_DISCOUNT: f64 = 0.75;
/// A turn with less than this share of its prompt uncached is that of a live session, and is never paused.
const LIVE_TURN_UNCACHED: f64 = 0.3;

/// Why a request went to its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RouteReason {
    /// No other backend could take the request.
    Only,
    /// The backend holds the most of this prompt.
    Prefix,
    /// Many conversations share the prompt's start, so they are spread over the backends.
    Spread,
    /// Another backend holds more of the prompt, and is too busy or too slow.
    Load,
    /// No backend holds any of the prompt.
    Cold,
    /// The backend stored the response that this request follows.
    Stored,
    RoundRobin,
    LeastRequests,
    Session,
}

/// The targets that could take one request. There is at least one.
pub struct Candidates<'a> {
    targets: &'a Targets,
    arrival: &'a Arrival,
    scores: Vec<TargetScore<'a>>,
    /// The most blocks of the prompt that any candidate holds.
    pub deepest: usize,
}

#[derive(Clone, Copy)]
struct TargetScore<'a> {
    target: &'a Target,
    /// How many of the prompt's blocks the target holds.
    depth: usize,
    /// The target's open requests. During its slow start, a part of the others' mean is added.
    in_flight: f64,
    /// Whether the target has no room, and that tells it from the others.
    is_full: bool,
    /// Whether the request would leave as much of it free as it must.
    has_headroom: bool,
    cost: f64,
}

/// What a policy needs to know besides the candidates.
pub struct ScoringContext {
    pub now: Duration,
    /// The current pass over the queue, whose reservations count.
    pub pass: u64,
    pub tokens_per_byte: f64,
    /// The tokens that a reply is expected to have.
    pub output_tokens: f64,
    /// How many of the prompt's leading blocks are a prefix that many conversations share.
    pub shared_depth: usize,
    /// The key on the ring for a prompt that has no uncached block to hash.
    pub tie_breaker: u64,
    pub is_overdue: bool,
    /// Whether the request is a session's turn that may wait for room in a cache.
    pub may_pause: bool,
    pub restraint: Restraint,
    /// The tokens that all the request's sequences are expected to generate.
    pub own_output: u64,
    pub has_queue: bool,
    pub peers_unsynced: bool,
}

/// The target that a policy selected.
#[derive(Clone, Copy)]
pub struct Selection {
    pub target: TargetId,
    pub reason: RouteReason,
    /// How many of the prompt's blocks this target holds.
    pub depth: usize,
    /// The most blocks that any candidate holds.
    pub deepest: usize,
    /// Which requests the target can take now.
    pub opening: Opening,
    pub has_headroom: bool,
    /// Whether any candidate has headroom for the request.
    pub any_has_headroom: bool,
    /// Whether the request would evict live sessions on every candidate, and so is to wait.
    pub is_paused: bool,
}

impl<'a> Candidates<'a> {
    /// Returns `None` if none of the request's backends is up. With a `shortlist`, only those count.
    pub fn new(
        targets: &'a Targets,
        shortlist: Option<&'a [BackendId]>,
        arrival: &'a Arrival,
        now: Duration,
    ) -> Option<Self> {
        let backends = shortlist.unwrap_or(&arrival.eligible);
        let mut scores = Vec::with_capacity(backends.len());
        // Each target counts in these two sums as far as it is through its slow start.
        let mut warm_requests = 0.0;
        let mut warm_targets = 0.0;
        for target in targets.available_or_paused(backends, arrival.ignores_pause) {
            let depth = target.prefix_index.depth(&arrival.prompt);
            let in_flight = target.load.in_flight as f64;
            let weight = 1.0 - target.slow_start_left(now);
            warm_requests += weight * in_flight;
            warm_targets += weight;
            let is_full = target.room.is_full();
            scores.push(TargetScore { target, depth, in_flight, is_full, has_headroom: true, cost: 0.0 });
        }
        if warm_targets < scores.len() as f64 {
            let mean_in_flight = warm_requests / warm_targets.max(1.0);
            for score in &mut scores {
                score.in_flight += score.target.slow_start_left(now) * mean_in_flight;
            }
        }
        let deepest = scores.iter().map(|score| score.depth).max()?;
        Some(Self { targets, arrival, scores, deepest })
    }

    pub fn count(&self) -> usize {
        self.scores.len()
    }

    /// Returns whether a target that holds the most of the prompt has no open request.
    pub fn has_idle_holder(&self) -> bool {
        self.scores.iter().any(|score| score.depth == self.deepest && score.target.load.in_flight == 0)
    }

    pub fn select(mut self, policy: BalancePolicy, context: &ScoringContext) -> Selection {
        // Without a queue, all fill up. A target without gauges never shows it, and would draw the others' whole backlog.
        if !context.has_queue || self.scores.iter().any(|score| score.target.room.is_unknown()) {
            self.scores.iter_mut().for_each(|score| score.is_full = false);
        }
        if context.has_queue && context.restraint.level > 0 {
            self.mark_headroom(context);
        }
        let is_only = self.count() == 1;
        let is_paused = context.may_pause && !self.keep_those_with_cache_room(context);
        let any_has_headroom = self.scores.iter().any(|score| score.has_headroom);
        let (score, reason) = match (policy, self.arrival.session) {
            _ if is_only => (self.scores[0], RouteReason::Only),
            (BalancePolicy::Prefix, _) => self.cheapest(context),
            (BalancePolicy::RoundRobin, _) => (self.least_loaded(context, |_| 0), RouteReason::RoundRobin),
            (BalancePolicy::SessionHash, Some(session)) => {
                (self.first_on_ring(session), RouteReason::Session)
            }
            (BalancePolicy::LeastRequests | BalancePolicy::SessionHash, _) => {
                (self.least_loaded(context, |score| score.in_flight as u64), RouteReason::LeastRequests)
            }
        };
        Selection {
            target: score.target.id,
            reason,
            depth: score.depth,
            deepest: self.deepest,
            opening: score.target.opening_for(context.pass, self.arrival.tenant.id()),
            has_headroom: score.has_headroom,
            any_has_headroom,
            is_paused,
        }
    }

    /// Keeps the targets where the request would evict no live session. Returns false, and keeps all, if there are none.
    fn keep_those_with_cache_room(&mut self, context: &ScoringContext) -> bool {
        let prompt = &self.arrival.prompt;
        let tokens = |depth: usize| prompt.bytes(depth) as f64 * context.tokens_per_byte;
        let all = tokens(prompt.blocks.len());
        let has_room = |score: &TargetScore| {
            let uncached = all - tokens(score.depth);
            uncached < (LIVE_TURN_UNCACHED * all).max(MIN_TOKENS as f64)
                || score.target.prefix_index.has_room_beside_live(context.now, uncached as u64)
        };
        let is_room = self.scores.iter().any(has_room);
        if is_room {
            self.scores.retain(has_room);
        }
        is_room
    }

    /// A target without headroom for the request is as good as full.
    fn mark_headroom(&mut self, context: &ScoringContext) {
        let &Arrival { ref prompt, sequences, max_output, .. } = self.arrival;
        for score in &mut self.scores {
            let uncached_bytes = prompt.bytes(prompt.blocks.len()) - prompt.bytes(score.depth);
            let prompt = (uncached_bytes as f64 * context.tokens_per_byte) as u64;
            let request = Footprint { sequences, prompt, output: context.own_output, max_output };
            score.has_headroom =
                score.target.has_headroom(context.now, context.pass, request, context.restraint);
            score.is_full |= !score.has_headroom;
        }
    }

    /// Returns the target with the least `load`, if possible one with room that is not busy prefilling. Ties go to the one that was chosen longest ago.
    fn least_loaded(&self, context: &ScoringContext, load: fn(&TargetScore) -> u64) -> TargetScore<'a> {
        let key = |score: &TargetScore| {
            let target = score.target;
            let reserved = target.reserved_in(context.pass).sequences;
            let is_prefilling = !target.load.is_open() || reserved > 0 && target.room.has_space();
            (score.is_full, is_prefilling, load(score) + reserved, target.last_placement)
        };
        self.scores.iter().copied().min_by_key(key).unwrap_or(self.scores[0])
    }

    fn cheapest(&mut self, context: &ScoringContext) -> (TargetScore<'a>, RouteReason) {
        let blocks = &self.arrival.prompt.blocks;
        let deepest = self.deepest;
        let is_shared = context.shared_depth > 0 && context.shared_depth >= deepest;
        // The first uncached block tells this prompt from others with the same prefix.
        let ring_key = blocks.get(deepest).map_or(context.tie_breaker, |block| block.hash);
        let has_ring_home = context.peers_unsynced && (is_shared || deepest == 0);
        let ring_home = has_ring_home.then(|| self.first_on_ring(ring_key).target.id);
        self.drop_full_targets(context);
        self.compute_costs(context, ring_home);

        let lowest = self.scores.iter().map(|score| score.cost).fold(f64::INFINITY, f64::min);
        self.scores.retain(|score| score.cost <= lowest);
        if self.scores.iter().any(|score| score.depth == blocks.len()) {
            self.scores.retain(|score| score.depth == blocks.len());
        }
        let best = if is_shared
            && let Some(next) = self.scores.iter().min_by_key(|score| score.target.last_shared_placement)
        {
            *next
        } else {
            self.first_on_ring(ring_key)
        };

        let reason = if is_shared && (deepest < blocks.len() || best.depth < blocks.len()) {
            RouteReason::Spread
        } else if deepest == 0 {
            RouteReason::Cold
        } else if best.depth == deepest {
            RouteReason::Prefix
        } else {
            RouteReason::Load
        };
        (best, reason)
    }

    /// Drops the full targets that hold no more of the prompt than one with room.
    fn drop_full_targets(&mut self, context: &ScoringContext) {
        let depth = |score: &TargetScore| score.depth.max(context.shared_depth);
        let with_room = self.scores.iter().filter(|score| !score.is_full);
        if let Some(deepest_with_room) = with_room.map(depth).max() {
            self.scores.retain(|score| !score.is_full || depth(score) > deepest_with_room);
        }
    }

    fn compute_costs(&mut self, context: &ScoringContext, ring_home: Option<TargetId>) {
        let prompt = &self.arrival.prompt;
        // A cache with room loses nothing, as if the block that it would evict were older than any other.
        let uptime = context.now.as_secs_f64() + 1.0;
        let eviction_age =
            |score: &TargetScore| score.target.prefix_index.eviction_age(context.now).unwrap_or(uptime);
        let oldest_age = self.scores.iter().map(eviction_age).fold(1e-3, f64::max);
        let weight_of_others = if context.is_overdue { OVERDUE_DISCOUNT } else { 1.0 };
        // A slow target is no loss where the fast ones have no room.
        let with_room = self.scores.iter().filter(|score| !score.is_full);
        let fastest = Fastest::of(context.now, with_room.map(|score| &score.target.speed));
        for score in &mut self.scores {
            let target = score.target;
            // A shared prefix is worth having everywhere, so it counts as cached everywhere.
            let depth = score.depth.max(context.shared_depth);
            let uncached_bytes = prompt.bytes(prompt.blocks.len()) - prompt.bytes(depth);
            let mut uncached = uncached_bytes as f64 * context.tokens_per_byte;
            if ring_home == Some(target.id) {
                uncached *= RING_HOME_DISCOUNT;
            }
            let eviction_recency = 1.0 - eviction_age(score) / oldest_age;
            let cost_to_others = STALL_WEIGHT * score.in_flight + eviction_recency;
            let cost_per_token = RECOMPUTE_WEIGHT
                + USAGE_WEIGHT * target.prefix_index.usage()
                + weight_of_others * cost_to_others;
            let reserved = target.reserved_in(context.pass);
            let pending = (target.load.pending() + reserved.tokens) as f64;
            let leaving = if depth < self.deepest { LEAVING_COST } else { 0.0 };
            score.cost = pending + uncached * cost_per_token + COST_PER_REQUEST * score.in_flight + leaving;
            // Sequences also wait behind a long prefill, and `pending` is the price of that.
            if score.is_full && target.load.is_open() {
                score.cost += target.room.expected_wait(context.now, reserved.sequences) * target.load.rate();
            }
            let Slowdown { prefill, decode } = target.speed.slowdown(context.now, fastest);
            score.cost += (prefill - 1.0) * (pending + uncached)
                + (decode - 1.0) * context.output_tokens * TOKENS_PER_STEP;
        }
    }

    fn first_on_ring(&self, key: u64) -> TargetScore<'a> {
        if let [only] = self.scores[..] {
            return only;
        }
        self.scores[self.targets.first_on_ring(self.scores.iter().map(|score| score.target.id), key)]
    }
}
