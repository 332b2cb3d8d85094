//! Letting requests go. A waiting request's target is chosen when it leaves, by the load and the
//! caches as they are then.

use std::time::Duration;

use super::super::load::{SHORT, Work};
use super::super::policy::{Choice, Moment, Survey};
use super::super::queue::BackendSet;
use super::{Placement, Scheduler, SchedulerAction, Sent, ShedReason, Ticket};
use crate::core::routing::QueueOrder;

/// A pass follows the order until it has left so many waiting, and then tries only a sample of the rest.
const MAX_HELD: usize = 64;
/// So many are measured anew against the caches after each event.
const REFRESHED: usize = 2;

impl Scheduler {
    pub(super) fn release(&mut self, now: Duration) {
        if !std::mem::take(&mut self.stirred) || self.queue.len() == 0 {
            return;
        }
        let is_stranded = |eligible: &&BackendSet| self.targets.among(eligible).next().is_none();
        let stranded =
            self.queue.lanes().filter(is_stranded).flat_map(|eligible| self.queue.all_in(eligible));
        stranded
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|ticket| self.shed(ticket, ShedReason::NoHealthyBackend));
        self.pass(now);
        let refreshed = if self.options.order == QueueOrder::Off { usize::MAX } else { REFRESHED };
        for _ in 0..refreshed.min(self.queue.len()) {
            self.refresh(now);
        }
    }

    /// A prefix may have come or gone, and a request that has become short need not wait.
    fn refresh(&mut self, now: Duration) {
        let Some(ticket) = self.queue.next_in_turn() else { return };
        let Some(choice) = self.choose(now, ticket, false) else { return };
        let request = &self.requests[&ticket];
        self.queue.resize(ticket, request.tokens_after(choice.deepest), self.options.order);
        if request.tokens_after(choice.depth) <= SHORT || self.options.order == QueueOrder::Off {
            self.queue.remove(ticket);
            self.send(now, ticket, choice);
        }
    }

    /// Goes through the queue in order while any target is open. A request whose best target is
    /// not open claims it, so that those behind neither overtake it nor count on that target.
    fn pass(&mut self, now: Duration) {
        let is_open = |this: &Self, eligible: &[_]| {
            this.targets.among(eligible).any(|target| target.is_open_in(this.pass))
        };
        let lanes: Vec<_> = self.queue.lanes().filter(|eligible| is_open(self, eligible)).cloned().collect();
        if lanes.is_empty() {
            return;
        }
        let mut queue = std::mem::take(&mut self.queue);
        let (mut ranking, mut gone, mut held) = (queue.ranking(&lanes), Vec::new(), Vec::new());
        // If the first all wait for warm targets, an idle one can still take another.
        let mut sample = queue.sample(&lanes, REFRESHED);
        while lanes.iter().any(|eligible| is_open(self, eligible))
            && let Some(ticket) = if held.len() < MAX_HELD {
                ranking.next()
            } else {
                sample.find(|ticket| !held.contains(ticket))
            }
        {
            let Some(choice) = self.choose(now, ticket, queue.is_overdue(ticket)) else { continue };
            let tokens = self.requests[&ticket].tokens_after(choice.depth);
            if choice.is_open || tokens <= SHORT {
                self.send(now, ticket, choice);
                gone.push(ticket);
            } else if let Some(target) = self.targets.get(choice.target) {
                target.claimed = (self.pass, target.claimed_in(self.pass) + tokens);
                held.push(ticket);
            }
        }
        drop((ranking, sample));
        gone.into_iter().for_each(|ticket| _ = queue.remove(ticket));
        self.queue = queue;
        self.pass += 1;
    }

    /// `None` for one that has been sent, or has nowhere to go.
    fn choose(&self, now: Duration, ticket: Ticket, is_overdue: bool) -> Option<Choice> {
        let request = self.requests.get(&ticket).filter(|request| request.sent.is_none())?;
        let moment = Moment { is_overdue, ..self.moment(now, request.tokens_per_byte, request.shared) };
        Some(Survey::of(&self.targets, &request.arrival, now)?.choose(self.options.policy, &moment))
    }

    pub(super) fn moment(&self, now: Duration, tokens_per_byte: f64, shared: usize) -> Moment {
        Moment {
            now,
            pass: self.pass,
            tokens_per_byte,
            shared,
            draw: self.placements,
            is_overdue: false,
            peers_unsynced: self.peers_unsynced,
        }
    }

    pub(super) fn send(&mut self, now: Duration, ticket: Ticket, choice: Choice) {
        let placement = self.place(now, ticket, choice, true);
        self.decisions.extend(placement.map(|placement| SchedulerAction::Send(ticket, placement)));
    }

    /// Counts its load, and notes its prefix.
    pub(super) fn place(
        &mut self,
        now: Duration,
        ticket: Ticket,
        choice: Choice,
        is_ours: bool,
    ) -> Option<Placement> {
        let Choice { target: id, reason, depth, .. } = choice;
        let ranks = self.targets.backend(id.backend).map_or(0, |backend| backend.ranks.len());
        let (request, target) = (self.requests.get_mut(&ticket)?, self.targets.get(id)?);
        let prompt = &request.arrival.prompt;
        let placement = Placement {
            backend: id.backend,
            rank: (ranks > 1).then_some(id.rank),
            reason,
            waited: now.saturating_sub(request.since),
            cached_share: prompt.bytes(depth) as f64 / prompt.bytes(prompt.blocks.len()).max(1) as f64,
            tokens: request.tokens_after(0),
        };
        self.placements += 1;
        target.last_chosen = self.placements;
        if request.shared > 0 {
            target.last_spread = self.placements;
        }
        target.prefix_index.pin(prompt, request.tokens_per_byte);
        let (tokens, streams) = (request.tokens_after(depth), request.arrival.streams);
        target.load.sent(now, ticket, Work { cached: placement.tokens - tokens, tokens, streams, is_ours });
        request.sent = Some(Sent { target: id, serial: target.serial, placement });
        self.targets.set_timer(id.backend);
        Some(placement)
    }

    /// Does nothing to one that has left the queue.
    pub(super) fn shed(&mut self, ticket: Ticket, why: ShedReason) {
        if self.queue.remove(ticket) {
            self.requests.remove(&ticket);
            self.decisions.push_back(SchedulerAction::Shed(ticket, why));
            self.stirred = true;
        }
    }
}
