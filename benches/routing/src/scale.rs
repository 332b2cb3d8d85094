//! What the scheduler itself costs. These figures are measured, on the wall clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::generate::TraceGenerator;
use crate::peers::{Peer, PeerRule};
use tokenweir::unstable::routing::{
    Arrival, BackendId, Fingerprint, RequestEnd, Scheduler, SchedulerOptions,
};
use tokenweir::unstable::simulate::driver::{OpenLoop, Router, RouterAction, SimulatedFleet, Traffic};
use tokenweir::unstable::simulate::engine::{Engine, JobId};
use tokenweir::unstable::simulate::hardware::Hardware;
use tokenweir::unstable::simulate::tokenweir::SchedulerRouter;
use tokenweir::unstable::simulate::trace::{Request, Trace, link};

const FLEETS: [usize; 4] = [16, 64, 256, 1000];
/// The requests a second for each backend: about three quarters of the knee for chat.
const CHAT_LOAD: f64 = 3.5;
const CLIENT_COUNTS: [usize; 3] = [300, 1200, 10_200];
const PROMPTS: u64 = 1_000_000;

/// Adds up the time that a router takes.
struct TimedRouter<R> {
    router: R,
    /// The time for arrivals and what follows from them, and the time for everything else.
    spent: [Duration; 2],
    arrived: bool,
}

/// Clients that each send a request as soon as their last has ended.
struct FixedClients<'t> {
    clients: usize,
    requests: std::slice::Iter<'t, Request>,
}

pub fn render() -> Result<String, String> {
    // Memory goes first, while the heap has no room that something else has left.
    Ok([run_cachery()?, decisions(), queue()].join("\n"))
}

fn run_cachery() -> Result<String, String> {
    let eligible: Arc<[_]> = (0..64).map(|nth| BackendId::of(&nth.to_string())).collect();
    let mut scheduler = Scheduler::new(SchedulerOptions::default());
    scheduler.set_backends(Duration::ZERO, &eligible);
    let before = resident()?;
    let mut text = "Memory of the scheduler for 64 backends.\n\n".to_owned();
    text += "| Distinct prompts of 4 KB | MB |\n|---|---|\n";
    for nth in 1..=PROMPTS {
        let now = Duration::from_millis(nth);
        let prompt =
            Arc::new(Fingerprint::from_blocks((1..=4).map(|block| (link(nth, block), 1024 * block))));
        let arrival = Arrival {
            tenant: Default::default(),
            max_output: None,
            prompt,
            eligible: eligible.clone(),
            sequences: 1,
            is_pinned: false,
            precedence: Default::default(),
            ignores_pause: false,
            model: 0,
            streams: true,
            session: None,
            bytes: 0,
        };
        let ticket = scheduler.arrive(now, arrival);
        while scheduler.poll(now).is_some() {}
        scheduler.finish(
            now,
            ticket,
            RequestEnd::Served { prompt: Some(1024), cached: Some(0), output: None },
        );
        if nth % (PROMPTS / 5) == 0 {
            text += &format!("| {nth} | {:.1} |\n", (resident()? - before) / 1024.0);
        }
    }
    Ok(text)
}

fn decisions() -> String {
    let trace = TraceGenerator::new(0).chat(12_000);
    let rows = FLEETS.map(|backends| {
        let fleet = fleet(backends, &trace);
        let speed = CHAT_LOAD * backends as f64 / trace.rate().unwrap_or(1.0);
        let traffic = || OpenLoop { trace: &trace, speed };
        let [decision, rest] =
            time(&fleet, &mut traffic(), SchedulerRouter::new(SchedulerOptions::default(), &fleet, 0));
        let [peer, _] = time(&fleet, &mut traffic(), Peer::new(PeerRule::Dynamo, &fleet, 0));
        let each = 1e3 * decision / backends as f64;
        let all = decision + rest;
        let ratio = decision / peer;
        format!("| {backends} | {decision:.1} | {each:.0} | {ratio:.2} | {all:.1} |\n")
    });
    "Time for each request of generated chat.\n\n\
     | Backends | Decision (µs) | For each backend (ns) | Over our model of Dynamo's | With all later events (µs) |\n\
     |---|---|---|---|---|\n"
        .to_owned()
        + &rows.concat()
}

fn queue() -> String {
    let trace = TraceGenerator::new(0).unshared(60_000);
    let fleet = fleet(1, &trace);
    let fleet = SimulatedFleet { hardware: Hardware { batch: 200, ..fleet.hardware }, ..fleet };
    let rows = CLIENT_COUNTS.map(|clients| {
        let router = SchedulerRouter::new(
            SchedulerOptions { max_wait: Duration::MAX, ..SchedulerOptions::default() },
            &fleet,
            0,
        );
        let all: f64 =
            time(&fleet, &mut FixedClients { clients, requests: trace.requests.iter() }, router).iter().sum();
        format!("| {} | {all:.1} |\n", clients - fleet.hardware.batch)
    });
    "Time for each request, with a standing queue.\n\n| Waiting | All events (µs) |\n|---|---|\n".to_owned()
        + &rows.concat()
}

fn fleet(backends: usize, trace: &Trace) -> SimulatedFleet {
    SimulatedFleet { backends, hardware: Hardware::H100_8B, block_size: trace.block_size }
}

/// Runs a simulation, and returns [`TimedRouter::spent`] in microseconds a request.
fn time<'t>(fleet: &SimulatedFleet, traffic: &mut dyn Traffic<'t>, router: impl Router) -> [f64; 2] {
    let mut timed = TimedRouter { router, spent: Default::default(), arrived: false };
    let requests = fleet.run(traffic, &mut timed, false).outcomes.len();
    timed.spent.map(|spent| 1e6 * spent.as_secs_f64() / requests as f64)
}

/// Returns the process's resident memory in KiB.
fn resident() -> Result<f64, String> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let size = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    size.ok_or("the memory in use is read from /proc/self/status, which only Linux has".into())
}

impl<R> TimedRouter<R> {
    fn time<T>(&mut self, act: impl FnOnce(&mut R) -> T) -> T {
        let start = Instant::now();
        let result = act(&mut self.router);
        self.spent[usize::from(!self.arrived)] += start.elapsed();
        result
    }
}

impl<R: Router> Router for TimedRouter<R> {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request) {
        self.arrived = true;
        self.time(|router| router.arrive(now, id, request));
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        self.time(|router| router.first_token(now, id));
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        self.time(|router| router.finish(now, id, request, cached_tokens));
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        let action = self.time(|router| router.poll(now, engines));
        self.arrived &= action.is_some();
        action
    }

    fn deadline(&self) -> Option<Duration> {
        self.router.deadline()
    }
}

impl<'t> Traffic<'t> for FixedClients<'t> {
    fn start(&mut self) -> Vec<(Duration, &'t Request)> {
        self.requests.by_ref().take(self.clients).map(|request| (Duration::ZERO, request)).collect()
    }

    fn follow(&mut self, now: Duration, _: &'t Request) -> Option<(Duration, &'t Request)> {
        Some((now, self.requests.next()?))
    }
}
