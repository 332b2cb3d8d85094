//! Finds the tenants whose sessions evict each other from the caches.
//!
//! A coding agent sends its whole context again every few seconds. When such sessions outgrow the caches, each is evicted
//! between its turns, and every turn is computed anew. The scheduler then *pauses* a turn that is not cached, until a
//! cache has room for it beside the sessions that are live there. No client has to name its session: a turn is known by
//! continuing an earlier prompt.

use std::num::NonZeroUsize;
use std::time::Duration;

use foldhash::HashMap;
use lru::LruCache;

use super::Fingerprint;
use super::tenant::{Tenant, TenantId};

/// A session is live, and its blocks are kept from paused turns, for this many seconds after a turn.
pub const LIVE_SECONDS: usize = 20;
/// Fewer tokens are too cheap to be worth a pause, or to be protected by one.
pub const MIN_TOKENS: u64 = 8192;
/// A prompt that is continued within this time was a session's turn.
const MAX_GAP: Duration = Duration::from_secs(64);
/// Pauses pay only where at least this share of a tenant's tokens comes back so soon.
const MIN_RETURNED: f64 = 0.5;
/// Pauses begin when this share of what comes back has been evicted. They lower that share, and so end at a lower one.
const EVICTED_TO_BEGIN: f64 = 0.2;
const EVICTED_TO_END: f64 = 0.03;
const HALF_LIFE: Duration = Duration::from_secs(120);
const MAX_TURNS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const MAX_TENANTS: usize = 256;

pub struct Sessions {
    /// When each recent turn ended, by the last of its blocks that the next turn will have too.
    turns: LruCache<u64, Duration>,
    tenants: HashMap<TenantId, Turnover>,
}

/// The bytes of a tenant's recent long prompts.
#[derive(Clone, Copy, Default)]
struct Turnover {
    ended: f64,
    /// Those of them that another prompt has continued in time.
    returned: f64,
    /// Those of the returned that no cache held any longer.
    evicted: f64,
    at: Duration,
    weight: f64,
    is_thrashing: bool,
    /// When a prompt was last computed by a prefill worker.
    handed_over_at: Option<Duration>,
}

impl Sessions {
    pub fn new() -> Self {
        Self { turns: LruCache::sparse(MAX_TURNS), tenants: HashMap::default() }
    }

    pub fn turn_ended(&mut self, now: Duration, tenant: Tenant, prompt: &Fingerprint) {
        let Some(last_whole) = prompt.blocks.len().checked_sub(2) else { return };
        let Some(turnover) = self.turnover_of(now, tenant) else { return };
        turnover.ended += prompt.bytes(last_whole + 1) as f64;
        self.turns.put(prompt.blocks[last_whole].hash, now);
    }

    /// Notes that a prefill worker has computed a prompt. These caches then see only the prompts that were cached already,
    /// which says nothing about the rest, and a miss does not cost these engines a prefill.
    pub fn turn_handed_over(&mut self, now: Duration, tenant: Tenant) {
        if let Some(turnover) = self.turnover_of(now, tenant) {
            turnover.handed_over_at = Some(now);
        }
    }

    fn turnover_of(&mut self, now: Duration, tenant: Tenant) -> Option<&mut Turnover> {
        if !self.tenants.contains_key(&tenant.id()) && self.tenants.len() >= MAX_TENANTS {
            self.tenants.retain(|_, turnover| now.saturating_sub(turnover.at) < HALF_LIFE);
            if self.tenants.len() >= MAX_TENANTS {
                return None;
            }
        }
        let turnover = self.tenants.entry(tenant.id()).or_default();
        *turnover = Turnover { weight: tenant.weight, ..turnover.aged(now) };
        Some(turnover)
    }

    /// Notes a prompt of which some cache holds `cached_depth` blocks. Returns whether it may be paused.
    pub fn turn_began(
        &mut self,
        now: Duration,
        tenant: TenantId,
        prompt: &Fingerprint,
        cached_depth: usize,
    ) -> bool {
        let Some(turnover) = self.tenants.get_mut(&tenant) else { return false };
        *turnover = turnover.aged(now);
        let mut blocks = prompt.blocks.iter().enumerate().rev();
        if let Some((index, ended)) =
            blocks.find_map(|(index, block)| Some((index, self.turns.pop(&block.hash)?)))
            && now.saturating_sub(ended) < MAX_GAP
        {
            turnover.returned += prompt.bytes(index + 1) as f64;
            turnover.evicted += prompt.bytes(index + 1).saturating_sub(prompt.bytes(cached_depth)) as f64;
        }
        let least = if turnover.is_thrashing { EVICTED_TO_END } else { EVICTED_TO_BEGIN };
        turnover.is_thrashing = turnover.returned >= MIN_RETURNED * turnover.ended
            && turnover.evicted >= least * turnover.returned;
        let is_decode_side = turnover.handed_over_at.is_some_and(|at| now.saturating_sub(at) < HALF_LIFE);
        turnover.is_thrashing && !is_decode_side && self.has_its_share(now, tenant)
    }

    /// A tenant must not wait for the sessions of a lower priority, or of an equal that has had far more for its weight.
    fn has_its_share(&self, now: Duration, id: TenantId) -> bool {
        let own = self.tenants[&id];
        self.tenants.iter().filter(|(other, _)| other.band.scope == id.band.scope).all(|(other, theirs)| {
            let ended = theirs.aged(now).ended;
            match other.band.priority.cmp(&id.band.priority) {
                std::cmp::Ordering::Less => ended < own.ended / 8.0,
                std::cmp::Ordering::Equal => ended / theirs.weight <= 2.0 * own.ended / own.weight,
                std::cmp::Ordering::Greater => true,
            }
        })
    }
}

impl Turnover {
    fn aged(&self, now: Duration) -> Self {
        let kept = 0.5_f64.powf(now.saturating_sub(self.at).div_duration_f64(HALF_LIFE));
        Self {
            ended: kept * self.ended,
            returned: kept * self.returned,
            evicted: kept * self.evicted,
            at: now,
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::KeyId;

    /// Plays turns of which nothing is cached, and returns whether the last may be paused.
    fn play(sessions: &mut Sessions, tenant: Tenant, turns: u64, gap: u64) -> bool {
        (0..turns).fold(false, |_, turn| {
            let blocks = (1..100 + turn).map(|block| (tenant.key.0 << 32 | block, 1024 * block));
            let (prompt, now) = (Fingerprint::from_blocks(blocks), Duration::from_secs(gap * turn));
            let may_pause = sessions.turn_began(now, tenant.id(), &prompt, 0);
            sessions.turn_ended(now, tenant, &prompt);
            may_pause
        })
    }

    #[test]
    fn no_turn_is_paused_before_decode_workers_while_prompts_are_handed_over() {
        let mut sessions = Sessions::new();
        sessions.turn_handed_over(Duration::ZERO, Tenant::default());
        assert!(!play(&mut sessions, Tenant::default(), 30, 1));
        assert!(play(&mut sessions, Tenant::default(), 30, 5));
    }

    #[test]
    fn only_prompts_that_come_back_soon_are_paused_and_never_for_a_key_that_is_owed_less() {
        let tenant = |key, priority| Tenant { key: KeyId(key), priority, ..Tenant::default() };
        assert!(!play(&mut Sessions::new(), tenant(1, 0), 30, 100));
        for (second, turns, is_paused) in [
            (tenant(2, 0), 30, true),
            (tenant(2, 0), 6, false),
            (tenant(2, 1), 30, false),
            (tenant(2, -1), 6, true),
        ] {
            let mut sessions = Sessions::new();
            assert!(play(&mut sessions, tenant(1, 0), 30, 1));
            assert_eq!(play(&mut sessions, second, turns, 1), is_paused, "{second:?}");
        }
    }
}
