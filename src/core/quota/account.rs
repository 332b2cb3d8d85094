//! A key's use of its `rate` and its `tokens`, over all replicas and their earlier runs.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::bucket::{Bucket, drained, time_to_drain};
use super::{Demand, RunId, RunShare};
use crate::core::config::{Period, Quota, TokenLimit};
use crate::core::engine::{Cause, Failure};

/// Beyond so many runs with use in the current windows, the one with the least is forgotten.
const MAX_RUNS: usize = 4096;
/// The SDKs of OpenAI and Anthropic ignore a longer `Retry-After`, and would come back within seconds.
const LONGEST_HEEDED_WAIT: Duration = Duration::from_secs(60);

/// Decides whether a request fits its key's rate and budgets.
///
/// - A request calls [`Self::count_request`] and [`Self::reserve`], and at its end [`Self::settle`]. Its tokens count
///   in the windows in which it ends, and its reservation in every window until then.
/// - With other replicas, [`Self::writes`] go to their common store and [`Self::merge`] takes what is there. If that is
///   done before each decision, all that a decision can miss is requests that were open beside it.
/// - While the store is out of reach, [`Self::split`] leaves this replica an equal part of what was left.
/// - [`Self::to_save`] and [`Self::adopt`] carry the tokens over a restart.
pub struct Account {
    run: RunId,
    own: RunShare,
    others: BTreeMap<RunId, OtherRun>,
    bucket: Bucket,
    /// The version of each share that the common store had when it was last read. It is `None` before the first read.
    stored: Option<BTreeMap<RunId, u64>>,
    split: Option<Split>,
}

/// Windows follow the calendar, and the rate a clock that is never set.
#[derive(Clone, Copy)]
pub struct Now {
    pub time: Timestamp,
    pub uptime: Duration,
}

/// How one budget stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub limit: TokenLimit,
    pub used: u64,
    pub reserved: u64,
    /// What this replica may still give out.
    pub left: u64,
    pub resets_at: Timestamp,
}

/// How one limit stands, as a client is told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub limit: u64,
    pub remaining: u64,
    /// The time until all of it is back.
    pub reset: Duration,
}

/// What the common store lacks, and what it need no longer keep.
#[derive(Debug, Default, PartialEq)]
pub struct Writes {
    pub put: Vec<(RunId, RunShare)>,
    pub delete: Vec<RunId>,
    /// The time for which some of the key's tokens still count.
    pub keep_for: Duration,
}

struct OtherRun {
    share: RunShare,
    /// Only a living run's reservations count.
    is_alive: bool,
}

struct Split {
    replicas: u32,
    /// How each budget stood at the split, and how much of that was this run's.
    before: Vec<(Balance, u64)>,
}

impl Account {
    pub fn new(run: RunId) -> Self {
        let (own, bucket) = (RunShare::default(), Bucket::default());
        Self { run, own, others: BTreeMap::new(), bucket, stored: None, split: None }
    }

    /// Takes up the quota of a new configuration. Use stays with its period.
    pub fn reconfigure(&mut self, quota: &Quota) {
        if let Some(rate) = quota.rate {
            self.bucket.fit(rate);
        }
    }

    /// Counts a request against the rate, and returns what [`Self::refund_request`] takes. A refused one costs nothing.
    pub fn count_request(&mut self, quota: &Quota, now: Now) -> Result<u32, Failure> {
        let Some(rate) = quota.rate else { return Ok(0) };
        // Each of the others may be counting one too.
        let cost = self.replicas_apart();
        self.bucket.take(rate, cost.into(), now.uptime).map_err(|wait| {
            let (requests, per, part) = (rate.requests, rate.per, self.part_note());
            let message = format!("this key has reached its rate of {requests} in {per:?}{part}");
            Failure::new(Cause::KeyRate, message).retry_after(wait)
        })?;
        self.own.requests += 1;
        self.note_level(quota, now);
        Ok(cost)
    }

    /// Takes a request back, because another of the key's limits has refused it.
    pub fn refund_request(&mut self, quota: &Quota, cost: u32, now: Now) {
        if cost > 0 {
            self.bucket.add_past(-f64::from(cost));
            self.own.requests -= 1;
            self.note_level(quota, now);
        }
    }

    /// Refuses a request for which a budget has too little left.
    pub fn check(&self, quota: &Quota, demand: Demand, now: Timestamp) -> Result<(), Failure> {
        let wait_for = |balance: &Balance| {
            let is_spent = balance.used.saturating_add(demand.needed) > balance.limit.tokens;
            // Otherwise room may come at any moment, as open requests end or the store returns.
            if is_spent { time_until(balance.resets_at, now) } else { Duration::ZERO }
        };
        let short = self.balances(quota, now).filter(|balance| balance.left < demand.needed);
        let Some(balance) = short.max_by_key(wait_for) else { return Ok(()) };
        let Balance { limit, used, reserved, left, resets_at } = balance;
        let message = format!(
            "this request needs about {} tokens, and this key has {left} left of its {limit}{}: {used} are used, and \
             {reserved} are reserved for open requests; the budget resets at {resets_at}",
            demand.needed,
            self.part_note(),
        );
        Err(lacks_tokens(message, wait_for(&balance)))
    }

    /// Refuses a request that has its reservation, if others have outgrown theirs and spent a whole budget since.
    pub fn check_unspent(&self, quota: &Quota, now: Timestamp) -> Result<(), Failure> {
        let spent = self.balances(quota, now).filter(|balance| balance.used >= balance.limit.tokens);
        let Some(Balance { limit, resets_at, .. }) = spent.max_by_key(|balance| balance.resets_at) else {
            return Ok(());
        };
        let message = format!(
            "this key spent its {limit} while this request was queued; the budget resets at {resets_at}"
        );
        Err(lacks_tokens(message, time_until(resets_at, now)))
    }

    /// Holds tokens for a request, and returns how many, for [`Self::settle`].
    pub fn reserve(&mut self, quota: &Quota, demand: Demand, now: Timestamp) -> Result<u64, Failure> {
        self.check(quota, demand, now)?;
        let reserved = demand.reserved.min(u64::MAX - self.own.reserved);
        self.own.reserved += reserved;
        self.own.version += 1;
        Ok(reserved)
    }

    /// Replaces a reservation by the tokens that were used, however many those are.
    pub fn settle(&mut self, quota: &Quota, reserved: u64, used: u64, now: Timestamp) {
        self.own.reserved -= reserved;
        self.own.version += 1;
        if used > 0 {
            for limit in &quota.tokens {
                self.own.add(limit.period, used, now);
            }
        }
    }

    pub fn balances(&self, quota: &Quota, now: Timestamp) -> impl Iterator<Item = Balance> {
        quota.tokens.iter().map(move |&limit| self.balance(limit, now))
    }

    pub fn request_headroom(&self, quota: &Quota, now: Now) -> Option<Headroom> {
        let rate = quota.rate?;
        let level = self.bucket.level(rate, now.uptime);
        let remaining = (f64::from(rate.burst) - level) as u64;
        Some(Headroom { limit: rate.burst.into(), remaining, reset: time_to_drain(rate, level) })
    }

    /// Returns the budget that has the least left.
    pub fn token_headroom(&self, quota: &Quota, now: Timestamp) -> Option<Headroom> {
        let Balance { limit, left, resets_at, .. } = self
            .balances(quota, now)
            .min_by_key(|balance| (balance.left, now.duration_since(balance.resets_at)))?;
        Some(Headroom { limit: limit.tokens, remaining: left, reset: time_until(resets_at, now) })
    }

    /// Takes all that the common store has for this key.
    pub fn merge(
        &mut self,
        quota: &Quota,
        shares: Vec<(RunId, RunShare)>,
        is_alive: impl Fn(&str) -> bool,
        now: Now,
    ) {
        // After a gap, the others' requests may be long past. While split, ours have stood for theirs.
        let follows_on = self.stored.is_some() && self.split.is_none();
        self.stored = Some(shares.iter().map(|(run, share)| (run.clone(), share.version)).collect());
        let mut new_requests = 0.0;
        let mut highest_level = 0.0_f64;
        for (run, share) in shares {
            let known = self.others.get(&run).map(|other| &other.share);
            if run == self.run || known.is_some_and(|known| known.version >= share.version) {
                continue;
            }
            if let Some(rate) = quota.rate {
                let level = (share.level - drained(rate, time_until(now.time, share.level_at))).max(0.0);
                highest_level = highest_level.max(level);
                new_requests += match known {
                    Some(known) => share.requests as f64 - known.requests as f64,
                    None => level.min(share.requests as f64),
                };
            }
            self.others.insert(run, OtherRun { share, is_alive: false });
        }
        // Both are lower bounds of the level that one bucket for all replicas would have.
        if let Some(rate) = quota.rate {
            if follows_on {
                self.bucket.add_past(new_requests);
            }
            self.bucket.raise_to(rate, highest_level, now.uptime);
        }
        for (run, other) in &mut self.others {
            other.is_alive = is_alive(run);
        }
        self.forget_old_runs(quota, now.time);
    }

    /// A dead run cannot fill a store that has come back empty, so whoever knows its share does. That waits for a read,
    /// since the store may have a later version than ours.
    pub fn writes(&self, now: Timestamp) -> Writes {
        let stored =
            |run: &RunId| self.stored.as_ref().and_then(|stored| stored.get(run)).map_or(0, |it| *it);
        let dead = self.others.iter().filter(|(_, other)| self.stored.is_some() && !other.is_alive);
        let ours_to_write = dead.map(|(run, other)| (run, &other.share)).chain([(&self.run, &self.own)]);
        let put = ours_to_write.filter(|(run, share)| share.version > stored(run));
        let in_store = self.stored.iter().flat_map(BTreeMap::keys);
        let last_end = self.shares().filter_map(|(_, share)| share.counts_until(now)).max();
        Writes {
            put: put.map(|(run, share)| (run.clone(), share.clone())).collect(),
            delete: in_store
                .filter(|run| **run != self.run && !self.others.contains_key(*run))
                .cloned()
                .collect(),
            keep_for: time_until(last_end.unwrap_or(now), now),
        }
    }

    /// The common store is out of reach, and may come back empty. Until [`Self::rejoin`], a later call changes no part.
    pub fn split(&mut self, quota: &Quota, replicas: u32, now: Timestamp) {
        self.stored = None;
        if self.split.is_none() {
            let with_own = |balance: Balance| (balance, self.own_claim(balance.limit.period, now));
            let before = self.balances(quota, now).map(with_own).collect();
            self.split = Some(Split { replicas: replicas.max(1), before });
        }
    }

    pub fn rejoin(&mut self) {
        self.split = None;
    }

    /// Returns the shares whose tokens still count.
    pub fn to_save(&self, now: Timestamp) -> BTreeMap<RunId, RunShare> {
        let counting = self.shares().filter(|(_, share)| share.counts_until(now).is_some());
        counting.map(|(run, share)| (run.clone(), share.clone())).collect()
    }

    /// Takes shares that some run has saved.
    pub fn adopt(&mut self, quota: &Quota, shares: BTreeMap<RunId, RunShare>, now: Timestamp) {
        for (run, share) in shares {
            let known = self.others.get(&run);
            if run != self.run && known.is_none_or(|known| known.share.version < share.version) {
                let is_alive = known.is_some_and(|known| known.is_alive);
                self.others.insert(run, OtherRun { share, is_alive });
            }
        }
        self.forget_old_runs(quota, now);
    }

    /// Returns whether no tokens are reserved, and none that were used still count.
    pub fn is_blank(&self, now: Timestamp) -> bool {
        self.own.reserved == 0 && self.shares().all(|(_, share)| share.counts_until(now).is_none())
    }

    fn balance(&self, limit: TokenLimit, now: Timestamp) -> Balance {
        let used = self.shares().map(|(_, share)| share.used(limit.period, now)).fold(0, u64::saturating_add);
        let resets_at = limit.period.end_after(now);
        let Some(split) = &self.split else {
            let alive = self.others.values().filter(|other| other.is_alive);
            let reserved =
                alive.map(|other| other.share.reserved).fold(self.own.reserved, u64::saturating_add);
            let left = limit.tokens.saturating_sub(used).saturating_sub(reserved);
            return Balance { limit, used, reserved, left, resets_at };
        };
        let is_this_window = |it: &Balance| it.limit.period == limit.period && it.resets_at == resets_at;
        let (taken_before, own_before) = match split.before.iter().find(|(it, _)| is_this_window(it)) {
            Some((balance, own)) => (balance.used.saturating_add(balance.reserved), *own),
            None => (used.saturating_sub(self.own.used(limit.period, now)), 0),
        };
        let part = limit.tokens.saturating_sub(taken_before) / u64::from(split.replicas);
        let left_of_part = part.saturating_add(own_before).saturating_sub(self.own_claim(limit.period, now));
        let reserved = self.own.reserved;
        let left = left_of_part.min(limit.tokens.saturating_sub(used).saturating_sub(reserved));
        Balance { limit, used, reserved, left, resets_at }
    }

    fn own_claim(&self, period: Period, now: Timestamp) -> u64 {
        self.own.used(period, now).saturating_add(self.own.reserved)
    }

    fn shares(&self) -> impl Iterator<Item = (&RunId, &RunShare)> {
        self.others.iter().map(|(run, other)| (run, &other.share)).chain([(&self.run, &self.own)])
    }

    fn note_level(&mut self, quota: &Quota, now: Now) {
        self.own.level = quota.rate.map_or(0.0, |rate| self.bucket.level(rate, now.uptime));
        self.own.level_at = now.time;
        self.own.version += 1;
    }

    fn forget_old_runs(&mut self, quota: &Quota, now: Timestamp) {
        let fills_bucket = |share: &RunShare| {
            quota.rate.is_some_and(|rate| share.level > drained(rate, time_until(now, share.level_at)))
        };
        self.others.retain(|_, OtherRun { share, is_alive }| {
            *is_alive || share.counts_until(now).is_some() || fills_bucket(share)
        });
        if self.others.len() > MAX_RUNS {
            let mut runs = Vec::from_iter(std::mem::take(&mut self.others));
            runs.sort_by_key(|(_, other)| (other.is_alive, other.share.largest_tally()));
            self.others.extend(runs.into_iter().rev().take(MAX_RUNS));
        }
    }

    fn replicas_apart(&self) -> u32 {
        self.split.as_ref().map_or(1, |split| split.replicas)
    }

    fn part_note(&self) -> String {
        match self.replicas_apart() {
            1 => String::new(),
            replicas => format!(" (this replica's part, as {replicas} replicas cannot reach each other)"),
        }
    }
}

fn lacks_tokens(message: String, wait: Duration) -> Failure {
    let failure = Failure::new(Cause::KeyTokens, message).retry_after(wait);
    if wait > LONGEST_HEEDED_WAIT { failure.without_retry() } else { failure }
}

/// It is zero if `end` is past.
fn time_until(end: Timestamp, start: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}
