//! The state machine that queues requests and places them on backends.

mod backends;
mod events;
mod pass;
mod release;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use lru::LruCache;
use serde::Serialize;

use super::accounts::{Accounts, Charge};
use super::density::TokenDensity;
use super::headroom::Booking;
use super::policy::Selection;
use super::prefix_index::PrefixIndex;
use super::queue::{Holding, Precedence, Queue};
use super::sessions::Sessions;
use super::shared_prefixes::SharedPrefixes;
use super::shortlist::Shortlist;
use super::speed::{Fastest, Progress, Slowdown};
use super::targets::{Target, TargetId, Targets};
use super::{BackendId, Fingerprint, KeyId, RouteReason, SchedulerOptions, Tenant, Ticket};

/// The most models whose token density is remembered. The least recently used is dropped.
const MAX_MODELS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The length that replies are taken to have before any has ended, and the weight of each new one in the mean.
const INITIAL_OUTPUT_TOKENS: f64 = 256.0;
const OUTPUT_WEIGHT: f64 = 0.05;
/// A reply that claims more tokens counts as this many.
const MAX_OUTPUT_TOKENS: f64 = 1e5;

/// Queues requests, and places each on the backend where its prompt is cached and the load is light.
///
/// The scheduler performs no I/O and reads no clock. The caller reports events to it, and carries out
/// the [`SchedulerAction`]s that it returns. Choosing a target, counting the load and indexing the prompt are
/// one step, so the requests of a burst do not all see the same idle backend.
///
/// It has four kinds of method:
///
/// - **Configuration** describes the fleet and the options: [`set_options`](Self::set_options),
///   [`set_backends`](Self::set_backends), [`set_up`](Self::set_up), [`set_paused`](Self::set_paused),
///   [`set_degraded`](Self::set_degraded), [`observed`](Self::observed),
///   [`set_capacity`](Self::set_capacity), [`widen`](Self::widen),
///   [`set_replica`](Self::set_replica), [`set_rival`](Self::set_rival), [`set_peers_unsynced`](Self::set_peers_unsynced),
///   [`set_waiting_elsewhere`](Self::set_waiting_elsewhere),
///   [`take_prefix_indexes`](Self::take_prefix_indexes) and
///   [`restore_prefix_indexes`](Self::restore_prefix_indexes). A backend must be named in
///   `set_backends` first. Calls about any other backend do nothing.
/// - **Events** report what happened to a request or in an engine: [`arrive`](Self::arrive),
///   [`adopt`](Self::adopt), [`prefills_elsewhere`](Self::prefills_elsewhere), [`first_token`](Self::first_token), [`finish`](Self::finish),
///   [`displace`](Self::displace) and [`report_load`](Self::report_load).
/// - **Polling** returns what to do, and when to ask again: [`poll`](Self::poll) and
///   [`deadline`](Self::deadline).
/// - **Queries** change nothing: [`waiting`](Self::waiting), [`holdings`](Self::holdings),
///   [`awaited_backends`](Self::awaited_backends),
///   [`expected_wait`](Self::expected_wait), [`target_states`](Self::target_states) and [`pending`](Self::pending).
///
/// # Calling order
///
/// After each configuration call or event, and when the deadline has passed:
///
/// 1. Call `poll` until it returns `None`, and carry out each action.
/// 2. Read `deadline`, and set a timer for it in place of the previous one.
///
/// Every `now` is the time since one fixed instant, and must never decrease.
///
/// # The life of a request
///
/// `arrive` returns a [`Ticket`]. `poll` then yields exactly one `Send` or `Shed` for that ticket, at
/// once or after a wait, unless the request is finished while it waits. That is how a waiting request is
/// cancelled. A retry is a new arrival.
///
/// | Action | What the caller must do |
/// |---|---|
/// | [`Send`](SchedulerAction::Send) | Send the request. Call `first_token` when a stream yields output, and not for an error event. Call `finish` however the request ends: until then it counts as load, and its blocks stay pinned. |
/// | [`Shed`](SchedulerAction::Shed) | Refuse the request. The scheduler has already forgotten the ticket. |
/// | [`ReadLoad`](SchedulerAction::ReadLoad) | Read the engine's gauges, and call `report_load`, also if that fails. The backend is not asked again until then. |
///
/// A ticket from `adopt` gets no action, and is treated as one that has been sent. `first_token` and
/// `finish` do nothing for a ticket that has ended, and are safe after its backend has been removed.
pub struct Scheduler {
    options: SchedulerOptions,
    targets: Targets,
    queue: Queue,
    accounts: Accounts,
    /// Every open request, whether it waits or has been sent.
    requests: HashMap<Ticket, OpenRequest>,
    /// The actions that `poll` has yet to return.
    actions: VecDeque<SchedulerAction>,
    shared_prefixes: SharedPrefixes,
    shortlist: Shortlist,
    sessions: Sessions,
    /// When the paused requests are next tried.
    next_resume: Option<Duration>,
    /// The tokens to the byte of each model's recent prompts.
    densities: LruCache<u64, TokenDensity>,
    /// A moving average of the tokens in a reply.
    mean_output_tokens: f64,
    /// The newest requests, which are past the queue's bounds until a reading shows whether an engine has room for them.
    overflow: Vec<Ticket>,
    /// Whether something has happened that may let a request leave the queue.
    dirty: bool,
    peers_unsynced: bool,
    /// The requests that wait in other schedulers, and their bytes.
    waiting_elsewhere: (usize, u64),
    /// The latest time that the caller has given.
    now: Duration,
    arrival_count: u64,
    placement_count: u64,
    /// The number of the current pass over the queue. Reservations of earlier passes no longer count.
    pass: u64,
}

/// What the scheduler needs to know of a new request.
#[derive(Clone)]
pub struct Arrival {
    pub tenant: Tenant,
    pub prompt: Arc<Fingerprint>,
    /// The backends that may take the request.
    pub eligible: Arc<[BackendId]>,
    /// Whether it must go to exactly these backends, so that [`Scheduler::widen`] adds no other.
    pub is_pinned: bool,
    pub precedence: Precedence,
    /// Whether a paused backend may take it too. Such a request has no prompt, and so never waits.
    pub ignores_pause: bool,
    /// Any number that identifies the model's tokenizer.
    pub model: u64,
    /// Whether the reply is streamed, and so shows when its prefill ends.
    pub streams: bool,
    /// The places that it takes in the engine's batch: its prompts times its samples. With none, it never waits.
    pub sequences: u64,
    /// The most tokens that each sequence may generate, if that is known.
    pub max_output: Option<u64>,
    /// A hash of the session's name.
    pub session: Option<u64>,
    /// The memory that the request holds while it waits.
    pub bytes: u64,
}

/// Something that the caller must do. [`Scheduler`] says how each is answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SchedulerAction {
    /// Send the request, and answer with [`Scheduler::finish`].
    Send(Ticket, Placement),
    /// Refuse the request.
    Shed(Ticket, ShedReason),
    /// Read the engine's gauges, and answer with [`Scheduler::report_load`].
    ReadLoad(BackendId),
}

/// Why a request leaves the scheduler without a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShedReason {
    /// The request had to wait, and the queue was at `max_requests` or `max_bytes`.
    Full,
    /// The queue was full, and a key that held less of it needed the place.
    Displaced,
    /// The request has waited for `max_wait`.
    Expired,
    /// None of the request's backends is up or paused.
    NoHealthyBackend,
    /// The request may take only spare room, and there is none.
    NoSpareRoom,
}

/// Where a request goes, and why.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub backend: BackendId,
    /// The data-parallel rank, if the backend has several.
    pub rank: Option<u16>,
    pub reason: RouteReason,
    /// The time that the request spent in the queue.
    pub waited: Duration,
    /// Whether it spent some of that time paused, as a turn of a session.
    pub was_paused: bool,
    /// The tokens that each of its sequences is expected to generate.
    pub expected_output: u64,
    /// The share of the prompt that the target is believed to hold.
    cached_share: f64,
    /// The estimated length of the prompt.
    tokens: u64,
}

/// How a request ended, as far as the engine's cache is concerned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestEnd {
    /// The engine is not known to have prefilled the prompt.
    Unserved,
    /// The engine prefilled the prompt. The fields are its counts of tokens, if it gave them.
    Served { prompt: Option<u64>, cached: Option<u64>, output: Option<u64> },
    /// The engine prefilled the prompt, and the counts are estimates or the sums of a batch. They only settle what the
    /// request's tenant was charged.
    Estimated { prompt: Option<u64>, cached: Option<u64>, output: Option<u64> },
}

impl RequestEnd {
    pub const SERVED_WITHOUT_USAGE: Self = Self::Served { prompt: None, cached: None, output: None };
}

/// What is believed of one data-parallel rank's room and speed, for operators.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TargetState {
    /// The sequences that are open there.
    pub sequences: u64,
    /// The number of sequences from which requests are held, if any are held for room.
    pub room: Option<u64>,
    /// The most sequences that the engine runs at once, if it has said or shown that.
    pub places: Option<u64>,
    /// Whether the engine has shown that it has no room for more.
    pub full: bool,
    pub slowdown: Slowdown,
}

/// How full a backend is with real requests, over all its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BackendLoad {
    /// The sequences that we and the other replicas have open there.
    pub sequences: u64,
    /// The most sequences that the engine runs at once, if it has said or shown that.
    pub places: Option<u64>,
    /// Whether a request waits for it: in our queue, in another replica's, or in the engine's.
    pub has_waiters: bool,
}

/// What is believed of one backend's prefix cache, on its way from one scheduler to another.
pub struct BackendCache {
    /// One index for each data-parallel rank.
    indexes: Vec<PrefixIndex>,
}

struct OpenRequest {
    arrival: Arrival,
    arrived_at: Duration,
    tokens_per_byte: f64,
    /// How many of the prompt's leading blocks are a prefix that many conversations share.
    shared_depth: usize,
    /// Whether it is a session's turn that may wait for room in a cache.
    may_pause: bool,
    /// It is not tried again before this time.
    paused_until: Duration,
    /// Where the request went. It is `None` while the request waits.
    sent: Option<Assignment>,
}

#[derive(Clone, Copy)]
struct Assignment {
    target: TargetId,
    /// The target's generation when the request was sent.
    generation: u64,
    placement: Placement,
    /// The target's state when the request was sent, unless the request's times say nothing of the engine's speed.
    at_sending: Option<Progress>,
    at_first_token: Option<Progress>,
    booking: Booking,
    /// Whether a prefill worker computes the prompt, so that this target's cache matters little.
    is_prefilled_elsewhere: bool,
    /// It is `None` for another replica's request, and for one that runs no model.
    charge: Option<Charge>,
}

impl Scheduler {
    /// Returns a scheduler without backends.
    pub fn new(options: SchedulerOptions) -> Self {
        Self {
            options,
            targets: Targets::new(),
            queue: Queue::default(),
            accounts: Accounts::default(),
            requests: HashMap::default(),
            actions: VecDeque::new(),
            shared_prefixes: SharedPrefixes::default(),
            shortlist: Shortlist::default(),
            sessions: Sessions::new(),
            next_resume: None,
            densities: LruCache::sparse(MAX_MODELS),
            mean_output_tokens: INITIAL_OUTPUT_TOKENS,
            overflow: Vec::new(),
            dirty: false,
            peers_unsynced: false,
            waiting_elsewhere: (0, 0),
            now: Duration::ZERO,
            arrival_count: 0,
            placement_count: 0,
            pass: 1,
        }
    }

    /// Returns the next action. Call it until it returns `None` after each change, and at the
    /// [deadline](Self::deadline).
    pub fn poll(&mut self, now: Duration) -> Option<SchedulerAction> {
        if self.actions.is_empty() {
            self.fire_timers(now);
            self.release(now);
        }
        self.actions.pop_front()
    }

    /// Returns when to poll next. It is `None` while no request waits, because timers can then wait for
    /// the next event.
    pub fn deadline(&self) -> Option<Duration> {
        let (_, oldest_arrival) = self.queue.oldest()?;
        let expiry = oldest_arrival.saturating_add(self.options.max_wait);
        let timer = self.targets.next_timer().map(|(timer, _)| timer);
        [Some(expiry), timer, self.next_resume].into_iter().flatten().min()
    }

    /// Returns the number of requests in this scheduler's queue, and their bytes.
    pub fn waiting(&self) -> (usize, u64) {
        let most = if self.overflow.is_empty() { usize::MAX } else { self.options.max_requests };
        (self.queue.len().min(most), self.queue.bytes())
    }

    pub fn options(&self) -> SchedulerOptions {
        self.options
    }

    /// Returns what each key has in this scheduler's queue.
    pub fn holdings(&self) -> impl Iterator<Item = (KeyId, Holding)> {
        self.queue.holdings()
    }

    /// Returns the backends that any request waits for. One may come more than once.
    pub fn awaited_backends(&self) -> impl Iterator<Item = BackendId> {
        self.queue.lanes().flat_map(|lane| lane.iter().copied())
    }

    /// Returns how long a request for these backends would wait, if it came now.
    pub fn expected_wait(&self, now: Duration, backends: &[BackendId]) -> Duration {
        let in_flight = self.targets.available(backends).map(|target| target.load.in_flight).sum();
        self.queue.expected_wait(now, backends, in_flight)
    }

    /// Returns the state of each of a backend's ranks. Its speed is set against the fastest of `peers`.
    pub fn target_states(&self, now: Duration, backend: BackendId, peers: &[BackendId]) -> Vec<TargetState> {
        let fastest = Fastest::of(now, self.targets.available(peers).map(|target| &target.speed));
        let state = |target: &Target| TargetState {
            sequences: target.room.open(),
            room: target.room.known_limit(),
            places: target.headroom.places(now),
            full: target.room.is_full(),
            slowdown: target.speed.slowdown(now, fastest),
        };
        self.targets.ranks(backend).iter().map(state).collect()
    }

    pub fn load_of(&self, now: Duration, backend: BackendId) -> BackendLoad {
        let ranks = self.targets.ranks(backend);
        BackendLoad {
            sequences: ranks.iter().map(|target| target.room.open()).sum(),
            places: ranks.iter().map(|target| target.headroom.places(now)).sum(),
            has_waiters: self.queue.is_waiting_for(backend)
                || self.targets.most_rivals(&[backend]) > 0
                || ranks.iter().any(|target| target.room.has_backlog()),
        }
    }

    /// Returns the estimated tokens that the backend has yet to prefill.
    pub fn pending(&self, backend: BackendId) -> u64 {
        self.targets.available(&[backend]).map(|target| target.load.pending()).sum()
    }
}

impl OpenRequest {
    fn new(now: Duration, arrival: Arrival, tokens_per_byte: f64) -> Self {
        Self {
            arrival,
            arrived_at: now,
            tokens_per_byte,
            shared_depth: 0,
            may_pause: false,
            paused_until: now,
            sent: None,
        }
    }

    /// Returns whether the selected target can take the request now.
    fn fits(&self, selection: Selection) -> bool {
        self.arrival.sequences == 0
            || !selection.is_paused
                && selection.has_headroom
                && selection.opening.admits(self.tokens_after(selection.depth))
    }

    /// Returns the estimated tokens of the prompt after its first `depth` blocks.
    fn tokens_after(&self, depth: usize) -> u64 {
        let prompt = &self.arrival.prompt;
        ((prompt.bytes(prompt.blocks.len()) - prompt.bytes(depth)) as f64 * self.tokens_per_byte) as u64
    }
}

impl Placement {
    pub fn cached_share(&self) -> f64 {
        self.cached_share
    }

    /// Returns the estimated tokens that the engine has to prefill.
    pub fn uncached(&self) -> u64 {
        self.tokens - self.predicted(None)
    }

    /// Returns the tokens that we expect to be cached, scaled to the prompt's true length if that is given.
    pub fn predicted(&self, prompt_tokens: Option<u64>) -> u64 {
        let tokens = prompt_tokens.unwrap_or(self.tokens);
        // Engines always compute the last token.
        ((tokens as f64 * self.cached_share) as u64).min(tokens.saturating_sub(1))
    }
}

#[cfg(test)]
mod tests;
