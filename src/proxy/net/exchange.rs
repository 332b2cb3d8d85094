//! What a handler and the server share about one request: how much of the reply is still unsent, whose place among the
//! connections it takes, and whether it has to give way to another key.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::shared_bound::{BoundKind, PushOut, Stake};
use super::state::ConnectionState;
use crate::core::holdings::{Bound, Holder};
use crate::core::sync::lock;

/// A socket that is not blocked has room for this much: it is the smallest send buffer that Linux starts one with.
const TAKEN_AT_ONCE: usize = 16 << 10;

/// Each request has an `Arc` of this among its extensions. The default is for a request that came by no socket.
#[derive(Default)]
pub struct Exchange {
    connection: Option<Arc<ConnectionState>>,
    /// It is `None` over HTTP/1.
    stream: Option<Http2Stream>,
    /// Whether the request is a `HEAD`, so that no byte of the reply's body will be sent.
    is_head: bool,
    /// The bytes that the reply's body has given, and that have not been written to the socket.
    unsent: AtomicUsize,
    when_sent: AtomicWaker,
    /// The request's place in `limits.connections`. It holds nothing if the request came over the limit.
    pub(super) place: Mutex<Option<Stake>>,
    has_lost_place: AtomicBool,
    watch: Mutex<PushOutWatch>,
}

struct Http2Stream {
    task: TaskHandle,
    /// When bytes were last written, or became due after none were.
    progressed_at: Mutex<Instant>,
}

#[derive(Default)]
struct PushOutWatch {
    /// The handler, for as long as it could still answer with a refusal.
    watcher: Option<Waker>,
    pushed_out_of: Option<BoundKind>,
}

/// The means to drop a task, which may be used before the task has been spawned.
#[derive(Default)]
pub(super) struct TaskHandle {
    handle: OnceLock<AbortHandle>,
    is_aborted: Mutex<bool>,
}

/// A piece of a reply that tells its exchange how far it has been written.
pub(super) struct OutgoingData {
    pub bytes: Bytes,
    pub exchange: Arc<Exchange>,
}

impl Exchange {
    pub(super) fn new(connection: Arc<ConnectionState>, is_http2: bool, is_head: bool) -> Arc<Self> {
        let stream = || Http2Stream { task: TaskHandle::default(), progressed_at: Instant::now().into() };
        Arc::new(Self {
            connection: Some(connection),
            stream: is_http2.then(stream),
            is_head,
            ..Self::default()
        })
    }

    /// Counts the request's place as `holder`'s, which may cost a larger holder one. Returns whether it has a place.
    /// `is_shared` says whether there can be other keys.
    pub fn take_place(&self, holder: &Holder, is_shared: bool) -> bool {
        let Some(connection) = &self.connection else { return true };
        let mut place = lock(&self.place);
        let Some(place) = &mut *place else { return false };
        let has_place = place.amount() > 0;
        if holder.is_none() && !is_shared {
            return has_place;
        }
        // A key that uses its connection again holds no more than before. A keyless place may never have been judged.
        let is_own = has_place && holder.is_some() && place.holder() == holder;
        let bound = Bound::new(connection.settings.limits.connections, 1, is_shared);
        let is_granted = is_own || place.transfer(holder.clone(), 1, bound);
        if is_granted {
            connection.leave_lobby();
        } else {
            self.has_lost_place.store(true, SeqCst);
        }
        is_granted
    }

    /// Returns whether the socket will take the rest of a reply of this length as soon as it is given. Over HTTP/2 that
    /// depends on the client's window, which hyper does not show.
    pub fn takes_at_once(&self, length: usize) -> bool {
        let Some(connection) = &self.connection else { return true };
        let unsent = self.unsent.load(SeqCst) + length;
        let fits = self.stream.is_none() && unsent <= TAKEN_AT_ONCE;
        self.is_head || unsent == 0 || fits && !connection.is_write_blocked()
    }

    /// Returns whether all that the reply's body has given has been written to the socket.
    pub fn is_sent(&self) -> bool {
        self.unsent.load(SeqCst) == 0
    }

    pub fn poll_sent(&self, cx: &mut Context) -> Poll<()> {
        self.when_sent.register(cx.waker());
        if self.is_sent() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Is ready once the request has been pushed out. From the first call until [`Self::stop_watching`], the caller is
    /// trusted to end the request. At any other time the server cuts it off.
    pub fn poll_pushed_out(&self, cx: &mut Context) -> Poll<BoundKind> {
        let mut watch = lock(&self.watch);
        if !watch.watcher.as_ref().is_some_and(|watcher| watcher.will_wake(cx.waker())) {
            watch.watcher = Some(cx.waker().clone());
        }
        watch.pushed_out_of.map_or(Poll::Pending, Poll::Ready)
    }

    /// Returns the bound that the request was pushed out of while the caller watched, if it was.
    pub fn stop_watching(&self) -> Option<BoundKind> {
        let mut watch = lock(&self.watch);
        watch.watcher = None;
        watch.pushed_out_of
    }

    pub fn pushed_out_of(&self) -> Option<BoundKind> {
        lock(&self.watch).pushed_out_of
    }

    /// Returns whether the request was refused a place among the connections, or lost the one that it had.
    pub(super) fn has_lost_place(&self) -> bool {
        self.has_lost_place.load(SeqCst)
    }

    pub(super) fn is_http2(&self) -> bool {
        self.stream.is_some()
    }

    /// The reply's body has given this many more bytes.
    pub fn on_given(&self, length: usize) {
        if let Some(stream) = &self.stream
            && self.is_sent()
        {
            *lock(&stream.progressed_at) = Instant::now();
        }
        self.unsent.fetch_add(length, SeqCst);
    }

    /// Undoes [`Self::on_given`] for bytes that waited within the body, and that the server has since counted itself.
    pub fn take_back(&self, length: usize) {
        if length > 0 {
            self.unsent.fetch_sub(length, SeqCst);
        }
    }

    /// Returns since when an HTTP/2 client has taken none of the bytes that wait for it, if any do.
    pub(super) fn stalled_since(&self) -> Option<Instant> {
        let stream = self.stream.as_ref()?;
        (!self.is_sent()).then(|| *lock(&stream.progressed_at))
    }

    /// Returns the task that runs the request: its own over HTTP/2, and else its connection's.
    pub(super) fn task(&self) -> Option<&TaskHandle> {
        match &self.stream {
            Some(stream) => Some(&stream.task),
            None => self.connection.as_ref().map(|connection| &connection.task),
        }
    }
}

impl PushOut for Exchange {
    fn push_out(&self, bound: BoundKind) {
        self.has_lost_place.fetch_or(bound == BoundKind::Connections, SeqCst);
        let mut watch = lock(&self.watch);
        watch.pushed_out_of = Some(bound);
        let watcher = watch.watcher.clone();
        drop(watch);
        // hyper does not poll a request whose early head has been followed by bytes that the client does not take.
        match (watcher, self.task()) {
            (Some(watcher), _) if self.is_sent() => watcher.wake(),
            (_, Some(task)) => task.abort(),
            (_, None) => {}
        }
    }
}

impl TaskHandle {
    pub fn set(&self, handle: AbortHandle) {
        let handle = self.handle.get_or_init(|| handle);
        if *lock(&self.is_aborted) {
            handle.abort();
        }
    }

    pub fn abort(&self) {
        *lock(&self.is_aborted) = true;
        if let Some(handle) = self.handle.get() {
            handle.abort();
        }
    }
}

impl Buf for OutgoingData {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    /// hyper and h2 call this for the bytes that they have written, and never for those that they discard.
    fn advance(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        self.bytes.advance(count);
        if let Some(stream) = &self.exchange.stream {
            *lock(&stream.progressed_at) = Instant::now();
        }
        if self.exchange.unsent.fetch_sub(count, SeqCst) == count {
            self.exchange.when_sent.wake();
        }
    }
}
