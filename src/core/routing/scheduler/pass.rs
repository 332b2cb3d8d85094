//! One pass over the queue: tenants in their turn, and each tenant's requests in their own order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use super::release::REFRESHES_PER_EVENT;
use super::{Arrival, Scheduler, Ticket};
use crate::core::routing::accounts::Passage;
use crate::core::routing::gate::Opening;
use crate::core::routing::headroom::{Footprint, Restraint};
use crate::core::routing::policy::Selection;
use crate::core::routing::queue::{BackendSet, Queue};
use crate::core::routing::targets::Reservation;
use crate::core::routing::tenant::TenantId;

/// Once a pass has left this many of a tenant's requests waiting, it tries only a sample of the rest.
const MAX_HELD: usize = 64;
/// A request for which no target has headroom counts as this many, since those behind it will hardly fare better.
const HELD_WITHOUT_HEADROOM: usize = 32;
/// After this many in all, it tries only the first request of each further tenant.
const MAX_HELD_IN_ALL: usize = 128;
/// A pass tries no further tenant after this many, unless that one has a lower level of restraint than all of them.
const MAX_HELD_TENANTS: usize = 64;

/// How far a pass has come with one tenant's requests.
struct Cursor<R, S> {
    ranking: R,
    /// If the first requests all wait for warm targets, an idle target can still take one of these.
    sample: S,
    held: Vec<Ticket>,
    /// What they count as against the limits above.
    held_count: usize,
}

/// The requests that a pass has left waiting so far.
#[derive(Default)]
struct Held {
    requests: usize,
    tenants: Vec<TenantId>,
    least_level: Option<u8>,
    /// The level of restraint from which every target is kept for them.
    all_kept_from: Option<u8>,
}

impl Scheduler {
    /// Goes through the queue in order while any target is open.
    ///
    /// A request whose best target is not open reserves it for this pass, so that those behind it
    /// neither overtake it nor count on that target.
    pub(super) fn pass_over_queue(&mut self, now: Duration) {
        let lanes: Vec<_> =
            self.queue.lanes().filter(|lane| self.can_serve(&self.queue, lane)).cloned().collect();
        if lanes.is_empty() {
            return;
        }
        // The rankings borrow the queue while `send` changes the rest of the scheduler.
        let mut queue = std::mem::take(&mut self.queue);
        for ticket in self.send_in_turn(now, &queue, &lanes) {
            queue.depart(now, ticket);
        }
        self.queue = queue;
        self.pass += 1;
    }

    /// Returns the requests that it has sent.
    fn send_in_turn(&mut self, now: Duration, queue: &Queue, lanes: &[BackendSet]) -> Vec<Ticket> {
        let turns = self.accounts.turns(now, queue.tenants_in(lanes).into_iter());
        let is_alone = turns.len() == 1;
        let mut turns = BinaryHeap::from_iter(turns.into_iter().map(Reverse));
        let mut cursors = BTreeMap::new();
        let mut held = Held::default();
        let mut sent = Vec::new();
        while let Some(Reverse(turn)) = turns.pop() {
            let tenant = turn.tenant;
            let restraint = match turn.is_starved() {
                true => self.accounts.restraint_when_starved(now, tenant),
                false => self.accounts.restraint(now, tenant),
            };
            if held.rules_out(restraint) {
                continue;
            }
            if !lanes.iter().any(|lane| self.can_serve(queue, lane)) {
                break;
            }
            let cursor = cursors.entry(tenant).or_insert_with(|| Cursor {
                ranking: queue.ranking(lanes, tenant),
                sample: queue.sample(lanes, tenant, REFRESHES_PER_EVENT),
                held: Vec::new(),
                held_count: 0,
            });
            let Some(ticket) = cursor.next(held.most_for_each()) else { continue };
            let mut next_turn = Some(turn);
            let paused_until = self.requests[&ticket].paused_until;
            if paused_until > now {
                self.next_resume = Some(paused_until);
                turns.push(Reverse(turn));
                continue;
            }
            match self.select(now, ticket, queue.is_overdue(ticket), restraint) {
                // A paused request reserves nothing, and holds up no other. The caches count live sessions by the second.
                Some(selection) if selection.is_paused => {
                    let resume = Duration::from_secs(now.as_secs() + 1);
                    self.requests.entry(ticket).and_modify(|request| request.paused_until = resume);
                    self.next_resume = Some(resume);
                }
                Some(selection) if self.requests[&ticket].fits(selection) => {
                    let passage = match turn.is_starved() {
                        true => Passage::Starved,
                        false if is_alone => Passage::Alone,
                        false if held.has_equal_of(tenant) => Passage::OutOfTurn,
                        false => Passage::InTurn,
                    };
                    self.send(now, ticket, selection, passage);
                    sent.push(ticket);
                    next_turn = self.accounts.turn_after(turn);
                }
                Some(selection) => {
                    self.reserve(now, ticket, selection, restraint);
                    if !selection.has_headroom {
                        held.all_kept_from = self.all_kept_from(lanes);
                    }
                    held.add(tenant, restraint);
                    cursor.held.push(ticket);
                    cursor.held_count += if selection.any_has_headroom { 1 } else { HELD_WITHOUT_HEADROOM };
                }
                None => {}
            }
            turns.extend(next_turn.map(Reverse));
        }
        sent
    }

    fn reserve(&mut self, now: Duration, ticket: Ticket, selection: Selection, restraint: Restraint) {
        let request = &self.requests[&ticket];
        let Arrival { sequences, max_output, .. } = request.arrival;
        let tokens = request.tokens_after(selection.depth);
        let output = self.expected_output(&request.arrival) * sequences;
        let reservation = Reservation {
            tokens,
            sequences,
            claimed_by: selection.has_headroom.then(|| request.arrival.tenant.id()),
            kept_from: (!selection.has_headroom).then_some(restraint.level),
        };
        let Some(target) = self.targets.get(selection.target) else { return };
        let is_first_held = !selection.has_headroom && target.reserved_in(self.pass).kept_from.is_none();
        target.reserve(self.pass, reservation);
        if is_first_held {
            target.first_held =
                Some((Footprint { sequences, prompt: tokens, output, max_output }, restraint));
            self.targets.update(now, selection.target.backend);
        }
    }

    /// Returns the level of restraint from which no request of these lanes can be sent in the rest of this pass.
    fn all_kept_from(&self, lanes: &[BackendSet]) -> Option<u8> {
        let mut targets = lanes.iter().flat_map(|lane| self.targets.available(lane));
        targets.try_fold(0, |most, target| Some(target.reserved_in(self.pass).kept_from?.max(most)))
    }

    /// Returns whether any of a lane's targets is open to some of its requests.
    fn can_serve(&self, queue: &Queue, lane: &BackendSet) -> bool {
        let needed = if queue.has_short_request(lane) { Opening::Short } else { Opening::Open };
        self.targets.available(lane).any(|target| target.opening_in(self.pass) >= needed)
    }
}

impl<R: Iterator<Item = Ticket>, S: Iterator<Item = Ticket>> Cursor<R, S> {
    fn next(&mut self, most_held: usize) -> Option<Ticket> {
        if self.held_count < most_held {
            self.ranking.next()
        } else {
            self.sample.find(|ticket| !self.held.contains(ticket))
        }
    }
}

impl Held {
    fn add(&mut self, tenant: TenantId, restraint: Restraint) {
        self.requests += 1;
        if !self.tenants.contains(&tenant) {
            self.tenants.push(tenant);
        }
        self.least_level = self.least_level.into_iter().chain([restraint.level]).min();
    }

    fn most_for_each(&self) -> usize {
        if self.requests < MAX_HELD_IN_ALL { MAX_HELD } else { 1 }
    }

    fn rules_out(&self, restraint: Restraint) -> bool {
        let reaches = |level: Option<u8>| level.is_some_and(|level| level <= restraint.level);
        reaches(self.all_kept_from) || self.tenants.len() >= MAX_HELD_TENANTS && reaches(self.least_level)
    }

    /// Returns whether another tenant of the same band has been left waiting.
    fn has_equal_of(&self, tenant: TenantId) -> bool {
        self.tenants.iter().any(|&other| other.band == tenant.band && other != tenant)
    }
}
