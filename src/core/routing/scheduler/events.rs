//! The scheduler's event methods: what happens to requests, and the load that they make.

use std::time::Duration;

use super::{
    Arrival, Assignment, BackendId, MAX_OUTPUT_TOKENS, OUTPUT_WEIGHT, OpenRequest, RequestEnd, RouteReason,
    Scheduler, SchedulerAction, ShedReason, Ticket,
};
use crate::core::engine::EngineLoad;
use crate::core::routing::accounts::Passage;
use crate::core::routing::density::TokenDensity;
use crate::core::routing::gate::{Opening, SHORT_PREFILL};
use crate::core::routing::load::{NewRequest, PREFILL_BUDGET, Sender};
use crate::core::routing::policy::{Candidates, ScoringContext, Selection};
use crate::core::routing::queue::{Precedence, Waiter};
use crate::core::routing::sessions::MIN_TOKENS;
use crate::core::routing::targets::TargetId;
use crate::core::routing::{BalancePolicy, KeyId, QueueOrder, ReplicaId};

/// What each second costs a request that ends unserved: tokens of its prompt, and of each unstreamed reply.
const UNSEEN_PREFILL_RATE: f64 = 25_000.0;
const UNSEEN_OUTPUT_RATE: f64 = 100.0;

impl Scheduler {
    /// Takes in a new request. Its ticket gets one [`SchedulerAction`], unless it is finished first.
    pub fn arrive(&mut self, now: Duration, arrival: Arrival) -> Ticket {
        self.fire_timers(now);
        let ticket = self.next_ticket();
        let tokens_per_byte = self.tokens_per_byte(arrival.model);
        let tenant = arrival.tenant.id();
        self.accounts.arrived(now, arrival.tenant, arrival.sequences);
        self.shortlist.grow_for(arrival.eligible.len());
        let shortlist = self.shortlist_for(&arrival);
        let Some(candidates) = Candidates::new(&self.targets, shortlist.as_deref(), &arrival, now) else {
            let is_paused = self.targets.any_is_paused(&arrival.eligible);
            if is_paused && arrival.precedence != Precedence::Spare {
                let request = OpenRequest::new(now, arrival, tokens_per_byte);
                self.enqueue(now, ticket, request, 0);
            } else {
                self.accounts.withdrawn(tenant, arrival.sequences);
                let reason = if is_paused { ShedReason::NoSpareRoom } else { ShedReason::NoHealthyBackend };
                self.actions.push_back(SchedulerAction::Shed(ticket, reason));
            }
            return ticket;
        };

        let blocks = &arrival.prompt.blocks;
        let deepest = candidates.deepest;
        let branch_point = blocks[..deepest].last().map(|block| block.hash);
        let is_shared = !blocks.is_empty() && self.shared_prefixes.record(branch_point, candidates.count());
        // Another copy of a long prefix is expensive, and gains nothing while a backend that has it is idle.
        let is_long = arrival.prompt.bytes(deepest) as f64 * tokens_per_byte > PREFILL_BUDGET as f64;
        let shared_depth = if is_shared && !(is_long && candidates.has_idle_holder()) { deepest } else { 0 };
        let restraint = self.accounts.restraint(now, tenant);
        let may_pause = arrival.prompt.bytes(blocks.len()) as f64 * tokens_per_byte >= MIN_TOKENS as f64
            && self.sessions.turn_began(now, tenant, &arrival.prompt, deepest)
            && self.options.policy == BalancePolicy::Prefix
            && arrival.precedence < Precedence::Requeued
            // What generates no reply is no agent's turn. A prefill leg would also keep its decode worker waiting.
            && arrival.max_output.is_none_or(|tokens| tokens > 1)
            && !self.longest_pause().is_zero();
        let context = self.scoring_context(now, &arrival, tokens_per_byte, shared_depth, restraint);
        let context = ScoringContext { may_pause, ..context };
        let selection = candidates.select(self.options.policy, &context);

        let request =
            OpenRequest { shared_depth, may_pause, ..OpenRequest::new(now, arrival, tokens_per_byte) };
        let most = self.opening_past_queue(selection.target.backend, tenant, restraint);
        let skips_queue = self.options.order == QueueOrder::Off
            || request.fits(Selection { opening: selection.opening.min(most), ..selection });
        if request.arrival.precedence == Precedence::Spare
            && (!request.fits(selection) || self.load_of(now, selection.target.backend).has_waiters)
        {
            self.accounts.withdrawn(tenant, request.arrival.sequences);
            self.actions.push_back(SchedulerAction::Shed(ticket, ShedReason::NoSpareRoom));
        } else if skips_queue {
            self.requests.insert(ticket, request);
            self.send(now, ticket, selection, Passage::Alone);
        } else {
            self.enqueue(now, ticket, request, deepest);
        }
        ticket
    }

    /// `deepest` is the most blocks of the prompt that any target holds.
    fn enqueue(&mut self, now: Duration, ticket: Ticket, request: OpenRequest, deepest: usize) {
        let eligible = request.arrival.eligible.clone();
        let precedence = request.arrival.precedence;
        let waiter = Waiter {
            ticket,
            tenant: request.arrival.tenant.id(),
            precedence,
            arrived_at: now,
            bytes: request.arrival.bytes,
            tokens: request.tokens_after(deepest),
            sequences: request.arrival.sequences,
            pending: self.targets.available(&eligible).map(|target| target.load.pending()).sum(),
            queues: 1 + self.targets.most_rivals(&eligible) as u64,
            eligible,
        };
        self.queue.push(waiter, self.options.order);
        self.requests.insert(ticket, request);
        // The bounds are checked after a release, so that only a request that really has to wait is shed.
        if precedence == Precedence::New {
            self.overflow.push(ticket);
        }
        self.dirty = true;
        self.release(now);
    }

    /// Counts a request that another `replica` has sent to `rank` of the one backend in `arrival.eligible`.
    /// `arrival.max_output` is the output that it expects. Returns `None` if this scheduler has no such target.
    pub fn adopt(
        &mut self,
        now: Duration,
        arrival: Arrival,
        rank: u16,
        replica: ReplicaId,
    ) -> Option<Ticket> {
        self.fire_timers(now);
        let target = TargetId { backend: *arrival.eligible.first()?, rank };
        let depth = self.targets.get(target)?.prefix_index.depth(&arrival.prompt);
        let ticket = self.next_ticket();
        let tokens_per_byte = self.tokens_per_byte(arrival.model);
        let request = OpenRequest::new(now, arrival, tokens_per_byte);
        self.requests.insert(ticket, request);
        let selection = Selection {
            target,
            reason: RouteReason::Only,
            depth,
            deepest: depth,
            opening: Opening::Open,
            has_headroom: true,
            any_has_headroom: true,
            is_paused: false,
        };
        self.assign(now, ticket, selection, Sender::Peer(replica));
        Some(ticket)
    }

    /// Records that the engine has prefilled a request, which frees its target for the next.
    pub fn first_token(&mut self, now: Duration, ticket: Ticket) {
        let Some(OpenRequest { arrival, sent: Some(sent), .. }) = self.requests.get_mut(&ticket) else {
            return;
        };
        let Some(target) = self.targets.get(sent.target) else { return };
        if target.generation != sent.generation || sent.at_first_token.is_some() {
            return;
        }
        target.prefix_index.confirm(&arrival.prompt);
        if arrival.sequences > 0 {
            target.room.request_started();
        }
        target.load.prefilled(now, ticket);
        sent.at_first_token = Some(target.progress(now));
        let backend = sent.target.backend;
        self.on_load_change(now, backend);
    }

    /// Records whether another engine prefills a request, or its target does after all. The request keeps its place there.
    pub fn prefills_elsewhere(&mut self, now: Duration, ticket: Ticket, is_elsewhere: bool) {
        let Some(OpenRequest { arrival, sent: Some(sent), .. }) = self.requests.get_mut(&ticket) else {
            return;
        };
        sent.is_prefilled_elsewhere = is_elsewhere;
        let Some(target) = self.targets.get(sent.target).filter(|it| it.generation == sent.generation) else {
            return;
        };
        target.load.cancel_prefill(now, ticket);
        if !is_elsewhere {
            let Arrival { sequences, streams, .. } = *arrival;
            let (cached, uncached) = (sent.placement.predicted(None), sent.placement.uncached());
            let request = NewRequest { cached, uncached, sequences, streams, sender: Sender::Local };
            target.load.start_prefill(now, ticket, request);
        }
        let backend = sent.target.backend;
        self.on_load_change(now, backend);
    }

    /// Ends a request, whether it was sent or still waits. A second call does nothing.
    pub fn finish(&mut self, now: Duration, ticket: Ticket, end: RequestEnd) {
        let Some(OpenRequest { arrival, arrived_at, sent, .. }) = self.requests.remove(&ticket) else {
            return;
        };
        self.dirty |= self.queue.remove(ticket);
        let Some(sent) = sent else { return self.accounts.withdrawn(arrival.tenant.id(), arrival.sequences) };
        self.settle(now, &arrival, arrived_at, &sent, end);
        let Some(target) = self.targets.get(sent.target) else { return };
        if target.generation != sent.generation {
            return;
        }
        let prompt = &arrival.prompt;
        if end != RequestEnd::Unserved {
            target.prefix_index.confirm(prompt);
            target.load.prefilled(now, ticket);
        }
        target.prefix_index.unpin(prompt, now);
        // Only this replica's own requests have a charge, and of the others' the next turn may not come here.
        let is_own_turn = end != RequestEnd::Unserved && sent.charge.is_some();
        if sent.is_prefilled_elsewhere {
            self.sessions.turn_handed_over(now, arrival.tenant);
        } else if is_own_turn && sent.placement.tokens >= MIN_TOKENS {
            self.sessions.turn_ended(now, arrival.tenant, prompt);
        }
        if let RequestEnd::Served { prompt: Some(tokens), cached: Some(cached), .. } = end {
            target.prefix_index.correct(prompt, sent.placement.predicted(Some(tokens)), cached);
        }
        if let RequestEnd::Served { prompt, cached, output: Some(tokens) } = end
            && arrival.sequences == 1
        {
            if let Some(at_sending) = sent.at_sending {
                // A cache hit that we did not foresee would look like speed, and a miss like slowness.
                let error = cached.map_or(0, |cached| cached.abs_diff(sent.placement.predicted(prompt)));
                let from = (error <= SHORT_PREFILL).then_some(at_sending);
                target.speed.measure_reply(from, sent.at_first_token, target.progress(now), tokens);
            }
            self.mean_output_tokens +=
                OUTPUT_WEIGHT * ((tokens as f64).min(MAX_OUTPUT_TOKENS) - self.mean_output_tokens);
        }
        target.load.ended(now, ticket, arrival.streams);
        target.context -= sent.placement.tokens;
        target.headroom.ended(sent.booking);
        let has_started = arrival.sequences > 0 && sent.at_first_token.is_some();
        target.room.ended(now, arrival.sequences, has_started, end != RequestEnd::Unserved);
        self.on_load_change(now, sent.target.backend);
        if let RequestEnd::Served { prompt: Some(tokens), .. } = end
            && let Some(sample) = TokenDensity::of_prompt(tokens, prompt.bytes(prompt.blocks.len()))
        {
            self.densities.get_or_insert_mut(arrival.model, || TokenDensity::INITIAL).add(sample);
        }
    }

    /// Corrects what a request's tenant was charged. A request that showed nothing pays for its time on the engine, so a
    /// refusal costs next to nothing, and hanging up is not free.
    fn settle(
        &mut self,
        now: Duration,
        arrival: &Arrival,
        arrived_at: Duration,
        sent: &Assignment,
        end: RequestEnd,
    ) {
        let Some(charge) = sent.charge else { return };
        let tenant = arrival.tenant.id();
        let served = match end {
            RequestEnd::Served { prompt: Some(prompt), cached, output }
            | RequestEnd::Estimated { prompt: Some(prompt @ 1..), cached, output } => {
                let output = output.unwrap_or(0);
                let for_each = output as f64 / arrival.sequences as f64;
                self.accounts.measure_output(tenant, arrival.max_output, for_each);
                let cached = cached.unwrap_or_else(|| sent.placement.predicted(Some(prompt)));
                Some(prompt.saturating_sub(cached).saturating_add(output))
            }
            RequestEnd::Served { .. } | RequestEnd::Estimated { .. } => None,
            RequestEnd::Unserved => {
                let seconds = now.saturating_sub(arrived_at + sent.placement.waited).as_secs_f64();
                let prompt = sent.placement.uncached().min((seconds * UNSEEN_PREFILL_RATE) as u64);
                let most = if arrival.streams { 0 } else { arrival.max_output.unwrap_or(u64::MAX) };
                Some(prompt + most.min((seconds * UNSEEN_OUTPUT_RATE) as u64) * arrival.sequences)
            }
        };
        self.accounts.ended(now, tenant, charge, served);
    }

    /// Sheds the newest waiting request of a key to make room for another key's, and returns its bytes. Returns `None`
    /// if the key has none here that has not been admitted before.
    pub fn displace(&mut self, key: KeyId) -> Option<u64> {
        let (ticket, bytes) = self.queue.newest_displaceable(key)?;
        self.overflow.retain(|&other| other != ticket);
        self.shed(ticket, ShedReason::Displaced);
        Some(bytes)
    }

    /// Answers [`SchedulerAction::ReadLoad`]. `loads` has one item for each of the backend's ranks, and is empty if
    /// the engine has no gauges. It is `None` if they could not be read this time.
    pub fn report_load(&mut self, now: Duration, id: BackendId, loads: Option<&[EngineLoad]>) {
        let has_waiters = self.queue.is_waiting_for(id);
        let Some(backend) = self.targets.backend(id) else { return };
        if !backend.is_reading_load {
            // The backend has been removed and added again since it was asked.
            return;
        }
        let ranks = backend.ranks.len();
        for (rank, target) in backend.ranks.iter_mut().enumerate() {
            let mut waiting = None;
            match loads {
                Some(loads) if loads.len() == ranks => {
                    let load = loads[rank];
                    waiting = (!target.room.is_others_queue(load)).then_some(load.waiting);
                    target.speed.report(target.progress(now), load);
                    target.room.report(now, load);
                    target.headroom.report(now, target.occupancy(), load);
                }
                Some(_) => target.room.report_no_gauges(),
                None => target.room.report_failure(now),
            }
            if waiting.is_some() || target.room.is_unknown() {
                target.load.report(now, backend.load_read_at, waiting, has_waiters);
            }
        }
        backend.is_reading_load = false;
        // An engine that is slow to answer is asked less often.
        backend.load_read_at = now + 2 * now.saturating_sub(backend.load_read_at);
        self.on_load_change(now, id);
    }

    /// Does all that was due by `now`: ends presumed prefills, asks for load, and sheds expired requests.
    pub(super) fn fire_timers(&mut self, now: Duration) {
        self.now = now;
        self.dirty |= self.next_resume.take_if(|at| *at <= now).is_some();
        while let Some((due, id)) = self.targets.next_timer()
            && due <= now
            && let Some(backend) = self.targets.backend(id)
        {
            for target in &mut backend.ranks {
                target.load.end_presumed_prefills(now);
            }
            if backend.next_load_read().is_some_and(|at| at <= now) {
                backend.is_reading_load = true;
                backend.load_read_at = now;
                self.actions.push_back(SchedulerAction::ReadLoad(id));
            }
            self.on_load_change(now, id);
        }
        while let Some((ticket, arrived_at)) = self.queue.oldest()
            && arrived_at.saturating_add(self.options.max_wait) <= now
        {
            self.shed(ticket, ShedReason::Expired);
        }
    }

    /// Passes a backend's finished prefills on to its prefix indexes and to the queue, and sets its timer again.
    fn on_load_change(&mut self, now: Duration, id: BackendId) {
        let mut prefilled = 0;
        for target in self.targets.ranks_mut(id) {
            prefilled += target.load.take_progress();
            for ticket in target.load.drain_presumed() {
                if let Some(request) = self.requests.get(&ticket) {
                    target.prefix_index.presume(&request.arrival.prompt);
                }
            }
        }
        self.queue.advance_clocks(id, prefilled);
        self.targets.update(now, id);
        self.dirty = true;
    }

    fn next_ticket(&mut self) -> Ticket {
        self.arrival_count += 1;
        Ticket(self.arrival_count)
    }

    fn tokens_per_byte(&mut self, model: u64) -> f64 {
        self.densities.get(&model).unwrap_or(&TokenDensity::INITIAL).tokens_per_byte()
    }
}
