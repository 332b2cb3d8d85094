//! [`Holdings`] behind a lock, with claims that are given back when they are dropped.

use std::sync::{Arc, Mutex, Weak};

use crate::core::holdings::{Bound, Claim, Holder, Holdings, Rank};
use crate::core::sync::lock;

/// A bound that all keys share.
pub struct SharedBound {
    kind: BoundKind,
    holdings: Mutex<Holdings<Owner>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BoundKind {
    Bodies,
    Connections,
    Confirmations,
}

/// A request or a connection that can be made to give up what it holds.
pub trait PushOut: Send + Sync {
    /// Starts to end it. This must not wait, or take a lock under which a [`Stake`] is used.
    fn push_out(&self, bound: BoundKind);
}

/// It is `None` for a claim on a bound from which nothing is ever pushed out.
pub type Owner = Option<Weak<dyn PushOut>>;

/// One request's or connection's part of a bound.
pub struct Stake {
    bound: Arc<SharedBound>,
    claim: Claim,
    owner: Owner,
}

impl SharedBound {
    pub fn new(kind: BoundKind) -> Arc<Self> {
        Arc::new(Self { kind, holdings: Mutex::default() })
    }

    /// Runs `work` under the lock, and afterwards ends whatever it has pushed out.
    pub fn with<T>(&self, work: impl FnOnce(&mut Holdings<Owner>) -> T) -> T {
        let mut holdings = lock(&self.holdings);
        let result = work(&mut holdings);
        let pushed_out = holdings.take_pushed_out();
        drop(holdings);
        for owner in pushed_out.iter().flatten().filter_map(Weak::upgrade) {
            owner.push_out(self.kind);
        }
        result
    }

    /// Returns a stake that holds nothing yet.
    pub fn stake(self: &Arc<Self>, holder: Holder, rank: Rank, owner: Owner) -> Stake {
        Stake { bound: self.clone(), claim: Claim::new(holder, rank), owner }
    }
}

impl Stake {
    pub fn amount(&self) -> usize {
        self.claim.amount()
    }

    pub fn holder(&self) -> &Holder {
        &self.claim.holder
    }

    /// Grows by the bound's policy, which may push others out. Returns whether it did.
    pub fn grow(&mut self, amount: usize, bound: Bound) -> bool {
        self.bound.with(|holdings| holdings.request(&mut self.claim, amount, bound, &self.owner))
    }

    /// Grows if `allows` says so, whatever the limit. Returns whether it did.
    pub fn grow_if(
        &mut self,
        amount: usize,
        allows: impl FnOnce(&mut Holdings<Owner>, &Claim) -> bool,
    ) -> bool {
        let Self { bound, claim, owner } = self;
        bound.with(|holdings| allows(holdings, claim) && holdings.add(claim, amount, owner))
    }

    pub fn shrink(&mut self, amount: usize) {
        if amount > 0 {
            self.bound.with(|holdings| holdings.remove(&mut self.claim, amount));
        }
    }

    pub fn rerank(&mut self, rank: Rank) {
        self.bound.with(|holdings| {
            if !holdings.is_pushed_out(&self.claim) {
                holdings.reassign(&mut self.claim, rank, &self.owner);
            }
        });
    }

    /// Passes the stake to another owner. If it was pushed out, it counts again.
    pub fn reassign(&mut self, rank: Rank, owner: Weak<dyn PushOut>) {
        self.owner = Some(owner);
        self.bound.with(|holdings| holdings.reassign(&mut self.claim, rank, &self.owner));
    }

    /// Exchanges what it holds for `amount` in the name of `holder`, by the bound's policy. Returns whether it did.
    pub fn transfer(&mut self, holder: Holder, amount: usize, bound: Bound) -> bool {
        let Self { bound: shared, claim, owner } = self;
        shared.with(|holdings| {
            let old_amount = claim.amount();
            holdings.remove(claim, old_amount);
            let old_holder = std::mem::replace(&mut claim.holder, holder);
            let is_granted = holdings.request(claim, amount, bound, owner);
            if !is_granted {
                claim.holder = old_holder;
                holdings.add(claim, old_amount, owner);
            }
            is_granted
        })
    }

    /// Names the holder of a stake that holds nothing yet.
    pub fn set_holder(&mut self, holder: Holder) {
        debug_assert_eq!(self.amount(), 0);
        self.claim.holder = holder;
    }
}

impl Drop for Stake {
    fn drop(&mut self) {
        self.shrink(self.amount());
    }
}
