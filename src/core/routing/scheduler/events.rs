//! What the scheduler is told about requests, and about the load that they make.

use std::time::Duration;

use super::super::fingerprint::BYTES_PER_TOKEN;
use super::super::load::{BUDGET, SHORT};
use super::super::policy::{Choice, Survey};
use super::super::queue::Waiter;
use super::super::targets::TargetId;
use super::{
    Arrival, BackendId, Request, RequestEnd, RouteReason, Scheduler, SchedulerAction, ShedReason, Ticket,
};
use crate::core::routing::QueueOrder;

/// The density of a model's prompts is taken over about this many bytes.
const DENSITY_WINDOW: f64 = 4e6;
/// Until replies have taught us better.
const FIRST_DENSITY: (f64, f64) = (4096.0, 4096.0 * BYTES_PER_TOKEN as f64);

impl Scheduler {
    /// The ticket gets one [`SchedulerAction`], unless it is finished first.
    pub fn arrive(&mut self, now: Duration, arrival: Arrival) -> Ticket {
        self.catch_up(now);
        let (ticket, tokens_per_byte) = (self.next_ticket(), self.tokens_per_byte(arrival.model));
        let Some(survey) = Survey::of(&self.targets, &arrival, now) else {
            self.decisions.push_back(SchedulerAction::Shed(ticket, ShedReason::NoHealthyBackend));
            return ticket;
        };
        let (blocks, deepest) = (&arrival.prompt.blocks, survey.deepest);
        let landing = blocks[..deepest].last().map(|block| block.hash);
        let is_shared = !blocks.is_empty() && self.shared.land(landing, survey.targets());
        // Another copy of a long prefix is dear, and gains nothing while a backend that has it is idle.
        let is_long = arrival.prompt.bytes(deepest) as f64 * tokens_per_byte > BUDGET as f64;
        let shared = if is_shared && !(is_long && survey.has_idle_holder()) { deepest } else { 0 };
        let choice = survey.choose(self.options.policy, &self.moment(now, tokens_per_byte, shared));
        let request = Request { arrival, since: now, tokens_per_byte, shared, sent: None };
        let passes = self.options.order == QueueOrder::Off
            || request.tokens_after(choice.depth) <= SHORT
            || choice.is_open && !self.queue.is_waiting_for(choice.target.backend);
        if passes {
            self.requests.insert(ticket, request);
            self.send(now, ticket, choice);
            return ticket;
        }
        let (eligible, bytes) = (request.arrival.eligible.clone(), request.arrival.bytes);
        let pending = self.targets.among(&eligible).map(|target| target.load.pending()).sum();
        let tokens = request.tokens_after(deepest);
        self.queue.push(Waiter { ticket, eligible, since: now, bytes, tokens, pending }, self.options.order);
        self.requests.insert(ticket, request);
        // It is refused only if it really has to wait.
        self.stirred = true;
        self.release(now);
        let (requests_elsewhere, bytes_elsewhere) = self.waiting_elsewhere;
        if self.queue.len().saturating_add(requests_elsewhere) > self.options.max_requests
            || self.queue.bytes().saturating_add(bytes_elsewhere) > self.options.max_bytes
        {
            self.shed(ticket, ShedReason::Full);
        }
        ticket
    }

    /// Another replica has sent this to `rank` of its one backend. `None` if we have no such target.
    pub fn adopt(&mut self, now: Duration, arrival: Arrival, rank: u16) -> Option<Ticket> {
        self.catch_up(now);
        let target = TargetId { backend: *arrival.eligible.first()?, rank };
        let depth = self.targets.get(target)?.prefix_index.depth(&arrival.prompt, 0);
        let (ticket, tokens_per_byte) = (self.next_ticket(), self.tokens_per_byte(arrival.model));
        self.requests.insert(ticket, Request { arrival, since: now, tokens_per_byte, shared: 0, sent: None });
        self.place(
            now,
            ticket,
            Choice { target, reason: RouteReason::Only, depth, deepest: depth, is_open: true },
            false,
        );
        Some(ticket)
    }

    pub fn first_token(&mut self, now: Duration, ticket: Ticket) {
        let Some(Request { arrival, sent: Some(sent), .. }) = self.requests.get(&ticket) else { return };
        if let Some(target) = self.targets.get(sent.target) {
            if target.serial == sent.serial {
                target.prefix_index.confirm(&arrival.prompt);
            }
            target.load.prefilled(now, ticket);
            self.settle(sent.target.backend);
        }
    }

    /// Ends a request, whether it was sent or still waits. Does nothing the second time.
    pub fn finish(&mut self, now: Duration, ticket: Ticket, ending: RequestEnd) {
        let Some(Request { arrival, sent, .. }) = self.requests.remove(&ticket) else { return };
        self.stirred |= self.queue.remove(ticket);
        let Some(sent) = sent else { return };
        let Some(target) = self.targets.get(sent.target).filter(|target| target.serial == sent.serial) else {
            return;
        };
        let (prompt, blocks) = (&arrival.prompt, arrival.prompt.blocks.len());
        if ending != RequestEnd::Unserved {
            target.prefix_index.confirm(prompt);
        }
        target.prefix_index.unpin(prompt, now);
        if let RequestEnd::Served { prompt: tokens, cached } = ending {
            target.load.prefilled(now, ticket);
            if let Some(cached) = cached.filter(|_| tokens.is_some()) {
                target.prefix_index.correct(prompt, sent.placement.predicted(tokens), cached);
            }
        }
        target.load.ended(now, ticket, arrival.streams);
        self.settle(sent.target.backend);
        if let RequestEnd::Served { prompt: Some(tokens), .. } = ending {
            self.learn_density(arrival.model, tokens as f64, prompt.bytes(blocks) as f64);
        }
    }

    /// `waiting` is the number of requests that wait in each of its ranks; empty if it does not say.
    pub fn report_load(&mut self, now: Duration, id: BackendId, waiting: &[u64]) {
        let holding = self.queue.is_waiting_for(id);
        // A backend that left and came back meanwhile was not asked.
        let Some(backend) = self.targets.backend(id).filter(|backend| backend.asking) else { return };
        let is_whole = waiting.len() == backend.ranks.len();
        for (rank, target) in backend.ranks.iter_mut().enumerate() {
            target.load.report(now, backend.asked, waiting.get(rank).copied().filter(|_| is_whole), holding);
        }
        // An engine that is slow to answer is asked less often.
        (backend.asking, backend.asked) = (false, now + 2 * now.saturating_sub(backend.asked));
        self.settle(id);
    }

    /// Does what was due by `now`.
    pub(super) fn catch_up(&mut self, now: Duration) {
        self.now = now;
        while let Some((_, id)) = self.targets.next_timer().filter(|&(timer, _)| timer <= now)
            && let Some(backend) = self.targets.backend(id)
        {
            backend.ranks.iter_mut().for_each(|target| target.load.presume(now));
            if backend.ask_at().is_some_and(|at| at <= now) {
                (backend.asking, backend.asked) = (true, now);
                self.decisions.push_back(SchedulerAction::ReadLoad(id));
            }
            self.settle(id);
        }
        while let Some((ticket, since)) = self.queue.oldest()
            && since.saturating_add(self.options.max_wait) <= now
        {
            self.shed(ticket, ShedReason::Expired);
        }
    }

    /// After a backend's load has fallen.
    fn settle(&mut self, id: BackendId) {
        let targets = self.targets.backend(id).into_iter().flat_map(|backend| &mut backend.ranks);
        self.queue.progress(id, targets.map(|target| target.load.take_progress()).sum());
        self.targets.set_timer(id);
        self.stirred = true;
    }

    fn next_ticket(&mut self) -> Ticket {
        self.arrivals += 1;
        Ticket(self.arrivals)
    }

    fn tokens_per_byte(&mut self, model: u64) -> f64 {
        let (tokens, bytes) = self.densities.get(&model).unwrap_or(&FIRST_DENSITY);
        tokens / bytes
    }

    fn learn_density(&mut self, model: u64, tokens: f64, bytes: f64) {
        // Else the tokens are mostly the template's, or a stored conversation's.
        if tokens <= bytes && tokens * 64.0 >= bytes && bytes >= 1024.0 {
            let sums = self.densities.get_or_insert_mut(model, || FIRST_DENSITY);
            let kept = (-bytes / DENSITY_WINDOW).exp();
            *sums = (sums.0 * kept + tokens, sums.1 * kept + bytes);
        }
    }
}
