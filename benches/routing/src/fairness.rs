//! Keys that share a fleet: one that floods it beside one that must start promptly, and keys of different weights.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::time::Duration;

use crate::generate::{Shape, TraceGenerator};
use crate::peers::{Peer, PeerRule};
use tokenweir::unstable::routing::{KeyId, SchedulerOptions, Tenant};
use tokenweir::unstable::simulate::driver::{RequestResult, Router, SimulatedFleet, SimulationRun, Traffic};
use tokenweir::unstable::simulate::hardware::Hardware;
use tokenweir::unstable::simulate::tokenweir::SchedulerRouter;
use tokenweir::unstable::simulate::trace::Request;

const H100: Hardware = Hardware::H100_8B;
const BY_SEQUENCES: Hardware = Hardware { batch: 32, ..H100 };
const BLOCK_SIZE: u32 = 256;
/// A request's session holds the number of its key above this bit, and that of its client below.
const KEY_SHIFT: u32 = 32;
const FLOODING_KEY: u64 = 0;
const PROMPT_KEY: u64 = 1;
/// The prompt key's requests begin this long after the flood.
const HEAD_START: Duration = Duration::from_secs(3);
pub const WEIGHTS: [f64; 3] = [1.0, 2.0, 4.0];

/// A closed loop of requests of one shape. The numbers are for two backends.
#[derive(Clone, Copy)]
pub struct Flood {
    name: &'static str,
    clients: u64,
    requests: u64,
    shape: Shape,
    streams: bool,
    hardware: Hardware,
}

/// What the two keys got under one flood.
pub struct FloodResult {
    /// The prompt key's p90 seconds to the first token, less that on an idle fleet.
    pub delay: f64,
    /// The flood's throughput over what it has alone.
    pub throughput: f64,
}

/// Three backlogged keys. Each client holds conversations of so many turns, one after another.
#[derive(Clone, Copy)]
pub struct Contest {
    name: &'static str,
    clients: u64,
    turns: u32,
    /// For each key, the first turn of a conversation. Each later one adds its reply and 500 tokens.
    shapes: [Shape; 3],
    pub hardware: Hardware,
}

pub struct ContestResult {
    /// Each key's share of the computed tokens, over the share that its weight gives it.
    pub shares: [f64; 3],
    pub hit_ratio: f64,
}

const fn shape(prompt: u32, output: u32, spread: f64) -> Shape {
    Shape { prompt, output, spread, documents: 0 }
}

const fn flood(name: &'static str, clients: u64, requests: u64, shape: Shape, hardware: Hardware) -> Flood {
    Flood { name, clients, requests, shape, streams: true, hardware }
}

pub const FLOODS: [Flood; 8] = [
    flood("200 prompts of 20,000", 200, 600, shape(20_000, 4, 0.0), H100),
    flood("300 prompts of 1,000", 300, 9000, shape(1000, 4, 0.0), H100),
    flood("600 prompts of 500", 600, 18_000, shape(500, 2, 0.0), H100),
    Flood { streams: false, ..flood("64 outputs of 30,000", 64, 168, shape(50, 30_000, 0.0), H100) },
    flood("800 of 50 + 2,000", 800, 4800, shape(50, 2000, 0.0), H100),
    flood("the same, 32 places", 800, 2080, shape(50, 2000, 0.0), BY_SEQUENCES),
    flood("300 varied, 32 places", 300, 3000, shape(300, 500, 0.8), BY_SEQUENCES),
    flood("1,500 varied", 1500, 15_000, shape(300, 500, 0.8), H100),
];

pub const CONTESTS: [Contest; 5] = [
    Contest {
        name: "cold, 2,000 + 30",
        clients: 100,
        turns: 1,
        shapes: [shape(2000, 30, 0.5); 3],
        hardware: H100,
    },
    Contest {
        name: "cold, 300 + 500, 32 places",
        clients: 100,
        turns: 1,
        shapes: [shape(300, 500, 0.8); 3],
        hardware: BY_SEQUENCES,
    },
    Contest {
        name: "a shape for each key, 32 places",
        clients: 100,
        turns: 1,
        shapes: [shape(8000, 30, 0.3), shape(300, 20, 0.3), shape(300, 500, 0.8)],
        hardware: BY_SEQUENCES,
    },
    Contest {
        name: "conversations that fit the cache, 8 places",
        clients: 16,
        turns: 8,
        shapes: [shape(4000, 200, 0.3); 3],
        hardware: Hardware { batch: 8, ..H100 },
    },
    Contest {
        name: "conversations that do not, 32 places",
        clients: 60,
        turns: 8,
        shapes: [shape(4000, 200, 0.3); 3],
        hardware: BY_SEQUENCES,
    },
];

/// Returns both tables.
pub fn render(seed: u64) -> String {
    format!(
        "All figures are simulated, and SMG is a model of its rule.\n\n{}\n{}",
        floods(seed),
        contests(seed)
    )
}

fn floods(seed: u64) -> String {
    let mut table = "A key's p90 time to first token beside a flood, less that on an idle fleet; and the flood's throughput over \
        its own alone.\n\n| Flood, for each 2 backends | Backends | Higher priority (s) | throughput | Same priority (s) | throughput | \
        SMG (s) | throughput |\n|---|---|---|---|---|---|---|---|\n"
        .to_owned();
    for (flood, backends) in FLOODS.into_iter().flat_map(|flood| [(flood, 2), (flood, 20)]) {
        write!(table, "| {} | {backends} |", flood.name).ok();
        for priority in [Some(1), Some(0), None] {
            let FloodResult { delay, throughput } = flood.play(backends, priority, seed);
            write!(table, " {delay:.2} | {throughput:.2} |").ok();
        }
        table.push('\n');
    }
    table
}

fn contests(seed: u64) -> String {
    let mut table = "Backlogged keys of weights 1, 2 and 4: each one's share of the computed tokens over its due, and the hit ratio.\n\n\
        | Traffic | Backends | Shares | under SMG | Hit ratio | with equal weights | without keys | under SMG |\n|---|---|---|---|---|---|---|---|\n"
        .to_owned();
    for (contest, backends) in CONTESTS.into_iter().flat_map(|contest| [(contest, 2), (contest, 20)]) {
        let fleet = fleet(backends, contest.hardware);
        let play = |router: &mut dyn Router| contest.play(&fleet, router, seed);
        let ours = play(&mut weighted(&fleet, WEIGHTS, seed));
        let equal = play(&mut weighted(&fleet, [1.0; 3], seed));
        let plain = play(&mut SchedulerRouter::new(options(), &fleet, seed));
        let smg = play(&mut Peer::new(PeerRule::Smg, &fleet, seed));
        let shares = [&ours, &smg].map(|result| result.shares.map(|share| format!("{share:.2}")).join(", "));
        let hit_ratios = [ours, equal, plain, smg].map(|result| format!("{:.3}", result.hit_ratio));
        writeln!(
            table,
            "| {} | {backends} | {} | {} |",
            contest.name,
            shares.join(" | "),
            hit_ratios.join(" | ")
        )
        .ok();
    }
    table
}

impl Flood {
    /// `priority` is that of the prompt key over the flood's. Without one, SMG routes.
    pub fn play(self, backends: usize, priority: Option<i32>, seed: u64) -> FloodResult {
        let scale = backends as u64 / 2;
        let (clients, requests) = (self.clients * scale, self.requests * scale);
        let mut generator = TraceGenerator::new(seed);
        let mut flood = generator.steady(self.shape, 1.0, requests, self.streams).requests;
        for (nth, request) in (0..).zip(&mut flood) {
            request.session = FLOODING_KEY << KEY_SHIFT | (nth % clients);
        }
        let fleet = fleet(backends, self.hardware);
        let router = |has_keys: bool| -> Box<dyn Router> {
            let Some(priority) = priority else { return Box::new(Peer::new(PeerRule::Smg, &fleet, seed)) };
            let mut router = SchedulerRouter::new(options(), &fleet, seed);
            if has_keys {
                router.identify = Box::new(move |request| {
                    let is_flood = key_of(request) == FLOODING_KEY;
                    let tenant = Tenant {
                        key: KeyId(key_of(request)),
                        priority: if is_flood { 0 } else { priority },
                        outranked_by: (is_flood && priority > 0).into(),
                        has_equals: priority == 0,
                        ..Tenant::default()
                    };
                    (tenant, Some(self.max_tokens(request)))
                });
            }
            Box::new(router)
        };
        // The flood is timed to the start of its last reply, so that it is a backlog throughout.
        let span = |run: &SimulationRun| {
            of_key(run, FLOODING_KEY).map(|it| it.first_token).max().unwrap_or_default()
        };
        let alone = span(&fleet.run(&mut Clients::new(&flood, &[]), &mut *router(false), false));

        let count = ((alone - HEAD_START).as_secs_f64() * scale as f64) as u64;
        let sizes =
            [100, 2000].map(|prompt| generator.steady(shape(prompt, 4, 0.0), scale as f64, count, true));
        let mut prompt = Vec::from_iter(sizes.into_iter().flat_map(|trace| trace.requests));
        for request in &mut prompt {
            request.at += HEAD_START;
            request.session = PROMPT_KEY << KEY_SHIFT;
        }
        let idle = fleet.run(&mut Clients::new(&[], &prompt), &mut *router(true), false);
        let both = fleet.run(&mut Clients::new(&flood, &prompt), &mut *router(true), false);
        FloodResult {
            delay: p90_wait(&both) - p90_wait(&idle),
            throughput: alone.div_duration_f64(span(&both)),
        }
    }

    /// Where replies vary, clients set a limit far above most of them.
    fn max_tokens(self, request: &Request) -> u64 {
        if self.shape.spread > 0.0 && key_of(request) == FLOODING_KEY {
            8000
        } else {
            request.output_tokens.into()
        }
    }
}

impl Contest {
    const FROM: Duration = Duration::from_secs(60);
    const UNTIL: Duration = Duration::from_secs(360);
    /// Each key's clients have this many requests for each two backends, which is more than they get to.
    const REQUESTS: u64 = 30_000;

    pub fn play(self, fleet: &SimulatedFleet, router: &mut dyn Router, seed: u64) -> ContestResult {
        let scale = fleet.backends as u64 / 2;
        let mut generator = TraceGenerator::new(seed);
        let mut requests = Vec::new();
        for (key, shape) in (0..).zip(self.shapes) {
            for nth in 0..Self::REQUESTS * scale / u64::from(self.turns) {
                let session = key << KEY_SHIFT | (nth % (self.clients * scale));
                requests.extend(generator.conversation(shape, self.turns, session));
            }
        }
        let run =
            fleet.run(&mut Clients { until: Self::UNTIL, ..Clients::new(&requests, &[]) }, router, false);
        let in_window = |it: &&RequestResult| (Self::FROM..Self::UNTIL).contains(&it.first_token);
        let sum = |key, tokens: fn(&RequestResult) -> u32| -> f64 {
            of_key(&run, key).filter(in_window).map(|it| f64::from(tokens(it))).sum()
        };
        let of_all = |tokens| (0..3).map(|key| sum(key, tokens)).sum::<f64>();
        let computed =
            |it: &RequestResult| it.request.prompt_tokens - it.cached_tokens + it.request.output_tokens;
        let due = |key: u64| of_all(computed) * WEIGHTS[key as usize] / WEIGHTS.iter().sum::<f64>();
        ContestResult {
            shares: [0, 1, 2].map(|key| sum(key, computed) / due(key)),
            hit_ratio: of_all(|it| it.cached_tokens) / of_all(|it| it.request.prompt_tokens),
        }
    }
}

/// Returns our router, with a key of each of these weights.
pub fn weighted(fleet: &SimulatedFleet, weights: [f64; 3], seed: u64) -> SchedulerRouter {
    let mut router = SchedulerRouter::new(options(), fleet, seed);
    router.identify = Box::new(move |request| {
        let key = key_of(request);
        (
            Tenant { key: KeyId(key), weight: weights[key as usize], has_equals: true, ..Tenant::default() },
            None,
        )
    });
    router
}

pub fn fleet(backends: usize, hardware: Hardware) -> SimulatedFleet {
    SimulatedFleet { backends, hardware, block_size: BLOCK_SIZE }
}

fn options() -> SchedulerOptions {
    SchedulerOptions {
        max_requests: usize::MAX,
        max_bytes: u64::MAX,
        max_wait: Duration::MAX,
        ..SchedulerOptions::default()
    }
}

fn key_of(request: &Request) -> u64 {
    request.session >> KEY_SHIFT
}

fn of_key<'r, 't>(run: &'r SimulationRun<'t>, key: u64) -> impl Iterator<Item = &'r RequestResult<'t>> {
    run.outcomes.iter().filter(move |outcome| key_of(outcome.request) == key)
}

fn p90_wait(run: &SimulationRun) -> f64 {
    let mut waits = Vec::from_iter(of_key(run, PROMPT_KEY).map(|it| it.first_token - it.arrived));
    waits.sort();
    waits[waits.len() * 9 / 10].as_secs_f64()
}

/// Clients that each send their next request when the last has ended, beside requests that come at their own times.
struct Clients<'t> {
    closed: BTreeMap<u64, VecDeque<&'t Request>>,
    open: &'t [Request],
    until: Duration,
}

impl<'t> Clients<'t> {
    /// Each session of `closed` is one client.
    fn new(closed: &'t [Request], open: &'t [Request]) -> Self {
        let mut by_client = BTreeMap::<_, VecDeque<_>>::new();
        for request in closed {
            by_client.entry(request.session).or_default().push_back(request);
        }
        Self { closed: by_client, open, until: Duration::MAX }
    }
}

impl<'t> Traffic<'t> for Clients<'t> {
    fn start(&mut self) -> Vec<(Duration, &'t Request)> {
        let firsts =
            self.closed.values_mut().filter_map(|requests| Some((Duration::ZERO, requests.pop_front()?)));
        firsts.chain(self.open.iter().map(|request| (request.at, request))).collect()
    }

    fn follow(&mut self, now: Duration, ended: &'t Request) -> Option<(Duration, &'t Request)> {
        let next = self.closed.get_mut(&ended.session)?.pop_front()?;
        (now < self.until).then_some((now, next))
    }
}
