//! One tenant's requests in one lane, and their order: highest response ratio next (HRRN). A request's ratio is the
//! work that its backends have done for the tenant since it arrived, over its own. Work is counted in tokens of prefill.
//!
//! Ratios change all the time, so nothing is kept sorted by them. Requests of nearly one size form a
//! *size class*, which is kept by age, so that its oldest request bounds the ratio of all the rest.
//! That yields the exact order after reading only a few requests, however many wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, btree_map};

use crate::core::routing::Ticket;

/// The sizes in one class share this many leading bits.
const CLASS_BITS: u32 = 4;

pub struct Backlog {
    /// The work that has been done for it, which is its measure of time.
    pub clock: u64,
    /// The work of all its requests.
    pub work: u64,
    /// The size classes, by the least size in each.
    classes: BTreeMap<u64, BTreeMap<Ticket, RatioTerms>>,
    /// All its requests, by when they are overdue.
    by_overdue_at: BTreeSet<(u64, Ticket)>,
}

/// What decides a request's place in its backlog.
#[derive(Clone, Copy)]
pub struct Position {
    pub work: u64,
    pub terms: RatioTerms,
    /// The reading of the backlog's clock after which the request is overdue.
    pub overdue_at: u64,
}

/// What a request's response ratio is computed from.
#[derive(Clone, Copy)]
pub struct RatioTerms {
    /// The backlog's clock when the request arrived.
    pub arrival_clock: u64,
    pub size: u64,
}

impl Backlog {
    pub fn new(clock: u64) -> Self {
        Self { clock, work: 0, classes: BTreeMap::new(), by_overdue_at: BTreeSet::new() }
    }

    pub fn len(&self) -> usize {
        self.by_overdue_at.len()
    }

    /// Returns its requests by when they are overdue.
    pub fn tickets(&self) -> impl Iterator<Item = Ticket> {
        self.by_overdue_at.iter().map(|&(_, ticket)| ticket)
    }

    pub fn largest(&self) -> Option<Ticket> {
        self.classes.values().next_back()?.keys().next().copied()
    }

    pub fn add(&mut self, ticket: Ticket, position: Position) {
        self.work += position.work;
        self.classes.entry(size_class(position.terms.size)).or_default().insert(ticket, position.terms);
        self.by_overdue_at.insert((position.overdue_at, ticket));
    }

    pub fn remove(&mut self, ticket: Ticket, position: Position) {
        self.work -= position.work;
        self.by_overdue_at.remove(&(position.overdue_at, ticket));
        if let btree_map::Entry::Occupied(mut class) = self.classes.entry(size_class(position.terms.size)) {
            class.get_mut().remove(&ticket);
            if class.get().is_empty() {
                class.remove();
            }
        }
    }
}

/// Returns the requests of these backlogs in the order in which they should leave: retries, the other overdue ones, and
/// then the rest by ratio. Each backlog comes with the number of its lane's backends.
pub fn ranking<'q>(
    backlogs: impl Iterator<Item = (&'q Backlog, usize)>,
    is_overdue: impl Fn(Ticket) -> bool,
) -> impl Iterator<Item = Ticket> {
    let mut overdue_by_lane = Vec::new();
    let mut by_ratio = RatioMerge::default();
    for (backlog, backends) in backlogs {
        let clock = backlog.clock;
        let overdue = backlog.by_overdue_at.iter().take_while(move |(at, _)| *at < clock);
        overdue_by_lane.push(overdue.map(|&(at, ticket)| (at > 0, ticket)).peekable());
        for (&least_size, members) in &backlog.classes {
            by_ratio.add(ClassCursor { clock, backends, least_size, head: None, rest: members.iter() });
        }
    }
    let overdue = std::iter::from_fn(move || {
        let heads = overdue_by_lane.iter_mut().filter_map(|lane| Some((*lane.peek()?, lane)));
        let (_, lane_with_oldest) = heads.min_by_key(|(head, _)| *head)?;
        lane_with_oldest.next().map(|(_, ticket)| ticket)
    });
    overdue.chain(by_ratio.filter(move |&ticket| !is_overdue(ticket)))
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
    /// The clock of the class's backlog.
    clock: u64,
    /// The number of backends in that backlog's lane.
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
