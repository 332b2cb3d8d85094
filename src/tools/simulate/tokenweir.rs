//! The gateway's own scheduler as a router. It learns no more than it does in the gateway: its own
//! traffic as bytes, each cache's size, usage at a reply's end, and a waiting count when it asks for one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Router, RouterAction, SimulatedFleet};
use super::engine::{Engine, JobId};
use super::trace::{Request, fraction, link};
use crate::core::routing::{
    Arrival, BackendId, Fingerprint, RequestEnd, Scheduler, SchedulerAction, SchedulerOptions, Ticket,
};

/// Each session's text has this many bytes to the token, times or divided by up to `e^TOKEN_ERROR`.
const BYTES_PER_TOKEN: f64 = 4.0;
const TOKEN_ERROR: f64 = 0.25;

pub struct SchedulerRouter {
    scheduler: Scheduler,
    fleet: SimulatedFleet,
    seed: u64,
    eligible: Arc<[BackendId]>,
    /// The number of each backend's engine.
    engine_numbers: BTreeMap<BackendId, usize>,
    /// The ticket of each job. A later ticket is greater, so the list is sorted.
    tickets: Vec<Ticket>,
    /// The waiting counts that are on their way back from the engines, and when they arrive.
    reports: VecDeque<(Duration, BackendId, u64)>,
}

impl SchedulerRouter {
    /// Returns a router for `fleet`. The seed draws the token errors, and the backends' names, which break ties.
    pub fn new(options: SchedulerOptions, fleet: &SimulatedFleet, seed: u64) -> Self {
        let name = |nth| BackendId::of(&format!("{seed}-{nth}"));
        let eligible: Arc<[_]> = (0..fleet.backends).map(name).collect();
        let mut scheduler = Scheduler::new(options);
        scheduler.set_backends(Duration::ZERO, &eligible);
        for &id in eligible.iter() {
            scheduler.observed(id, 1, Some(fleet.hardware.cache_tokens), false);
        }
        let engine_numbers = eligible.iter().copied().zip(0..).collect();
        Self {
            scheduler,
            fleet: *fleet,
            seed,
            eligible,
            engine_numbers,
            tickets: Vec::new(),
            reports: VecDeque::new(),
        }
    }

    fn job(&self, ticket: Ticket) -> JobId {
        self.tickets.partition_point(|&earlier| earlier < ticket)
    }
}

impl Router for SchedulerRouter {
    fn arrive(&mut self, now: Duration, _: JobId, request: &Request) {
        let error = (2.0 * fraction(link(self.seed, request.session)) - 1.0) * TOKEN_ERROR;
        let bytes_per_token = BYTES_PER_TOKEN * error.exp();
        let size = u64::from(self.fleet.block_size);
        let tokens = u64::from(request.prompt_tokens);
        let bytes = |end: u64| (end.min(tokens) as f64 * bytes_per_token) as u64;
        // A fingerprint covers the whole prompt, where a trace may leave out the last part of a block.
        let last = request.blocks.last().map_or(request.session, |hash| *hash);
        let rest = (request.blocks.len() as u64 * size < tokens).then(|| link(last, tokens));
        let hashes = request.blocks.iter().copied().chain(rest);
        let arrival = Arrival {
            prompt: Arc::new(Fingerprint::from_blocks(hashes.zip((1..).map(|nth| bytes(nth * size))))),
            eligible: self.eligible.clone(),
            model: 0,
            streams: request.streams,
            is_pinned: false,
            ignores_pause: false,
            session: Some(link(0, request.session)),
            bytes: bytes(tokens),
        };
        self.tickets.push(self.scheduler.arrive(now, arrival));
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        self.scheduler.first_token(now, self.tickets[id]);
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        let end = RequestEnd::Served {
            prompt: Some(request.prompt_tokens.into()),
            cached: Some(cached_tokens.into()),
        };
        self.scheduler.finish(now, self.tickets[id], end);
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        while let Some((_, id, waiting)) = self.reports.pop_front_if(|report| report.0 <= now) {
            self.scheduler.report_load(now, id, &[waiting]);
        }
        loop {
            match self.scheduler.poll(now)? {
                SchedulerAction::Send(ticket, placement) => {
                    return Some(RouterAction::Send {
                        id: self.job(ticket),
                        backend: self.engine_numbers[&placement.backend],
                    });
                }
                SchedulerAction::Shed(ticket, _) => return Some(RouterAction::Shed(self.job(ticket))),
                SchedulerAction::ReadLoad(id) => {
                    let waiting = engines[self.engine_numbers[&id]].waiting() as u64;
                    self.reports.push_back((now + self.fleet.hardware.arrival_delay(0), id, waiting));
                }
            }
        }
    }

    fn deadline(&self) -> Option<Duration> {
        self.scheduler.deadline().into_iter().chain(self.reports.front().map(|report| report.0)).min()
    }
}
