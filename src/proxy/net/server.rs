//! The accept loop, with its limit on connections and its graceful shutdown.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::connection::{self, RequestHandler};
use super::shared_bound::{BoundKind, SharedBound};
use super::state::ConnectionState;
use crate::core::config::{Deadlines, Limits};

/// The limits, deadlines and certificate of a connection. It keeps those that applied when it was accepted.
#[derive(Clone, Default)]
pub struct ConnectionSettings {
    pub limits: Limits,
    pub deadlines: Deadlines,
    pub tls: Option<Arc<ServerConfig>>,
    /// Whether callers have keys, so that at the limit an idle connection without one gives way to a new one.
    pub has_keys: bool,
}

/// A request extension that marks a request as over the limit on connections. The handler has to refuse it, unless
/// [`Exchange::take_place`](super::Exchange::take_place) finds it a place.
#[derive(Clone, Copy)]
pub struct OverLimit;

/// A reply extension that marks its request as one without a valid key, and says what becomes of the connection.
#[derive(Clone, Copy)]
pub enum AfterKeyless {
    Keep,
    /// A connection that has also carried a valid key stays, because it may be a load balancer's.
    CloseUnlessKeyed,
    Close,
}

/// The state that the connections of one listener share.
pub(super) struct ListenerState {
    /// It counts one for each connection within the limit, and one for each further HTTP/2 stream open on any.
    pub places: Arc<SharedBound>,
    pub stopping: AtomicBool,
    /// It is notified once, after `stopping` is set.
    pub stop_signal: Notify,
    /// Every connection and request holds this state, so the channel closes when the last of them is gone.
    _drain_guard: mpsc::Sender<()>,
}

/// The size of the lobby, where connections over the limit show their key or are refused. Further ones wait in the
/// kernel's backlog.
const MAX_OVER_LIMIT: usize = 128;
/// The kernel lowers it to `somaxconn`.
const BACKLOG: u32 = 8192;
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(50);
const ACCEPT_ERROR_INTERVAL: Duration = Duration::from_secs(10);
/// The files set aside for the audit log, inspections of backends, the admin port and connections over the limit.
const RESERVED_FILES: u64 = 512;

pub async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))
}

/// Raises the limit on open files as far as it goes. Returns how many connections fit under it, each
/// with one to a backend.
pub fn room_for_connections() -> usize {
    let files = rlimit::increase_nofile_limit(u64::MAX).or_else(|_| rlimit::Resource::NOFILE.get_soft());
    let Ok(files) = files else { return usize::MAX };
    let reserved = RESERVED_FILES.min(files / 2);
    ((files - reserved) / 2).try_into().unwrap_or(usize::MAX)
}

/// Answers with `handler` until `stop`, then returns once the open requests have ended.
pub async fn serve(listener: TcpListener, handler: impl RequestHandler, stop: impl Future<Output = ()>) {
    room_for_connections();
    let places = SharedBound::new(BoundKind::Connections);
    serve_until(listener, places, ConnectionSettings::default, handler, stop, std::future::pending()).await;
}

/// Works as [`serve`], but asks `settings` anew for each connection, and drops the requests that are still open
/// once `cut_off` resolves. It polls `cut_off` only after `stop`. The connections are counted in `places`.
pub async fn serve_until(
    listener: TcpListener,
    places: Arc<SharedBound>,
    settings: impl Fn() -> ConnectionSettings,
    handler: impl RequestHandler,
    stop: impl Future<Output = ()>,
    cut_off: impl Future<Output = ()>,
) {
    let (drain_guard, mut drained) = mpsc::channel(1);
    let shared = Arc::new(ListenerState {
        places,
        stopping: false.into(),
        stop_signal: Notify::new(),
        _drain_guard: drain_guard,
    });
    let mut connections = JoinSet::new();
    let lobby = Arc::new(Semaphore::new(MAX_OVER_LIMIT));
    let accept = || async { (lobby.clone().acquire_owned().await.ok(), listener.accept().await) };
    let spawn = |socket: TcpStream, turn, connections: &mut JoinSet<()>| {
        socket.set_nodelay(true).ok();
        let state = ConnectionState::new(shared.clone(), settings(), turn);
        state.task.set(connections.spawn(connection::serve(socket, state.clone(), handler.clone())));
    };
    let mut stop = pin!(stop);
    let mut accept_errors = AcceptErrorLog::default();
    loop {
        tokio::select! {
            (turn, accepted) = accept() => match accepted {
                Ok((socket, peer)) => {
                    tracing::debug!(%peer, "accepted a connection");
                    spawn(socket, turn, &mut connections);
                }
                // The process is most likely out of file descriptors, so it waits for one instead of spinning.
                Err(error) => {
                    accept_errors.log(&listener, &error);
                    tokio::time::sleep(ACCEPT_ERROR_PAUSE).await;
                }
            },
            // How a connection ended needs no report here: each of its requests leaves its own record.
            Some(_) = connections.join_next() => {}
            () = &mut stop => break,
        }
    }
    // Closing the listener would reset the connections in its backlog.
    let accept_backlog = async {
        for _ in 0..BACKLOG {
            let accepted = listener.poll_accept(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(Ok((socket, _))) = accepted else { break };
            spawn(socket, None, &mut connections);
        }
    };
    tokio::task::unconstrained(accept_backlog).await;
    shared.stopping.store(true, Relaxed);
    shared.stop_signal.notify_waiters();
    drop((listener, shared));
    tokio::select! {
        biased;
        _ = drained.recv() => {}
        () = cut_off => {}
    }
    drop(connections);
    // HTTP/2 requests are tasks of their own, which end a moment after their connection.
    drained.recv().await;
}

/// Logs at most one failure to accept in each [`ACCEPT_ERROR_INTERVAL`], with the number since the last line.
#[derive(Default)]
struct AcceptErrorLog {
    last_logged: Option<Instant>,
    failures: u64,
}

impl AcceptErrorLog {
    fn log(&mut self, listener: &TcpListener, error: &io::Error) {
        self.failures += 1;
        if self.last_logged.is_some_and(|logged| logged.elapsed() < ACCEPT_ERROR_INTERVAL) {
            return;
        }
        let address = listener.local_addr().ok().map(tracing::field::display);
        tracing::warn!(address, failures = self.failures, "cannot accept a connection: {error}");
        *self = Self { last_logged: Some(Instant::now()), failures: 0 };
    }
}
