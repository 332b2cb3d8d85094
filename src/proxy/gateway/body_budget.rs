//! The memory for all bodies that are held whole, of requests and of replies: `limits.bodies`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use crate::core::config::Config;
use crate::core::engine::{Cause, Failure};

/// It counts bytes, because a count of bodies would not do: 1,000 bodies of 10 MB are 10 GB.
#[derive(Default)]
pub struct BodyBudget {
    /// The bytes that have arrived.
    charged: AtomicUsize,
    /// The room set aside for the lengths that clients claim. It is only address space until it is written to, so a
    /// false claim keeps nobody out.
    preallocated: AtomicUsize,
}

/// One body's part of the budget, which is given back when this is dropped.
pub struct Reservation {
    budget: Arc<BodyBudget>,
    /// The limit for all bodies together.
    limit: usize,
    charged: usize,
    preallocated: usize,
}

/// A body that counts against the budget for as long as it lives.
pub struct BudgetedBytes {
    pub bytes: Bytes,
    _reservation: Reservation,
}

impl BodyBudget {
    /// Returns a reservation that holds nothing yet.
    pub fn reservation(self: &Arc<Self>, config: &Config) -> Reservation {
        Reservation { budget: self.clone(), limit: config.limits.bodies, charged: 0, preallocated: 0 }
    }
}

impl Reservation {
    /// Returns whether this many more bytes would fit as things are.
    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.limit.saturating_sub(self.budget.charged.load(Relaxed))
    }

    /// Returns whether the bytes fit. They count either way, since they have arrived.
    pub fn charge(&mut self, bytes: usize) -> bool {
        self.charged += bytes;
        bytes <= self.limit.saturating_sub(self.budget.charged.fetch_add(bytes, Relaxed))
    }

    /// Charges the bytes only if half of the budget is still free afterwards, and returns whether it did.
    pub fn charge_if_spare(&mut self, bytes: usize) -> bool {
        let is_spare = try_add(&self.budget.charged, bytes, self.limit / 2);
        if is_spare {
            self.charged += bytes;
        }
        is_spare
    }

    /// Returns whether a buffer of this length may be allocated before its bytes arrive.
    pub fn preallocate(&mut self, length: usize) -> bool {
        let fits = try_add(&self.budget.preallocated, length, self.limit);
        if fits {
            self.preallocated += length;
        }
        fits
    }

    /// Hands all that this holds over to `bytes`.
    pub fn attach_to(&mut self, bytes: Bytes) -> BudgetedBytes {
        let empty = Self { budget: self.budget.clone(), limit: self.limit, charged: 0, preallocated: 0 };
        BudgetedBytes { bytes, _reservation: std::mem::replace(self, empty) }
    }
}

pub fn budget_is_full() -> Failure {
    Failure::new(Cause::Overloaded, "the gateway holds all the bodies that it can; try again")
}

fn try_add(total: &AtomicUsize, amount: usize, limit: usize) -> bool {
    total.try_update(Relaxed, Relaxed, |total| total.checked_add(amount).filter(|sum| *sum <= limit)).is_ok()
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.charged > 0 {
            self.budget.charged.fetch_sub(self.charged, Relaxed);
        }
        if self.preallocated > 0 {
            self.budget.preallocated.fetch_sub(self.preallocated, Relaxed);
        }
    }
}

impl AsRef<[u8]> for BudgetedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
