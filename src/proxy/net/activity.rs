//! What a client's connection is doing, and so when it is overdue.
//!
//! Requests and the socket only leave notes here. The connection's one timer reads them when it
//! fires, so that neither a request nor an event has a timer to set.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

use super::server::{ConnectionSettings, Port};

pub struct Activity {
    pub port: Arc<Port>,
    pub terms: ConnectionSettings,
    surplus: bool,
    notes: Mutex<Notes>,
}

struct Notes {
    open: u32,
    /// Holds while no request is open.
    awaiting: Awaiting,
    since: Instant,
    /// Since when the client has taken none of our bytes.
    blocked: Option<Instant>,
    refused: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    FirstRequest,
    NextRequest,
    RestOfHead,
}

/// A request, from its head to the last byte of its reply.
pub struct Open {
    activity: Arc<Activity>,
    pub surplus: bool,
}

/// A surplus connection is only there to be told so.
const SURPLUS_WAIT: Duration = Duration::from_secs(2);
/// For a first request once we are stopping, and for an HTTP/2 client to take our GOAWAY.
pub const GRACE: Duration = Duration::from_secs(1);
/// Once we are stopping, for an HTTP/2 client that takes nothing more and does not leave.
const LAST_CALL: Duration = Duration::from_secs(5);

impl Activity {
    pub fn new(port: Arc<Port>, mut terms: ConnectionSettings) -> Arc<Self> {
        let surplus = port.places.load(Relaxed) >= terms.limits.connections;
        port.places.fetch_add(usize::from(!surplus), Relaxed);
        if surplus {
            terms.deadlines.read = terms.deadlines.read.min(SURPLUS_WAIT);
        }
        let (awaiting, since) = (Awaiting::FirstRequest, Instant::now());
        let notes = Mutex::new(Notes { open: 0, awaiting, since, blocked: None, refused: false });
        Arc::new(Self { port, terms, surplus, notes })
    }

    pub fn is_surplus(&self) -> bool {
        self.surplus
    }

    pub fn open(self: &Arc<Self>) -> Open {
        let mut notes = self.notes();
        (notes.open, notes.awaiting) = (notes.open + 1, Awaiting::NextRequest);
        // Each needs a connection to a backend.
        let full = notes.open > 1 && self.port.places.fetch_add(1, Relaxed) >= self.terms.limits.connections;
        Open { activity: self.clone(), surplus: self.surplus || full }
    }

    /// Bytes came over HTTP/1.
    pub fn heard(&self) {
        let mut notes = self.notes();
        if notes.open == 0 && notes.awaiting != Awaiting::RestOfHead {
            (notes.awaiting, notes.since) = (Awaiting::RestOfHead, Instant::now());
        }
    }

    pub fn set_blocked(&self, blocked: bool) {
        let (mut notes, now) = (self.notes(), Instant::now());
        notes.blocked = blocked.then_some(now);
        if notes.awaiting == Awaiting::NextRequest {
            notes.since = now;
        }
    }

    pub fn is_within_head(&self) -> bool {
        self.notes().awaiting == Awaiting::RestOfHead
    }

    pub fn has_had_no_request(&self) -> bool {
        self.notes().awaiting == Awaiting::FirstRequest
    }

    /// The last reply was an error, so the client may still be sending what we did not read.
    pub fn has_refused(&self) -> bool {
        self.notes().refused
    }

    /// When to ask again, or `None` if it is overdue. Only a stop can make it due sooner.
    pub fn next_look(&self) -> Option<Instant> {
        let (notes, now, deadlines) = (self.notes(), Instant::now(), &self.terms.deadlines);
        let stopping = self.port.stopping.load(Relaxed);
        let wait = match notes.awaiting {
            Awaiting::FirstRequest if stopping => GRACE,
            Awaiting::NextRequest if stopping && notes.blocked.is_none() => LAST_CALL.min(deadlines.idle),
            Awaiting::NextRequest => deadlines.idle,
            _ => deadlines.read,
        };
        let soonest = if stopping { GRACE } else { deadlines.read.min(deadlines.idle) };
        let dues =
            [(notes.open == 0).then(|| notes.since + wait), notes.blocked.map(|at| at + deadlines.idle)];
        let next = dues.into_iter().flatten().fold(now + soonest, Instant::min);
        (next > now).then_some(next)
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        crate::core::sync::lock(&self.notes)
    }
}

impl Open {
    pub fn answered(&self, status: http::StatusCode) {
        self.activity.notes().refused = status.as_u16() >= 400;
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut notes = self.activity.notes();
        (notes.open, notes.since) = (notes.open - 1, Instant::now());
        if notes.open > 0 {
            self.activity.port.places.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.port.places.fetch_sub(usize::from(!self.surplus), Relaxed);
    }
}
