//! One scheduler as requests meet it: behind a lock, on the clock, and with a way to wait.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use foldhash::HashMap;
use prometheus::IntGauge;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::BackendRegistry;
use crate::core::engine::{EngineFamily, EngineLoad};
use crate::core::routing::{
    Arrival, BackendId, KeyId, Placement, Precedence, QueuedByKey, ReplicaId, RequestEnd, Scheduler,
    SchedulerAction, SchedulerOptions, ShedReason, Ticket,
};
use crate::core::sync::lock;
use crate::proxy::telemetry::Metrics;

/// The timer task wakes at least this often, to see whether its scheduler is still in use.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

type Admission = Result<Placement, ShedReason>;

/// The scheduler of one set of pools.
///
/// Every call takes the lock, tells the scheduler what happened, and delivers what it then decides. A timer task calls
/// it when one of its deadlines is due, and asks the engines what the scheduler wants to know.
pub struct SchedulerHandle {
    state: Mutex<SchedulerState>,
    /// All schedulers count time from the gateway's start, so that a prefix index can move between them.
    started: Instant,
    wake_timer: Arc<Notify>,
    totals: Arc<QueueTotals>,
}

struct SchedulerState {
    scheduler: Scheduler,
    waiters: HashMap<Ticket, oneshot::Sender<Admission>>,
    /// The backends whose load the timer task has yet to ask for.
    loads_to_read: Vec<BackendId>,
    timer_wakes_at: Duration,
    /// The requests and the bytes that this scheduler has added to the totals.
    counted: (usize, u64),
}

/// What waits in all schedulers together. The bounds in `[queue]` hold for these totals.
pub struct QueueTotals {
    requests: IntGauge,
    bytes: IntGauge,
    schedulers: Mutex<Vec<Weak<SchedulerHandle>>>,
}

/// A request's ticket, which is given back when this is dropped.
pub struct TicketGuard {
    handle: Arc<SchedulerHandle>,
    ticket: Option<Ticket>,
}

impl SchedulerHandle {
    pub fn start(
        options: SchedulerOptions,
        totals: Arc<QueueTotals>,
        registry: &Arc<BackendRegistry>,
    ) -> Arc<Self> {
        let mut scheduler = Scheduler::new(options);
        scheduler.set_replica(ReplicaId(registry.services.audit.instance.into()));
        let state = SchedulerState {
            scheduler,
            waiters: HashMap::default(),
            loads_to_read: Vec::new(),
            timer_wakes_at: Duration::ZERO,
            counted: (0, 0),
        };
        let started = registry.services.started;
        let handle = Arc::new(Self { state: Mutex::new(state), started, wake_timer: Arc::default(), totals });
        handle.totals.add_scheduler(&handle);
        tokio::spawn(run_timer(Arc::downgrade(&handle), registry.clone()));
        handle
    }

    /// Waits for as long as the queue holds the request, and calls `on_queued` if it does. In a full queue, it takes
    /// the place of a request of a key that holds more.
    pub async fn admit(
        self: &Arc<Self>,
        mut arrival: Arrival,
        on_queued: impl Fn(),
    ) -> Result<(TicketGuard, Placement), ShedReason> {
        loop {
            let (ticket, admission) = self.arrive(arrival.clone());
            let guard = TicketGuard { handle: self.clone(), ticket: Some(ticket) };
            let admission = match admission {
                Ok(at_once) => at_once,
                Err(later) => {
                    on_queued();
                    later.await.unwrap_or(Err(ShedReason::NoHealthyBackend))
                }
            };
            // Only a new request is shed as `Full`, so there is at most one more round.
            if admission != Err(ShedReason::Full) || !self.make_room(arrival.tenant.key, arrival.bytes) {
                return Ok((guard, admission?));
            }
            arrival.precedence = Precedence::Displacing;
        }
    }

    /// Displaces requests of larger holders, from any scheduler's queue, until one of so many `bytes` fits.
    fn make_room(&self, key: KeyId, bytes: u64) -> bool {
        let options = lock(&self.state).scheduler.options();
        let handles = Vec::from_iter(lock(&self.totals.schedulers).iter().filter_map(Weak::upgrade));
        let mut holdings = QueuedByKey::default();
        for handle in &handles {
            lock(&handle.state).scheduler.holdings().for_each(|(key, holding)| holdings.add(key, holding));
        }
        while let Some(larger) = holdings.larger_than(key, bytes, &options) {
            let displace =
                |handle: &Arc<Self>| handle.with_scheduler(|scheduler, _| scheduler.displace(larger));
            let Some(freed) = handles.iter().find_map(displace) else { break };
            holdings.remove(larger, freed);
            if holdings.has_bytes_for(bytes, &options) {
                return true;
            }
        }
        false
    }

    /// Counts the load of a request that another replica has sent.
    pub fn adopt(self: &Arc<Self>, arrival: Arrival, rank: u16, replica: ReplicaId) -> TicketGuard {
        let ticket = self.with_scheduler(|scheduler, now| scheduler.adopt(now, arrival, rank, replica));
        TicketGuard { handle: self.clone(), ticket }
    }

    /// Runs `tell` with the scheduler and the time, and then acts on what the scheduler decides.
    pub fn with_scheduler<T>(&self, tell: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        self.with_state(|state, now| tell(&mut state.scheduler, now))
    }

    /// Returns the decision if there is one at once, and else where it will arrive.
    fn arrive(&self, arrival: Arrival) -> (Ticket, Result<Admission, oneshot::Receiver<Admission>>) {
        let state = &mut *lock(&self.state);
        let now = self.started.elapsed();
        let (requests, bytes) = self.totals.without(state.counted);
        state.scheduler.set_waiting_elsewhere(requests, bytes);
        let ticket = state.scheduler.arrive(now, arrival);
        if let Some(admission) = self.deliver(state, now, Some(ticket)) {
            return (ticket, Ok(admission));
        }
        let (sender, receiver) = oneshot::channel();
        state.waiters.insert(ticket, sender);
        (ticket, Err(receiver))
    }

    fn with_state<T>(&self, change: impl FnOnce(&mut SchedulerState, Duration) -> T) -> T {
        let state = &mut *lock(&self.state);
        let now = self.started.elapsed();
        let result = change(state, now);
        self.deliver(state, now, None);
        result
    }

    /// Passes the scheduler's decisions to those who wait for them. The decision on `own` is returned instead.
    fn deliver(&self, state: &mut SchedulerState, now: Duration, own: Option<Ticket>) -> Option<Admission> {
        let mut own_admission = None;
        while let Some(action) = state.scheduler.poll(now) {
            let (ticket, admission) = match action {
                SchedulerAction::Send(ticket, placement) => (ticket, Ok(placement)),
                SchedulerAction::Shed(ticket, reason) => (ticket, Err(reason)),
                SchedulerAction::ReadLoad(backend) => {
                    state.loads_to_read.push(backend);
                    self.wake_timer.notify_one();
                    continue;
                }
            };
            if Some(ticket) == own {
                own_admission = Some(admission);
            } else if let Some(waiter) = state.waiters.remove(&ticket) {
                // A request that has just left gives its place back through its guard.
                waiter.send(admission).ok();
            }
        }
        if let Some(deadline) = state.scheduler.deadline()
            && deadline < state.timer_wakes_at
        {
            state.timer_wakes_at = deadline;
            self.wake_timer.notify_one();
        }
        let waiting = state.scheduler.waiting();
        if waiting != state.counted {
            self.totals.replace(state.counted, waiting);
            state.counted = waiting;
        }
        own_admission
    }

    /// Does what is due, and returns the backends to ask for their load and when to wake next.
    fn on_timer(&self) -> (Vec<BackendId>, Instant) {
        let state = &mut *lock(&self.state);
        let now = self.started.elapsed();
        self.deliver(state, now, None);
        state.timer_wakes_at = state.scheduler.deadline().unwrap_or(Duration::MAX).min(now + LONGEST_SLEEP);
        (std::mem::take(&mut state.loads_to_read), self.started + state.timer_wakes_at)
    }
}

impl QueueTotals {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            requests: metrics.queue_requests.clone(),
            bytes: metrics.queue_bytes.clone(),
            schedulers: Mutex::default(),
        }
    }

    fn add_scheduler(&self, handle: &Arc<SchedulerHandle>) {
        let mut schedulers = lock(&self.schedulers);
        schedulers.retain(|other| other.strong_count() > 0);
        schedulers.push(Arc::downgrade(handle));
    }

    fn without(&self, (requests, bytes): (usize, u64)) -> (usize, u64) {
        (
            (self.requests.get() as usize).saturating_sub(requests),
            (self.bytes.get() as u64).saturating_sub(bytes),
        )
    }

    fn replace(&self, old: (usize, u64), new: (usize, u64)) {
        self.requests.add(new.0 as i64 - old.0 as i64);
        self.bytes.add(new.1 as i64 - old.1 as i64);
    }
}

impl TicketGuard {
    pub fn prefill_ended(&self) {
        if let Some(ticket) = self.ticket {
            self.handle.with_scheduler(|scheduler, now| scheduler.first_token(now, ticket));
        }
    }

    pub fn prefills_elsewhere(&self, is_elsewhere: bool) {
        if let Some(ticket) = self.ticket {
            self.handle
                .with_scheduler(|scheduler, now| scheduler.prefills_elsewhere(now, ticket, is_elsewhere));
        }
    }

    /// Gives the ticket back, and returns whether this call was the one that did.
    pub fn finish(&mut self, end: RequestEnd) -> bool {
        let Some(ticket) = self.ticket.take() else { return false };
        self.handle.with_state(|state, now| {
            state.waiters.remove(&ticket);
            state.scheduler.finish(now, ticket, end);
        });
        true
    }
}

impl Drop for TicketGuard {
    fn drop(&mut self) {
        self.finish(RequestEnd::Unserved);
    }
}

async fn run_timer(handle: Weak<SchedulerHandle>, registry: Arc<BackendRegistry>) {
    while let Some(handle) = handle.upgrade() {
        let (backends, wakes_at) = handle.on_timer();
        for id in backends {
            tokio::spawn(report_load(handle.clone(), registry.clone(), id));
        }
        let wake_timer = handle.wake_timer.clone();
        drop(handle);
        timeout_at(wakes_at, wake_timer.notified()).await.ok();
    }
}

async fn report_load(handle: Arc<SchedulerHandle>, registry: Arc<BackendRegistry>, id: BackendId) {
    let loads = read_load(&registry, id).await;
    handle.with_scheduler(|scheduler, now| scheduler.report_load(now, id, loads.as_deref()));
}

/// Returns the load of each of the backend's ranks, or `None` if its gauges could not be read this time.
async fn read_load(registry: &BackendRegistry, id: BackendId) -> Option<Vec<EngineLoad>> {
    let backend = registry.snapshot().backend(id)?.clone();
    let state = backend.state();
    // Others' requests wait in a shared backend too, and holding ours back for them would starve ours.
    let family = state.info()?.running.family;
    if state.pool.shared || family == EngineFamily::Openai {
        return Some(Vec::new());
    }
    let scrape = backend.client(&registry.services, &state.pool).get("/metrics").await.ok()?;
    if scrape.status.is_server_error() {
        return None;
    }
    Some(EngineLoad::read(&String::from_utf8_lossy(&scrape.body), family))
}
