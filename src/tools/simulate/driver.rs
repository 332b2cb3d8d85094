//! Plays traffic through a router to a fleet of engines, jumping from each event to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::cache::{BlockCache, CacheHold};
use super::engine::{Engine, Event, Job, JobId, Stage};
use super::hardware::Hardware;
use super::trace::{Request, Trace};

/// A number of equal simulated engines.
#[derive(Clone, Copy, Debug)]
pub struct SimulatedFleet {
    pub backends: usize,
    pub hardware: Hardware,
    pub block_size: u32,
}

/// A router between the simulated clients and engines. Ids count up from zero, in the order of arrival.
pub trait Router {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request);
    /// Reports a stream's first token. A request that does not stream gets no such call.
    fn first_token(&mut self, now: Duration, id: JobId);
    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32);
    /// Reports the end of a [`RouterAction::Prefill`]. The request's next `Send` takes the prompt from there.
    fn prefilled(&mut self, _now: Duration, _id: JobId, _request: &Request, _cached_tokens: u32) {}
    /// Returns the next action. It is called until it returns `None`, after each event and at the `deadline`.
    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction>;
    fn deadline(&self) -> Option<Duration>;
}

pub enum RouterAction {
    Send {
        id: JobId,
        backend: usize,
    },
    /// Has a backend compute the prompt for another.
    Prefill {
        id: JobId,
        backend: usize,
    },
    Shed(JobId),
}

/// The clients, which decide when each request arrives.
pub trait Traffic<'t> {
    /// Returns the requests that wait for no reply, with their times.
    fn start(&mut self) -> Vec<(Duration, &'t Request)>;
    /// Returns what the client of `ended` sends next, and when, in a closed loop.
    fn follow(&mut self, now: Duration, ended: &'t Request) -> Option<(Duration, &'t Request)>;
}

/// A trace on its own clock, run `speed` times as fast.
pub struct OpenLoop<'t> {
    pub trace: &'t Trace,
    pub speed: f64,
}

/// The raw results of one simulation.
pub struct SimulationRun<'t> {
    /// What happened to each request, in the order of arrival.
    pub outcomes: Vec<RequestResult<'t>>,
    /// The seconds of work that each engine did.
    pub work: Vec<f64>,
}

pub struct RequestResult<'t> {
    pub request: &'t Request,
    pub arrived: Duration,
    /// The engine that served the request, or `None` if it was shed.
    pub backend: Option<usize>,
    /// The engine that computed the prompt, if that is another.
    pub prefill_backend: Option<usize>,
    /// When the engine produced the first token, whether or not the client could see it.
    pub first_token: Duration,
    pub ended: Duration,
    pub cached_tokens: u32,
    /// The tokens that one cache of the whole fleet's size, and one without a limit, would have held.
    pub references: Option<[u32; 2]>,
}

struct Driver<'a, 't> {
    traffic: &'a mut dyn Traffic<'t>,
    router: &'a mut dyn Router,
    block_size: u32,
    engines: Vec<Engine>,
    /// Each engine's current deadline. A timer in the heap for any other time is stale.
    deadlines: Vec<Option<Duration>>,
    timers: BinaryHeap<Reverse<(Duration, Timer)>>,
    scheduled: Vec<&'t Request>,
    outcomes: Vec<RequestResult<'t>>,
    references: Option<[ReferenceCache; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Arrival(usize),
    Engine(usize),
}

/// A cache that sees what all engines admit, and when.
struct ReferenceCache {
    cache: BlockCache,
    holds: Vec<Option<CacheHold>>,
}

impl SimulatedFleet {
    /// Runs until every request has ended. Simulating the `references` caches doubles the time that it takes.
    pub fn run<'t>(
        &self,
        traffic: &mut dyn Traffic<'t>,
        router: &mut dyn Router,
        references: bool,
    ) -> SimulationRun<'t> {
        self.run_on(&vec![self.hardware; self.backends], traffic, router, references)
    }

    /// As [`Self::run`], where each backend has its own `hardware`.
    pub fn run_on<'t>(
        &self,
        hardware: &[Hardware],
        traffic: &mut dyn Traffic<'t>,
        router: &mut dyn Router,
        references: bool,
    ) -> SimulationRun<'t> {
        let pooled = (self.hardware.cache_tokens / u64::from(self.block_size)) as usize * self.backends;
        let reference = |blocks| ReferenceCache { cache: BlockCache::new(blocks), holds: Vec::new() };
        let start = traffic.start();
        let mut driver = Driver {
            traffic,
            router,
            block_size: self.block_size,
            engines: hardware.iter().map(|&hardware| Engine::new(hardware, self.block_size)).collect(),
            deadlines: vec![None; hardware.len()],
            timers: BinaryHeap::new(),
            scheduled: Vec::new(),
            outcomes: Vec::with_capacity(start.len()),
            references: references.then(|| [pooled, usize::MAX].map(reference)),
        };
        for arrival in start {
            driver.schedule_arrival(arrival);
        }
        driver.run();
        SimulationRun { work: driver.engines.iter().map(Engine::work).collect(), outcomes: driver.outcomes }
    }
}

impl<'t> Traffic<'t> for OpenLoop<'t> {
    fn start(&mut self) -> Vec<(Duration, &'t Request)> {
        self.trace.requests.iter().map(|request| (request.at.div_f64(self.speed), request)).collect()
    }

    fn follow(&mut self, _: Duration, _: &'t Request) -> Option<(Duration, &'t Request)> {
        None
    }
}

impl<'t> Driver<'_, 't> {
    fn run(&mut self) {
        let mut now = Duration::ZERO;
        let mut router_deadline = None::<Duration>;
        loop {
            let next = self.timers.peek().map(|timer| timer.0);
            let router_was_told = match (
                next.filter(|&(at, _)| router_deadline.is_none_or(|router_deadline| at <= router_deadline)),
                router_deadline,
            ) {
                (Some((at, timer)), _) => {
                    self.timers.pop();
                    now = at;
                    self.fire(now, timer)
                }
                (None, Some(at)) => {
                    now = now.max(at);
                    true
                }
                (None, None) => return,
            };
            if router_was_told {
                while let Some(action) = self.router.poll(now, &self.engines) {
                    self.carry_out(now, action);
                }
                router_deadline = self.router.deadline();
            }
        }
    }

    /// Handles a timer, and returns whether the router was told anything.
    fn fire(&mut self, now: Duration, timer: Timer) -> bool {
        let mut router_was_told = false;
        match timer {
            Timer::Arrival(nth) => {
                self.arrive(now, self.scheduled[nth]);
                router_was_told = true;
            }
            Timer::Engine(backend) if self.deadlines[backend] == Some(now) => {
                self.deadlines[backend] = None;
                while let Some(event) = self.engines[backend].poll(now) {
                    router_was_told |= self.on_engine_event(event);
                }
                self.update_timer(backend);
            }
            Timer::Engine(_) => {}
        }
        router_was_told
    }

    fn arrive(&mut self, now: Duration, request: &'t Request) {
        self.router.arrive(now, self.outcomes.len(), request);
        self.outcomes.push(RequestResult {
            request,
            arrived: now,
            backend: None,
            prefill_backend: None,
            first_token: now,
            ended: now,
            cached_tokens: 0,
            references: None,
        });
    }

    fn carry_out(&mut self, now: Duration, action: RouterAction) {
        match action {
            RouterAction::Send { id, backend } => {
                let outcome = &mut self.outcomes[id];
                outcome.backend = Some(backend);
                let is_prefilled = outcome.prefill_backend.is_some();
                self.engines[backend].submit(now, Job { is_prefilled, ..job(id, outcome.request) });
                self.update_timer(backend);
            }
            RouterAction::Prefill { id, backend } => {
                let outcome = &mut self.outcomes[id];
                outcome.prefill_backend = Some(backend);
                self.engines[backend].submit(now, Job { output_tokens: 1, ..job(id, outcome.request) });
                self.update_timer(backend);
            }
            RouterAction::Shed(id) => self.end(now, id),
        }
    }

    /// Handles an engine's event, and returns whether the router was told of it.
    fn on_engine_event(&mut self, Event { at, id, stage, cached_tokens }: Event) -> bool {
        let outcome = &mut self.outcomes[id];
        let request = outcome.request;
        let is_prefill_leg = outcome.backend.is_none();
        match stage {
            // The hits that count are the prefill worker's.
            Stage::Admitted if !is_prefill_leg && outcome.prefill_backend.is_some() => false,
            Stage::FirstToken if is_prefill_leg => false,
            Stage::Finished if is_prefill_leg => {
                self.router.prefilled(at, id, request, cached_tokens);
                true
            }
            Stage::Admitted => {
                let admit =
                    |reference: &mut ReferenceCache| reference.admit(&job(id, request), self.block_size);
                outcome.references = self.references.as_mut().map(|both| both.each_mut().map(admit));
                outcome.cached_tokens = cached_tokens;
                false
            }
            Stage::FirstToken => {
                outcome.first_token = at;
                if request.streams {
                    self.router.first_token(at, id);
                }
                request.streams
            }
            Stage::Finished => {
                for reference in self.references.iter_mut().flatten() {
                    reference.release(id);
                }
                self.router.finish(at, id, request, cached_tokens);
                self.end(at, id);
                true
            }
        }
    }

    fn end(&mut self, now: Duration, id: JobId) {
        self.outcomes[id].ended = now;
        if let Some(arrival) = self.traffic.follow(now, self.outcomes[id].request) {
            self.schedule_arrival(arrival);
        }
    }

    fn schedule_arrival(&mut self, (at, request): (Duration, &'t Request)) {
        self.timers.push(Reverse((at, Timer::Arrival(self.scheduled.len()))));
        self.scheduled.push(request);
    }

    fn update_timer(&mut self, backend: usize) {
        let deadline = self.engines[backend].deadline();
        if std::mem::replace(&mut self.deadlines[backend], deadline) != deadline
            && let Some(at) = deadline
        {
            self.timers.push(Reverse((at, Timer::Engine(backend))));
        }
    }
}

impl ReferenceCache {
    fn admit(&mut self, job: &Job, block_size: u32) -> u32 {
        let cached = job.cached_tokens(self.cache.depth(&job.blocks), block_size);
        self.holds.resize_with(self.holds.len().max(job.id + 1), || None);
        self.holds[job.id] = Some(self.cache.hold(&job.blocks, job.private_blocks(block_size)));
        cached
    }

    fn release(&mut self, id: JobId) {
        if let Some(hold) = self.holds[id].take() {
            self.cache.release(hold);
        }
    }
}

fn job(id: JobId, request: &Request) -> Job {
    let Request { prompt_tokens, output_tokens, .. } = *request;
    Job { id, blocks: request.blocks.clone(), prompt_tokens, output_tokens, is_prefilled: false }
}
