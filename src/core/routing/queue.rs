//! The requests that wait: a lane for each set of eligible backends, and in it a backlog for each tenant.

mod backlog;

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use self::backlog::{Backlog, Position, RatioTerms};
use super::event_rate::EventRate;
use super::gate::SHORT_PREFILL;
use super::tenant::{KeyId, TenantId};
use super::{BackendId, QueueOrder, Ticket};

/// A request is overdue, and goes before its tenant's others, once its backends have done what they had pending when
/// it arrived, this many times the backlog that it joined, and twice its own work. So at worst it waits about this many
/// times as long as under first come, first served.
const OVERDUE_FACTOR: f64 = 1.25;
/// A place in the batch counts as this many tokens, so that time passes for the queue even if all is cached.
pub const SEQUENCE_TOKENS: u64 = 50;
/// A backlog's clock starts here, so that both a retry and a requeued request can be overdue in a new one.
const FIRST_CLOCK: u64 = 2;

pub type BackendSet = Arc<[BackendId]>;

/// Whether a request has been admitted before. Only a new one is shed for a full queue on its arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// It is a mirror's copy, which takes only room that nobody waits for, and never waits itself.
    Spare,
    #[default]
    New,
    /// It is new, and another key's request has been displaced to make room for it.
    Displacing,
    /// It has waited for other backends, as a whole backlog may have. It is overdue at once.
    Requeued,
    /// It has had its turn on a backend, and goes before its tenant's others.
    Retry,
}

#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<Ticket, QueueEntry>,
    /// Lanes keep a busy pool from hiding the requests for another. No lane is empty.
    lanes: BTreeMap<BackendSet, Lane>,
    holders: BTreeMap<KeyId, Holder>,
    bytes: u64,
    /// The request that [`Self::next_round_robin`] returned last.
    cursor: Option<Ticket>,
}

struct QueueEntry {
    tenant: TenantId,
    eligible: BackendSet,
    arrived_at: Duration,
    bytes: u64,
    tokens: u64,
    sequences: u64,
    position: Position,
    may_be_displaced: bool,
}

/// The requests that wait for one set of backends.
struct Lane {
    /// No backlog is empty.
    backlogs: BTreeMap<TenantId, Backlog>,
    short_requests: usize,
    /// Its requests that have been sent.
    departures: EventRate,
}

/// What one key has in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Holding {
    pub requests: usize,
    pub bytes: u64,
}

#[derive(Default)]
struct Holder {
    holding: Holding,
    displaceable: BTreeSet<Ticket>,
}

/// A request that is about to join the queue.
pub struct Waiter {
    pub ticket: Ticket,
    pub tenant: TenantId,
    pub precedence: Precedence,
    pub eligible: BackendSet,
    pub arrived_at: Duration,
    pub bytes: u64,
    /// The request's fewest uncached tokens on any target.
    pub tokens: u64,
    pub sequences: u64,
    /// The tokens that its targets have yet to prefill.
    pub pending: u64,
    /// The replicas with a queue for those targets, this one included. Theirs are taken to be as long as ours.
    pub queues: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the request that has waited longest, and when it arrived.
    pub fn oldest(&self) -> Option<(Ticket, Duration)> {
        self.entries.first_key_value().map(|(&ticket, entry)| (ticket, entry.arrived_at))
    }

    pub fn lanes(&self) -> impl Iterator<Item = &BackendSet> {
        self.lanes.keys()
    }

    pub fn holdings(&self) -> impl Iterator<Item = (KeyId, Holding)> {
        self.holders.iter().map(|(&key, holder)| (key, holder.holding))
    }

    /// Returns the key's newest request of those that have never been admitted before, and its bytes.
    pub fn newest_displaceable(&self, key: KeyId) -> Option<(Ticket, u64)> {
        let ticket = self.holders.get(&key)?.displaceable.last()?;
        Some((*ticket, self.entries[ticket].bytes))
    }

    pub fn push(&mut self, waiter: Waiter, order: QueueOrder) {
        let Waiter { ticket, tenant, precedence, eligible, arrived_at, bytes, tokens, sequences, .. } =
            waiter;
        let backlog = self.backlog(&eligible, tenant);
        let (clock, work_ahead) = backlog.map_or((FIRST_CLOCK, 0), |backlog| (backlog.clock, backlog.work));
        let work = work(tokens, sequences);
        let overdue_at = match precedence {
            Precedence::Spare | Precedence::New | Precedence::Displacing => {
                clock
                    + waiter.pending
                    + (OVERDUE_FACTOR * (waiter.queues * work_ahead) as f64) as u64
                    + 2 * work
            }
            Precedence::Requeued => clock - 1,
            Precedence::Retry => 0,
        };
        let terms = RatioTerms { arrival_clock: clock, size: ranking_size(work, order) };
        let position = Position { work, terms, overdue_at };
        let may_be_displaced = precedence < Precedence::Requeued;
        let entry =
            QueueEntry { tenant, eligible, arrived_at, bytes, tokens, sequences, position, may_be_displaced };
        self.insert(ticket, entry, clock, EventRate::new(arrived_at));
    }

    /// Moves a request to another lane, with credit for the time that it has waited.
    pub fn transfer(&mut self, ticket: Ticket, eligible: BackendSet) {
        let Some(entry) = self.entries.get(&ticket) else { return };
        let old_lane = &self.lanes[&entry.eligible];
        let (old_clock, departures) = (old_lane.backlogs[&entry.tenant].clock, old_lane.departures);
        let Some(mut entry) = self.take(ticket) else { return };
        let clock = self.backlog(&eligible, entry.tenant).map_or(old_clock, |backlog| backlog.clock);
        let Position { terms, overdue_at, .. } = &mut entry.position;
        terms.arrival_clock = clock.saturating_sub(old_clock - terms.arrival_clock);
        *overdue_at = (*overdue_at + clock).saturating_sub(old_clock);
        entry.eligible = eligible;
        self.insert(ticket, entry, clock, departures);
    }

    /// Removes a request, and returns whether it was in the queue.
    pub fn remove(&mut self, ticket: Ticket) -> bool {
        self.take(ticket).is_some()
    }

    /// Removes a request that has been sent.
    pub fn depart(&mut self, now: Duration, ticket: Ticket) {
        let Some(entry) = self.take(ticket) else { return };
        let Some(lane) = self.lanes.get_mut(&entry.eligible) else { return };
        lane.departures.add(now, 1);
        // Where tenants take turns, time passes for each only by its own requests.
        if lane.backlogs.len() > 1
            && let Some(backlog) = lane.backlogs.get_mut(&entry.tenant)
        {
            backlog.clock += entry.position.work;
        }
    }

    /// Advances the clock of each backlog that has `backend` to itself by the `tokens` of work that it has done.
    pub fn advance_clocks(&mut self, backend: BackendId, tokens: u64) {
        if tokens == 0 {
            return;
        }
        for (eligible, lane) in &mut self.lanes {
            if lane.backlogs.len() == 1 && eligible.contains(&backend) {
                lane.backlogs.values_mut().for_each(|backlog| backlog.clock += tokens);
            }
        }
    }

    /// Returns how long the requests that wait for any of these backends will take to leave, at the recent rate.
    /// Where none has left yet, those `in_flight` take at least as long as the first has waited, and so does each
    /// such round of the lane.
    pub fn expected_wait(&self, now: Duration, backends: &[BackendId], in_flight: u64) -> Duration {
        let lanes = self.lanes.iter().filter(|(eligible, _)| eligible.iter().any(|id| backends.contains(id)));
        let wait = |lane: &Lane| {
            let requests = lane.backlogs.values().map(Backlog::len).sum::<usize>() as u64;
            let by_rate = requests as f64 / lane.departures.per_second(now);
            Duration::try_from_secs_f64(by_rate).unwrap_or_else(|_| {
                let first = lane.backlogs.values().filter_map(|backlog| backlog.tickets().next()).min();
                let waited = first.map_or(Duration::ZERO, |ticket| now - self.entries[&ticket].arrived_at);
                let rounds = if in_flight == 0 { 1 } else { requests.div_ceil(in_flight) };
                waited.mul_f64(rounds as f64)
            })
        };
        lanes.map(|(_, lane)| wait(lane)).max().unwrap_or_default()
    }

    /// Updates a request's uncached tokens and its size, after the caches or the order have changed.
    pub fn resize(&mut self, ticket: Ticket, tokens: u64, order: QueueOrder) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let work = work(tokens, entry.sequences);
        let size = ranking_size(work, order);
        if entry.tokens == tokens && entry.position.terms.size == size {
            return;
        }
        let Some(lane) = self.lanes.get_mut(&entry.eligible) else { return };
        let Some(backlog) = lane.backlogs.get_mut(&entry.tenant) else { return };
        backlog.remove(ticket, entry.position);
        lane.short_requests -= usize::from(entry.is_short());
        entry.tokens = tokens;
        entry.position.work = work;
        entry.position.terms.size = size;
        backlog.add(ticket, entry.position);
        lane.short_requests += usize::from(entry.is_short());
    }

    pub fn reorder(&mut self, order: QueueOrder) {
        let waiting: Vec<_> = self.entries.iter().map(|(&ticket, entry)| (ticket, entry.tokens)).collect();
        for (ticket, tokens) in waiting {
            self.resize(ticket, tokens, order);
        }
    }

    /// Returns each waiting request in turn, one for each call.
    pub fn next_round_robin(&mut self) -> Option<Ticket> {
        let next = self.tickets_from_cursor().next().copied();
        self.cursor = next;
        next
    }

    pub fn is_overdue(&self, ticket: Ticket) -> bool {
        self.entries.get(&ticket).is_some_and(|entry| {
            entry.position.overdue_at < self.lanes[&entry.eligible].backlogs[&entry.tenant].clock
        })
    }

    /// Returns whether any waiting request could go to `backend`.
    pub fn is_waiting_for(&self, backend: BackendId) -> bool {
        self.lanes().any(|eligible| eligible.contains(&backend))
    }

    /// Returns whether a waiting request of any tenant but this one could go to `backend`.
    pub fn is_other_waiting_for(&self, backend: BackendId, tenant: TenantId) -> bool {
        let has_other = |lane: &Lane| lane.backlogs.keys().any(|&other| other != tenant);
        self.lanes.iter().any(|(eligible, lane)| has_other(lane) && eligible.contains(&backend))
    }

    pub fn has_short_request(&self, lane: &BackendSet) -> bool {
        self.lanes.get(lane).is_some_and(|lane| lane.short_requests > 0)
    }

    /// Returns the requests of one of the [lanes](Self::lanes).
    pub fn tickets_in(&self, lane: &BackendSet) -> impl Iterator<Item = Ticket> {
        self.lanes[lane].backlogs.values().flat_map(Backlog::tickets)
    }

    /// Returns the tenants that have requests in these lanes, each once.
    pub fn tenants_in(&self, lanes: &[BackendSet]) -> Vec<TenantId> {
        let mut tenants =
            Vec::from_iter(lanes.iter().flat_map(|lane| self.lanes[lane].backlogs.keys().copied()));
        tenants.sort();
        tenants.dedup();
        tenants
    }

    /// Returns a few of a tenant's requests from anywhere in the order: each lane's largest, which gains least from any
    /// cache, the newest of all, and the next `count` in round-robin order.
    pub fn sample<'q>(
        &'q self,
        lanes: &'q [BackendSet],
        tenant: TenantId,
        count: usize,
    ) -> impl Iterator<Item = Ticket> {
        let largest = lanes.iter().filter_map(move |eligible| self.backlog(eligible, tenant)?.largest());
        let newest = self.entries.keys().next_back();
        let others = newest.into_iter().chain(self.tickets_from_cursor().take(count));
        largest.chain(others.filter(move |ticket| self.entries[ticket].tenant == tenant).copied())
    }

    /// Returns a tenant's requests in these lanes, in the order in which they should leave.
    pub fn ranking<'q>(&'q self, lanes: &'q [BackendSet], tenant: TenantId) -> impl Iterator<Item = Ticket> {
        let backlogs = lanes.iter().filter_map(move |lane| Some((self.backlog(lane, tenant)?, lane.len())));
        backlog::ranking(backlogs, |ticket| self.is_overdue(ticket))
    }

    fn backlog(&self, eligible: &BackendSet, tenant: TenantId) -> Option<&Backlog> {
        self.lanes.get(eligible)?.backlogs.get(&tenant)
    }

    fn tickets_from_cursor(&self) -> impl Iterator<Item = &Ticket> {
        let later = self.entries.range((self.cursor.map_or(Unbounded, Excluded), Unbounded));
        later.chain(&self.entries).map(|(ticket, _)| ticket)
    }

    /// A new backlog starts at `clock`, and a new lane with these `departures`.
    fn insert(&mut self, ticket: Ticket, entry: QueueEntry, clock: u64, departures: EventRate) {
        let new_lane = || Lane { backlogs: BTreeMap::new(), short_requests: 0, departures };
        let lane = self.lanes.entry(entry.eligible.clone()).or_insert_with(new_lane);
        lane.backlogs.entry(entry.tenant).or_insert_with(|| Backlog::new(clock)).add(ticket, entry.position);
        lane.short_requests += usize::from(entry.is_short());
        let holder = self.holders.entry(entry.tenant.key).or_default();
        holder.holding.requests += 1;
        holder.holding.bytes += entry.bytes;
        if entry.may_be_displaced {
            holder.displaceable.insert(ticket);
        }
        self.bytes += entry.bytes;
        self.entries.insert(ticket, entry);
    }

    fn take(&mut self, ticket: Ticket) -> Option<QueueEntry> {
        let entry = self.entries.remove(&ticket)?;
        self.bytes -= entry.bytes;
        if let btree_map::Entry::Occupied(mut lane) = self.lanes.entry(entry.eligible.clone()) {
            lane.get_mut().remove(ticket, &entry);
            if lane.get().backlogs.is_empty() {
                lane.remove();
            }
        }
        if let btree_map::Entry::Occupied(mut holder) = self.holders.entry(entry.tenant.key) {
            let Holder { holding, displaceable } = holder.get_mut();
            holding.requests -= 1;
            holding.bytes -= entry.bytes;
            displaceable.remove(&ticket);
            if holding.requests == 0 {
                holder.remove();
            }
        }
        Some(entry)
    }
}

impl QueueEntry {
    fn is_short(&self) -> bool {
        self.tokens <= SHORT_PREFILL
    }
}

impl Lane {
    fn remove(&mut self, ticket: Ticket, entry: &QueueEntry) {
        self.short_requests -= usize::from(entry.is_short());
        if let btree_map::Entry::Occupied(mut backlog) = self.backlogs.entry(entry.tenant) {
            backlog.get_mut().remove(ticket, entry.position);
            if backlog.get().len() == 0 {
                backlog.remove();
            }
        }
    }
}

fn work(uncached_tokens: u64, sequences: u64) -> u64 {
    uncached_tokens + SEQUENCE_TOKENS * sequences
}

/// Returns the size by which a request is ranked. With one size for all, HRRN is first come, first served.
fn ranking_size(work: u64, order: QueueOrder) -> u64 {
    if order == QueueOrder::Hrrn { work } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_ten_thousand_is_that_of_a_full_sort() {
        let eligible: BackendSet = [BackendId::of("a")].into();
        let tenant = crate::core::routing::Tenant::default().id();
        let mut queue = Queue::default();
        let mut all = Vec::new();
        let mut clock = 0;
        let mut random = fastrand::Rng::with_seed(7);
        for ticket in (0..10_000).map(Ticket) {
            let tokens = random.u64(..200_000) >> random.u32(..12);
            let waiter = Waiter {
                ticket,
                tenant,
                precedence: Precedence::New,
                eligible: eligible.clone(),
                arrived_at: Duration::ZERO,
                bytes: 1,
                tokens,
                sequences: 0,
                pending: 1 << 40,
                queues: 1,
            };
            queue.push(waiter, QueueOrder::Hrrn);
            all.push((ticket, clock, tokens));
            let done = random.u64(..4).saturating_sub(2) * random.u64(..9000);
            queue.advance_clocks(eligible[0], done);
            clock += done;
        }
        let ratio = |&(_, came, tokens): &(Ticket, u64, u64)| match tokens {
            0 => f64::INFINITY,
            _ => (clock - came) as f64 / tokens as f64,
        };
        all.sort_by(|a, b| ratio(b).total_cmp(&ratio(a)));
        assert!(all[0].2 == 0 && queue.ranking(&[eligible], tenant).eq(all.iter().map(|entry| entry.0)));
    }
}
