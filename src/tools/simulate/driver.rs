//! Plays traffic through a router to a fleet of engines, jumping from each event to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::cache::{Cache, Hold};
use super::engine::{Engine, Event, Job, JobId, Stage};
use super::hardware::Hardware;
use super::trace::{Request, Trace};

#[derive(Clone, Copy, Debug)]
pub struct Fleet {
    pub backends: usize,
    pub hardware: Hardware,
    pub block_size: u32,
}

/// What stands between clients and engines. Ids count up from zero, in the order of arrival.
pub trait Router {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request);
    /// Only for a request that streams.
    fn first_token(&mut self, now: Duration, id: JobId);
    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32);
    /// Called until it gives nothing, after each of the above and at the `deadline`.
    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<Verdict>;
    fn deadline(&self) -> Option<Duration>;
}

pub enum Verdict {
    Send { id: JobId, backend: usize },
    Shed(JobId),
}

/// When which request arrives.
pub trait Traffic<'t> {
    /// Those that wait for no reply.
    fn start(&mut self) -> Vec<(Duration, &'t Request)>;
    /// In a closed loop, what the client of `ended` sends next.
    fn follow(&mut self, now: Duration, ended: &'t Request) -> Option<(Duration, &'t Request)>;
}

/// A trace on its own clock, run `speed` times as fast.
pub struct OpenLoop<'t> {
    pub trace: &'t Trace,
    pub speed: f64,
}

pub struct Run<'t> {
    /// In the order of arrival.
    pub outcomes: Vec<Outcome<'t>>,
    /// Each engine's, in seconds.
    pub work: Vec<f64>,
}

pub struct Outcome<'t> {
    pub request: &'t Request,
    pub arrived: Duration,
    /// None if it was shed.
    pub backend: Option<usize>,
    /// In the engine, whether or not the client could see it.
    pub first_token: Duration,
    pub ended: Duration,
    pub cached_tokens: u32,
    /// What one cache of the whole fleet's size, and one without a limit, would have held.
    pub references: Option<[u32; 2]>,
}

struct Driver<'a, 't> {
    traffic: &'a mut dyn Traffic<'t>,
    router: &'a mut dyn Router,
    block_size: u32,
    engines: Vec<Engine>,
    /// Each engine's deadline. The heap may hold earlier ideas of it too.
    deadlines: Vec<Option<Duration>>,
    timers: BinaryHeap<Reverse<(Duration, Timer)>>,
    planned: Vec<&'t Request>,
    outcomes: Vec<Outcome<'t>>,
    references: Option<[Reference; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Arrival(usize),
    Engine(usize),
}

/// A cache that sees what all engines admit, and when.
struct Reference {
    cache: Cache,
    holds: Vec<Option<Hold>>,
}

impl Fleet {
    /// Runs until every request has ended. The `references` double its time.
    pub fn run<'t>(
        &self,
        traffic: &mut dyn Traffic<'t>,
        router: &mut dyn Router,
        references: bool,
    ) -> Run<'t> {
        let pooled = (self.hardware.cache_tokens / u64::from(self.block_size)) as usize * self.backends;
        let reference = |blocks| Reference { cache: Cache::new(blocks), holds: Vec::new() };
        let start = traffic.start();
        let mut driver = Driver {
            traffic,
            router,
            block_size: self.block_size,
            engines: (0..self.backends).map(|_| Engine::new(self.hardware, self.block_size)).collect(),
            deadlines: vec![None; self.backends],
            timers: BinaryHeap::new(),
            planned: Vec::new(),
            outcomes: Vec::with_capacity(start.len()),
            references: references.then(|| [pooled, usize::MAX].map(reference)),
        };
        start.into_iter().for_each(|arrival| driver.plan(arrival));
        driver.run();
        Run { work: driver.engines.iter().map(Engine::work).collect(), outcomes: driver.outcomes }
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
        let (mut now, mut alarm) = (Duration::ZERO, None::<Duration>);
        loop {
            let next = self.timers.peek().map(|timer| timer.0);
            let news = match (next.filter(|&(at, _)| alarm.is_none_or(|alarm| at <= alarm)), alarm) {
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
            if news {
                while let Some(verdict) = self.router.poll(now, &self.engines) {
                    self.obey(now, verdict);
                }
                alarm = self.router.deadline();
            }
        }
    }

    /// Returns whether the router was told anything.
    fn fire(&mut self, now: Duration, timer: Timer) -> bool {
        let mut news = false;
        match timer {
            Timer::Arrival(nth) => {
                self.arrive(now, self.planned[nth]);
                news = true;
            }
            Timer::Engine(backend) if self.deadlines[backend] == Some(now) => {
                self.deadlines[backend] = None;
                while let Some(event) = self.engines[backend].poll(now) {
                    news |= self.note(event);
                }
                self.watch(backend);
            }
            Timer::Engine(_) => {}
        }
        news
    }

    fn arrive(&mut self, now: Duration, request: &'t Request) {
        self.router.arrive(now, self.outcomes.len(), request);
        self.outcomes.push(Outcome {
            request,
            arrived: now,
            backend: None,
            first_token: now,
            ended: now,
            cached_tokens: 0,
            references: None,
        });
    }

    fn obey(&mut self, now: Duration, verdict: Verdict) {
        match verdict {
            Verdict::Send { id, backend } => {
                self.outcomes[id].backend = Some(backend);
                self.engines[backend].submit(now, job(id, self.outcomes[id].request));
                self.watch(backend);
            }
            Verdict::Shed(id) => self.end(now, id),
        }
    }

    /// Returns whether the router was told of it.
    fn note(&mut self, Event { at, id, stage, cached_tokens }: Event) -> bool {
        let outcome = &mut self.outcomes[id];
        let request = outcome.request;
        match stage {
            Stage::Admitted => {
                let admit = |reference: &mut Reference| reference.admit(&job(id, request), self.block_size);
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
                self.references.iter_mut().flatten().for_each(|reference| reference.release(id));
                self.router.finish(at, id, request, cached_tokens);
                self.end(at, id);
                true
            }
        }
    }

    fn end(&mut self, now: Duration, id: JobId) {
        self.outcomes[id].ended = now;
        if let Some(arrival) = self.traffic.follow(now, self.outcomes[id].request) {
            self.plan(arrival);
        }
    }

    fn plan(&mut self, (at, request): (Duration, &'t Request)) {
        self.timers.push(Reverse((at, Timer::Arrival(self.planned.len()))));
        self.planned.push(request);
    }

    fn watch(&mut self, backend: usize) {
        let deadline = self.engines[backend].deadline();
        if std::mem::replace(&mut self.deadlines[backend], deadline) != deadline {
            self.timers.extend(deadline.map(|at| Reverse((at, Timer::Engine(backend)))));
        }
    }
}

impl Reference {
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
    Job { id, blocks: request.blocks.clone(), prompt_tokens, output_tokens }
}
