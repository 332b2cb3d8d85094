//! The other replicas, and the requests that they have open. Times here are the stream's, so that history reads as
//! it happened.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ulid::Ulid;

use super::event::{Batch, Event};
use crate::core::routing::{BackendId, RequestEnd};
use crate::proxy::backends::desk::Claim;
use crate::proxy::backends::{Backend, Fleet, lock};

/// A replica speaks every second. After this long we forget it, and its requests.
pub const SILENCE: Duration = Duration::from_secs(5);
/// A changed ConfigMap takes a minute or two to reach every pod.
const ROLLOUT: Duration = Duration::from_secs(180);
const MAX_REPLICAS: usize = 256;
/// Of all replicas together.
const MAX_OPEN: usize = 1 << 20;
/// No engine can be sent more by one request.
const MAX_ALLOWANCE: u64 = 1 << 20;

#[derive(Default)]
pub struct Replicas {
    known: HashMap<u128, Replica>,
}

/// What we may not have heard of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Missed {
    Nothing,
    /// Requests that are over by now.
    Ended,
    /// Requests that may still run.
    Open,
}

struct Replica {
    seq: u64,
    heard: Duration,
    has_our_key: bool,
    /// Since when its configuration is another than ours.
    differs: Option<Duration>,
    open: HashMap<u64, Open>,
}

/// Its load is given back when it is dropped.
struct Open {
    claim: Claim,
    id: BackendId,
    /// `None` if we had not discovered it yet.
    backend: Option<Arc<Backend>>,
    allowance: u64,
    ending: RequestEnd,
}

/// Where we do not know, the prefix is more likely there than not.
const SERVED: RequestEnd = RequestEnd::Served { prompt: None, cached: None };

impl Replicas {
    pub fn len(&self) -> usize {
        self.known.len()
    }

    /// `own` is a batch as we would write it now. Until we are `caught_up`, the history may begin anywhere.
    pub fn hear(
        &mut self,
        fleet: &Fleet,
        time: Duration,
        batch: Batch,
        own: &Batch,
        caught_up: bool,
    ) -> Missed {
        let room = MAX_OPEN.saturating_sub(self.known.values().map(|replica| replica.open.len()).sum());
        let is_new = !self.known.contains_key(&batch.replica);
        if is_new && self.known.len() == MAX_REPLICAS {
            return Missed::Open;
        }
        let new = || Replica { seq: 0, heard: time, has_our_key: true, differs: None, open: HashMap::new() };
        let replica = self.known.entry(batch.replica).or_insert_with(new);
        let has_gap = std::mem::replace(&mut replica.seq, batch.seq).wrapping_add(1) != batch.seq;
        let is_lossy = has_gap && (caught_up || !is_new) || batch.events.len() > room;
        if is_lossy {
            // The ends of some may be among the lost.
            replica.open.clear();
        }
        (replica.heard, replica.has_our_key) = (time, batch.audit_key == own.audit_key);
        replica.differs = (batch.config != own.config).then(|| replica.differs.unwrap_or(time));
        let leaves = batch.events.last() == Some(&Event::Leaving);
        batch.events.into_iter().for_each(|event| replica.take(fleet, event));
        if leaves {
            self.known.remove(&batch.replica);
        }
        match (is_lossy, is_new) {
            (true, _) => Missed::Open,
            // Its first looks may have taken any time.
            (_, true) => Missed::Ended,
            _ => Missed::Nothing,
        }
    }

    pub fn expire(&mut self, time: Duration) -> Missed {
        let before = self.known.len();
        self.known.retain(|_, replica| time.abs_diff(replica.heard) < SILENCE);
        // It may only have lost its link.
        if self.known.len() < before { Missed::Open } else { Missed::Nothing }
    }

    /// The message of the finding `replica_differs`.
    pub fn difference(&self) -> Option<String> {
        let first = |holds: fn(&Replica) -> bool| {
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

impl Replica {
    fn take(&mut self, fleet: &Fleet, event: Event) {
        let backend = |id| fleet.lineup().backend(id).cloned();
        match event {
            Event::Sent { request, backend: id, rank, allowance, dispatch } => {
                let (backend, allowance) = (backend(id), allowance.min(MAX_ALLOWANCE));
                backend.iter().for_each(|backend| lock(&backend.history).ledger.sent(allowance));
                let claim = fleet.desk.adopt(dispatch.to(id), rank);
                self.open.insert(request, Open { claim, id, backend, allowance, ending: SERVED });
            }
            Event::FirstToken { request } => {
                self.open.get(&request).into_iter().for_each(|open| open.claim.first_token())
            }
            Event::Ended { request, served } => {
                let Some(mut open) = self.open.remove(&request) else { return };
                open.ending = if served { SERVED } else { RequestEnd::Unserved };
                if open.backend.is_none() {
                    allow(backend(open.id), open.allowance);
                }
            }
            Event::Probed { backend: id, requests } => allow(backend(id), requests.min(MAX_ALLOWANCE)),
            Event::Leaving => {}
        }
    }
}

/// For requests that are over.
fn allow(backend: Option<Arc<Backend>>, requests: u64) {
    let Some(backend) = backend else { return };
    let ledger = &mut lock(&backend.history).ledger;
    ledger.sent(requests);
    ledger.ended(requests);
}

impl Drop for Open {
    fn drop(&mut self) {
        self.claim.finish(self.ending);
        self.backend.iter().for_each(|backend| lock(&backend.history).ledger.ended(self.allowance));
    }
}
