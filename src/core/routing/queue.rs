//! The requests that wait, and their order: highest response ratio next (HRRN). A request's ratio is
//! the prefill that its backends have done since it came, over its own uncached tokens.
//!
//! Ratios change all the time, so nothing is kept sorted by them. Requests of nearly one size are
//! kept by age instead, where the oldest bounds the ratio of all the rest. That yields the exact
//! order after a look at only a few, however many wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, btree_map};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use super::{BackendId, QueueOrder, Ticket};

/// A request is overdue, and goes before all others, once the backends have done what they had pending
/// when it came, and this many times the queue that it joined. So it waits about that much longer than first-come, at worst.
const PATIENCE: u64 = 2;
/// A class of sizes shares this many leading bits.
const CLASS_BITS: u32 = 4;

pub type BackendSet = Arc<[BackendId]>;

#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<Ticket, Entry>,
    /// A busy pool must not hide the requests for another.
    lanes: BTreeMap<BackendSet, Lane>,
    bytes: u64,
    last_in_turn: Option<Ticket>,
}

struct Entry {
    eligible: BackendSet,
    since: Duration,
    bytes: u64,
    tokens: u64,
    standing: Standing,
    /// On its lane's clock.
    overdue: u64,
}

#[derive(Clone, Copy)]
struct Standing {
    /// Its lane's clock when it came.
    came: u64,
    size: u64,
}

/// The requests for one set of backends.
#[derive(Default)]
struct Lane {
    /// The tokens that they have prefilled.
    clock: u64,
    tokens: u64,
    /// By the least size in each.
    classes: BTreeMap<u64, BTreeMap<Ticket, Standing>>,
    overdue: BTreeSet<(u64, Ticket)>,
}

pub struct Waiter {
    pub ticket: Ticket,
    pub eligible: BackendSet,
    pub since: Duration,
    pub bytes: u64,
    /// Its fewest uncached tokens on any target.
    pub tokens: u64,
    /// The prefill that its targets have before them.
    pub pending: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn oldest(&self) -> Option<(Ticket, Duration)> {
        self.entries.first_key_value().map(|(&ticket, entry)| (ticket, entry.since))
    }

    pub fn lanes(&self) -> impl Iterator<Item = &BackendSet> {
        self.lanes.keys()
    }

    pub fn push(
        &mut self,
        Waiter { ticket, eligible, since, bytes, tokens, pending }: Waiter,
        order: QueueOrder,
    ) {
        let lane = self.lanes.entry(eligible.clone()).or_default();
        let overdue = lane.clock + pending + PATIENCE * (lane.tokens + tokens);
        let standing = Standing { came: lane.clock, size: size(tokens, order) };
        let entry = Entry { eligible, since, bytes, tokens, standing, overdue };
        lane.add(ticket, &entry);
        self.bytes += bytes;
        self.entries.insert(ticket, entry);
    }

    /// Moves it to another lane, with the time that it has waited.
    pub fn transfer(&mut self, ticket: Ticket, eligible: BackendSet) {
        let Some(then) = self.entries.get(&ticket).map(|entry| self.lanes[&entry.eligible].clock) else {
            return;
        };
        let Some(mut entry) = self.take(ticket) else { return };
        let lane =
            self.lanes.entry(eligible.clone()).or_insert_with(|| Lane { clock: then, ..Lane::default() });
        entry.standing.came = lane.clock.saturating_sub(then - entry.standing.came);
        (entry.eligible, entry.overdue) = (eligible, (entry.overdue + lane.clock).saturating_sub(then));
        lane.add(ticket, &entry);
        self.bytes += entry.bytes;
        self.entries.insert(ticket, entry);
    }

    /// Returns whether it waited.
    pub fn remove(&mut self, ticket: Ticket) -> bool {
        self.take(ticket).is_some()
    }

    fn take(&mut self, ticket: Ticket) -> Option<Entry> {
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

    /// The caches, or the order, have changed since it came.
    pub fn resize(&mut self, ticket: Ticket, tokens: u64, order: QueueOrder) {
        let new = (tokens, size(tokens, order));
        if let Some(entry) =
            self.entries.get_mut(&ticket).filter(|entry| (entry.tokens, entry.standing.size) != new)
            && let Some(lane) = self.lanes.get_mut(&entry.eligible)
        {
            lane.remove(ticket, entry);
            (entry.tokens, entry.standing.size) = new;
            lane.add(ticket, entry);
        }
    }

    pub fn reorder(&mut self, order: QueueOrder) {
        for (ticket, tokens) in
            Vec::from_iter(self.entries.iter().map(|(&ticket, entry)| (ticket, entry.tokens)))
        {
            self.resize(ticket, tokens, order);
        }
    }

    /// Goes round all that wait, one each call.
    pub fn next_in_turn(&mut self) -> Option<Ticket> {
        let after = self.entries.range((self.last_in_turn.map_or(Unbounded, Excluded), Unbounded)).next();
        self.last_in_turn = after.or(self.entries.first_key_value()).map(|(&ticket, _)| ticket);
        self.last_in_turn
    }

    pub fn progress(&mut self, backend: BackendId, tokens: u64) {
        let lanes = self.lanes.iter_mut().filter(|(eligible, _)| tokens > 0 && eligible.contains(&backend));
        lanes.for_each(|(_, lane)| lane.clock += tokens);
    }

    pub fn is_overdue(&self, ticket: Ticket) -> bool {
        self.entries.get(&ticket).is_some_and(|entry| entry.overdue < self.lanes[&entry.eligible].clock)
    }

    pub fn is_waiting_for(&self, backend: BackendId) -> bool {
        self.lanes().any(|eligible| eligible.contains(&backend))
    }

    pub fn all_in(&self, eligible: &BackendSet) -> impl Iterator<Item = Ticket> {
        self.lanes[eligible].overdue.iter().map(|&(_, ticket)| ticket)
    }

    /// A few from anywhere in the order: each lane's with the least to gain from any cache, the newest, and the
    /// next `count` in turn.
    pub fn sample<'q>(&'q self, lanes: &'q [BackendSet], count: usize) -> impl Iterator<Item = Ticket> {
        let largest = |eligible| self.lanes.get(eligible)?.classes.values().next_back()?.keys().next();
        let in_turn = self.entries.range((self.last_in_turn.map_or(Unbounded, Excluded), Unbounded));
        let in_turn = in_turn.chain(&self.entries).take(count).map(|(ticket, _)| ticket);
        lanes.iter().filter_map(largest).chain(self.entries.keys().next_back()).chain(in_turn).copied()
    }

    /// The requests of these lanes, in the order in which they should leave.
    pub fn ranking<'q>(&'q self, lanes: &'q [BackendSet]) -> impl Iterator<Item = Ticket> {
        let lanes = || lanes.iter().filter_map(|eligible| Some((self.lanes.get(eligible)?, eligible.len())));
        let mut overdue: Vec<_> = lanes()
            .map(|(lane, _)| lane.overdue.iter().take_while(move |(due, _)| *due < lane.clock).peekable())
            .collect();
        let overdue = std::iter::from_fn(move || {
            let oldest = overdue.iter_mut().filter_map(|lane| Some((lane.peek()?.1, lane)));
            oldest.min_by_key(|(ticket, _)| *ticket)?.1.next().map(|&(_, ticket)| ticket)
        });
        let mut ranking = Ranking::default();
        for (lane, backends) in lanes() {
            for (&least, members) in &lane.classes {
                ranking.open(Class { clock: lane.clock, backends, least, rest: members.iter(), next: None });
            }
        }
        overdue.chain(ranking.filter(|&ticket| !self.is_overdue(ticket)))
    }
}

impl Lane {
    fn add(&mut self, ticket: Ticket, entry: &Entry) {
        self.tokens += entry.tokens;
        self.classes.entry(class(entry.standing.size)).or_default().insert(ticket, entry.standing);
        self.overdue.insert((entry.overdue, ticket));
    }

    fn remove(&mut self, ticket: Ticket, entry: &Entry) {
        self.tokens -= entry.tokens;
        self.overdue.remove(&(entry.overdue, ticket));
        if let btree_map::Entry::Occupied(mut class) = self.classes.entry(class(entry.standing.size)) {
            class.get_mut().remove(&ticket);
            if class.get().is_empty() {
                class.remove();
            }
        }
    }
}

/// With one size for all, HRRN is first-come.
fn size(tokens: u64, order: QueueOrder) -> u64 {
    if order == QueueOrder::Hrrn { tokens } else { 1 }
}

fn class(size: u64) -> u64 {
    let dropped = (u64::BITS - size.leading_zeros()).saturating_sub(CLASS_BITS);
    size >> dropped << dropped
}

/// Merges the classes by ratio. The heap holds requests, and for each class a bound on those it has yet to give.
#[derive(Default)]
struct Ranking<'q> {
    classes: Vec<Class<'q>>,
    /// The bits of a ratio, which sort as it does; then the class, for a bound.
    heap: BinaryHeap<(u64, Reverse<Ticket>, Option<usize>)>,
}

struct Class<'q> {
    clock: u64,
    backends: usize,
    least: u64,
    next: Option<Standing>,
    rest: btree_map::Iter<'q, Ticket, Standing>,
}

impl<'q> Ranking<'q> {
    fn open(&mut self, class: Class<'q>) {
        self.classes.push(class);
        self.bound(self.classes.len() - 1);
    }

    fn bound(&mut self, at: usize) {
        let class = &mut self.classes[at];
        if let Some((&ticket, &standing)) = class.rest.next() {
            class.next = Some(standing);
            self.heap.push((
                class.ratio(Standing { size: class.least, ..standing }),
                Reverse(ticket),
                Some(at),
            ));
        }
    }
}

impl Iterator for Ranking<'_> {
    type Item = Ticket;

    fn next(&mut self) -> Option<Ticket> {
        loop {
            let (_, ticket, bound) = self.heap.pop()?;
            let Some(at) = bound else { return Some(ticket.0) };
            let class = &self.classes[at];
            self.heap.extend(class.next.map(|standing| (class.ratio(standing), ticket, None)));
            self.bound(at);
        }
    }
}

impl Class<'_> {
    /// For each backend, so that lanes compare.
    fn ratio(&self, Standing { came, size }: Standing) -> u64 {
        let ratio = (self.clock - came) as f64 / (size as f64 * self.backends as f64);
        if size == 0 { f64::INFINITY } else { ratio }.to_bits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_ten_thousand_is_that_of_a_full_sort() {
        let eligible: BackendSet = [BackendId::of("a")].into();
        let (mut queue, mut all, mut clock) = (Queue::default(), Vec::new(), 0);
        let mut random = fastrand::Rng::with_seed(7);
        for ticket in (0..10_000).map(Ticket) {
            let tokens = random.u64(..200_000) >> random.u32(..12);
            let waiter = Waiter {
                ticket,
                eligible: eligible.clone(),
                since: Duration::ZERO,
                bytes: 1,
                tokens,
                pending: 1 << 40,
            };
            queue.push(waiter, QueueOrder::Hrrn);
            all.push((ticket, clock, tokens));
            let done = random.u64(..4).saturating_sub(2) * random.u64(..9000);
            queue.progress(eligible[0], done);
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
