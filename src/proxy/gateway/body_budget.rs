//! The memory that requests hold, by key: `limits.bodies`. It counts bytes, because a count of bodies would not do:
//! 1,000 bodies of 10 MB are 10 GB.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;

use super::bounds::is_shared;
use crate::core::config::Config;
use crate::core::engine::{Cause, Failure};
use crate::core::holdings::{Admission, Bound, Holder, Rank};
use crate::core::sync::lock;
use crate::proxy::net::{BoundKind, Exchange, PushOut, SharedBound, Stake};

/// Less than this, beside a body, is part of what any request takes, which `limits.connections` bounds.
pub const NEGLIGIBLE: usize = 4 << 10;

pub struct BodyBudget {
    /// The bytes that are in use.
    pub charged: Arc<SharedBound>,
    /// The room set aside for the lengths that clients claim. It is only address space until it is written to, so a
    /// false claim keeps nobody out.
    preallocated: AtomicUsize,
}

/// All that one request holds of the budget. If its key is the largest holder, it may be pushed out as a whole.
pub struct RequestMemory {
    budget: Arc<BodyBudget>,
    bound: Bound,
    pub is_shared: bool,
    pub exchange: Arc<Exchange>,
    stake: Mutex<Stake>,
}

/// One buffer's part of a request's memory, which is given back when this is dropped.
pub struct MemoryReservation {
    memory: Arc<RequestMemory>,
    charged: usize,
    preallocated: usize,
}

/// A body that counts against the budget for as long as it lives.
pub struct BudgetedBytes {
    pub bytes: Bytes,
    _reservation: MemoryReservation,
}

impl BodyBudget {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { charged: SharedBound::new(BoundKind::Bodies), preallocated: 0.into() })
    }

    /// Returns the memory of a request that holds nothing yet, and has shown no key.
    pub fn open(self: &Arc<Self>, config: &Config, exchange: Arc<Exchange>) -> Arc<RequestMemory> {
        let is_shared = is_shared(config);
        self.open_within(Bound::new(config.limits.bodies, config.limits.body, is_shared), is_shared, exchange)
    }

    /// Returns the memory of a request that has no client, and whose key does not count.
    pub fn open_aside(self: &Arc<Self>, limit: usize) -> Arc<RequestMemory> {
        self.open_within(Bound::new(limit, limit, false), false, Arc::default())
    }

    fn open_within(
        self: &Arc<Self>,
        bound: Bound,
        is_shared: bool,
        exchange: Arc<Exchange>,
    ) -> Arc<RequestMemory> {
        let owner: Weak<Exchange> = Arc::downgrade(&exchange);
        Arc::new(RequestMemory {
            budget: self.clone(),
            bound,
            is_shared,
            exchange,
            stake: Mutex::new(self.charged.stake(None, Rank::Waiting, Some(owner))),
        })
    }
}

impl RequestMemory {
    /// This must be called before anything is charged.
    pub fn set_holder(&self, holder: Holder) {
        if holder.is_some() {
            lock(&self.stake).set_holder(holder);
        }
    }

    /// Notes how far the request has come, which decides how soon it would be pushed out.
    pub fn rerank(&self, rank: Rank) {
        if self.is_shared {
            lock(&self.stake).rerank(rank);
        }
    }

    /// Returns a reservation that holds nothing yet.
    pub fn reservation(self: &Arc<Self>) -> MemoryReservation {
        MemoryReservation { memory: self.clone(), charged: 0, preallocated: 0 }
    }

    /// Returns a reservation for memory that the gateway needs beside a body. A request that has the budget to itself
    /// always gets it, so that a body of the largest size can be served under any limit.
    pub fn overhead(self: &Arc<Self>, bytes: usize) -> Result<MemoryReservation, Failure> {
        let mut reservation = self.reservation();
        if bytes < NEGLIGIBLE {
            return Ok(reservation);
        }
        let mut stake = lock(&self.stake);
        if !stake.grow_if(bytes, |holdings, claim| holdings.total() == claim.amount())
            && !stake.grow(bytes, self.bound)
        {
            return Err(self.refusal());
        }
        reservation.charged = bytes;
        Ok(reservation)
    }

    pub fn refusal(&self) -> Failure {
        let whose = if self.is_shared { ", and this key is among those that use the most" } else { "" };
        let message =
            format!("the gateway holds all the bodies that it can (limits.bodies){whose}; try again");
        Failure::new(Cause::Overloaded, message)
    }
}

impl MemoryReservation {
    /// Returns whether this many more bytes would be granted as things are.
    pub fn has_room(&self, bytes: usize) -> bool {
        let RequestMemory { budget, bound, stake, .. } = &*self.memory;
        let stake = lock(stake);
        budget.charged.with(|holdings| {
            let is_refused = holdings.admission(stake.holder(), bytes, *bound) == Admission::Refused;
            if is_refused {
                holdings.count_shortage();
            }
            !is_refused
        })
    }

    /// Charges the bytes if the key may have them, and returns whether it did.
    pub fn charge(&mut self, bytes: usize) -> bool {
        let is_granted = bytes == 0 || lock(&self.memory.stake).grow(bytes, self.memory.bound);
        self.count_if(is_granted, bytes)
    }

    /// Charges the bytes only if half of the budget is still free afterwards, or if it is a much larger holder that has
    /// taken that half. It pushes nobody out. Returns whether it charged them.
    pub fn charge_if_spare(&mut self, bytes: usize) -> bool {
        let limit = self.memory.bound.limit;
        let is_granted = lock(&self.memory.stake).grow_if(bytes, |holdings, claim| {
            let total = holdings.total().saturating_add(bytes);
            total <= limit / 2 || total <= limit && holdings.is_minor(&claim.holder, bytes)
        });
        self.count_if(is_granted, bytes)
    }

    /// Charges or gives back the difference to `bytes`. Returns false if the key may not have that much.
    pub fn resize(&mut self, bytes: usize) -> bool {
        if bytes >= self.charged {
            return self.charge(bytes - self.charged);
        }
        self.shrink_to(bytes);
        true
    }

    /// Gives back what it holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        if bytes < self.charged {
            lock(&self.memory.stake).shrink(self.charged - bytes);
            self.charged = bytes;
        }
    }

    /// As [`Self::resize`], for memory that is in use already, and so has to count even beyond the limit.
    pub fn resize_anyway(&mut self, bytes: usize) {
        if !self.resize(bytes) {
            let missing = bytes - self.charged;
            let is_granted = lock(&self.memory.stake).grow_if(missing, |_, _| true);
            self.count_if(is_granted, missing);
        }
    }

    /// Returns whether a buffer of this length may be allocated before its bytes arrive.
    pub fn preallocate(&mut self, length: usize) -> bool {
        let add = |total: usize| total.checked_add(length).filter(|sum| *sum <= self.memory.bound.limit);
        let fits = self.memory.budget.preallocated.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.preallocated += length;
        }
        fits
    }

    /// Hands all that this holds over to `bytes`.
    pub fn attach_to(&mut self, bytes: Bytes) -> BudgetedBytes {
        let empty = self.memory.reservation();
        BudgetedBytes { bytes, _reservation: std::mem::replace(self, empty) }
    }

    pub fn refusal(&self) -> Failure {
        self.memory.refusal()
    }

    /// Ends the request, which cannot go on without the memory that it was refused.
    pub fn give_up(&self) {
        self.memory.exchange.push_out(BoundKind::Bodies);
    }

    fn count_if(&mut self, is_granted: bool, bytes: usize) -> bool {
        if is_granted {
            self.charged += bytes;
        }
        is_granted
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.shrink_to(0);
        if self.preallocated > 0 {
            self.memory.budget.preallocated.fetch_sub(self.preallocated, Relaxed);
        }
    }
}
