//! Takes requests out of the queue. A waiting request's target is chosen when it leaves, by the load
//! and the caches as they are then.

use std::time::Duration;

use super::{Arrival, Assignment, Placement, Scheduler, SchedulerAction, ShedReason, Ticket};
use crate::core::routing::QueueOrder;
use crate::core::routing::gate::{Opening, SHORT_PREFILL};
use crate::core::routing::load::{NewRequest, Sender};
use crate::core::routing::policy::{Candidates, ScoringContext, Selection};
use crate::core::routing::queue::{BackendSet, Queue};
use crate::core::routing::targets::Reservation;

/// Once a pass has left this many requests waiting, it tries only a sample of the rest.
const MAX_HELD: usize = 64;
/// The most requests past `max_requests` that may wait to hear whether an engine has room for them.
const MAX_OVERFLOW: usize = 1024;
/// How many waiting requests are compared with the caches again after each event.
const REFRESHES_PER_EVENT: usize = 2;

impl Scheduler {
    /// Sends or sheds every waiting request that can leave now.
    pub(super) fn release(&mut self, now: Duration) {
        if !std::mem::take(&mut self.dirty) {
            return;
        }
        if self.queue.len() == 0 {
            self.overflow.clear();
            return;
        }
        self.shed_unroutable();
        self.pass_over_queue(now);
        let refreshes = if self.options.order == QueueOrder::Off { usize::MAX } else { REFRESHES_PER_EVENT };
        for _ in 0..refreshes.min(self.queue.len()) {
            self.refresh_next(now);
        }
        self.shed_overflow();
    }

    /// Sheds the newest requests while the queue is past its bounds. For the bound on their number, that is put off
    /// while a target has yet to show where its room ends, or a first burst would be refused before idle engines.
    fn shed_overflow(&mut self) {
        let (requests_elsewhere, bytes_elsewhere) = self.waiting_elsewhere;
        for position in (0..self.overflow.len()).rev() {
            let excess =
                self.queue.len().saturating_add(requests_elsewhere).saturating_sub(self.options.max_requests);
            let is_too_large = self.queue.bytes().saturating_add(bytes_elsewhere) > self.options.max_bytes;
            if excess == 0 && !is_too_large {
                return self.overflow.clear();
            }
            let ticket = self.overflow[position];
            if is_too_large || excess > MAX_OVERFLOW || !self.may_find_room(ticket) {
                self.overflow.remove(position);
                self.shed(ticket, ShedReason::Full);
            }
        }
    }

    fn may_find_room(&self, ticket: Ticket) -> bool {
        let Some(request) = self.requests.get(&ticket).filter(|request| request.sent.is_none()) else {
            return false;
        };
        self.targets
            .available(&request.arrival.eligible)
            .any(|target| target.room.is_unexplored() && target.load.is_open())
    }

    /// Sheds the requests of which no backend is up or paused.
    fn shed_unroutable(&mut self) {
        let mut unroutable = Vec::new();
        for eligible in self.queue.lanes() {
            if self.targets.available(eligible).next().is_none() && !self.targets.any_is_paused(eligible) {
                unroutable.extend(self.queue.tickets_in(eligible));
            }
        }
        for ticket in unroutable {
            self.shed(ticket, ShedReason::NoHealthyBackend);
        }
    }

    /// Goes through the queue in order while any target is open.
    ///
    /// A request whose best target is not open reserves it for this pass, so that those behind it
    /// neither overtake it nor count on that target.
    fn pass_over_queue(&mut self, now: Duration) {
        let lanes: Vec<_> =
            self.queue.lanes().filter(|lane| self.can_serve(&self.queue, lane)).cloned().collect();
        if lanes.is_empty() {
            return;
        }
        // The ranking borrows the queue while `send` changes the rest of the scheduler.
        let mut queue = std::mem::take(&mut self.queue);
        let mut ranking = queue.ranking(&lanes);
        // If the first requests all wait for warm targets, an idle target can still take one of the sample.
        let mut sample = queue.sample(&lanes, REFRESHES_PER_EVENT);
        let mut sent = Vec::new();
        let mut held = Vec::new();
        while lanes.iter().any(|lane| self.can_serve(&queue, lane)) {
            let next = if held.len() < MAX_HELD {
                ranking.next()
            } else {
                sample.find(|ticket| !held.contains(ticket))
            };
            let Some(ticket) = next else { break };
            let Some(selection) = self.select(now, ticket, queue.is_overdue(ticket)) else { continue };
            let request = &self.requests[&ticket];
            if request.fits(selection) {
                self.send(now, ticket, selection);
                sent.push(ticket);
            } else if let Some(target) = self.targets.get(selection.target) {
                let tokens = request.tokens_after(selection.depth);
                target.reserve(self.pass, Reservation { tokens, sequences: request.arrival.sequences });
                held.push(ticket);
            }
        }
        drop((ranking, sample));
        for ticket in sent {
            queue.depart(now, ticket);
        }
        self.queue = queue;
        self.pass += 1;
    }

    /// Measures one waiting request against the caches again, and sends it if it has become short.
    fn refresh_next(&mut self, now: Duration) {
        let Some(ticket) = self.queue.next_round_robin() else { return };
        let Some(selection) = self.select(now, ticket, false) else { return };
        let request = &self.requests[&ticket];
        self.queue.resize(ticket, request.tokens_after(selection.deepest), self.options.order);
        let is_short = request.tokens_after(selection.depth) <= SHORT_PREFILL;
        if is_short && request.fits(selection) || self.options.order == QueueOrder::Off {
            self.queue.depart(now, ticket);
            self.send(now, ticket, selection);
        }
    }

    /// Returns whether any of a lane's targets is open to some of its requests.
    fn can_serve(&self, queue: &Queue, lane: &BackendSet) -> bool {
        let needed = if queue.has_short_request(lane) { Opening::Short } else { Opening::Open };
        self.targets.available(lane).any(|target| target.opening_in(self.pass) >= needed)
    }

    /// Returns the best target for a waiting request, or `None` if it has been sent or has no backend up.
    fn select(&self, now: Duration, ticket: Ticket, is_overdue: bool) -> Option<Selection> {
        let request = self.requests.get(&ticket).filter(|request| request.sent.is_none())?;
        let mut context = self.scoring_context(now, request.tokens_per_byte, request.shared_depth);
        context.is_overdue = is_overdue;
        Some(Candidates::new(&self.targets, &request.arrival, now)?.select(self.options.policy, &context))
    }

    pub(super) fn scoring_context(
        &self,
        now: Duration,
        tokens_per_byte: f64,
        shared_depth: usize,
    ) -> ScoringContext {
        ScoringContext {
            now,
            pass: self.pass,
            tokens_per_byte,
            output_tokens: self.mean_output_tokens,
            shared_depth,
            tie_breaker: self.placement_count,
            is_overdue: false,
            has_queue: self.options.order != QueueOrder::Off,
            peers_unsynced: self.peers_unsynced,
        }
    }

    pub(super) fn send(&mut self, now: Duration, ticket: Ticket, selection: Selection) {
        if let Some(placement) = self.assign(now, ticket, selection, Sender::Local) {
            self.actions.push_back(SchedulerAction::Send(ticket, placement));
        }
    }

    /// Counts a request as load on the selected target, and pins its prompt in that target's index.
    pub(super) fn assign(
        &mut self,
        now: Duration,
        ticket: Ticket,
        selection: Selection,
        sender: Sender,
    ) -> Option<Placement> {
        let Selection { target: id, reason, depth, .. } = selection;
        let replica = if let Sender::Peer(replica) = sender { replica } else { self.targets.replica };
        let ranks = self.targets.ranks_mut(id.backend).len();
        let request = self.requests.get_mut(&ticket)?;
        let target = self.targets.get(id)?;
        let prompt = &request.arrival.prompt;
        let placement = Placement {
            backend: id.backend,
            rank: (ranks > 1).then_some(id.rank),
            reason,
            waited: now.saturating_sub(request.arrived_at),
            cached_share: prompt.bytes(depth) as f64 / prompt.bytes(prompt.blocks.len()).max(1) as f64,
            tokens: request.tokens_after(0),
        };
        self.placement_count += 1;
        target.last_placement = self.placement_count;
        if request.shared_depth > 0 {
            target.last_shared_placement = self.placement_count;
        }
        target.prefix_index.pin(prompt, request.tokens_per_byte);
        let uncached = request.tokens_after(depth);
        let Arrival { streams, sequences, .. } = request.arrival;
        // Of the others we hear too late, and a wait for room or for other sequences is no slowness.
        let is_timed = sender == Sender::Local && sequences == 1 && !target.room.has_backlog();
        let new = NewRequest { cached: placement.tokens - uncached, uncached, sequences, streams, sender };
        request.sent = Some(Assignment {
            target: id,
            generation: target.generation,
            placement,
            at_first_token: None,
            at_sending: is_timed.then(|| target.progress(now)),
        });
        target.load.sent(now, ticket, new);
        target.context += placement.tokens;
        target.room.sent(now, sequences);
        // A short request beside a prefill fills no place that replicas take turns at.
        if sequences > 0 && (uncached > SHORT_PREFILL || !target.room.has_space()) {
            target.gate.sent_by(replica);
        }
        self.targets.update(now, id.backend);
        Some(placement)
    }

    /// Sheds a waiting request. It does nothing to one that has left the queue.
    pub(super) fn shed(&mut self, ticket: Ticket, reason: ShedReason) {
        if self.queue.remove(ticket) {
            self.requests.remove(&ticket);
            self.actions.push_back(SchedulerAction::Shed(ticket, reason));
            self.dirty = true;
        }
    }
}
