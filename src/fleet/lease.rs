//! A request's place on a backend, given back when it is dropped.

use std::sync::Arc;

use super::{Backend, Fleet, lock};
use crate::routing::{Fingerprint, Placement};

pub struct Lease {
    fleet: Arc<Fleet>,
    pub backend: Arc<Backend>,
    pub placement: Placement,
    /// The most that it can add to the engine's count of requests.
    allowance: u64,
    released: bool,
}

impl Fleet {
    /// `None` if `among` is empty.
    pub fn lease(
        self: &Arc<Self>,
        prompt: &Fingerprint,
        streams: bool,
        among: &[&Arc<Backend>],
    ) -> Option<Lease> {
        let ids: Vec<_> = among.iter().map(|backend| backend.id).collect();
        let placement = self.scheduler().place(self.epoch.elapsed(), prompt, streams, &ids)?;
        let backend = Arc::clone(among.iter().find(|backend| backend.id == placement.backend)?);
        backend.in_flight.inc();
        Some(Lease { fleet: self.clone(), backend, placement, allowance: 0, released: false })
    }
}

impl Lease {
    pub fn allow(&mut self, allowance: u64) {
        self.allowance += allowance;
        lock(&self.backend.history).ledger.sent(allowance);
    }

    pub fn first_token(&mut self) {
        self.fleet.scheduler().first_token(&mut self.placement);
    }

    /// The engine is done, though the client may still be reading.
    pub fn release(&mut self) {
        if !std::mem::replace(&mut self.released, true) {
            self.fleet.scheduler().finished(&mut self.placement);
            self.backend.in_flight.dec();
            lock(&self.backend.history).ledger.ended(self.allowance);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
        // Counting this request has brought its series back.
        if self.backend.is_retired() {
            self.fleet.forget(&self.backend, &self.fleet.lineup());
        }
    }
}
