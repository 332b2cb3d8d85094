//! One key's counts, and what a request holds of them.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderMap;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Context, headers};
use crate::core::config::Quota;
use crate::core::engine::{Cause, Failure};
use crate::core::quota::{Account, Balance, Claim, Demand, Now, SeatId, Seats, UsualAnswer};
use crate::core::record::Usage;
use crate::core::sync::lock;

/// A request calls [`Self::admit`] before its body is read. Once it is planned, it calls [`Permit::claim`] and then
/// [`Permit::reserve`].
pub struct LimitedKey {
    pub(super) name: Arc<str>,
    context: Arc<Context>,
    counts: Mutex<Counts>,
}

struct Counts {
    quota: Quota,
    seats: Seats,
    /// Wakes each request in the line.
    turns: HashMap<SeatId, oneshot::Sender<()>>,
    account: Account,
    usual_answer: UsualAnswer,
}

/// A request's seat under its key's `concurrency`, or its place in the line. It is given up when it is dropped.
pub struct Permit {
    key: Arc<LimitedKey>,
    id: SeatId,
    /// What the request has cost of the rate.
    rate_cost: u32,
}

/// A request's wait for its seat.
pub struct Turn {
    seated: oneshot::Receiver<()>,
    max_wait: Duration,
}

/// Tokens that are held for a request. It borrows nothing, so it can outlive the request, as a response that runs in
/// the background does. If it is dropped without [`Self::settle`], the request has cost nothing.
pub struct Reservation {
    key: Arc<LimitedKey>,
    demand: Demand,
    reserved: u64,
    used: u64,
}

pub struct KeyStatus {
    /// The requests that it has open on this replica.
    pub open: u64,
    pub waiting: usize,
    pub budgets: Vec<Balance>,
}

impl LimitedKey {
    pub(super) fn new(name: Arc<str>, context: Arc<Context>) -> Self {
        let account = Account::new(context.run.clone());
        let counts = Counts {
            quota: Quota::default(),
            seats: Seats::default(),
            turns: HashMap::new(),
            account,
            usual_answer: UsualAnswer::default(),
        };
        Self { name, context, counts: Mutex::new(counts) }
    }

    /// Counts a request that has just arrived. One that is refused costs nothing.
    pub async fn admit(self: &Arc<Self>) -> Result<Permit, Failure> {
        let id = {
            let Counts { quota, seats, .. } = &mut *lock(&self.counts);
            seats.arrive(quota)?
        };
        let mut permit = Permit { key: self.clone(), id, rate_cost: 0 };
        permit.rate_cost = self.count_against_rate().await?;
        Ok(permit)
    }

    /// Returns what the request has cost of the rate.
    pub async fn count_against_rate(self: &Arc<Self>) -> Result<u32, Failure> {
        if lock(&self.counts).quota.rate.is_none() {
            return Ok(0);
        }
        self.context.outbox.refresh(self).await;
        let cost = self.with_account(Account::count_request)?;
        self.context.outbox.publish(self);
        Ok(cost)
    }

    /// Adds the `x-ratelimit-*` headers, as the limits stand now.
    pub fn state_limits_in(&self, reply: &mut HeaderMap) {
        let (requests, tokens) = self.with_account(|account, quota, now| {
            (account.request_headroom(quota, now), account.token_headroom(quota, now.time))
        });
        headers::insert(reply, headers::REQUESTS, requests);
        headers::insert(reply, headers::TOKENS, tokens);
    }

    pub(super) fn set_quota(&self, quota: Quota) {
        let mut counts = lock(&self.counts);
        if counts.quota.rate != quota.rate {
            counts.account.reconfigure(&quota);
        }
        counts.quota = quota;
        counts.promote();
    }

    pub(super) fn status(&self) -> Option<KeyStatus> {
        let Counts { quota, seats, account, .. } = &*lock(&self.counts);
        quota.is_limited().then(|| KeyStatus {
            open: seats.taken(),
            waiting: seats.waiting(),
            budgets: account.balances(quota, self.context.now().time).collect(),
        })
    }

    /// Returns whether it has a limit that holds across replicas.
    pub(super) fn is_shared(&self) -> bool {
        self.with_account(|_, quota, _| quota.rate.is_some() || !quota.tokens.is_empty())
    }

    pub(super) fn can_be_forgotten(&self) -> bool {
        let Counts { quota, seats, account, .. } = &*lock(&self.counts);
        !quota.is_limited() && seats.is_idle() && account.is_blank(self.context.now().time)
    }

    pub(super) fn with_account<T>(&self, work: impl FnOnce(&mut Account, &Quota, Now) -> T) -> T {
        let Counts { quota, account, .. } = &mut *lock(&self.counts);
        work(account, quota, self.context.now())
    }
}

impl Counts {
    fn promote(&mut self) {
        while let Some(id) = self.seats.promote(&self.quota) {
            if let Some(turn) = self.turns.remove(&id) {
                // If the request has just given up, its permit returns the seat.
                turn.send(()).ok();
            }
        }
    }
}

impl Permit {
    pub fn usual_answer(&self) -> UsualAnswer {
        lock(&self.key.counts).usual_answer
    }

    /// Takes the request's seat. Returns its turn if it has to wait for one.
    pub fn claim(&self, demand: Demand) -> Result<Option<Turn>, Failure> {
        let counts = &mut *lock(&self.key.counts);
        demand.check_size(&counts.quota)?;
        let claim = counts.seats.claim(&counts.quota, self.id)?;
        let mut turn = None;
        if let (Claim::Waiting, Some(wait)) = (claim, counts.quota.wait) {
            let (sender, seated) = oneshot::channel();
            counts.turns.insert(self.id, sender);
            turn = Some(Turn { seated, max_wait: wait.max_time });
        }
        if turn.is_some()
            && let Err(failure) = counts.account.check(&counts.quota, demand, self.key.context.now().time)
            && !failure.may_be_retried()
        {
            // The budget is spent for a long time, so a seat would be of no use.
            return Err(failure);
        }
        Ok(turn)
    }

    /// Holds tokens for the request. Returns `None` if it runs no model, or its key has no budget.
    pub async fn reserve(&self, demand: Demand) -> Result<Option<Reservation>, Failure> {
        let key = &self.key;
        if demand.needed == 0 || lock(&key.counts).quota.tokens.is_empty() {
            return Ok(None);
        }
        // A request that was counted against the rate has read the others' use already.
        if self.rate_cost == 0 {
            key.context.outbox.refresh(key).await;
        }
        let reserved = key.with_account(|account, quota, now| account.reserve(quota, demand, now.time))?;
        key.context.outbox.publish(key);
        Ok(Some(Reservation { key: key.clone(), demand, reserved, used: 0 }))
    }

    /// Gives up the permit of a request that one of the key's limits has refused, which then uses none of the rate.
    pub fn refund(self) {
        if self.rate_cost > 0 {
            self.key.with_account(|account, quota, now| account.refund_request(quota, self.rate_cost, now));
            self.key.context.outbox.publish(&self.key);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = lock(&self.key.counts);
        counts.turns.remove(&self.id);
        counts.seats.leave(self.id);
        counts.promote();
    }
}

impl Turn {
    pub async fn wait(self) -> Result<(), Failure> {
        let Self { seated, max_wait } = self;
        if let Ok(Ok(())) = timeout(max_wait, seated).await {
            return Ok(());
        }
        let message =
            format!("this key was still at its concurrency after its max_wait of {max_wait:?}; try again");
        Err(Failure::new(Cause::KeyConcurrency, message))
    }
}

impl Reservation {
    pub fn check_unspent(&self) -> Result<(), Failure> {
        self.key.with_account(|account, quota, now| account.check_unspent(quota, now.time))
    }

    /// Charges the key for what a record bills, in place of what was held.
    pub fn settle(mut self, usage: &Usage) {
        let output = usage.completion_tokens.unwrap_or(0);
        self.used = usage.prompt_tokens.unwrap_or(0).saturating_add(output);
        lock(&self.key.counts).usual_answer.learn(self.demand, output);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self { key, reserved, used, .. } = &*self;
        key.with_account(|account, quota, now| account.settle(quota, *reserved, *used, now.time));
        if *used > 0 {
            key.context.is_unsaved.store(true, Ordering::SeqCst);
        }
        key.context.outbox.publish(key);
    }
}
