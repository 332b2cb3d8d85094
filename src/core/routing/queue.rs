//! The requests that wait, and their order: highest response ratio next (HRRN). A request's ratio is
//! the work that its backends have done since it arrived, over its own. Work is counted in tokens of prefill.
//!
//! Ratios change all the time, so nothing is kept sorted by them. Requests of nearly one size form a
//! *size class*, which is kept by age, so that its oldest request bounds the ratio of all the rest.
//! That yields the exact order after reading only a few requests, however many wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, btree_map};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use super::event_rate::EventRate;
use super::gate::SHORT_PREFILL;
use super::{BackendId, QueueOrder, Ticket};

/// A request is overdue, and goes before all others, once its backends have done what they had pending when
/// it arrived, and this many times the queue that it joined. So at worst it waits about this many times as
/// long as under first come, first served.
const OVERDUE_FACTOR: u64 = 2;
/// A place in the batch counts as this many tokens, so that time passes for the queue even if all is cached.
pub const SEQUENCE_TOKENS: u64 = 50;
/// The sizes in one class share this many leading bits.
const CLASS_BITS: u32 = 4;
/// A lane's clock starts here, so that both a retry and a requeued request can be overdue in a new lane.
const FIRST_CLOCK: u64 = 2;

pub type BackendSet = Arc<[BackendId]>;

/// Whether a request has been admitted before. One that has is overdue at once, and is never shed for a full queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    #[default]
    New,
    /// It has waited for other backends, as a whole backlog may have.
    Requeued,
    /// It has had its turn on a backend, and goes before all others.
    Retry,
}

/// The waiting requests, in one lane for each set of eligible backends.
#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<Ticket, QueueEntry>,
    /// Lanes keep a busy pool from hiding the requests for another. No lane is empty.
    lanes: BTreeMap<BackendSet, Lane>,
    bytes: u64,
    /// The request that [`Self::next_round_robin`] returned last.
    cursor: Option<Ticket>,
}

struct QueueEntry {
    eligible: BackendSet,
    arrived_at: Duration,
    bytes: u64,
    tokens: u64,
    sequences: u64,
    terms: RatioTerms,
    /// The reading of the lane's clock after which the request is overdue.
    overdue_at: u64,
}

/// What a request's response ratio is computed from.
#[derive(Clone, Copy)]
struct RatioTerms {
    /// The lane's clock when the request arrived.
    arrival_clock: u64,
    size: u64,
}

/// The requests that wait for one set of backends.
struct Lane {
    /// The work that those backends have done, which is the lane's measure of time.
    clock: u64,
    /// The work of all its requests.
    work: u64,
    /// How many of them are short.
    short_requests: usize,
    /// Its requests that have been sent.
    departures: EventRate,
    /// The size classes, by the least size in each.
    classes: BTreeMap<u64, BTreeMap<Ticket, RatioTerms>>,
    /// All its requests, by when they are overdue.
    by_overdue_at: BTreeSet<(u64, Ticket)>,
}

/// A request that is about to join the queue.
pub struct Waiter {
    pub ticket: Ticket,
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

    pub fn push(&mut self, waiter: Waiter, order: QueueOrder) {
        let Waiter { ticket, precedence, eligible, arrived_at, bytes, tokens, sequences, pending, queues } =
            waiter;
        let lane = self
            .lanes
            .entry(eligible.clone())
            .or_insert_with(|| Lane::new(FIRST_CLOCK, EventRate::new(arrived_at)));
        let work = work(tokens, sequences);
        let overdue_at = match precedence {
            Precedence::New => lane.clock + pending + OVERDUE_FACTOR * (queues * lane.work + work),
            Precedence::Requeued => lane.clock - 1,
            Precedence::Retry => 0,
        };
        let terms = RatioTerms { arrival_clock: lane.clock, size: ranking_size(work, order) };
        let entry = QueueEntry { eligible, arrived_at, bytes, tokens, sequences, terms, overdue_at };
        lane.add(ticket, &entry);
        self.bytes += bytes;
        self.entries.insert(ticket, entry);
    }

    /// Moves a request to another lane, with credit for the time that it has waited.
    pub fn transfer(&mut self, ticket: Ticket, eligible: BackendSet) {
        let Some(entry) = self.entries.get(&ticket) else { return };
        let Lane { clock: old_clock, departures, .. } = self.lanes[&entry.eligible];
        let Some(mut entry) = self.take(ticket) else { return };
        let lane = self.lanes.entry(eligible.clone()).or_insert_with(|| Lane::new(old_clock, departures));
        entry.terms.arrival_clock = lane.clock.saturating_sub(old_clock - entry.terms.arrival_clock);
        entry.overdue_at = (entry.overdue_at + lane.clock).saturating_sub(old_clock);
        entry.eligible = eligible;
        lane.add(ticket, &entry);
        self.bytes += entry.bytes;
        self.entries.insert(ticket, entry);
    }

    /// Removes a request, and returns whether it was in the queue.
    pub fn remove(&mut self, ticket: Ticket) -> bool {
        self.take(ticket).is_some()
    }

    /// Removes a request that has been sent.
    pub fn depart(&mut self, now: Duration, ticket: Ticket) {
        if let Some(entry) = self.take(ticket)
            && let Some(lane) = self.lanes.get_mut(&entry.eligible)
        {
            lane.departures.add(now, 1);
        }
    }

    /// Returns how long the requests that wait for any of these backends will take to leave, at the recent rate.
    /// Where none has left yet, those `in_flight` take at least as long as the first has waited, and so does each
    /// such round of the lane.
    pub fn expected_wait(&self, now: Duration, backends: &[BackendId], in_flight: u64) -> Duration {
        let lanes = self.lanes.iter().filter(|(eligible, _)| eligible.iter().any(|id| backends.contains(id)));
        let wait = |lane: &Lane| {
            let by_rate = lane.by_overdue_at.len() as f64 / lane.departures.per_second(now);
            Duration::try_from_secs_f64(by_rate).unwrap_or_else(|_| {
                let first = lane.by_overdue_at.first();
                let waited =
                    first.map_or(Duration::ZERO, |(_, ticket)| now - self.entries[ticket].arrived_at);
                let rounds =
                    if in_flight == 0 { 1 } else { (lane.by_overdue_at.len() as u64).div_ceil(in_flight) };
                waited.mul_f64(rounds as f64)
            })
        };
        lanes.map(|(_, lane)| wait(lane)).max().unwrap_or_default()
    }

    fn take(&mut self, ticket: Ticket) -> Option<QueueEntry> {
        let entry = self.entries.remove(&ticket)?;
        self.bytes -= entry.bytes;
        if let btree_map::Entry::Occupied(mut lane) = self.lanes.entry(entry.eligible.clone()) {
            lane.get_mut().remove(ticket, &entry);
            if lane.get().classes.is_empty() {
                lane.remove();
            }
        }
        Some(entry)
    }

    /// Updates a request's uncached tokens and its size, after the caches or the order have changed.
    pub fn resize(&mut self, ticket: Ticket, tokens: u64, order: QueueOrder) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let size = ranking_size(work(tokens, entry.sequences), order);
        if entry.tokens == tokens && entry.terms.size == size {
            return;
        }
        let Some(lane) = self.lanes.get_mut(&entry.eligible) else { return };
        lane.remove(ticket, entry);
        entry.tokens = tokens;
        entry.terms.size = size;
        lane.add(ticket, entry);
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

    fn tickets_from_cursor(&self) -> impl Iterator<Item = &Ticket> {
        let later = self.entries.range((self.cursor.map_or(Unbounded, Excluded), Unbounded));
        later.chain(&self.entries).map(|(ticket, _)| ticket)
    }

    /// Advances the clock of every lane that includes `backend` by the `tokens` of work that it has done.
    pub fn advance_clocks(&mut self, backend: BackendId, tokens: u64) {
        if tokens == 0 {
            return;
        }
        for (eligible, lane) in &mut self.lanes {
            if eligible.contains(&backend) {
                lane.clock += tokens;
            }
        }
    }

    pub fn is_overdue(&self, ticket: Ticket) -> bool {
        self.entries.get(&ticket).is_some_and(|entry| entry.overdue_at < self.lanes[&entry.eligible].clock)
    }

    /// Returns whether any waiting request could go to `backend`.
    pub fn is_waiting_for(&self, backend: BackendId) -> bool {
        self.lanes().any(|eligible| eligible.contains(&backend))
    }

    pub fn has_short_request(&self, lane: &BackendSet) -> bool {
        self.lanes.get(lane).is_some_and(|lane| lane.short_requests > 0)
    }

    /// Returns the requests of one of the [lanes](Self::lanes).
    pub fn tickets_in(&self, lane: &BackendSet) -> impl Iterator<Item = Ticket> {
        self.lanes[lane].by_overdue_at.iter().map(|&(_, ticket)| ticket)
    }

    /// Returns a few requests from anywhere in the order: each lane's largest, which gains least from any cache,
    /// the newest of all, and the next `count` in round-robin order.
    pub fn sample<'q>(&'q self, lanes: &'q [BackendSet], count: usize) -> impl Iterator<Item = Ticket> {
        let largest = |eligible| self.lanes.get(eligible)?.classes.values().next_back()?.keys().next();
        let newest = self.entries.keys().next_back();
        lanes.iter().filter_map(largest).chain(newest).chain(self.tickets_from_cursor().take(count)).copied()
    }

    /// Returns the requests of these lanes in the order in which they should leave: retries, the other overdue
    /// ones, and then the rest by ratio.
    pub fn ranking<'q>(&'q self, lanes: &'q [BackendSet]) -> impl Iterator<Item = Ticket> {
        let mut overdue_by_lane = Vec::new();
        let mut by_ratio = RatioMerge::default();
        for eligible in lanes {
            let Some(lane) = self.lanes.get(eligible) else { continue };
            let overdue = lane.by_overdue_at.iter().take_while(move |(at, _)| *at < lane.clock);
            overdue_by_lane.push(overdue.map(|&(at, ticket)| (at > 0, ticket)).peekable());
            for (&least_size, members) in &lane.classes {
                by_ratio.add(ClassCursor {
                    clock: lane.clock,
                    backends: eligible.len(),
                    least_size,
                    head: None,
                    rest: members.iter(),
                });
            }
        }
        let overdue = std::iter::from_fn(move || {
            let heads = overdue_by_lane.iter_mut().filter_map(|lane| Some((*lane.peek()?, lane)));
            let (_, lane_with_oldest) = heads.min_by_key(|(head, _)| *head)?;
            lane_with_oldest.next().map(|(_, ticket)| ticket)
        });
        overdue.chain(by_ratio.filter(|&ticket| !self.is_overdue(ticket)))
    }
}

impl Lane {
    fn new(clock: u64, departures: EventRate) -> Self {
        Self {
            clock,
            work: 0,
            short_requests: 0,
            departures,
            classes: BTreeMap::new(),
            by_overdue_at: BTreeSet::new(),
        }
    }

    fn add(&mut self, ticket: Ticket, entry: &QueueEntry) {
        self.work += work(entry.tokens, entry.sequences);
        self.short_requests += usize::from(entry.tokens <= SHORT_PREFILL);
        self.classes.entry(size_class(entry.terms.size)).or_default().insert(ticket, entry.terms);
        self.by_overdue_at.insert((entry.overdue_at, ticket));
    }

    fn remove(&mut self, ticket: Ticket, entry: &QueueEntry) {
        self.work -= work(entry.tokens, entry.sequences);
        self.short_requests -= usize::from(entry.tokens <= SHORT_PREFILL);
        self.by_overdue_at.remove(&(entry.overdue_at, ticket));
        if let btree_map::Entry::Occupied(mut class) = self.classes.entry(size_class(entry.terms.size)) {
            class.get_mut().remove(&ticket);
            if class.get().is_empty() {
                class.remove();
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

/// Returns the least size in the class of `size`.
fn size_class(size: u64) -> u64 {
    let dropped_bits = (u64::BITS - size.leading_zeros()).saturating_sub(CLASS_BITS);
    size >> dropped_bits << dropped_bits
}

/// A lazy merge of size classes, which yields their requests by falling ratio.
///
/// The heap holds requests with their exact ratios, and for each class an upper bound on the ratios of
/// the requests that it has yet to give. A request is yielded once no bound is above it.
#[derive(Default)]
struct RatioMerge<'q> {
    classes: Vec<ClassCursor<'q>>,
    /// Each item has the bits of a ratio, which sort as the ratio does, a ticket, and the position of a class if
    /// it is that class's bound.
    heap: BinaryHeap<(u64, Reverse<Ticket>, Option<usize>)>,
}

/// A position in one size class, which is read from its oldest request on.
struct ClassCursor<'q> {
    /// The clock of the class's lane.
    clock: u64,
    /// The number of that lane's backends.
    backends: usize,
    least_size: u64,
    /// The request that the class's bound in the heap was made from.
    head: Option<RatioTerms>,
    rest: btree_map::Iter<'q, Ticket, RatioTerms>,
}

impl<'q> RatioMerge<'q> {
    fn add(&mut self, class: ClassCursor<'q>) {
        self.classes.push(class);
        self.push_next_bound(self.classes.len() - 1);
    }

    fn push_next_bound(&mut self, position: usize) {
        let class = &mut self.classes[position];
        if let Some((&ticket, &terms)) = class.rest.next() {
            class.head = Some(terms);
            let bound = class.ratio_bits(RatioTerms { size: class.least_size, ..terms });
            self.heap.push((bound, Reverse(ticket), Some(position)));
        }
    }
}

impl Iterator for RatioMerge<'_> {
    type Item = Ticket;

    fn next(&mut self) -> Option<Ticket> {
        loop {
            let (_, Reverse(ticket), bound_of) = self.heap.pop()?;
            let Some(position) = bound_of else { return Some(ticket) };
            let class = &self.classes[position];
            if let Some(head) = class.head {
                self.heap.push((class.ratio_bits(head), Reverse(ticket), None));
            }
            self.push_next_bound(position);
        }
    }
}

impl ClassCursor<'_> {
    /// Returns the bits of a request's ratio. It is divided by the number of backends, so that lanes compare.
    fn ratio_bits(&self, terms: RatioTerms) -> u64 {
        if terms.size == 0 {
            return f64::INFINITY.to_bits();
        }
        let waited = (self.clock - terms.arrival_clock) as f64;
        (waited / (terms.size as f64 * self.backends as f64)).to_bits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_ten_thousand_is_that_of_a_full_sort() {
        let eligible: BackendSet = [BackendId::of("a")].into();
        let mut queue = Queue::default();
        let mut all = Vec::new();
        let mut clock = 0;
        let mut random = fastrand::Rng::with_seed(7);
        for ticket in (0..10_000).map(Ticket) {
            let tokens = random.u64(..200_000) >> random.u32(..12);
            let waiter = Waiter {
                ticket,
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
        assert!(all[0].2 == 0 && queue.ranking(&[eligible]).eq(all.iter().map(|entry| entry.0)));
    }
}
