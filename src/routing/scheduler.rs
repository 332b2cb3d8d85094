//! Weighs a prompt's cached prefix against each backend's load. Costs are in tokens of prefill:
//!
//! ```text
//! cost = pending + uncached × (4 + in flight / 8) + 50 × in flight + leaving
//! ```

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use pingora_ketama::{Bucket, Continuum};
use serde::Serialize;
use strum::IntoStaticStr;
use xxhash_rust::xxh3::xxh3_64;

use super::fingerprint::{BYTES_PER_TOKEN, Fingerprint};
use super::mirror::Mirror;
use super::shared::SharedPrefixes;

/// Recomputing a token costs this much more than waiting behind one.
const RECOMPUTE: u64 = 4;
const PER_REQUEST: u64 = 50;
/// For taking a conversation from its backend, which also holds the last answer. The mirror does not.
const LEAVING: u64 = 2048;
/// A request that is not streamed shows no first token, so we assume that it is prefilled at this rate.
const TOKENS_PER_SECOND: f64 = 8000.0;

pub struct Scheduler {
    backends: BTreeMap<BackendId, Load>,
    shared: SharedPrefixes,
    /// Breaks ties alike on every replica.
    ring: Continuum,
}

/// The same on every replica, and across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackendId(u64);

/// One request on one backend. Hand it back to [`Scheduler::finished`].
#[derive(Debug)]
pub struct Placement {
    pub backend: BackendId,
    pub reason: Reason,
    cached_bytes: u64,
    prompt_bytes: u64,
    pending: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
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
}

struct Load {
    mirror: Mirror,
    in_flight: u64,
    /// Uncached tokens of streamed requests that have no first token yet.
    pending: u64,
    /// When the prefill of the others is taken to be over.
    unseen_until: Duration,
}

impl BackendId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }

    /// The ring keys on socket addresses.
    fn on_ring(self) -> SocketAddr {
        SocketAddr::from((Ipv6Addr::from(u128::from(self.0)), 0))
    }
}

impl Placement {
    /// The tokens that we expect to be cached, scaled to the prompt's true length once that is known.
    pub fn predicted(&self, prompt_tokens: Option<u64>) -> u64 {
        let tokens = prompt_tokens.unwrap_or(self.prompt_bytes / BYTES_PER_TOKEN);
        let share = u128::from(tokens) * u128::from(self.cached_bytes) / u128::from(self.prompt_bytes.max(1));
        // Engines always compute the last token.
        (share as u64).min(tokens.saturating_sub(1))
    }
}

impl Scheduler {
    pub fn new() -> Self {
        Self { backends: BTreeMap::new(), shared: SharedPrefixes::default(), ring: Continuum::new(&[]) }
    }

    /// Those that stay keep their load and their mirror.
    pub fn set_backends(&mut self, ids: &[BackendId]) {
        self.backends.retain(|id, _| ids.contains(id));
        for &id in ids {
            let idle =
                || Load { mirror: Mirror::new(), in_flight: 0, pending: 0, unseen_until: Duration::ZERO };
            self.backends.entry(id).or_insert_with(idle);
        }
        self.ring =
            Continuum::new(&self.backends.keys().map(|id| Bucket::new(id.on_ring(), 1)).collect::<Vec<_>>());
    }

    /// `tokens` is the size of the backend's cache, if it says.
    pub fn observed(&mut self, id: BackendId, tokens: Option<u64>, restarted: bool) {
        if let Some(load) = self.backends.get_mut(&id) {
            load.mirror.resize(tokens);
            if restarted {
                load.mirror.clear();
            }
        }
    }

    /// Chooses, counts the load and notes the prefix in one step, so that a burst does not all see one idle backend.
    pub fn place(
        &mut self,
        now: Duration,
        prompt: &Fingerprint,
        streams: bool,
        among: &[BackendId],
    ) -> Option<Placement> {
        let held = |id: &BackendId| Some((*id, self.backends.get(id)?.mirror.depth(prompt)));
        let held: Vec<_> = among.iter().filter_map(held).collect();
        let (all, deepest) = (prompt.blocks.len(), held.iter().map(|held| held.1).max()?);
        let landing = prompt.blocks.get(deepest.saturating_sub(1)).map(|block| block.hash);
        let is_shared =
            landing.is_some_and(|block| self.shared.land(block, self.backends.len())) && deepest > 0;
        let cost = |&(id, depth): &(BackendId, usize)| {
            // A shared prefix is worth having everywhere, so it counts as cached everywhere.
            let depth = if is_shared { deepest } else { depth };
            let uncached = (prompt.bytes(all) - prompt.bytes(depth)) / BYTES_PER_TOKEN;
            self.backends[&id].cost(now, uncached) + if depth < deepest { LEAVING } else { 0 }
        };
        let lowest = held.iter().map(cost).min()?;
        let mut best: Vec<_> = held.iter().copied().filter(|held| cost(held) == lowest).collect();
        if deepest == all && best.iter().any(|&(_, depth)| depth == all) {
            best.retain(|&(_, depth)| depth == all);
        }
        // The first new block tells conversations apart.
        let key = prompt.blocks.get(deepest).map_or(now.as_nanos() as u64, |block| block.hash);
        let on_ring = |node: &SocketAddr| best.iter().find(|(id, _)| id.on_ring() == *node);
        let tied = self.ring.node_iter(&key.to_le_bytes()).take(if best.len() > 1 {
            160 * self.backends.len()
        } else {
            0
        });
        let (backend, depth) = *tied.filter_map(on_ring).next().unwrap_or(&best[0]);
        let reason = match () {
            () if held.len() == 1 => Reason::Only,
            () if deepest == 0 => Reason::Cold,
            () if is_shared && (deepest < all || depth < all) => Reason::Spread,
            () if depth == deepest => Reason::Prefix,
            () => Reason::Load,
        };
        let (cached_bytes, prompt_bytes) = (prompt.bytes(depth), prompt.bytes(all));
        let load = self.backends.get_mut(&backend)?;
        load.mirror.insert(prompt);
        let pending = load.admit(now, (prompt_bytes - cached_bytes) / BYTES_PER_TOKEN, streams);
        Some(Placement { backend, reason, cached_bytes, prompt_bytes, pending })
    }

    pub fn first_token(&mut self, placement: &mut Placement) {
        if let Some(load) = self.backends.get_mut(&placement.backend) {
            load.pending = load.pending.saturating_sub(std::mem::take(&mut placement.pending));
        }
    }

    pub fn finished(&mut self, placement: &mut Placement) {
        self.first_token(placement);
        if let Some(load) = self.backends.get_mut(&placement.backend) {
            load.in_flight = load.in_flight.saturating_sub(1);
            if load.in_flight == 0 {
                load.unseen_until = Duration::ZERO;
            }
        }
    }
}

impl Load {
    fn cost(&self, now: Duration, uncached: u64) -> u64 {
        let unseen = self.unseen_until.saturating_sub(now).as_secs_f64() * TOKENS_PER_SECOND;
        self.pending
            + unseen as u64
            + uncached * (8 * RECOMPUTE + self.in_flight) / 8
            + PER_REQUEST * self.in_flight
    }

    /// Returns the tokens that stay pending until the first token.
    fn admit(&mut self, now: Duration, uncached: u64, streams: bool) -> u64 {
        self.in_flight += 1;
        if !streams {
            self.unseen_until =
                self.unseen_until.max(now) + Duration::from_secs_f64(uncached as f64 / TOKENS_PER_SECOND);
            return 0;
        }
        self.pending += uncached;
        uncached
    }
}

#[cfg(test)]
mod tests;
