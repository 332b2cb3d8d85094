//! The best target for one request, as things stand. The default weighs cache against load, in
//! tokens of prefill:
//!
//! ```text
//! cost = pending + uncached × (4 + 2 × usage + in flight / 8 + youth) + 50 × in flight + leaving
//! ```

use std::time::Duration;

use serde::Serialize;
use strum::IntoStaticStr;

use super::targets::{Target, TargetId, Targets};
use super::{Arrival, BalancePolicy};

/// Recomputing a token costs this much more than waiting behind one.
const RECOMPUTE: f64 = 4.0;
/// A prompt may have to wait for memory, and long contexts slow each other's output.
const CROWDING: f64 = 2.0;
/// A prefill stalls every request in the batch.
const STALL: f64 = 0.125;
/// Stalls and evictions are other requests' costs. One that is overdue minds them only this much, or the
/// largest would all wait for the one backend with a small batch.
const OVERDUE_CARE: f64 = 0.3;
const PER_REQUEST: f64 = 50.0;
/// For taking a conversation from its target, which also holds the last answer. The mirror does not.
const LEAVING: f64 = 2048.0;
/// Replicas that do not hear of each other all expect a new prefix at its place on the ring, and so put it there.
const AT_HOME: f64 = 0.75;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RouteReason {
    /// No other backend could take it.
    Only,
    /// It holds the most of this prompt.
    Prefix,
    /// The prompt's start is shared by many, so it is spread.
    Spread,
    /// Another holds more of the prompt, and is too busy.
    Load,
    /// No backend holds any of it.
    Cold,
    /// It stored the response that this request follows.
    Stored,
    RoundRobin,
    LeastRequests,
    Session,
}

/// One request before each target that could take it.
pub struct Survey<'s> {
    targets: &'s Targets,
    arrival: &'s Arrival,
    offers: Vec<Offer<'s>>,
    /// The most blocks of its prompt that any holds.
    pub deepest: usize,
}

#[derive(Clone, Copy)]
struct Offer<'s> {
    target: &'s Target,
    depth: usize,
    /// For a target that has just come back, as if it had its share already.
    in_flight: f64,
    cost: f64,
}

/// What the policy needs to know besides.
pub struct Moment {
    pub now: Duration,
    pub pass: u64,
    pub tokens_per_byte: f64,
    /// This many of the prompt's blocks are shared by many.
    pub shared: usize,
    /// Breaks a tie that nothing else does.
    pub draw: u64,
    pub is_overdue: bool,
    pub peers_unsynced: bool,
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub target: TargetId,
    pub reason: RouteReason,
    pub depth: usize,
    pub deepest: usize,
    pub is_open: bool,
}

impl<'s> Survey<'s> {
    /// `None` if no target is up.
    pub fn of(targets: &'s Targets, arrival: &'s Arrival, now: Duration) -> Option<Self> {
        let (mut offers, mut guess) = (Vec::with_capacity(arrival.eligible.len()), 0);
        // The requests of the targets that have settled in, and how many those are.
        let (mut requests, mut settled) = (0.0, 0.0);
        for target in targets.among(&arrival.eligible) {
            let depth = target.prefix_index.depth(&arrival.prompt, guess);
            guess = if offers.is_empty() { depth } else { guess.min(depth) };
            let (in_flight, weight) = (target.load.in_flight as f64, 1.0 - target.freshness(now));
            (requests, settled) = (requests + weight * in_flight, settled + weight);
            offers.push(Offer { target, depth, in_flight, cost: 0.0 });
        }
        if settled < offers.len() as f64 {
            let share = requests / settled.max(1.0);
            offers.iter_mut().for_each(|offer| offer.in_flight += offer.target.freshness(now) * share);
        }
        let deepest = offers.iter().map(|offer| offer.depth).max()?;
        Some(Self { targets, arrival, offers, deepest })
    }

    pub fn targets(&self) -> usize {
        self.offers.len()
    }

    pub fn has_idle_holder(&self) -> bool {
        self.offers.iter().any(|offer| offer.depth == self.deepest && offer.target.load.in_flight == 0)
    }

    pub fn choose(mut self, policy: BalancePolicy, moment: &Moment) -> Choice {
        let in_turn = |survey: &Self, load: fn(&Offer) -> f64| {
            let key = |offer: &Offer| {
                (!offer.target.is_open_in(moment.pass), load(offer) as u64, offer.target.last_chosen)
            };
            survey.offers.iter().copied().min_by_key(key).unwrap_or(survey.offers[0])
        };
        let (offer, reason) = match (policy, self.arrival.session) {
            _ if self.offers.len() == 1 => (self.offers[0], RouteReason::Only),
            (BalancePolicy::Prefix, _) => self.cheapest(moment),
            (BalancePolicy::RoundRobin, _) => (in_turn(&self, |_| 0.0), RouteReason::RoundRobin),
            (BalancePolicy::SessionHash, Some(session)) => {
                (self.first_on_ring(session), RouteReason::Session)
            }
            (BalancePolicy::LeastRequests | BalancePolicy::SessionHash, _) => {
                (in_turn(&self, |offer| offer.in_flight), RouteReason::LeastRequests)
            }
        };
        let Offer { target, depth, .. } = offer;
        Choice {
            target: target.id,
            reason,
            depth,
            deepest: self.deepest,
            is_open: target.is_open_in(moment.pass),
        }
    }

    fn cheapest(&mut self, moment: &Moment) -> (Offer<'s>, RouteReason) {
        let (prompt, deepest) = (&self.arrival.prompt, self.deepest);
        let all = prompt.blocks.len();
        // A cache with room loses nothing, as if its next victim were older than any.
        let uptime = moment.now.as_secs_f64() + 1.0;
        let staleness = |offer: &Offer| offer.target.prefix_index.eviction_age(moment.now).unwrap_or(uptime);
        let stalest = self.offers.iter().map(staleness).fold(1e-3, f64::max);
        let care = if moment.is_overdue { OVERDUE_CARE } else { 1.0 };
        let is_shared = moment.shared > 0 && moment.shared >= deepest;
        // The first new block tells prompts apart.
        let key = prompt.blocks.get(deepest).map_or(moment.draw, |block| block.hash);
        let home =
            (moment.peers_unsynced && (is_shared || deepest == 0)).then(|| self.first_on_ring(key).target.id);
        for offer in &mut self.offers {
            // A shared prefix is worth having everywhere, so it counts as cached everywhere.
            let depth = offer.depth.max(moment.shared);
            let uncached = (prompt.bytes(all) - prompt.bytes(depth)) as f64 * moment.tokens_per_byte;
            let uncached = if home == Some(offer.target.id) { AT_HOME * uncached } else { uncached };
            let youth = 1.0 - staleness(offer) / stalest;
            let to_others = STALL * offer.in_flight + youth;
            offer.cost = (offer.target.load.pending() + offer.target.claimed_in(moment.pass)) as f64
                + uncached * (RECOMPUTE + CROWDING * offer.target.prefix_index.usage() + care * to_others)
                + PER_REQUEST * offer.in_flight
                + if depth < deepest { LEAVING } else { 0.0 };
        }
        let lowest = self.offers.iter().map(|offer| offer.cost).fold(f64::INFINITY, f64::min);
        self.offers.retain(|offer| offer.cost <= lowest);
        if self.offers.iter().any(|offer| offer.depth == all) {
            self.offers.retain(|offer| offer.depth == all);
        }
        let in_turn = self.offers.iter().filter(|_| is_shared).min_by_key(|offer| offer.target.last_spread);
        let offer = in_turn.copied().unwrap_or_else(|| self.first_on_ring(key));
        let reason = match () {
            () if is_shared && (deepest < all || offer.depth < all) => RouteReason::Spread,
            () if deepest == 0 => RouteReason::Cold,
            () if offer.depth == deepest => RouteReason::Prefix,
            () => RouteReason::Load,
        };
        (offer, reason)
    }

    fn first_on_ring(&self, key: u64) -> Offer<'s> {
        match self.offers[..] {
            [only] => only,
            _ => {
                self.offers[self.targets.first_on_ring(self.offers.iter().map(|offer| offer.target.id), key)]
            }
        }
    }
}
