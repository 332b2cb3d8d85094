//! The scheduler as requests meet it: behind one lock, on the real clock, with a way to wait.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use prometheus::IntGauge;
use tokio::sync::{Notify, oneshot};

use super::look::Asker;
use super::{Fleet, lock};
use crate::core::engine::waiting;
use crate::core::routing::{
    Arrival, BackendId, Placement, RequestEnd, Scheduler, SchedulerAction, SchedulerOptions, ShedReason,
    Ticket,
};
use crate::proxy::telemetry::Metrics;

/// The clock's task also looks this often whether the fleet is gone.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

type Verdict = Result<Placement, ShedReason>;

pub struct Desk {
    state: Mutex<State>,
    epoch: Instant,
    is_closed: AtomicBool,
    /// Wakes the clock's task before its time.
    alarm: Notify,
    /// The queue's requests and bytes.
    gauges: [IntGauge; 2],
}

struct State {
    scheduler: Scheduler,
    waiters: HashMap<Ticket, oneshot::Sender<Verdict>>,
    /// The backends whose load the clock's task has yet to ask for.
    reads: Vec<BackendId>,
    wakes_at: Duration,
}

/// A request's ticket, given back when it is dropped.
pub struct Claim {
    desk: Arc<Desk>,
    ticket: Option<Ticket>,
}

impl Desk {
    pub fn new(options: SchedulerOptions, metrics: &Metrics) -> Arc<Self> {
        let (scheduler, waiters) = (Scheduler::new(options), HashMap::default());
        Arc::new(Self {
            state: Mutex::new(State { scheduler, waiters, reads: Vec::new(), wakes_at: Duration::ZERO }),
            epoch: Instant::now(),
            is_closed: false.into(),
            alarm: Notify::new(),
            gauges: [metrics.queue_requests.clone(), metrics.queue_bytes.clone()],
        })
    }

    /// Waits for as long as the queue holds the request.
    pub async fn admit(self: &Arc<Self>, arrival: Arrival) -> Result<(Claim, Placement), ShedReason> {
        let (ticket, verdict) = {
            let state = &mut *lock(&self.state);
            let now = self.epoch.elapsed();
            let ticket = state.scheduler.arrive(now, arrival);
            let verdict = self.deliver(state, now, Some(ticket)).ok_or_else(|| {
                let (sender, receiver) = oneshot::channel();
                state.waiters.insert(ticket, sender);
                receiver
            });
            (ticket, verdict)
        };
        let claim = Claim { desk: self.clone(), ticket: Some(ticket) };
        let verdict = match verdict {
            Ok(at_once) => at_once,
            Err(later) => later.await.unwrap_or(Err(ShedReason::NoHealthyBackend)),
        };
        Ok((claim, verdict?))
    }

    /// Nothing waits from now on.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.set_options(SchedulerOptions::default());
    }

    /// They do not reopen a closed desk.
    pub fn set_options(&self, options: SchedulerOptions) {
        self.tell(|scheduler, _| {
            let max_wait = if self.is_closed() { Duration::ZERO } else { options.max_wait };
            scheduler.set_options(SchedulerOptions { max_wait, ..options });
        });
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// For a request that another replica has sent.
    pub fn adopt(self: &Arc<Self>, arrival: Arrival, rank: u16) -> Claim {
        Claim { desk: self.clone(), ticket: self.tell(|scheduler, now| scheduler.adopt(now, arrival, rank)) }
    }

    /// Tells the scheduler something, with the time, and acts on what it then decides.
    pub fn tell<T>(&self, event: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        self.with_state(|state, now| event(&mut state.scheduler, now))
    }

    fn with_state<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let state = &mut *lock(&self.state);
        let now = self.epoch.elapsed();
        let result = change(state, now);
        self.deliver(state, now, None);
        result
    }

    /// Returns the verdict on `own`, if there is one yet.
    fn deliver(&self, state: &mut State, now: Duration, own: Option<Ticket>) -> Option<Verdict> {
        let mut own_verdict = None;
        while let Some(decision) = state.scheduler.poll(now) {
            let (ticket, verdict) = match decision {
                SchedulerAction::Send(ticket, placement) => (ticket, Ok(placement)),
                SchedulerAction::Shed(ticket, why) => (ticket, Err(why)),
                SchedulerAction::ReadLoad(backend) => {
                    state.reads.push(backend);
                    self.alarm.notify_one();
                    continue;
                }
            };
            if Some(ticket) == own {
                own_verdict = Some(verdict);
            } else if let Some(waiter) = state.waiters.remove(&ticket) {
                // One that has just left gives its place back through its claim.
                waiter.send(verdict).ok();
            }
        }
        if let Some(sooner) = state.scheduler.deadline().filter(|&deadline| deadline < state.wakes_at) {
            state.wakes_at = sooner;
            self.alarm.notify_one();
        }
        let (requests, bytes) = state.scheduler.waiting();
        self.gauges[0].set(requests as i64);
        self.gauges[1].set(bytes as i64);
        own_verdict
    }

    /// Keeps the scheduler's deadlines, and asks the backends what it wants to know.
    pub(super) async fn keep_time(self: Arc<Self>, fleet: Weak<Fleet>) {
        while fleet.strong_count() > 0 {
            self.tell(|_, _| ());
            let (reads, wakes_at) = self.with_state(|state, now| {
                state.wakes_at = state.scheduler.deadline().unwrap_or(Duration::MAX).min(now + LONGEST_SLEEP);
                (std::mem::take(&mut state.reads), state.wakes_at)
            });
            for (id, fleet) in reads.into_iter().filter_map(|id| Some((id, fleet.upgrade()?))) {
                tokio::spawn(async move {
                    let waiting = read_load(&fleet, id).await.unwrap_or_default();
                    fleet.desk.tell(|scheduler, now| scheduler.report_load(now, id, &waiting));
                });
            }
            tokio::time::timeout_at((self.epoch + wakes_at).into(), self.alarm.notified()).await.ok();
        }
    }
}

impl Claim {
    pub fn first_token(&self) {
        if let Some(ticket) = self.ticket {
            self.desk.tell(|scheduler, now| scheduler.first_token(now, ticket));
        }
    }

    /// Returns false the second time.
    pub fn finish(&mut self, ending: RequestEnd) -> bool {
        let Some(ticket) = self.ticket.take() else { return false };
        self.desk.with_state(|state, now| {
            state.waiters.remove(&ticket);
            state.scheduler.finish(now, ticket, ending);
        });
        true
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.finish(RequestEnd::Unserved);
    }
}

/// How many requests wait in each of a backend's ranks.
async fn read_load(fleet: &Fleet, id: BackendId) -> Option<Vec<u64>> {
    // Others' requests wait in a shared backend too, and holding ours for them would starve ours.
    let backend = fleet.lineup().backend(id).filter(|backend| !backend.config.shared)?.clone();
    let family = backend.view().seen?.running.family;
    let scrape =
        Asker { client: &fleet.client, url: &backend.url, pool: &backend.config }.get("/metrics").await;
    Some(waiting(&String::from_utf8_lossy(&scrape.ok()?.body), family))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::Fingerprint;

    #[tokio::test]
    async fn a_reload_during_a_stop_lets_nothing_wait_again() {
        let (desk, id) = (Desk::new(SchedulerOptions::default(), &Metrics::new()), BackendId::of("a"));
        let arrival = |hash| Arrival {
            prompt: Arc::new(Fingerprint::from_blocks([(hash, 400_000)].into_iter())),
            eligible: [id].into(),
            is_pinned: false,
            model: 0,
            streams: true,
            session: None,
            bytes: 1,
        };
        desk.tell(|scheduler, now| scheduler.set_backends(now, &[id]));
        let _running = desk.admit(arrival(1)).await.unwrap();
        desk.close();
        desk.set_options(SchedulerOptions::default());
        let verdict = futures_util::FutureExt::now_or_never(desk.admit(arrival(2)));
        assert_eq!(verdict.map(Result::err), Some(Some(ShedReason::Expired)));
    }
}
