//! Replicas tell each other what they send, through a stream in Valkey or Redis. A request only leaves events in a
//! bounded outbox, and never waits for any of this.

mod event;
mod link;
mod replicas;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;

use self::event::{PeerEvent, SentRequest};
pub use self::link::{
    check_share, connect as connect_to_share, explain_error as explain_share_error, sync_with_peers,
};
use crate::core::config;
use crate::core::routing::{Arrival, BackendId, Placement};
use crate::core::sync::lock;

const MAX_OUTBOX: usize = 8192;
/// The time that the last event gets to leave.
const LEAVE_WAIT: Duration = Duration::from_millis(100);

/// This replica's end of the exchange. Requests put events into its outbox, and [`sync_with_peers`] sends them and
/// applies those of the other replicas.
///
/// An event that finds the outbox full is dropped. The others then see a gap in our sequence numbers, and forget our
/// open requests.
pub struct PeerSync {
    config: config::Share,
    outbox: Arc<Outbox>,
    /// The outbox's other end, until the link takes it.
    events: Mutex<Option<mpsc::Receiver<PeerEvent>>>,
    link: Mutex<LinkStatus>,
}

struct Outbox {
    events: mpsc::Sender<PeerEvent>,
    next_request: AtomicU64,
    /// Whether an event has found no room since the last batch.
    overflowed: AtomicBool,
}

#[derive(Default)]
struct LinkStatus {
    /// How many other replicas we hear. It is `None` while the link is down.
    replicas: Option<usize>,
    /// See [`PeerSync::unsynced_until`].
    unsynced_until: Duration,
}

/// Tells the other replicas about one request of ours.
pub struct PeerRequest {
    outbox: Arc<Outbox>,
    request: u64,
    /// It is taken when the request is sent.
    unsent: Option<SentRequest>,
}

impl PeerSync {
    pub(super) fn new(config: &config::Share) -> Self {
        let (events, receiver) = mpsc::channel(MAX_OUTBOX);
        let outbox = Arc::new(Outbox { events, next_request: 0.into(), overflowed: false.into() });
        Self { config: config.clone(), outbox, events: Mutex::new(Some(receiver)), link: Mutex::default() }
    }

    /// Returns how many other replicas we hear, unless the link is down.
    pub fn replicas(&self) -> Option<usize> {
        lock(&self.link).replicas
    }

    /// Says that this replica has served its last request. It blocks, to give that event the time to leave.
    pub fn leave(&self) {
        self.outbox.push(PeerEvent::Leaving);
        std::thread::sleep(LEAVE_WAIT);
    }

    /// Returns the uptime until which engines may count requests of other replicas that we have not heard of.
    pub(super) fn unsynced_until(&self) -> Duration {
        lock(&self.link).unsynced_until
    }

    pub(super) fn request(&self, arrival: &Arrival) -> Box<PeerRequest> {
        let request = self.outbox.next_request.fetch_add(1, Relaxed);
        Box::new(PeerRequest { outbox: self.outbox.clone(), request, unsent: Some(SentRequest::of(arrival)) })
    }

    pub(super) fn queued(&self) {
        self.outbox.push(PeerEvent::Queued);
    }

    pub(super) fn probed(&self, backend: BackendId, requests: u64) {
        if requests > 0 {
            self.outbox.push(PeerEvent::Probed { backend, requests });
        }
    }
}

impl Outbox {
    fn push(&self, event: PeerEvent) {
        if self.events.try_send(event).is_err() {
            self.overflowed.store(true, Relaxed);
        }
    }
}

impl PeerRequest {
    pub fn sent(&mut self, placement: &Placement, max_engine_requests: u64) {
        if let Some(mut sent) = self.unsent.take() {
            sent.expected_output = placement.expected_output;
            self.outbox.push(PeerEvent::Sent {
                request: self.request,
                backend: placement.backend,
                rank: placement.rank.unwrap_or(0),
                max_engine_requests,
                sent,
            });
        }
    }

    pub fn prefill_ended(&self) {
        self.outbox.push(PeerEvent::FirstToken { request: self.request });
    }

    pub fn ended(self, served: bool) {
        if self.unsent.is_none() {
            self.outbox.push(PeerEvent::Ended { request: self.request, served });
        }
    }
}
