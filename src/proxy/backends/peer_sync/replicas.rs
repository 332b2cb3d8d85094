//! The other replicas, and the requests that they have open. Times here are the stream's, so that history reads as
//! it happened.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ulid::Ulid;

use super::event::{EventBatch, PeerEvent};
use crate::core::routing::{BackendId, ReplicaId, RequestEnd};
use crate::proxy::backends::scheduler::TicketGuard;
use crate::proxy::backends::{Backend, FleetSnapshot};

/// A replica sends a batch at least every second. After this long we forget it, and its requests.
pub const FORGET_AFTER: Duration = Duration::from_secs(5);
/// A changed ConfigMap takes a minute or two to reach every pod.
const ROLLOUT: Duration = Duration::from_secs(180);
const MAX_REPLICAS: usize = 256;
/// The most open requests of all replicas together.
const MAX_OPEN: usize = 1 << 20;
/// No engine can be sent more by one request.
const MAX_ENGINE_REQUESTS: u64 = 1 << 20;

#[derive(Default)]
pub struct PeerTable {
    known: HashMap<u128, Peer>,
}

/// The requests of other replicas that we may not have heard of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MissedRequests {
    Nothing,
    /// Requests that are over by now.
    Ended,
    /// Requests that may still run.
    Open,
}

struct Peer {
    seq: u64,
    last_heard: Duration,
    has_our_key: bool,
    /// The time since which its configuration differs from ours.
    config_differs_since: Option<Duration>,
    open: HashMap<u64, RemoteRequest>,
    rivalry: Option<Rivalry>,
}

/// What our schedulers have been told that another replica waits for. That is taken back when this is dropped.
struct Rivalry {
    replica: ReplicaId,
    awaited: Vec<BackendId>,
    fleet: Arc<FleetSnapshot>,
}

/// An open request of another replica. Its load is given back when this is dropped.
struct RemoteRequest {
    id: BackendId,
    /// It is `None` if we had not discovered the backend yet.
    on_backend: Option<(Arc<Backend>, TicketGuard)>,
    max_engine_requests: u64,
    ending: RequestEnd,
}

/// Where we do not know, the prefix is more likely there than not.
const SERVED: RequestEnd = RequestEnd::SERVED_WITHOUT_USAGE;

impl PeerTable {
    pub fn len(&self) -> usize {
        self.known.len()
    }

    /// Applies another replica's batch, and returns which of its requests we may have missed.
    ///
    /// `own` is a batch as we would write it now. Until we are `caught_up`, the history may begin anywhere, so a new
    /// replica's first number is no gap.
    pub fn apply_batch(
        &mut self,
        fleet: &Arc<FleetSnapshot>,
        time: Duration,
        batch: EventBatch,
        own: &EventBatch,
        caught_up: bool,
    ) -> MissedRequests {
        let room = MAX_OPEN.saturating_sub(self.known.values().map(|replica| replica.open.len()).sum());
        let is_new = !self.known.contains_key(&batch.replica);
        if is_new && self.known.len() == MAX_REPLICAS {
            return MissedRequests::Open;
        }
        let new = || Peer {
            seq: 0,
            last_heard: time,
            has_our_key: true,
            config_differs_since: None,
            open: HashMap::new(),
            rivalry: None,
        };
        let replica = self.known.entry(batch.replica).or_insert_with(new);
        let has_gap = replica.seq.wrapping_add(1) != batch.seq;
        replica.seq = batch.seq;
        let has_lost_events = (has_gap && (caught_up || !is_new)) || batch.events.len() > room;
        if has_lost_events {
            // The ends of its open requests may be among the lost events.
            replica.open.clear();
        }
        replica.last_heard = time;
        replica.has_our_key = batch.audit_key == own.audit_key;
        if batch.config == own.config {
            replica.config_differs_since = None;
        } else if replica.config_differs_since.is_none() {
            replica.config_differs_since = Some(time);
        }
        let is_leaving = batch.events.last() == Some(&PeerEvent::Leaving);
        // The replica counts as waiting while its events are applied, or we would take a place that it has just filled.
        let id = ReplicaId(batch.replica);
        let is_waiting = !batch.awaited.is_empty();
        if is_waiting {
            replica.set_awaited(fleet, id, batch.awaited);
        }
        for event in batch.events {
            replica.apply(fleet, id, event);
        }
        if !is_waiting {
            replica.rivalry = None;
        }
        if is_leaving {
            self.known.remove(&batch.replica);
        }
        if has_lost_events {
            MissedRequests::Open
        } else if is_new {
            // Its first inspections may have taken any time.
            MissedRequests::Ended
        } else {
            MissedRequests::Nothing
        }
    }

    /// Forgets the replicas that have been silent for too long, and returns which requests we may have missed.
    pub fn expire(&mut self, time: Duration) -> MissedRequests {
        let before = self.known.len();
        self.known.retain(|_, replica| time.abs_diff(replica.last_heard) < FORGET_AFTER);
        // A silent replica may only have lost its link, and still be serving.
        if self.known.len() < before { MissedRequests::Open } else { MissedRequests::Nothing }
    }

    /// Returns the message of the finding `replica_differs`.
    pub fn difference(&self) -> Option<String> {
        let first = |holds: fn(&Peer) -> bool| {
            self.known.iter().filter(|(_, replica)| holds(replica)).map(|(&id, _)| Ulid::from(id)).min()
        };
        let mut parts = Vec::new();
        if let Some(id) = first(|replica| !replica.has_our_key) {
            parts.push(format!(
"replica {id} has another audit key, so its digests do not match ours: give all one audit.secret"
));
        }
        if let Some(id) = first(Peer::has_stale_config) {
            parts.push(format!(
"replica {id} has had another configuration for over {ROLLOUT:?}, so rules and arms may differ: reload it, or this one"
));
        }
        crate::core::drift::join(parts.into_iter())
    }
}

impl Peer {
    /// Returns whether its configuration has differed from ours for longer than a rollout takes.
    fn has_stale_config(&self) -> bool {
        self.config_differs_since.is_some_and(|since| since + ROLLOUT < self.last_heard)
    }

    fn set_awaited(&mut self, fleet: &Arc<FleetSnapshot>, replica: ReplicaId, awaited: Vec<BackendId>) {
        let rivalry = self.rivalry.get_or_insert_with(|| Rivalry {
            replica,
            awaited: Vec::new(),
            fleet: fleet.clone(),
        });
        if rivalry.awaited != awaited || !Arc::ptr_eq(&rivalry.fleet, fleet) {
            rivalry.awaited = awaited;
            rivalry.fleet = fleet.clone();
            rivalry.tell_schedulers();
        }
    }

    fn apply(&mut self, fleet: &FleetSnapshot, replica: ReplicaId, event: PeerEvent) {
        match event {
            PeerEvent::Sent { request, backend: id, rank, max_engine_requests, sent } => {
                let max_engine_requests = max_engine_requests.min(MAX_ENGINE_REQUESTS);
                let on_backend = fleet.backend(id).map(|backend| {
                    backend.history().ledger.sent(max_engine_requests);
                    (backend.clone(), fleet.scheduler_of(backend).adopt(sent.arrival_at(id), rank, replica))
                });
                self.open
                    .insert(request, RemoteRequest { id, on_backend, max_engine_requests, ending: SERVED });
            }
            PeerEvent::FirstToken { request } => {
                if let Some((_, ticket)) = self.open.get(&request).and_then(|open| open.on_backend.as_ref()) {
                    ticket.prefill_ended();
                }
            }
            PeerEvent::Ended { request, served } => {
                let Some(mut open) = self.open.remove(&request) else { return };
                open.ending = if served { SERVED } else { RequestEnd::Unserved };
                if open.on_backend.is_none()
                    && let Some(backend) = fleet.backend(open.id)
                {
                    backend.history().add_finished_requests(open.max_engine_requests);
                }
            }
            PeerEvent::Probed { backend, requests } => {
                if let Some(backend) = fleet.backend(backend) {
                    backend.history().add_finished_requests(requests.min(MAX_ENGINE_REQUESTS));
                }
            }
            PeerEvent::Leaving | PeerEvent::Queued => {}
        }
    }
}

impl Rivalry {
    fn tell_schedulers(&self) {
        for handle in self.fleet.schedulers() {
            handle.with_scheduler(|scheduler, now| scheduler.set_rival(now, self.replica, &self.awaited));
        }
    }
}

impl Drop for Rivalry {
    fn drop(&mut self) {
        self.awaited.clear();
        self.tell_schedulers();
    }
}

impl Drop for RemoteRequest {
    fn drop(&mut self) {
        if let Some((backend, ticket)) = &mut self.on_backend {
            ticket.finish(self.ending);
            backend.history().ledger.ended(self.max_engine_requests);
        }
    }
}
