//! What each tenant has been served, and so whose turn it is.
//!
//! This is start-time fair queueing. A tenant's *service* is its tokens over its weight, and within a priority the
//! least service goes next. A request is charged when it is sent, by an estimate, and settled when it ends. Each band
//! has a *clock*, the service at which requests are now being sent, so that a tenant gains nothing by having been idle.

mod output_estimate;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use self::output_estimate::OutputEstimate;
use super::headroom::{Footprint, Restraint};
use super::tenant::{BandId, Tenant, TenantId};

/// A tenant that had nothing waiting may be this many tokens behind the clock, so its first requests go at once.
const BURST_TOKENS: f64 = 8192.0;
/// A tenant is never counted as further from the clock than this. Beyond it, one took what the others could not use.
const MAX_LAG_TOKENS: f64 = 262_144.0;
/// A request that claims more tokens counts as this many, or the clock would lose its precision.
const MAX_SERVED: u64 = 1 << 32;
/// An outranked tenant that has waited for so long with nothing running is *starved*, and may go first once.
const STARVED_AFTER: Duration = Duration::from_secs(5);
/// The most that such turns take of the tokens of a scope.
const STARVED_SHARE: f64 = 0.05;
/// A tenant that wants at most so many sequences is light, however little the others have.
const LIGHT_SEQUENCES: f64 = 2.0;
/// Once light tenants hold this share of a band's sequences, they may no longer keep a heavy one below its share.
const CROWDING_SHARE: f64 = 0.25;
/// The most bands whose sequences are added up to tell whether a tenant is light.
const MAX_BANDS_COUNTED: usize = 16;
/// A light tenant is expected back for this long.
const LIGHT_MEMORY: Duration = Duration::from_secs(20);
/// An idle tenant's account is dropped after this long, or twice as long at most.
const IDLE_TIME: Duration = Duration::from_secs(600);

/// The accounts of the tenants that have had a request lately. Only configured keys and pools make tenants.
#[derive(Default)]
pub struct Accounts {
    accounts: HashMap<TenantId, Account>,
    bands: BTreeMap<BandId, Band>,
    /// For each scope, the tokens that others must be sent before a starved tenant goes first again.
    relief_debts: HashMap<u64, f64>,
    sent_count: u64,
    swept_at: Duration,
}

struct Account {
    tenant: Tenant,
    service: f64,
    /// The sequences of its requests that wait, and of those that have been sent.
    waiting: u64,
    running: u64,
    /// When it last began to wait, was sent a request, or ended one.
    active_at: Duration,
    output: OutputEstimate,
}

#[derive(Default)]
struct Band {
    clock: f64,
    /// The number of its last request among all that were sent.
    last_sent: u64,
    /// Its running sequences, and those of them that were sent for a light tenant.
    running: u64,
    light_running: u64,
    /// The tenants that have open requests, and the sum of their weights.
    active_tenants: usize,
    active_weight: f64,
    /// The last light tenant to send a request, and when it did.
    last_light: Option<(TenantId, Duration)>,
}

/// A tenant's place in the order. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    is_starved: Reverse<bool>,
    priority: Reverse<i32>,
    /// The clocks of two bands do not compare, so bands that meet on an engine take turns.
    band_last_sent: u64,
    /// The bits of its service, which sort as that does, since it is never negative.
    service: u64,
    pub tenant: TenantId,
}

/// How a request came to be sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Passage {
    /// No other tenant was waiting.
    Alone,
    InTurn,
    /// Those before it could not use the place.
    OutOfTurn,
    Starved,
}

/// What a tenant was charged for a request that is open.
#[derive(Clone, Copy)]
pub struct Charge {
    tokens: u64,
    sequences: u64,
    passage: Passage,
    was_light: bool,
}

impl Turn {
    pub fn is_starved(self) -> bool {
        self.is_starved.0
    }
}

impl Accounts {
    /// Counts a new request as waiting. [`Self::sent`] or [`Self::withdrawn`] must follow.
    pub fn arrived(&mut self, now: Duration, tenant: Tenant, sequences: u64) {
        self.sweep(now);
        let id = tenant.id();
        let band = self.bands.entry(id.band).or_default();
        let account = self.accounts.entry(id).or_insert_with(|| Account::new(now, tenant));
        if account.tenant.weight != tenant.weight {
            // A reload has changed the weight. The tenant stays as many tokens from the clock as it was.
            let lead = (account.service - band.clock) * account.tenant.weight;
            account.service = (band.clock + lead / tenant.weight).max(0.0);
        }
        if account.waiting == 0 {
            account.service = account.service.max(band.clock - BURST_TOKENS / tenant.weight);
            account.active_at = now;
        }
        band.change(account, |account| {
            account.tenant = tenant;
            account.waiting += seats(sequences);
        });
        if tenant.has_equals
            && self.is_light(id)
            && let Some(band) = self.bands.get_mut(&id.band)
        {
            band.last_light = Some((id, now));
        }
    }

    /// A waiting request has left without being sent.
    pub fn withdrawn(&mut self, id: TenantId, sequences: u64) {
        if let Some((account, band)) = self.get_mut(id) {
            band.change(account, |account| account.waiting -= seats(sequences));
        }
    }

    /// Charges a request that was waiting. [`Self::ended`] must follow if there is a charge.
    pub fn sent(
        &mut self,
        now: Duration,
        id: TenantId,
        request: Footprint,
        passage: Passage,
    ) -> Option<Charge> {
        let sequences = request.sequences;
        // A request that runs no model has not waited for its turn, so it must not move the clock.
        if sequences == 0 {
            self.withdrawn(id, sequences);
            return None;
        }
        let was_light = self.is_light(id);
        let charge = Charge { tokens: request.prompt + request.output, sequences, passage, was_light };
        self.sent_count += 1;
        let number = self.sent_count;
        let (account, band) = self.get_mut(id)?;
        let (weight, tokens) = (account.tenant.weight, charge.tokens as f64);
        match passage {
            Passage::Alone | Passage::InTurn => band.clock = band.clock.max(account.service),
            Passage::OutOfTurn | Passage::Starved => {
                // Moving the clock, and not the tenant, keeps the order among all who pass one that cannot use its turn.
                band.clock = band.clock.max(account.service - MAX_LAG_TOKENS / weight);
            }
        }
        account.service += tokens / weight;
        account.active_at = now;
        band.change(account, |account| {
            account.waiting -= sequences;
            account.running += sequences;
        });
        band.last_sent = number;
        if was_light {
            band.light_running += sequences;
        }
        if passage == Passage::Starved {
            self.relief_debts.insert(id.band.scope, relief_debt(tokens));
        } else if let Some(debt) = self.relief_debts.get_mut(&id.band.scope) {
            *debt -= tokens;
        }
        Some(charge)
    }

    /// Settles a request that was sent. `served` is what it really took, if that is known.
    pub fn ended(&mut self, now: Duration, id: TenantId, charge: Charge, served: Option<u64>) {
        let Some((account, band)) = self.get_mut(id) else { return };
        let correction = served.map_or(0.0, |served| served.min(MAX_SERVED) as f64 - charge.tokens as f64);
        let corrected = (account.service + correction / account.tenant.weight).max(0.0);
        account.service = match charge.passage {
            // What a tenant takes while it is alone is neither held against it nor credited to it later.
            Passage::Alone => corrected.max(band.clock).min(account.service),
            _ => corrected,
        };
        account.active_at = now;
        band.change(account, |account| account.running -= charge.sequences);
        if charge.was_light {
            band.light_running -= charge.sequences;
        }
        if charge.passage == Passage::Starved
            && let Some(debt) = self.relief_debts.get_mut(&id.band.scope)
        {
            *debt += relief_debt(correction);
        }
    }

    /// Learns from the tokens that each sequence of a request has generated.
    pub fn measure_output(&mut self, id: TenantId, max_output: Option<u64>, tokens: f64) {
        if let Some(account) = self.accounts.get_mut(&id) {
            account.output.add(max_output, tokens);
        }
    }

    /// Returns the tokens that each sequence of a tenant's request is expected to generate, if anything says.
    pub fn expected_output(&self, id: TenantId, max_output: Option<u64>) -> Option<f64> {
        self.accounts.get(&id)?.output.expected(max_output)
    }

    /// Returns the turns of these waiting tenants. In each scope, at most one is starved.
    pub fn turns(&mut self, now: Duration, waiting: impl Iterator<Item = TenantId>) -> Vec<Turn> {
        let mut turns: Vec<Turn> = Vec::new();
        let mut starved: HashMap<u64, (Duration, usize)> = HashMap::default();
        for id in waiting {
            let is_owed = self.relief_debts.get(&id.band.scope).is_none_or(|&debt| debt <= 0.0);
            let Some((account, band)) = self.get_mut(id) else { continue };
            account.service = account.service.max(band.clock - MAX_LAG_TOKENS / account.tenant.weight);
            if is_owed && account.is_starved(now) {
                let candidate = (account.active_at, turns.len());
                let longest = starved.entry(id.band.scope).or_insert(candidate);
                *longest = candidate.min(*longest);
            }
            turns.push(Turn {
                is_starved: Reverse(false),
                priority: Reverse(id.band.priority),
                band_last_sent: band.last_sent,
                service: account.service.to_bits(),
                tenant: id,
            });
        }
        for (_, position) in starved.into_values() {
            turns[position].is_starved = Reverse(true);
        }
        turns
    }

    /// Returns a tenant's next turn in the same pass, after a request has been sent in this one.
    pub fn turn_after(&self, turn: Turn) -> Option<Turn> {
        let service = self.accounts.get(&turn.tenant)?.service.to_bits();
        Some(Turn { is_starved: Reverse(false), service, ..turn })
    }

    /// Returns how much of an engine the tenant must leave to others: a level for each priority above its own, and one
    /// if it is heavy among its equals.
    pub fn restraint(&self, now: Duration, id: TenantId) -> Restraint {
        let Some((account, band)) = self.accounts.get(&id).zip(self.bands.get(&id.band)) else {
            return Restraint::NONE;
        };
        let Tenant { outranked_by, has_equals, .. } = account.tenant;
        let is_heavy = has_equals && !self.is_light(id) && !band.crowds_out(account);
        let expects_light = band.last_light.is_some_and(|(other, at)| other != id && now < at + LIGHT_MEMORY);
        Restraint::new(outranked_by.saturating_add(is_heavy.into()), outranked_by > 0 || expects_light)
    }

    /// Returns the restraint of a starved tenant. It may take the place that the tenant who fills its scope would take.
    pub fn restraint_when_starved(&self, now: Duration, id: TenantId) -> Restraint {
        let in_scope = self.accounts.iter().filter(|(other, _)| other.band.scope == id.band.scope);
        let largest = in_scope.map(|(&other, account)| (account.running, other)).max();
        self.restraint(now, largest.map_or(id, |(_, other)| other)).min(self.restraint(now, id))
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.accounts.values().all(|account| !account.is_active())
            && self
                .bands
                .values()
                .all(|band| (band.running, band.light_running, band.active_tenants) == (0, 0, 0))
    }

    /// Returns whether a tenant wants at most half its share of the sequences that run at its priority and below.
    fn is_light(&self, id: TenantId) -> bool {
        let Some((account, band)) = self.accounts.get(&id).zip(self.bands.get(&id.band)) else { return true };
        let bands = self.bands.range(BandId { priority: i32::MIN, ..id.band }..=id.band).rev();
        let running: u64 = bands.take(MAX_BANDS_COUNTED).map(|(_, band)| band.running).sum();
        (account.waiting + account.running) as f64 <= LIGHT_SEQUENCES.max(band.share(account, running) / 2.0)
    }

    fn get_mut(&mut self, id: TenantId) -> Option<(&mut Account, &mut Band)> {
        self.accounts.get_mut(&id).zip(self.bands.get_mut(&id.band))
    }

    fn sweep(&mut self, now: Duration) {
        if now < self.swept_at + IDLE_TIME {
            return;
        }
        self.swept_at = now;
        self.accounts.retain(|_, account| account.is_active() || now < account.active_at + IDLE_TIME);
        let mut old_bands = std::mem::take(&mut self.bands);
        self.bands.extend(self.accounts.keys().filter_map(|id| old_bands.remove_entry(&id.band)));
        self.relief_debts.retain(|&scope, _| self.bands.keys().any(|band| band.scope == scope));
    }
}

impl Account {
    fn new(now: Duration, tenant: Tenant) -> Self {
        Self {
            tenant,
            service: 0.0,
            waiting: 0,
            running: 0,
            active_at: now,
            output: OutputEstimate::default(),
        }
    }

    fn is_active(&self) -> bool {
        self.waiting + self.running > 0
    }

    fn is_starved(&self, now: Duration) -> bool {
        self.tenant.outranked_by > 0 && self.running == 0 && now >= self.active_at + STARVED_AFTER
    }
}

impl Band {
    /// Changes one of its accounts, and keeps its sums.
    fn change(&mut self, account: &mut Account, change: impl FnOnce(&mut Account)) {
        if account.is_active() {
            self.active_tenants -= 1;
            // Starting from zero sheds the errors of rounding.
            self.active_weight =
                if self.active_tenants == 0 { 0.0 } else { self.active_weight - account.tenant.weight };
            self.running -= account.running;
        }
        change(account);
        if account.is_active() {
            self.active_tenants += 1;
            self.active_weight += account.tenant.weight;
            self.running += account.running;
        }
    }

    /// Returns the part of so many `sequences` that an active tenant's weight gives it.
    fn share(&self, account: &Account, sequences: u64) -> f64 {
        sequences as f64 * account.tenant.weight / self.active_weight
    }

    /// Returns whether light tenants keep this one below its share. Enough of them fill an engine, and then it would
    /// wait for good if it had to leave room for them.
    fn crowds_out(&self, account: &Account) -> bool {
        self.light_running as f64 > CROWDING_SHARE * self.running as f64
            && (account.running as f64) < self.share(account, self.running)
    }
}

/// Returns the tokens that others are owed after a starved tenant has gone first with so many.
fn relief_debt(tokens: f64) -> f64 {
    tokens / STARVED_SHARE - tokens
}

/// A request that runs no sequence counts as one, so that its account stays while it waits.
fn seats(sequences: u64) -> u64 {
    sequences.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::KeyId;

    #[test]
    fn tenants_that_keep_passing_a_held_one_still_share_by_weight() {
        let tenants = [1, 2].map(|key| Tenant { key: KeyId(key), weight: key as f64, ..Tenant::default() });
        let request = Footprint { sequences: 1, prompt: 10_000, output: 0, max_output: None };
        let mut accounts = Accounts::default();
        for tenant in tenants {
            accounts.arrived(Duration::ZERO, tenant, 1000);
        }
        let mut sent = [0; 2];
        for _ in 0..900 {
            let turns = accounts.turns(Duration::ZERO, tenants.iter().map(Tenant::id));
            let next = turns.into_iter().min().unwrap().tenant;
            accounts.sent(Duration::ZERO, next, request, Passage::OutOfTurn);
            sent[next.key.0 as usize - 1] += 1;
        }
        assert_eq!(sent, [300, 600]);
    }
}
