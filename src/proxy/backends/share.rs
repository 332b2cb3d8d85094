//! Replicas tell each other what they send, through a stream in Valkey or Redis. A request only leaves events in a
//! bounded outbox, and never waits for any of this.

mod event;
mod link;
mod replicas;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;

use self::event::{Dispatch, Event};
pub use self::link::try_share;
use super::{Fleet, lock};
use crate::core::config;
use crate::core::routing::{Arrival, BackendId, Placement};

const MAX_OUTBOX: usize = 8192;
const FAREWELL: Duration = Duration::from_millis(100);

pub struct Share {
    config: config::Share,
    outbox: Arc<Outbox>,
    /// Until the link takes it.
    events: Mutex<Option<mpsc::Receiver<Event>>>,
    hearing: Mutex<Hearing>,
}

struct Outbox {
    events: mpsc::Sender<Event>,
    requests: AtomicU64,
    /// An event has found no room since the last batch.
    overflowed: AtomicBool,
}

#[derive(Clone, Copy, Default)]
struct Hearing {
    /// How many other replicas we hear; `None` while the link is down.
    replicas: Option<usize>,
    /// Until this time, engines may count requests of theirs that we have not heard of.
    unheard: Duration,
}

/// One request, as the other replicas hear of it.
pub struct Notice {
    outbox: Arc<Outbox>,
    request: u64,
    /// Until it is sent.
    unsent: Option<Dispatch>,
}

impl Share {
    pub(super) fn new(config: &config::Share) -> Self {
        let (events, receiver) = mpsc::channel(MAX_OUTBOX);
        let outbox = Arc::new(Outbox { events, requests: 0.into(), overflowed: false.into() });
        Self { config: config.clone(), outbox, events: Mutex::new(Some(receiver)), hearing: Mutex::default() }
    }

    /// How many others we hear, unless the link is down.
    pub fn replicas(&self) -> Option<usize> {
        lock(&self.hearing).replicas
    }

    /// After the last request. It blocks, to give the word time to leave.
    pub fn leave(&self) {
        self.outbox.put(Event::Leaving);
        std::thread::sleep(FAREWELL);
    }

    pub(super) fn notice(&self, arrival: &Arrival) -> Box<Notice> {
        let request = self.outbox.requests.fetch_add(1, Relaxed);
        Box::new(Notice { outbox: self.outbox.clone(), request, unsent: Some(Dispatch::of(arrival)) })
    }

    pub(super) fn probed(&self, backend: BackendId, requests: u64) {
        if requests > 0 {
            self.outbox.put(Event::Probed { backend, requests });
        }
    }
}

impl Fleet {
    /// Call it once the backends are known, for the stream's history is read only once.
    pub fn start_sharing(self: &Arc<Self>) {
        if let Some(events) = self.share.as_ref().and_then(|share| lock(&share.events).take()) {
            tokio::spawn(link::keep(self.clone(), events));
        }
    }

    /// `None` without other replicas.
    pub(super) fn unheard(&self) -> Option<Duration> {
        self.share.as_ref().map(|share| lock(&share.hearing).unheard)
    }

    /// After a change to the configuration, or to the link.
    pub(super) fn review_apartness(&self) {
        self.desk.tell(|scheduler, _| {
            let is_deaf = self.share.as_ref().is_some_and(|share| share.replicas().is_none());
            scheduler
                .set_peers_unsynced(is_deaf || self.lineup().config.pools.values().any(|pool| pool.shared));
        });
    }
}

impl Outbox {
    fn put(&self, event: Event) {
        if self.events.try_send(event).is_err() {
            self.overflowed.store(true, Relaxed);
        }
    }
}

impl Notice {
    pub fn sent(&mut self, placement: &Placement, allowance: u64) {
        if let Some(dispatch) = self.unsent.take() {
            let (request, backend, rank) = (self.request, placement.backend, placement.rank.unwrap_or(0));
            self.outbox.put(Event::Sent { request, backend, rank, allowance, dispatch });
        }
    }

    pub fn first_token(&self) {
        self.outbox.put(Event::FirstToken { request: self.request });
    }

    pub fn ended(self, served: bool) {
        if self.unsent.is_none() {
            self.outbox.put(Event::Ended { request: self.request, served });
        }
    }
}
