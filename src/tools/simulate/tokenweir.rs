//! The gateway's own scheduler as a router. It learns no more than it does in the gateway: its own
//! traffic as bytes, each cache's size, usage at a reply's end, and an engine's gauges when it asks for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Router, RouterAction, SimulatedFleet};
use super::engine::{Engine, JobId};
use super::trace::{Request, fraction, link};
use crate::core::engine::EngineLoad;
use crate::core::routing::{
    Arrival, BackendId, Capacity, Fingerprint, Placement, RequestEnd, Scheduler, SchedulerAction,
    SchedulerOptions, Tenant, Ticket,
};

/// Each session's text has this many bytes to the token, times or divided by up to `e^TOKEN_ERROR`.
const BYTES_PER_TOKEN: f64 = 4.0;
const TOKEN_ERROR: f64 = 0.25;

/// Gives a request's tenant, and the limit that it sets on its output.
pub type Identify = Box<dyn Fn(&Request) -> (Tenant, Option<u64>)>;

pub struct SchedulerRouter {
    pub scheduler: Scheduler,
    /// The backends, in the order of their engines.
    pub backends: Arc<[BackendId]>,
    pub identify: Identify,
    fleet: SimulatedFleet,
    seed: u64,
    /// The number of each backend's engine.
    engine_numbers: BTreeMap<BackendId, usize>,
    /// The jobs that are open here.
    tickets: BTreeMap<JobId, Ticket>,
    /// Those of them that have yet to be sent or shed.
    unsent: BTreeMap<Ticket, JobId>,
    /// Where the job of the last `Send` went.
    pub(super) last_placement: Option<Placement>,
    /// The readings that are on their way back from the engines, and when they arrive.
    reports: VecDeque<(Duration, BackendId, EngineLoad)>,
}

impl SchedulerRouter {
    /// Returns a router for `fleet`. The seed draws the token errors, and the backends' names, which break ties.
    pub fn new(options: SchedulerOptions, fleet: &SimulatedFleet, seed: u64) -> Self {
        let name = |nth| BackendId::of(&format!("{seed}-{nth}"));
        let backends: Arc<[_]> = (0..fleet.backends).map(name).collect();
        let mut scheduler = Scheduler::new(options);
        scheduler.set_backends(Duration::ZERO, &backends);
        for &id in backends.iter() {
            scheduler.observed(id, 1, Some(fleet.hardware.cache_tokens), false);
            // As vLLM does, the engines state their memory and not their limit on sequences.
            scheduler
                .set_capacity(id, Capacity { sequences: None, kv_tokens: Some(fleet.hardware.cache_tokens) });
        }
        Self {
            scheduler,
            engine_numbers: backends.iter().copied().zip(0..).collect(),
            backends,
            identify: Box::new(|_| (Tenant::default(), None)),
            fleet: *fleet,
            seed,
            tickets: BTreeMap::new(),
            unsent: BTreeMap::new(),
            last_placement: None,
            reports: VecDeque::new(),
        }
    }

    /// Returns a request as the gateway sees it.
    pub(super) fn arrival(&self, request: &Request) -> Arrival {
        let error = (2.0 * fraction(link(self.seed, request.session)) - 1.0) * TOKEN_ERROR;
        let bytes_per_token = BYTES_PER_TOKEN * error.exp();
        let size = u64::from(self.fleet.block_size);
        let tokens = u64::from(request.prompt_tokens);
        let bytes = |end: u64| (end.min(tokens) as f64 * bytes_per_token) as u64;
        // A fingerprint covers the whole prompt, where a trace may leave out the last part of a block.
        let last = request.blocks.last().map_or(request.session, |hash| *hash);
        let rest = (request.blocks.len() as u64 * size < tokens).then(|| link(last, tokens));
        let hashes = request.blocks.iter().copied().chain(rest);
        let (tenant, max_output) = (self.identify)(request);
        Arrival {
            tenant,
            max_output,
            prompt: Arc::new(Fingerprint::from_blocks(hashes.zip((1..).map(|nth| bytes(nth * size))))),
            eligible: self.backends.clone(),
            model: 0,
            streams: request.streams,
            sequences: 1,
            is_pinned: false,
            precedence: Default::default(),
            ignores_pause: false,
            session: Some(link(0, request.session)),
            bytes: bytes(tokens),
        }
    }

    pub(super) fn admit(&mut self, now: Duration, id: JobId, arrival: Arrival) {
        let ticket = self.scheduler.arrive(now, arrival);
        self.tickets.insert(id, ticket);
        self.unsent.insert(ticket, id);
    }

    pub(super) fn prefills_elsewhere(&mut self, now: Duration, id: JobId) {
        self.scheduler.prefills_elsewhere(now, self.tickets[&id], true);
    }

    pub(super) fn end(&mut self, now: Duration, id: JobId, end: RequestEnd) {
        if let Some(ticket) = self.tickets.remove(&id) {
            self.scheduler.finish(now, ticket, end);
        }
    }
}

impl Router for SchedulerRouter {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request) {
        self.admit(now, id, self.arrival(request));
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        self.scheduler.first_token(now, self.tickets[&id]);
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        let end = RequestEnd::Served {
            prompt: Some(request.prompt_tokens.into()),
            cached: Some(cached_tokens.into()),
            output: Some(request.output_tokens.into()),
        };
        self.end(now, id, end);
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        while let Some((_, id, load)) = self.reports.pop_front_if(|report| report.0 <= now) {
            self.scheduler.report_load(now, id, Some(&[load]));
        }
        loop {
            match self.scheduler.poll(now)? {
                SchedulerAction::Send(ticket, placement) => {
                    self.last_placement = Some(placement);
                    let backend = self.engine_numbers[&placement.backend];
                    return Some(RouterAction::Send { id: self.unsent.remove(&ticket)?, backend });
                }
                SchedulerAction::Shed(ticket, _) => {
                    let id = self.unsent.remove(&ticket)?;
                    self.tickets.remove(&id);
                    return Some(RouterAction::Shed(id));
                }
                SchedulerAction::ReadLoad(id) => {
                    let engine = &engines[self.engine_numbers[&id]];
                    let load = EngineLoad {
                        running: engine.running() as u64,
                        waiting: engine.waiting() as u64,
                        generated: Some(engine.generated(now)),
                        memory: Some(engine.memory_usage()),
                    };
                    self.reports.push_back((now + self.fleet.hardware.arrival_delay(0), id, load));
                }
            }
        }
    }

    fn deadline(&self) -> Option<Duration> {
        self.scheduler.deadline().into_iter().chain(self.reports.front().map(|report| report.0)).min()
    }
}
