//! A request's place on a backend, given back when it is dropped.

use std::sync::Arc;

use super::desk::Claim;
use super::share::Notice;
use super::{Backend, Fleet, lock};
use crate::core::record::Usage;
use crate::core::routing::{Arrival, Placement, RequestEnd, ShedReason};

pub struct Lease {
    fleet: Arc<Fleet>,
    claim: Claim,
    pub backend: Arc<Backend>,
    pub placement: Placement,
    /// The most that it can add to the engine's count of requests.
    allowance: u64,
    prefilled: bool,
    /// For the other replicas.
    notice: Option<Box<Notice>>,
}

impl Fleet {
    /// Waits in the queue if need be. `eligible` are the backends that `arrival` names.
    pub async fn lease(
        self: &Arc<Self>,
        arrival: Arrival,
        mut eligible: impl Iterator<Item = &Arc<Backend>>,
    ) -> Result<Lease, ShedReason> {
        let notice = self.share.as_ref().map(|share| share.notice(&arrival));
        let (claim, placement) = self.desk.admit(arrival).await?;
        let named = eligible.find(|backend| backend.id == placement.backend).cloned();
        // It may have joined while the request waited.
        let backend = named
            .or_else(|| self.lineup().backend(placement.backend).cloned())
            .ok_or(ShedReason::NoHealthyBackend)?;
        backend.in_flight.inc();
        Ok(Lease { fleet: self.clone(), claim, backend, placement, allowance: 0, prefilled: false, notice })
    }
}

impl Lease {
    pub fn allow(&mut self, allowance: u64) {
        self.allowance += allowance;
        lock(&self.backend.history).ledger.sent(allowance);
        self.notice.iter_mut().for_each(|notice| notice.sent(&self.placement, allowance));
    }

    /// Does nothing the second time.
    pub fn first_token(&mut self) {
        if !std::mem::replace(&mut self.prefilled, true) {
            self.claim.first_token();
            self.notice.iter().for_each(|notice| notice.first_token());
        }
    }

    /// The engine is done, though the client may still be reading. `usage` is that of one prompt that it served.
    pub fn release(&mut self, usage: Option<Usage>) {
        let ending = match usage.or(self.prefilled.then(Usage::default)) {
            Some(usage) => RequestEnd::Served { prompt: usage.prompt_tokens, cached: usage.cached_tokens },
            None => RequestEnd::Unserved,
        };
        if self.claim.finish(ending) {
            self.notice.take().into_iter().for_each(|notice| notice.ended(ending != RequestEnd::Unserved));
            self.backend.in_flight.dec();
            lock(&self.backend.history).ledger.ended(self.allowance);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release(None);
        // Counting this request has brought its series back.
        if self.backend.is_retired() {
            self.fleet.forget(&self.backend, &self.fleet.lineup());
        }
    }
}
