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
/// On ketama's ring, which goes round without end.
const POINTS_PER_BACKEND: usize = 160;

pub struct Scheduler {
    backends: BTreeMap<BackendId, Load>,
    shared: SharedPrefixes,
    /// Breaks ties alike on every replica.
    ring: Continuum,
    placed: u64,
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
    /// Which placement last gave it a shared prefix, so that backends take turns.
    last_spread: u64,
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
        Self {
            backends: BTreeMap::new(),
            shared: SharedPrefixes::default(),
            ring: Continuum::new(&[]),
            placed: 0,
        }
    }

    /// Those that stay keep their load and their mirror.
    pub fn set_backends(&mut self, ids: &[BackendId]) {
        self.backends.retain(|id, _| ids.contains(id));
        for &id in ids {
            let idle = || Load {
                mirror: Mirror::new(),
                in_flight: 0,
                pending: 0,
                unseen_until: Duration::ZERO,
                last_spread: 0,
            };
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
        let landing = prompt.blocks[..deepest].last().map(|block| block.hash);
        let is_shared = all > 0 && self.shared.land(landing, self.backends.len());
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
        let (backend, depth) = match is_shared {
            true => *best.iter().min_by_key(|(id, _)| self.backends[id].last_spread)?,
            // The first new block tells prompts apart. Without one, any order will do.
            false => {
                self.first_on_ring(&best, prompt.blocks.get(deepest).map_or(self.placed, |block| block.hash))
            }
        };
        let reason = match () {
            () if held.len() == 1 => Reason::Only,
            () if deepest == 0 => Reason::Cold,
            () if is_shared && (deepest < all || depth < all) => Reason::Spread,
            () if depth == deepest => Reason::Prefix,
            () => Reason::Load,
        };
        let (cached_bytes, prompt_bytes) = (prompt.bytes(depth), prompt.bytes(all));
        let load = self.backends.get_mut(&backend)?;
        self.placed += 1;
        if is_shared {
            load.last_spread = self.placed;
        }
        load.mirror.insert(prompt);
        let pending = load.admit(now, (prompt_bytes - cached_bytes) / BYTES_PER_TOKEN, streams);
        Some(Placement { backend, reason, cached_bytes, prompt_bytes, pending })
    }

    fn first_on_ring(&self, tied: &[(BackendId, usize)], key: u64) -> (BackendId, usize) {
        let turn = if tied.len() > 1 { POINTS_PER_BACKEND * self.backends.len() } else { 0 };
        let mut nodes = self.ring.node_iter(&key.to_le_bytes()).take(turn);
        *nodes.find_map(|node| tied.iter().find(|(id, _)| id.on_ring() == *node)).unwrap_or(&tied[0])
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
