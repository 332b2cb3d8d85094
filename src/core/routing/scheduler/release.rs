//! Takes requests out of the queue. A waiting request's target is chosen when it leaves, by the load
//! and the caches as they are then.

use std::time::Duration;

use super::{Assignment, BackendId, Placement, Scheduler, SchedulerAction, ShedReason, Ticket};
use crate::core::routing::QueueOrder;
use crate::core::routing::load::{NewRequest, SHORT_PREFILL, Sender};
use crate::core::routing::policy::{Candidates, ScoringContext, Selection};

/// Once a pass has left this many requests waiting, it tries only a sample of the rest.
const MAX_HELD: usize = 64;
/// How many waiting requests are compared with the caches again after each event.
const REFRESHES_PER_EVENT: usize = 2;

impl Scheduler {
    /// Sends or sheds every waiting request that can leave now.
    pub(super) fn release(&mut self, now: Duration) {
        if !std::mem::take(&mut self.dirty) || self.queue.len() == 0 {
            return;
        }
        self.shed_unroutable();
        self.pass_over_queue(now);
        let refreshes = if self.options.order == QueueOrder::Off { usize::MAX } else { REFRESHES_PER_EVENT };
        for _ in 0..refreshes.min(self.queue.len()) {
            self.refresh_next(now);
        }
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
        let lanes: Vec<_> = self.queue.lanes().filter(|lane| self.has_open_target(lane)).cloned().collect();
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
        while lanes.iter().any(|lane| self.has_open_target(lane)) {
            let next = if held.len() < MAX_HELD {
                ranking.next()
            } else {
                sample.find(|ticket| !held.contains(ticket))
            };
            let Some(ticket) = next else { break };
            let Some(selection) = self.select(now, ticket, queue.is_overdue(ticket)) else { continue };
            let tokens = self.requests[&ticket].tokens_after(selection.depth);
            if selection.is_open || tokens <= SHORT_PREFILL {
                self.send(now, ticket, selection);
                sent.push(ticket);
            } else if let Some(target) = self.targets.get(selection.target) {
                target.reserve(self.pass, tokens);
                held.push(ticket);
            }
        }
        drop((ranking, sample));
        for ticket in sent {
            queue.remove(ticket);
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
        if request.tokens_after(selection.depth) <= SHORT_PREFILL || self.options.order == QueueOrder::Off {
            self.queue.remove(ticket);
            self.send(now, ticket, selection);
        }
    }

    fn has_open_target(&self, eligible: &[BackendId]) -> bool {
        self.targets.available(eligible).any(|target| target.is_open_in(self.pass))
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
            shared_depth,
            tie_breaker: self.placement_count,
            is_overdue: false,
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
        let streams = request.arrival.streams;
        target.load.sent(
            now,
            ticket,
            NewRequest { cached: placement.tokens - uncached, uncached, streams, sender },
        );
        request.sent = Some(Assignment { target: id, generation: target.generation, placement });
        self.targets.update_timer(id.backend);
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
