//! Takes requests out of the queue. A waiting request's target is chosen when it leaves, by the load
//! and the caches as they are then.

use std::time::Duration;

use super::{Arrival, Assignment, BackendId, Placement, Scheduler, SchedulerAction, ShedReason, Ticket};
use crate::core::routing::accounts::Passage;
use crate::core::routing::gate::{Opening, SHORT_PREFILL};
use crate::core::routing::headroom::{Footprint, Restraint};
use crate::core::routing::load::{NewRequest, Sender};
use crate::core::routing::policy::{Candidates, ScoringContext, Selection};
use crate::core::routing::tenant::TenantId;
use crate::core::routing::{BalancePolicy, QueueOrder};

/// The most requests past `max_requests` that may wait to hear whether an engine has room for them.
const MAX_OVERFLOW: usize = 1024;
/// How many waiting requests are compared with the caches again after each event.
pub(super) const REFRESHES_PER_EVENT: usize = 2;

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

    /// Measures one waiting request against the caches again, and sends it if it has become short.
    fn refresh_next(&mut self, now: Duration) {
        let Some(ticket) = self.queue.next_round_robin() else { return };
        let tenant = self.requests[&ticket].arrival.tenant.id();
        let restraint = self.accounts.restraint(now, tenant);
        let Some(selection) = self.select(now, ticket, false, restraint) else { return };
        let request = &self.requests[&ticket];
        self.queue.resize(ticket, request.tokens_after(selection.deepest), self.options.order);
        let may_pass = request.tokens_after(selection.depth) <= SHORT_PREFILL
            && self.opening_past_queue(selection.target.backend, tenant, restraint) > Opening::Closed;
        if may_pass && request.fits(selection) || self.options.order == QueueOrder::Off {
            self.queue.depart(now, ticket);
            self.send(now, ticket, selection, Passage::Alone);
        }
    }

    /// Returns which of a tenant's requests may go to `backend` without taking their turn in a pass. Short ones may
    /// overtake its own, unless those may be waiting for headroom, which the short ones would keep taking.
    pub(super) fn opening_past_queue(
        &self,
        backend: BackendId,
        tenant: TenantId,
        restraint: Restraint,
    ) -> Opening {
        if !self.queue.is_waiting_for(backend) {
            Opening::Open
        } else if restraint.level > 0 || self.queue.is_other_waiting_for(backend, tenant) {
            Opening::Closed
        } else {
            Opening::Short
        }
    }

    /// Returns the best target for a waiting request, or `None` if it has been sent or has no backend up.
    pub(super) fn select(
        &self,
        now: Duration,
        ticket: Ticket,
        is_overdue: bool,
        restraint: Restraint,
    ) -> Option<Selection> {
        let request = self.requests.get(&ticket).filter(|request| request.sent.is_none())?;
        let arrival = &request.arrival;
        let mut context =
            self.scoring_context(now, arrival, request.tokens_per_byte, request.shared_depth, restraint);
        context.is_overdue = is_overdue;
        context.may_pause = request.may_pause && now < request.arrived_at + self.longest_pause();
        let shortlist = self.shortlist_for(arrival);
        Some(
            Candidates::new(&self.targets, shortlist.as_deref(), arrival, now)?
                .select(self.options.policy, &context),
        )
    }

    /// Returns the backends to weigh for a request, of which at least one is up, unless all are to be weighed.
    pub(super) fn shortlist_for(&self, arrival: &Arrival) -> Option<Vec<BackendId>> {
        // Replicas that do not hear of each other agree on a new prefix's place only by seeing the whole ring.
        if self.options.policy != BalancePolicy::Prefix || self.peers_unsynced {
            return None;
        }
        let is_open = |id| self.targets.is_open(id, self.pass);
        let listed = self.shortlist.of(&arrival.eligible, &arrival.prompt, self.placement_count, is_open)?;
        self.targets.has_sound(&listed).then_some(listed)
    }

    /// A pause leaves a request half of `max_wait` to get its turn in, so that no request is shed for one.
    pub(super) fn longest_pause(&self) -> Duration {
        match self.options.order {
            QueueOrder::Off => Duration::ZERO,
            _ => self.options.max_pause.min(self.options.max_wait / 2),
        }
    }

    pub(super) fn scoring_context(
        &self,
        now: Duration,
        arrival: &Arrival,
        tokens_per_byte: f64,
        shared_depth: usize,
        restraint: Restraint,
    ) -> ScoringContext {
        ScoringContext {
            now,
            pass: self.pass,
            tokens_per_byte,
            output_tokens: self.mean_output_tokens,
            shared_depth,
            tie_breaker: self.placement_count,
            is_overdue: false,
            may_pause: false,
            restraint,
            own_output: if restraint.level > 0 {
                self.expected_output(arrival) * arrival.sequences
            } else {
                0
            },
            has_queue: self.options.order != QueueOrder::Off,
            peers_unsynced: self.peers_unsynced,
        }
    }

    /// Returns the tokens that each of a request's sequences is expected to generate.
    pub(super) fn expected_output(&self, arrival: &Arrival) -> u64 {
        let for_each = self.accounts.expected_output(arrival.tenant.id(), arrival.max_output);
        for_each.unwrap_or(self.mean_output_tokens) as u64
    }

    /// Sends a waiting request, and charges its tenant.
    pub(super) fn send(&mut self, now: Duration, ticket: Ticket, selection: Selection, passage: Passage) {
        let Some((placement, footprint)) = self.assign(now, ticket, selection, Sender::Local) else { return };
        let Some(request) = self.requests.get_mut(&ticket) else { return };
        let tenant = request.arrival.tenant.id();
        let charge = self.accounts.sent(now, tenant, footprint, passage);
        if let Some(sent) = &mut request.sent {
            sent.charge = charge;
        }
        if let Some(target) = self.targets.get(selection.target)
            && target.headroom.places(now).is_none()
            && self.accounts.restraint(now, tenant).level > 0
        {
            target.room.be_cautious(now);
        }
        self.actions.push_back(SchedulerAction::Send(ticket, placement));
    }

    /// Counts a request as load on the selected target, and pins its prompt in that target's index.
    pub(super) fn assign(
        &mut self,
        now: Duration,
        ticket: Ticket,
        selection: Selection,
        sender: Sender,
    ) -> Option<(Placement, Footprint)> {
        let Selection { target: id, reason, depth, .. } = selection;
        let replica = if let Sender::Peer(replica) = sender { replica } else { self.targets.replica };
        let ranks = self.targets.ranks_mut(id.backend).len();
        let arrival = &self.requests.get(&ticket)?.arrival;
        let expected_output = match (sender, arrival.max_output) {
            (Sender::Peer(_), Some(expected)) => expected.min(u32::MAX.into()),
            _ => self.expected_output(arrival),
        };
        let request = self.requests.get_mut(&ticket)?;
        let target = self.targets.get(id)?;
        let prompt = &request.arrival.prompt;
        let placement = Placement {
            backend: id.backend,
            rank: (ranks > 1).then_some(id.rank),
            reason,
            waited: now.saturating_sub(request.arrived_at),
            was_paused: request.paused_until > request.arrived_at,
            expected_output,
            cached_share: prompt.bytes(depth) as f64 / prompt.bytes(prompt.blocks.len()).max(1) as f64,
            tokens: request.tokens_after(0),
        };
        self.placement_count += 1;
        target.last_placement = self.placement_count;
        if request.shared_depth > 0 {
            target.last_shared_placement = self.placement_count;
        }
        target.prefix_index.pin(prompt, request.tokens_per_byte);
        self.shortlist.sent(prompt, id.backend);
        let uncached = request.tokens_after(depth);
        let Arrival { streams, sequences, max_output, .. } = request.arrival;
        // Of the others we hear too late, and a wait for room or for other sequences is no slowness.
        let is_timed = sender == Sender::Local && sequences == 1 && !target.room.has_backlog();
        let new = NewRequest { cached: placement.tokens - uncached, uncached, sequences, streams, sender };
        let footprint =
            Footprint { sequences, prompt: uncached, output: expected_output * sequences, max_output };
        request.sent = Some(Assignment {
            target: id,
            generation: target.generation,
            placement,
            booking: target.headroom.sent(footprint),
            is_prefilled_elsewhere: false,
            charge: None,
            at_first_token: None,
            at_sending: is_timed.then(|| target.progress(now)),
        });
        target.load.sent(now, ticket, new);
        target.context += placement.tokens;
        target.room.sent(now, sequences);
        if sequences > 0 {
            target.headroom_gate.sent_by(replica);
        }
        // A short request beside a prefill fills no place that replicas take turns at.
        if sequences > 0 && (uncached > SHORT_PREFILL || !target.room.has_space()) {
            target.gate.sent_by(replica);
        }
        self.targets.update(now, id.backend);
        Some((placement, footprint))
    }

    /// Sheds a waiting request. It does nothing to one that has left the queue.
    pub(super) fn shed(&mut self, ticket: Ticket, reason: ShedReason) {
        if self.queue.remove(ticket)
            && let Some(request) = self.requests.remove(&ticket)
        {
            self.accounts.withdrawn(request.arrival.tenant.id(), request.arrival.sequences);
            self.actions.push_back(SchedulerAction::Shed(ticket, reason));
            self.dirty = true;
        }
    }
}
