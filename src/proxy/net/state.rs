//! What a client's connection is doing, and so when it has timed out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::exchange::{Exchange, TaskHandle};
use super::server::{AfterKeyless, ConnectionSettings, ListenerState};
use super::shared_bound::{BoundKind, PushOut, Stake};
use crate::core::holdings::Rank;
use crate::core::sync::lock;

/// The longest wait for the request of a connection over the limit, which is accepted only to show its key.
const OVER_LIMIT_READ_TIMEOUT: Duration = Duration::from_secs(2);
/// The wait for a first request once we are stopping, and for an HTTP/2 client to take our GOAWAY.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);
/// The wait, once we are stopping, for an HTTP/2 client that reads nothing more and does not leave.
const SHUTDOWN_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The state that a connection's task, its socket and its requests share.
///
/// The socket and the requests only record what happened and when. The connection's one timer calls
/// [`next_check`](Self::next_check) when it fires, so that neither a request nor an event has a timer to set.
///
/// Each open request has a place in `limits.connections`, because it needs a connection of its own to a backend. The
/// first takes over the connection's place, and the last hands its own back, which stays in the name of its key. A
/// connection that came over the limit has none.
pub struct ConnectionState {
    pub listener: Arc<ListenerState>,
    pub settings: ConnectionSettings,
    pub(super) task: TaskHandle,
    over_limit: bool,
    /// A connection over the limit holds this until one of its requests is given a place.
    lobby_turn: Mutex<Option<OwnedSemaphorePermit>>,
    /// Whether the connection is closing because of a request without a valid key.
    dismissed: AtomicBool,
    progress: Mutex<ConnectionProgress>,
}

struct ConnectionProgress {
    open_requests: u32,
    /// The connection's place, while no request has it.
    idle_place: Option<Stake>,
    /// The HTTP/2 request whose task is about to be spawned.
    newest_exchange: Weak<Exchange>,
    /// What the client has to send next. Its timeout runs only while no request is open.
    awaiting: Awaiting,
    awaiting_since: Instant,
    /// The time since which the client has taken none of our bytes.
    write_blocked_since: Option<Instant>,
    last_reply_was_error: bool,
    /// The open requests that have no reply yet, and so may turn out to have a valid key. Those that came long after
    /// a dismissal do not count, or a flood would keep its connection.
    unanswered: u32,
    /// Whether any reply was to a request with a valid key, or to one that needed none.
    is_keyed: bool,
    dismissed_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    FirstRequest,
    NextRequest,
    RestOfHead,
}

/// A guard that counts a request as open, from its head to the last byte of its reply.
pub struct OpenRequest {
    connection: Arc<ConnectionState>,
    pub exchange: Arc<Exchange>,
    pub over_limit: bool,
    counts_as_unanswered: bool,
}

impl ConnectionState {
    /// The connection keeps `lobby_turn` only if it is over the limit.
    pub fn new(
        listener: Arc<ListenerState>,
        mut settings: ConnectionSettings,
        lobby_turn: Option<OwnedSemaphorePermit>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let limit = settings.limits.connections;
            // Without keys, nothing tracks whether the connection is idle.
            let rank = if settings.has_keys { Rank::Idle } else { Rank::Running };
            let mut place = listener.places.stake(None, rank, Some(this.clone()));
            let over_limit = !place.grow_if(1, |places, _| {
                places.total() < limit || settings.has_keys && places.push_out_keyless(limit)
            });
            if over_limit {
                settings.deadlines.read = settings.deadlines.read.min(OVER_LIMIT_READ_TIMEOUT);
            }
            let progress = Mutex::new(ConnectionProgress {
                open_requests: 0,
                idle_place: Some(place),
                newest_exchange: Weak::new(),
                awaiting: Awaiting::FirstRequest,
                awaiting_since: Instant::now(),
                write_blocked_since: None,
                last_reply_was_error: false,
                unanswered: 0,
                is_keyed: false,
                dismissed_at: None,
            });
            let lobby_turn = Mutex::new(if over_limit { lobby_turn } else { None });
            let task = TaskHandle::default();
            Self { listener, settings, task, over_limit, lobby_turn, dismissed: false.into(), progress }
        })
    }

    /// Lets the next connection over the limit be accepted, now that this one has a place.
    pub fn leave_lobby(&self) {
        if self.over_limit {
            lock(&self.lobby_turn).take();
        }
    }

    pub fn take_newest_exchange(&self) -> Option<Arc<Exchange>> {
        std::mem::take(&mut self.progress().newest_exchange).upgrade()
    }

    pub fn is_over_limit(&self) -> bool {
        self.over_limit
    }

    pub fn is_dismissed(&self) -> bool {
        self.dismissed.load(Relaxed)
    }

    pub fn is_stopping(&self) -> bool {
        self.listener.stopping.load(Relaxed)
    }

    pub fn open_request(self: &Arc<Self>, is_http2: bool, is_head: bool) -> OpenRequest {
        let exchange = Exchange::new(self.clone(), is_http2, is_head);
        let owner: Weak<Exchange> = Arc::downgrade(&exchange);
        let mut progress = self.progress();
        progress.open_requests += 1;
        let counts_as_unanswered = progress.dismissed_at.is_none_or(|at| at.elapsed() < SHUTDOWN_GRACE);
        progress.unanswered += u32::from(counts_as_unanswered);
        progress.awaiting = Awaiting::NextRequest;
        if is_http2 {
            progress.newest_exchange = owner.clone();
        }
        let place = match progress.idle_place.take() {
            Some(place) if self.stays_with_connection(&place, is_http2) => place,
            Some(mut place) => {
                place.reassign(Rank::Running, owner);
                place
            }
            None => {
                let mut place = self.listener.places.stake(None, Rank::Running, Some(owner));
                place.grow_if(1, |places, _| {
                    !self.over_limit && places.total() < self.settings.limits.connections
                });
                place
            }
        };
        let over_limit = place.amount() == 0;
        *lock(&exchange.place) = Some(place);
        OpenRequest { connection: self.clone(), exchange, over_limit, counts_as_unanswered }
    }

    /// Without keys nothing is pushed out, so a request over HTTP/1 need not take the lock that all connections share.
    fn stays_with_connection(&self, place: &Stake, is_http2: bool) -> bool {
        !self.settings.has_keys && !is_http2 && place.holder().is_none()
    }

    /// Records that bytes came over HTTP/1. With no request open, they begin the next one's head.
    pub fn on_http1_bytes(&self) {
        let mut progress = self.progress();
        if progress.open_requests == 0 && progress.awaiting != Awaiting::RestOfHead {
            progress.awaiting = Awaiting::RestOfHead;
            progress.awaiting_since = Instant::now();
        }
    }

    pub fn set_write_blocked(&self, blocked: bool) {
        let mut progress = self.progress();
        let now = Instant::now();
        progress.write_blocked_since = blocked.then_some(now);
        // The connection is not idle while the end of its last reply is still being written.
        if progress.awaiting == Awaiting::NextRequest {
            progress.awaiting_since = now;
        }
    }

    pub fn is_write_blocked(&self) -> bool {
        self.progress().write_blocked_since.is_some()
    }

    pub fn is_reading_head(&self) -> bool {
        self.progress().awaiting == Awaiting::RestOfHead
    }

    pub fn awaits_first_request(&self) -> bool {
        self.progress().awaiting == Awaiting::FirstRequest
    }

    /// Returns whether the last reply was an error. The client may then still be sending a body that we did not read.
    pub fn last_reply_was_error(&self) -> bool {
        self.progress().last_reply_was_error
    }

    /// Returns when to call this again, or `None` if the connection has timed out.
    ///
    /// No timeout that starts later can expire before that time, unless the listener stops or the connection is
    /// dismissed meanwhile.
    pub fn next_check(&self) -> Option<Instant> {
        let progress = self.progress();
        let now = Instant::now();
        let deadlines = &self.settings.deadlines;
        let stopping = self.is_stopping();

        let shortest_timeout = if stopping { SHUTDOWN_GRACE } else { deadlines.read.min(deadlines.idle) };
        let mut next = now + shortest_timeout;
        if progress.open_requests == 0 {
            let timeout = match progress.awaiting {
                Awaiting::FirstRequest if stopping => SHUTDOWN_GRACE,
                Awaiting::NextRequest if stopping && progress.write_blocked_since.is_none() => {
                    SHUTDOWN_IDLE_TIMEOUT.min(deadlines.idle)
                }
                Awaiting::NextRequest => deadlines.idle,
                Awaiting::FirstRequest | Awaiting::RestOfHead => deadlines.read,
            };
            next = next.min(progress.awaiting_since + timeout);
        }
        if let Some(blocked_since) = progress.write_blocked_since {
            next = next.min(blocked_since + deadlines.idle);
        }
        // An HTTP/2 client may ignore our GOAWAY, and keep sending requests or leave their replies unread.
        if let Some(dismissed_at) = progress.dismissed_at
            && !progress.is_keyed
        {
            let since = if progress.unanswered == 0 { dismissed_at } else { now };
            next = next.min(since + SHUTDOWN_GRACE);
        }
        (next > now).then_some(next)
    }

    fn progress(&self) -> MutexGuard<'_, ConnectionProgress> {
        lock(&self.progress)
    }
}

impl OpenRequest {
    /// Records the reply's head, and returns whether it is the reason to close the connection.
    pub fn on_reply(&mut self, status: http::StatusCode, after_keyless: Option<AfterKeyless>) -> bool {
        let mut progress = self.connection.progress();
        progress.unanswered -= u32::from(std::mem::take(&mut self.counts_as_unanswered));
        progress.last_reply_was_error = status.as_u16() >= 400;
        progress.is_keyed |= after_keyless.is_none();
        let closes = match after_keyless {
            None | Some(AfterKeyless::Keep) => false,
            Some(AfterKeyless::CloseUnlessKeyed) => !progress.is_keyed,
            Some(AfterKeyless::Close) => true,
        };
        if closes {
            progress.dismissed_at.get_or_insert_with(Instant::now);
            self.connection.dismissed.store(true, Relaxed);
        }
        drop(progress);
        let has_lost_place = self.exchange.has_lost_place();
        // The refusal may be left unread, so its place counts again, and can be pushed out once more.
        if has_lost_place && let Some(place) = &mut *lock(&self.exchange.place) {
            let owner: Weak<Exchange> = Arc::downgrade(&self.exchange);
            place.reassign(Rank::Unread, owner);
        }
        closes || has_lost_place
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut progress = self.connection.progress();
        progress.open_requests -= 1;
        progress.unanswered -= u32::from(self.counts_as_unanswered);
        progress.awaiting_since = Instant::now();
        let place = lock(&self.exchange.place).take();
        if progress.open_requests == 0
            && let Some(mut place) = place
        {
            if !self.connection.stays_with_connection(&place, self.exchange.is_http2()) {
                let owner: Weak<ConnectionState> = Arc::downgrade(&self.connection);
                place.reassign(Rank::Idle, owner);
            }
            // A stream that came over the limit may outlast the one that had the connection's place.
            if place.amount() == 0 && !self.connection.over_limit {
                place.grow_if(1, |_, _| true);
            }
            progress.idle_place = Some(place);
        }
    }
}

impl PushOut for ConnectionState {
    fn push_out(&self, _: BoundKind) {
        self.task.abort();
    }
}
