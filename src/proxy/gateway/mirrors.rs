//! Sends the mirrors' copies. A copy starts when its original has ended, on a task and in memory of its own, so nothing
//! that happens to it can reach that client.

mod copy;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::request::Parts;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

pub use self::copy::OpenCopy;
use super::Gateway;
use super::body_budget::{BodyBudget, MemoryReservation, RequestMemory};
use super::record_guard::RecordGuard;
use crate::core::config::{Config, Mirror};
use crate::core::engine::{Endpoint, Outcome};
use crate::core::mirror::CopyOf;
use crate::core::record::{AttemptCause, RequestRecord};
use crate::core::request::ParsedRequest;
use crate::core::sync::lock;

/// Copies may hold this part of `limits.bodies`, on top of it.
const PART_OF_BODIES: usize = 4;
/// Of a longer reply, the answer is not compared.
const MAX_REPLY: usize = 16 << 20;

pub struct Mirrors {
    memory: Arc<BodyBudget>,
    /// The number of open copies of each mirror that has any.
    open: Mutex<HashMap<String, u32>>,
    someone_waits: Notify,
    /// Each copy's task holds a receiver, so the sender also knows when all have ended.
    is_stopping: watch::Sender<bool>,
}

/// A request that is to be copied, while it runs.
pub struct PendingCopies {
    copies: Vec<CopyOf>,
    request: KeptRequest,
    pub reply: KeptReply,
    /// It is there once the request has ended.
    pub record: Option<RequestRecord>,
}

struct KeptRequest {
    head: Parts,
    endpoint: &'static Endpoint,
    /// It is `None` if there was no memory for it.
    body: Option<Bytes>,
    _reservation: MemoryReservation,
}

/// A request that has ended, as its copies share it.
struct Original {
    request: KeptRequest,
    reply: KeptReply,
    record: RequestRecord,
}

/// The bytes of a reply, for as long as there is memory for all of them.
pub struct KeptReply {
    bytes: Option<Vec<u8>>,
    reservation: MemoryReservation,
}

/// One of a mirror's places for open copies.
struct CopyPermit<'m> {
    mirrors: &'m Mirrors,
    name: String,
}

impl Mirrors {
    pub fn new() -> Self {
        Self {
            memory: BodyBudget::new(),
            open: Mutex::default(),
            someone_waits: Notify::new(),
            is_stopping: watch::Sender::new(false),
        }
    }

    /// Returns what to keep of a request that has been planned, if any mirror copies it.
    pub fn draw(
        &self,
        config: &Config,
        request: &ParsedRequest,
        guard: &RecordGuard,
    ) -> Option<Box<PendingCopies>> {
        if config.mirrors.is_empty() || !request.endpoint.generates() {
            return None;
        }
        let summary = guard.journal.summary()?;
        let copies =
            CopyOf::draw(config, &guard.journal.id, summary.model.as_deref(), summary.key.as_deref());
        if copies.is_empty() {
            return None;
        }
        let memory = self.memory_under(config);
        let mut reservation = memory.reservation();
        let request = KeptRequest {
            head: CopyOf::head_of(&request.head),
            endpoint: request.endpoint,
            body: reservation.charge(request.bytes().len()).then(|| request.bytes().clone()),
            _reservation: reservation,
        };
        Some(Box::new(PendingCopies { copies, request, reply: KeptReply::new(&memory), record: None }))
    }

    /// Tells the open copies that a real request waits in a queue, so that those in its way give up.
    pub fn make_way(&self) {
        self.someone_waits.notify_waiters();
    }

    /// Gives up the open copies, and returns once each has its record.
    pub async fn stop(&self) {
        self.is_stopping.send_replace(true);
        self.is_stopping.closed().await;
    }

    pub(super) fn memory_under(&self, config: &Config) -> Arc<RequestMemory> {
        self.memory.open_aside(config.limits.bodies / PART_OF_BODIES)
    }

    fn admit(&self, mirror: &Mirror) -> Option<CopyPermit<'_>> {
        let mut open = lock(&self.open);
        let count = open.entry(mirror.name.clone()).or_default();
        (*count < mirror.concurrency).then(|| {
            *count += 1;
            CopyPermit { mirrors: self, name: mirror.name.clone() }
        })
    }
}

impl PendingCopies {
    /// A request that no engine had, or whose client left, has nothing to compare a copy with.
    pub fn start(self, gateway: &Arc<Gateway>) {
        let is_comparable = |record: &RequestRecord| {
            use AttemptCause::{ConnectRefused, ConnectTimeout, NotSent};
            record
                .attempts
                .iter()
                .any(|it| !matches!(it.error, Some(ConnectRefused | ConnectTimeout | NotSent)))
                && !matches!(record.outcome, Outcome::ClientClosed | Outcome::Shed | Outcome::Refused)
        };
        let (Some(record), Ok(runtime)) = (self.record.filter(is_comparable), Handle::try_current()) else {
            return;
        };
        let original = Arc::new(Original { request: self.request, reply: self.reply, record });
        for copy in self.copies {
            runtime.spawn(copy::run(
                gateway.clone(),
                original.clone(),
                copy,
                gateway.mirrors.is_stopping.subscribe(),
            ));
        }
    }
}

impl KeptReply {
    fn new(memory: &Arc<RequestMemory>) -> Self {
        Self { bytes: Some(Vec::new()), reservation: memory.reservation() }
    }

    pub fn add(&mut self, more: &[u8]) {
        let Some(bytes) = &mut self.bytes else { return };
        if bytes.len() + more.len() <= MAX_REPLY && self.reservation.charge(more.len()) {
            bytes.extend(more);
        } else {
            self.bytes = None;
            self.reservation.shrink_to(0);
        }
    }
}

impl Drop for CopyPermit<'_> {
    fn drop(&mut self) {
        let mut open = lock(&self.mirrors.open);
        if let Some(count) = open.get_mut(&self.name) {
            *count -= 1;
        }
        open.retain(|_, count| *count > 0);
    }
}
