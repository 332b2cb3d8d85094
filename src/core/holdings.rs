//! Divides a bound that all keys share, such as the memory for bodies, so that the largest holder loses first.
//!
//! It is the push-out policy of shared-memory switches, known as longest queue drop, with some headroom:
//!
//! 1. Anyone gets what fits below the headroom.
//! 2. The headroom is for *minor* holders: those that would hold at most half as much as the largest.
//! 3. At the limit, a minor holder pushes out claims of the largest. The factor of two keeps holders of like size from
//!    pushing each other out by turns.
//!
//! An idle claim costs nothing to lose, so one of those goes before anyone is refused or loses work.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use foldhash::fast::FixedState;

/// A key's name. All callers without a key are the one holder `None`.
pub type Holder = Option<Arc<str>>;

/// Who holds how much of one bound. `V` is the means to tell a claim's owner that it has been pushed out.
pub struct Holdings<V> {
    holders: HashMap<Holder, Holding<V>, FixedState>,
    total: usize,
    claims_made: u64,
    shortages: u64,
    pushed_out: Vec<V>,
    /// The last holding that was emptied. Using it again spares most requests an allocation.
    spare: Option<Holding<V>>,
}

struct Holding<V> {
    held: usize,
    /// The amounts, in the order in which they would be pushed out.
    claims: BTreeMap<(Rank, u64), (usize, V)>,
}

/// What one request or connection holds. One that was pushed out counts no more, and cannot grow.
pub struct Claim {
    pub holder: Holder,
    rank: Rank,
    order: u64,
    amount: usize,
}

/// A holder's claims are pushed out in this order. Of idle ones the oldest goes first, and of the others the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// A connection without a request.
    Idle,
    /// A request that has not reached an engine.
    Waiting,
    /// A reply that its client has not taken.
    Unread,
    Running,
}

#[derive(Clone, Copy)]
pub struct Bound {
    pub limit: usize,
    /// The top of the limit, which is kept for minor holders.
    headroom: usize,
    /// Up to this amount, any holder may use the headroom.
    floor: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Fits,
    /// The amount fits once the largest holder has lost as much.
    Displaces,
    Refused,
}

/// A connection is keyless until its first request. So many of the newest may be any key's, and are not taken for idle.
const NEWCOMERS: usize = 128;

impl Bound {
    /// A bound that is not shared has no headroom, since there is nobody to keep it for.
    pub fn new(limit: usize, floor: usize, is_shared: bool) -> Self {
        Self { limit, headroom: if is_shared { limit / 8 } else { 0 }, floor }
    }
}

impl Claim {
    pub fn new(holder: Holder, rank: Rank) -> Self {
        Self { holder, rank, order: 0, amount: 0 }
    }

    pub fn amount(&self) -> usize {
        self.amount
    }

    fn key(&self) -> (Rank, u64) {
        (self.rank, self.order)
    }
}

impl<V> Default for Holdings<V> {
    fn default() -> Self {
        Self {
            holders: HashMap::default(),
            total: 0,
            claims_made: 0,
            shortages: 0,
            pushed_out: Vec::new(),
            spare: None,
        }
    }
}

impl<V: Clone> Holdings<V> {
    pub fn total(&self) -> usize {
        self.total
    }

    /// Returns how often a claim has been refused, or has pushed others out.
    pub fn shortages(&self) -> u64 {
        self.shortages
    }

    /// Returns each holder with what it holds, in no order.
    pub fn by_holder(&self) -> impl Iterator<Item = (&Holder, usize)> {
        self.holders.iter().map(|(holder, holding)| (holder, holding.held))
    }

    /// Returns the owners of the claims that have been pushed out since the last call. The caller must end them.
    pub fn take_pushed_out(&mut self) -> Vec<V> {
        std::mem::take(&mut self.pushed_out)
    }

    pub fn admission(&self, holder: &Holder, amount: usize, bound: Bound) -> Admission {
        let total = self.total.saturating_add(amount);
        if total <= bound.limit - bound.headroom {
            return Admission::Fits;
        }
        let is_minor = self.is_minor(holder, amount);
        if total <= bound.limit && (is_minor || self.held_by(holder) + amount <= bound.floor) {
            Admission::Fits
        } else if is_minor {
            Admission::Displaces
        } else {
            Admission::Refused
        }
    }

    /// Returns whether the holder, with this much more, would hold at most half as much as the largest.
    pub fn is_minor(&self, holder: &Holder, amount: usize) -> bool {
        let wanted = self.held_by(holder).saturating_add(amount);
        self.by_holder().any(|(other, held)| other != holder && held / 2 >= wanted)
    }

    /// Counts a refusal that the caller has made on the word of [`Self::admission`].
    pub fn count_shortage(&mut self) {
        self.shortages += 1;
    }

    /// Adds to the claim by the policy, and returns whether it did.
    pub fn request(&mut self, claim: &mut Claim, amount: usize, bound: Bound, owner: &V) -> bool {
        let admission = self.admission(&claim.holder, amount, bound);
        if admission != Admission::Fits {
            if self.is_pushed_out(claim) {
                return false;
            }
            self.shortages += 1;
            if !self.push_out_idle(&claim.holder, bound.limit) {
                if admission == Admission::Refused {
                    return false;
                }
                self.push_out_largest(amount.min(self.total + amount - bound.limit));
            }
        }
        self.add(claim, amount, owner)
    }

    /// Adds to the claim whatever the limit. It returns false only if the claim has been pushed out.
    pub fn add(&mut self, claim: &mut Claim, amount: usize, owner: &V) -> bool {
        if amount == 0 {
            return true;
        }
        if claim.amount == 0 {
            self.claims_made += 1;
            claim.order = if claim.rank == Rank::Idle { self.claims_made } else { !self.claims_made };
            let empty = || self.spare.take().unwrap_or(Holding { held: 0, claims: BTreeMap::new() });
            let holding = self.holders.entry(claim.holder.clone()).or_insert_with(empty);
            holding.claims.insert(claim.key(), (amount, owner.clone()));
            holding.held += amount;
        } else {
            let Some(holding) = self.holders.get_mut(&claim.holder) else { return false };
            let Some((held, _)) = holding.claims.get_mut(&claim.key()) else { return false };
            *held += amount;
            holding.held += amount;
        }
        claim.amount += amount;
        self.total += amount;
        true
    }

    /// Takes from the claim, which must have that much.
    pub fn remove(&mut self, claim: &mut Claim, amount: usize) {
        claim.amount -= amount;
        self.take(&claim.holder, claim.key(), amount);
    }

    /// Gives the claim another rank and owner. One that was pushed out counts again.
    pub fn reassign(&mut self, claim: &mut Claim, rank: Rank, owner: &V) {
        let amount = claim.amount;
        self.remove(claim, amount);
        claim.rank = rank;
        self.add(claim, amount, owner);
    }

    pub fn is_pushed_out(&self, claim: &Claim) -> bool {
        let has_claim = |holding: &Holding<V>| holding.claims.contains_key(&claim.key());
        claim.amount > 0 && !self.holders.get(&claim.holder).is_some_and(has_claim)
    }

    /// Pushes out the oldest idle claim without a key, unless it is a newcomer. Returns whether it did.
    pub fn push_out_keyless(&mut self, limit: usize) -> bool {
        self.shortages += 1;
        self.has_idle(&None, limit) && self.push_out_first(&None) > 0
    }

    /// Pushes out an idle claim of the largest holder that has one, unless that is a key with less than `claimant`.
    fn push_out_idle(&mut self, claimant: &Holder, limit: usize) -> bool {
        let own = self.held_by(claimant);
        let may_lose = |(holder, held): &(&Holder, usize)| {
            (holder.is_none() || *held >= own) && self.has_idle(holder, limit)
        };
        let loser = self.by_holder().filter(may_lose).max_by_key(|(_, held)| *held);
        let loser = loser.map(|(holder, _)| holder.clone());
        loser.is_some_and(|loser| self.push_out_first(&loser) > 0)
    }

    fn has_idle(&self, holder: &Holder, limit: usize) -> bool {
        let spared = if holder.is_none() { NEWCOMERS.min(limit / 4) } else { 0 };
        let claim = self.holders.get(holder).and_then(|holding| holding.claims.keys().nth(spared));
        claim.is_some_and(|(rank, _)| *rank == Rank::Idle)
    }

    /// The largest holder must have at least `amount`, as it does for a minor claimant.
    fn push_out_largest(&mut self, mut amount: usize) {
        let largest = self.by_holder().max_by_key(|(_, held)| *held).map(|(holder, _)| holder.clone());
        let Some(largest) = largest else { return };
        while amount > 0 && self.holders.contains_key(&largest) {
            amount = amount.saturating_sub(self.push_out_first(&largest));
        }
    }

    /// Returns the amount that this frees.
    fn push_out_first(&mut self, holder: &Holder) -> usize {
        let first = self.holders.get(holder).and_then(|holding| holding.claims.first_key_value());
        let Some((&key, &(amount, ref owner))) = first else { return 0 };
        self.pushed_out.push(owner.clone());
        self.take(holder, key, amount);
        amount
    }

    fn take(&mut self, holder: &Holder, key: (Rank, u64), amount: usize) {
        let Some(holding) = self.holders.get_mut(holder) else { return };
        let Some((held, _)) = holding.claims.get_mut(&key) else { return };
        *held -= amount;
        if *held == 0 {
            holding.claims.remove(&key);
        }
        holding.held -= amount;
        self.total -= amount;
        if holding.held == 0 {
            self.spare = self.holders.remove(holder);
        }
    }

    fn held_by(&self, holder: &Holder) -> usize {
        self.holders.get(holder).map_or(0, |holding| holding.held)
    }
}

#[cfg(test)]
mod tests;
