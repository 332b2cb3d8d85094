//! A request's place on a backend, which is given back when it is dropped.

use std::sync::Arc;

use super::peer_sync::{PeerRequest, PeerSync};
use super::scheduler::TicketGuard;
use super::{Backend, BackendRegistry, FleetSnapshot};
use crate::core::routing::{Arrival, Placement, RequestEnd, ShedReason};

pub struct Lease {
    pub backend: Arc<Backend>,
    pub placement: Placement,
    pub registry: Arc<BackendRegistry>,
    ticket: TicketGuard,
    /// The most that the request can add to the engine's own count of requests.
    max_engine_requests: u64,
    /// It tells the other replicas of the request.
    peer_request: Option<Box<PeerRequest>>,
}

impl Lease {
    /// Waits in the queue of the scheduler for `pool_set`, if need be. That index is one of `snapshot`'s.
    pub async fn acquire(
        registry: &Arc<BackendRegistry>,
        snapshot: &FleetSnapshot,
        pool_set: usize,
        arrival: Arrival,
    ) -> Result<Self, ShedReason> {
        let peer_request = registry.peers.as_ref().map(|peers| peers.request(&arrival));
        let on_queued = || registry.peers.iter().for_each(PeerSync::queued);
        let (ticket, placement) = snapshot.scheduler(pool_set).admit(arrival, on_queued).await?;
        let backend = match snapshot.backend(placement.backend) {
            Some(backend) => backend.clone(),
            // The backend has joined while the request waited.
            None => registry
                .settled_snapshot()
                .backend(placement.backend)
                .ok_or(ShedReason::NoHealthyBackend)?
                .clone(),
        };
        backend.lease_started();
        Ok(Self {
            backend,
            placement,
            registry: registry.clone(),
            ticket,
            max_engine_requests: 0,
            peer_request,
        })
    }

    /// The request is about to be sent, and may add this many to the engine's count of requests.
    pub fn sending(&mut self, max_engine_requests: u64) {
        self.max_engine_requests = max_engine_requests;
        self.backend.history().ledger.sent(max_engine_requests);
        if let Some(peer_request) = &mut self.peer_request {
            peer_request.sent(&self.placement, max_engine_requests);
        }
    }

    pub fn prefill_ended(&self) {
        self.ticket.prefill_ended();
        if let Some(peer_request) = &self.peer_request {
            peer_request.prefill_ended();
        }
    }

    /// While a prefill worker computes the prompt, it must not hold up this backend's next request.
    pub fn prefills_elsewhere(&self, is_elsewhere: bool) {
        self.ticket.prefills_elsewhere(is_elsewhere);
    }

    /// The request has been sent with a handover, so the other replicas must not count its prompt as work either.
    pub fn sent_prefilled(&self) {
        self.peer_request.iter().for_each(|request| request.prefill_ended());
    }

    /// The engine is done with the request, though the client may still be reading. Only the first call counts.
    pub fn release(&mut self, end: RequestEnd) {
        if !self.ticket.finish(end) {
            return;
        }
        if let Some(peer_request) = self.peer_request.take() {
            peer_request.ended(end != RequestEnd::Unserved);
        }
        self.backend.engine_finished();
        // A request that was cut short has closed its connection. A restart is noticed by a connection that drops, so
        // the health check has to open another.
        let is_whole = matches!(end, RequestEnd::Served { prompt: Some(_), .. });
        if !is_whole && self.max_engine_requests > 0 && self.backend.in_flight() == 0 {
            self.backend.request_health_check();
        }
        self.backend.history().ledger.ended(self.max_engine_requests);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release(RequestEnd::Unserved);
        if self.backend.lease_ended() {
            self.registry.forget_if_drained(&self.backend);
        }
    }
}
