//! The other replicas, and the requests that they have open. Times here are the stream's, so that history reads as
//! it happened.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ulid::Ulid;

use super::event::{EventBatch, PeerEvent};
use crate::core::routing::{BackendId, RequestEnd};
use crate::proxy::backends::scheduler::TicketGuard;
use crate::proxy::backends::{Backend, FleetSnapshot};

/// A replica speaks every second. After this long we forget it, and its requests.
pub const FORGET_AFTER: Duration = Duration::from_secs(5);
/// A changed ConfigMap takes a minute or two to reach every pod.
const ROLLOUT: Duration = Duration::from_secs(180);
const MAX_REPLICAS: usize = 256;
/// The most open requests of all replicas together.
const MAX_OPEN: usize = 1 << 20;
/// No engine can be sent more by one request.
const MAX_ENGINE_REQUESTS: u64 = 1 << 20;

#[derive(Default)]
pub struct Peers {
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
    heard: Duration,
    has_our_key: bool,
    /// Since when its configuration is another than ours.
    differs: Option<Duration>,
    open: HashMap<u64, OpenRequest>,
}

/// An open request of another replica. Its load is given back when this is dropped.
struct OpenRequest {
    id: BackendId,
    /// It is `None` if we had not discovered the backend yet.
    on_backend: Option<(Arc<Backend>, TicketGuard)>,
    max_engine_requests: u64,
    ending: RequestEnd,
}

/// Where we do not know, the prefix is more likely there than not.
const SERVED: RequestEnd = RequestEnd::Served { prompt: None, cached: None };

impl Peers {
    pub fn len(&self) -> usize {
        self.known.len()
    }

    /// `own` is a batch as we would write it now. Until we are `caught_up`, the history may begin anywhere.
    pub fn apply_batch(
        &mut self,
        fleet: &FleetSnapshot,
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
        let new = || Peer { seq: 0, heard: time, has_our_key: true, differs: None, open: HashMap::new() };
        let replica = self.known.entry(batch.replica).or_insert_with(new);
        let has_gap = std::mem::replace(&mut replica.seq, batch.seq).wrapping_add(1) != batch.seq;
        let is_lossy = has_gap && (caught_up || !is_new) || batch.events.len() > room;
        if is_lossy {
            // The ends of some may be among the lost.
            replica.open.clear();
        }
        replica.heard = time;
        replica.has_our_key = batch.audit_key == own.audit_key;
        replica.differs = (batch.config != own.config).then(|| replica.differs.unwrap_or(time));
        let leaves = batch.events.last() == Some(&PeerEvent::Leaving);
        for event in batch.events {
            replica.apply(fleet, event);
        }
        if leaves {
            self.known.remove(&batch.replica);
        }
        match (is_lossy, is_new) {
            (true, _) => MissedRequests::Open,
            // Its first inspections may have taken any time.
            (_, true) => MissedRequests::Ended,
            _ => MissedRequests::Nothing,
        }
    }

    pub fn expire(&mut self, time: Duration) -> MissedRequests {
        let before = self.known.len();
        self.known.retain(|_, replica| time.abs_diff(replica.heard) < FORGET_AFTER);
        // It may only have lost its link.
        if self.known.len() < before { MissedRequests::Open } else { MissedRequests::Nothing }
    }

    /// Returns the message of the finding `replica_differs`.
    pub fn difference(&self) -> Option<String> {
        let first = |holds: fn(&Peer) -> bool| {
            self.known.iter().filter(|(_, replica)| holds(replica)).map(|(&id, _)| Ulid::from(id)).min()
        };
        let key = first(|replica| !replica.has_our_key).map(|id| {
            format!("replica {id} has another audit key, so its digests do not match ours: give all one audit.secret")
        });
        let config = first(|replica| replica.differs.is_some_and(|since| since + ROLLOUT < replica.heard)).map(|id| {
            format!("replica {id} has had another configuration for over {ROLLOUT:?}, so rules and arms may differ: reload it, or this one")
        });
        crate::core::drift::join(key.into_iter().chain(config))
    }
}

impl Peer {
    fn apply(&mut self, fleet: &FleetSnapshot, event: PeerEvent) {
        match event {
            PeerEvent::Sent { request, backend: id, rank, max_engine_requests, sent } => {
                let max_engine_requests = max_engine_requests.min(MAX_ENGINE_REQUESTS);
                let on_backend = fleet.backend(id).map(|backend| {
                    backend.history().ledger.sent(max_engine_requests);
                    (backend.clone(), fleet.scheduler_of(backend).adopt(sent.arrival_at(id), rank))
                });
                self.open
                    .insert(request, OpenRequest { id, on_backend, max_engine_requests, ending: SERVED });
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
            PeerEvent::Leaving => {}
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        if let Some((backend, ticket)) = &mut self.on_backend {
            ticket.finish(self.ending);
            backend.history().ledger.ended(self.max_engine_requests);
        }
    }
}
