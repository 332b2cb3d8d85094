//! The rules of the strongest other routers: our models of them, not their code.
//!
//! Each is given more than tokenweir has: true token counts, and each engine's cache as it is at that
//! instant, as if from a tokenizer and KV events without delay.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tokenweir::unstable::simulate::cache::{BlockCache, CacheHold};
use tokenweir::unstable::simulate::driver::{Router, RouterAction, SimulatedFleet};
use tokenweir::unstable::simulate::engine::{Engine, JobId};
use tokenweir::unstable::simulate::trace::Request;

/// How often llm-d reads the engines' metrics.
const SCRAPE: Duration = Duration::from_millis(50);
/// Dynamo's queue holds requests while every backend has more tokens than this to prefill.
const DYNAMO_QUEUE_THRESHOLD: f64 = 4096.0;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
pub enum PeerRule {
    #[strum(to_string = "SMG")]
    Smg,
    #[strum(to_string = "llm-d weighted")]
    LlmdWeighted,
    #[strum(to_string = "llm-d sticky")]
    LlmdSticky,
    Dynamo,
    /// Dynamo with the weights that its users have proposed for long prompts, and its optional queue.
    #[strum(to_string = "Dynamo tuned")]
    DynamoTuned,
    LMetric,
}

/// A router that follows one rule. All but tuned Dynamo send each request on at once.
pub struct Peer {
    rule: PeerRule,
    block_size: u32,
    backends: Vec<BackendView>,
    scraped: Option<Duration>,
    arrived: VecDeque<(JobId, Request)>,
    /// The requests that wait, by their fewest uncached tokens when they came.
    queue: BTreeMap<(u64, JobId), Request>,
    in_flight_requests: HashMap<JobId, InFlight>,
    random: fastrand::Rng,
}

/// What the router keeps of one backend.
struct BackendView {
    in_flight: f64,
    /// The uncached tokens that it was sent and that have no first token yet.
    pending: f64,
    /// The blocks of the requests in flight.
    active: BlockCache,
    scraped_waiting: f64,
    scraped_usage: f64,
}

/// A request in flight.
struct InFlight {
    backend: usize,
    pending: f64,
    hold: CacheHold,
}

/// One backend, as a candidate for one request.
struct PeerCandidate<'a> {
    backend: &'a BackendView,
    usage: f64,
    /// The share of the prompt that the backend holds.
    share: f64,
    uncached: f64,
    /// The tokens in its active blocks, were it to take the request.
    active: f64,
}

impl Peer {
    pub fn new(rule: PeerRule, fleet: &SimulatedFleet, seed: u64) -> Self {
        let idle = |_| BackendView {
            in_flight: 0.0,
            pending: 0.0,
            active: BlockCache::new(0),
            scraped_waiting: 0.0,
            scraped_usage: 0.0,
        };
        Self {
            rule,
            block_size: fleet.block_size,
            backends: (0..fleet.backends).map(idle).collect(),
            scraped: None,
            arrived: VecDeque::new(),
            queue: BTreeMap::new(),
            in_flight_requests: HashMap::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Dynamo's queue holds requests while every backend is busy prefilling, and lets the shortest go first.
    fn next_to_send(&mut self, engines: &[Engine]) -> Option<(JobId, Request)> {
        if self.rule != PeerRule::DynamoTuned {
            return self.arrived.pop_front();
        }
        for (id, request) in self.arrived.drain(..) {
            let depth = engines.iter().map(|engine| engine.cache().depth(&request.blocks)).max().unwrap_or(0);
            let cached = depth as u64 * u64::from(self.block_size);
            self.queue.insert((u64::from(request.prompt_tokens).saturating_sub(cached), id), request);
        }
        let is_open = self.backends.iter().any(|backend| backend.pending <= DYNAMO_QUEUE_THRESHOLD);
        let ((_, id), request) = is_open.then(|| self.queue.pop_first())??;
        Some((id, request))
    }

    fn scrape(&mut self, now: Duration, engines: &[Engine]) {
        if self.scraped.is_none_or(|last| now - last >= SCRAPE) {
            self.scraped = Some(now);
            for (backend, engine) in self.backends.iter_mut().zip(engines) {
                backend.scraped_waiting = engine.waiting() as f64;
                backend.scraped_usage = engine.memory_usage();
            }
        }
    }

    /// Returns the backend of the lowest cost, with ties drawn at random, and the request's uncached tokens there.
    fn choose(&mut self, request: &Request, engines: &[Engine]) -> (usize, f64) {
        let prompt = f64::from(request.prompt_tokens);
        let block = f64::from(self.block_size);
        let candidates = Vec::from_iter(self.backends.iter().zip(engines).map(|(backend, engine)| {
            let on_the_way = backend.active.held_depth(&request.blocks);
            let depth = engine.cache().depth(&request.blocks).max(on_the_way);
            let cached = (depth as f64 * block).min(prompt - 1.0);
            let active = (backend.active.held() + request.blocks.len() - on_the_way) as f64 * block;
            let usage = engine.memory_usage();
            PeerCandidate { backend, usage, share: cached / prompt, uncached: prompt - cached, active }
        }));
        let costs = match self.rule {
            PeerRule::Smg => smg(&candidates),
            PeerRule::LlmdWeighted => llmd_weighted(&candidates),
            PeerRule::LlmdSticky => llmd_sticky(&candidates),
            PeerRule::Dynamo => {
                candidates.iter().map(|candidate| candidate.prefill() + candidate.active).collect()
            }
            PeerRule::DynamoTuned => {
                candidates.iter().map(|candidate| dynamo_tuned(candidate, prompt)).collect()
            }
            PeerRule::LMetric => candidates
                .iter()
                .map(|candidate| candidate.prefill() * (candidate.backend.in_flight + 1.0))
                .collect(),
        };
        let lowest = least(costs.iter().copied());
        let tied = Vec::from_iter((0..costs.len()).filter(|&nth| costs[nth] == lowest));
        let chosen = tied[self.random.usize(..tied.len())];
        (chosen, candidates[chosen].uncached)
    }
}

impl Router for Peer {
    fn arrive(&mut self, _: Duration, id: JobId, request: &Request) {
        self.arrived.push_back((id, request.clone()));
    }

    fn first_token(&mut self, _: Duration, id: JobId) {
        if let Some(flight) = self.in_flight_requests.get_mut(&id) {
            self.backends[flight.backend].pending -= std::mem::take(&mut flight.pending);
        }
    }

    fn finish(&mut self, _: Duration, id: JobId, _: &Request, _: u32) {
        if let Some(flight) = self.in_flight_requests.remove(&id) {
            let backend = &mut self.backends[flight.backend];
            backend.in_flight -= 1.0;
            backend.pending -= flight.pending;
            backend.active.release(flight.hold);
        }
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        let (id, request) = self.next_to_send(engines)?;
        self.scrape(now, engines);
        let (backend, pending) = self.choose(&request, engines);
        let chosen = &mut self.backends[backend];
        chosen.in_flight += 1.0;
        chosen.pending += pending;
        let hold = chosen.active.hold(&request.blocks, 0);
        self.in_flight_requests.insert(id, InFlight { backend, pending, hold });
        Some(RouterAction::Send { id, backend })
    }

    fn deadline(&self) -> Option<Duration> {
        None
    }
}

impl PeerCandidate<'_> {
    fn prefill(&self) -> f64 {
        self.backend.pending + self.uncached
    }
}

/// Returns SMG's costs. It keeps to the deepest holders, if they hold over 0.3 of the prompt and have not far
/// more requests than the mean. The cost is the expected wait at 2,000 tokens a second, plus a barrier on KV use.
fn smg(candidates: &[PeerCandidate]) -> Vec<f64> {
    let mean =
        candidates.iter().map(|candidate| candidate.backend.in_flight).sum::<f64>() / candidates.len() as f64;
    let limit = (1.5 * mean).max(mean + (2.0 * mean.sqrt()).ceil().clamp(4.0, 64.0));
    let is_not_overloaded = |candidate: &PeerCandidate| candidate.backend.in_flight <= limit;
    let deepest = candidates.iter().map(|candidate| candidate.share).fold(0.0, f64::max);
    let sticks = deepest > 0.3
        && candidates.iter().any(|candidate| candidate.share == deepest && is_not_overloaded(candidate));
    let cost = |candidate: &PeerCandidate| {
        let usage = candidate.usage.min(0.999);
        if is_not_overloaded(candidate) && (!sticks || candidate.share == deepest) {
            candidate.backend.pending / 2000.0 + 0.15 * usage / (1.0 - usage)
        } else {
            f64::INFINITY
        }
    };
    candidates.iter().map(cost).collect()
}

/// Returns Dynamo's cost with twice the credit for cached tokens, four times the weight on prefill, and 1,024 tokens for
/// each open request.
fn dynamo_tuned(candidate: &PeerCandidate, prompt: f64) -> f64 {
    let cached = prompt - candidate.uncached;
    4.0 * (candidate.prefill() - cached) + candidate.active + 1024.0 * candidate.backend.in_flight
}

/// Returns costs that favour the highest 3 × prefix share + 2 × shortness of the queue + 2 × free KV.
fn llmd_weighted(candidates: &[PeerCandidate]) -> Vec<f64> {
    let queues = || candidates.iter().map(|candidate| candidate.backend.scraped_waiting);
    let (shortest, longest) = (least(queues()), queues().fold(0.0, f64::max));
    let cost = |PeerCandidate { backend, share, .. }: &PeerCandidate| {
        let shortness = (longest - backend.scraped_waiting) / (longest - shortest).max(1.0);
        -(3.0 * share + 2.0 * shortness + 2.0 * (1.0 - backend.scraped_usage))
    };
    candidates.iter().map(cost).collect()
}

/// Returns each backend's prefill as its cost. It keeps to those that hold 0.8 of the prompt, unless their backlog
/// is 18 s worse at 15,928 tokens a second.
fn llmd_sticky(candidates: &[PeerCandidate]) -> Vec<f64> {
    let warm = |candidate: &PeerCandidate| candidate.share >= 0.8;
    let backlog = |of_warm| {
        least(
            candidates
                .iter()
                .filter(|candidate| warm(candidate) == of_warm)
                .map(|candidate| candidate.backend.pending),
        )
    };
    let sticks = backlog(true) - backlog(false) <= 18.0 * 15_928.0;
    candidates
        .iter()
        .map(|candidate| if sticks && !warm(candidate) { f64::INFINITY } else { candidate.prefill() })
        .collect()
}

fn least(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::INFINITY, f64::min)
}
