//! The scheduler on a bad day: engines without room, a slow engine, and replicas that contend for places.

use std::fmt::Write;
use std::time::Duration;

use crate::generate::{Shape, TraceGenerator};
use tokenweir::unstable::routing::{BalancePolicy, QueueOrder, SchedulerOptions};
use tokenweir::unstable::simulate::driver::{OpenLoop, Router, RouterAction, SimulatedFleet, SimulationRun};
use tokenweir::unstable::simulate::engine::{Engine, JobId};
use tokenweir::unstable::simulate::figures::Figures;
use tokenweir::unstable::simulate::hardware::Hardware;
use tokenweir::unstable::simulate::replicas::Replicas;
use tokenweir::unstable::simulate::tokenweir::SchedulerRouter;
use tokenweir::unstable::simulate::trace::{Request, Trace};

const BACKENDS: usize = 4;
const H100: Hardware = Hardware::H100_8B;
const BY_SEQUENCES: Hardware = Hardware { batch: 32, ..H100 };
const BY_MEMORY: Hardware = Hardware { cache_tokens: 100_000, ..H100 };
const LONG_REPLIES: Shape = Shape { prompt: 50, output: 2000, spread: 0.0, documents: 0 };
const VARIED: Shape = Shape { prompt: 300, output: 500, spread: 0.8, documents: 0 };
const SESSIONS: Shape = Shape { prompt: 3000, output: 1500, spread: 0.0, documents: 40 };

/// Returns all three tables.
pub fn render(seed: u64) -> String {
    format!("All figures are simulated.\n\n{}\n{}\n{}", overload(seed), slow_backend(seed), replicas(seed))
}

fn overload(seed: u64) -> String {
    let cases = [
        ("50 + 2,000 tokens, 32 sequences", LONG_REPLIES, BY_SEQUENCES, 30.0),
        ("50 + 2,000 tokens, small memory", LONG_REPLIES, BY_MEMORY, 30.0),
        ("varied, 4 sequences", VARIED, Hardware { batch: 4, ..H100 }, 20.0),
        ("varied, 32 sequences", VARIED, BY_SEQUENCES, 60.0),
        ("varied, small memory", VARIED, BY_MEMORY, 120.0),
        ("varied, 512 sequences", VARIED, H100, 200.0),
        ("2,000 + 500 tokens, 32 sequences", Shape { prompt: 2000, ..VARIED }, BY_SEQUENCES, 50.0),
        ("40 sessions, 32 sequences", SESSIONS, BY_SEQUENCES, 20.0),
        ("about 50 + 20 tokens, 32 sequences", Shape { output: 20, spread: 0.3, ..LONG_REPLIES }, BY_SEQUENCES, 1500.0),
        ("4,000 + 30 tokens", Shape { prompt: 4000, output: 30, ..LONG_REPLIES }, H100, 60.0),
        (
            "1,000 + 30 tokens, 4 times as fast",
            Shape { prompt: 1000, output: 30, ..LONG_REPLIES },
            H100.slowed(0.25),
            800.0,
        ),
        ("1,000 + 100 tokens", Shape { prompt: 1000, output: 100, ..LONG_REPLIES }, H100, 200.0),
    ];
    let mut table = "Overload of 4 backends, under the default order and `off`. The last backend joins once half the requests \
        have come.\n\n| Traffic and limit | Replies | Throughput over `off` | Waiting in our queue | in the engines | \
        in the engines under `off` | The late backend's share | under `off` |\n|---|---|---|---|---|---|---|---|\n"
        .to_owned();
    for ((name, shape, hardware, rate), streams) in cases.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let trace = TraceGenerator::new(seed).steady(shape, rate, 6000.max(30 * rate as u64), streams);
        let fleet = fleet(hardware, &trace);
        let play = |order, joins_at| {
            let options = SchedulerOptions { order, max_requests: usize::MAX, max_wait: Duration::MAX, ..SchedulerOptions::default() };
            let mut router = Watched::new(SchedulerRouter::new(options, &fleet, seed), joins_at);
            (fleet.run(&mut open_loop(&trace), &mut router, false), router)
        };
        let orders = [QueueOrder::Hrrn, QueueOrder::Off];
        let [(ours, watched), (off, watched_off)] = orders.map(|order| play(order, Duration::ZERO));
        let joins_at = trace.span() / 2;
        let [share, share_off] = orders.map(|order| late_share(&play(order, joins_at).0, joins_at));
        writeln!(
            table,
            "| {name} | {} | {:.3} | {:.0} | {:.0} | {:.0} | {share:.0}% | {share_off:.0}% |",
            replies(streams),
            backlog_end(&off).div_duration_f64(backlog_end(&ours)),
            watched.mean(watched.in_queue),
            watched.mean(watched.in_engines),
            watched_off.mean(watched_off.in_engines),
        )
        .ok();
    }
    table
}

/// Returns when the last request began its reply. After that, time passes only for the longest replies.
fn backlog_end(run: &SimulationRun) -> Duration {
    run.outcomes.iter().map(|outcome| outcome.first_token).max().unwrap_or_default()
}

/// Returns the last backend's percentage of the requests that began after it had joined.
fn late_share(run: &SimulationRun, joined_at: Duration) -> f64 {
    let later = || run.outcomes.iter().filter(|outcome| outcome.first_token > joined_at);
    100.0 * later().filter(|outcome| outcome.backend == Some(BACKENDS - 1)).count() as f64
        / later().count() as f64
}

fn slow_backend(seed: u64) -> String {
    let cases = [
        ("40 sessions", SESSIONS, 4.0),
        ("cold, 4,000 + 1,500 tokens", Shape { prompt: 4000, documents: 0, ..SESSIONS }, 4.0),
        ("cold, 4,000 + 8 tokens", Shape { prompt: 4000, output: 8, ..LONG_REPLIES }, 15.0),
        ("varied, light", VARIED, 4.0),
        ("varied, heavy", VARIED, 40.0),
    ];
    let mut table = "One backend of 4 is slower: the default policy over `least_requests`, end to end.\n\n\
        | Traffic | Slower by | Replies | Mean | p90 | p99 | Its share | under `least_requests` |\n|---|---|---|---|---|---|---|---|\n"
        .to_owned();
    for (name, shape, rate) in cases {
        for (factor, streams) in [(10.0, true), (10.0, false), (2.0, true)] {
            let trace = TraceGenerator::new(seed).steady(shape, rate, 2000, streams);
            let fleet = fleet(H100, &trace);
            let [(ours, share), (least, least_share)] = [BalancePolicy::Prefix, BalancePolicy::LeastRequests]
                .map(|policy| {
                    let options = SchedulerOptions { policy, ..SchedulerOptions::default() };
                    let mut router = SchedulerRouter::new(options, &fleet, seed);
                    let mut hardware = [H100; BACKENDS];
                    hardware[BACKENDS - 1] = H100.slowed(factor);
                    let run = fleet.run_on(&hardware, &mut open_loop(&trace), &mut router, false);
                    (Figures::of(&run).end_to_end, late_share(&run, Duration::ZERO))
                });
            writeln!(
                table,
                "| {name} | {factor} | {} | {:.2} | {:.2} | {:.2} | {share:.1}% | {least_share:.1}% |",
                replies(streams),
                ours.mean / least.mean,
                ours.p90 / least.p90,
                ours.p99 / least.p99,
            )
            .ok();
        }
    }
    table
}

fn replicas(seed: u64) -> String {
    let long_prompts = Shape { prompt: 4000, output: 8, spread: 1.0, documents: 0 };
    let cases = [
        ("long prompts, near saturation", long_prompts, H100, 18.0),
        ("long prompts, past it", long_prompts, H100, 21.0),
        ("varied, 32 sequences, near saturation", VARIED, BY_SEQUENCES, 23.0),
        ("varied, 32 sequences, past it", VARIED, BY_SEQUENCES, 30.0),
    ];
    let mut table = "Replicas that share their state, over one gateway: the mean end to end.\n\n\
        | Traffic | Replies | One gateway (s) | 3 replicas | 10 replicas |\n|---|---|---|---|---|\n"
        .to_owned();
    for ((name, shape, hardware, rate), streams) in cases.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let trace = TraceGenerator::new(seed).steady(shape, rate, 3000, streams);
        let fleet = fleet(hardware, &trace);
        let [one, three, ten] = [1, 3, 10].map(|count| {
            let mut router = Replicas::new(count, SchedulerOptions::default(), &fleet, seed);
            Figures::of(&fleet.run(&mut open_loop(&trace), &mut router, false)).end_to_end.mean
        });
        writeln!(
            table,
            "| {name} | {} | {one:.2} | {:.2} | {:.2} |",
            replies(streams),
            three / one,
            ten / one
        )
        .ok();
    }
    table
}

fn fleet(hardware: Hardware, trace: &Trace) -> SimulatedFleet {
    SimulatedFleet { backends: BACKENDS, hardware, block_size: trace.block_size }
}

fn open_loop(trace: &Trace) -> OpenLoop<'_> {
    OpenLoop { trace, speed: 1.0 }
}

fn replies(streams: bool) -> &'static str {
    if streams { "streamed" } else { "whole" }
}

/// Our router, whose last backend joins late. At each arrival it counts where requests wait.
struct Watched {
    router: SchedulerRouter,
    joins_at: Duration,
    arrivals: usize,
    has_new_arrival: bool,
    in_queue: usize,
    in_engines: usize,
}

impl Watched {
    fn new(router: SchedulerRouter, joins_at: Duration) -> Self {
        Self { router, joins_at, arrivals: 0, has_new_arrival: false, in_queue: 0, in_engines: 0 }
    }

    fn mean(&self, sum: usize) -> f64 {
        sum as f64 / self.arrivals as f64
    }
}

impl Router for Watched {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request) {
        self.router.scheduler.set_up(now, self.router.backends[BACKENDS - 1], now >= self.joins_at);
        self.router.arrive(now, id, request);
        self.arrivals += 1;
        self.has_new_arrival = true;
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        self.router.first_token(now, id);
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        self.router.finish(now, id, request, cached_tokens);
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        if std::mem::take(&mut self.has_new_arrival) {
            self.in_queue += self.router.scheduler.waiting().0;
            self.in_engines += engines.iter().map(Engine::waiting).sum::<usize>();
        }
        self.router.poll(now, engines)
    }

    fn deadline(&self) -> Option<Duration> {
        self.router.deadline()
    }
}
