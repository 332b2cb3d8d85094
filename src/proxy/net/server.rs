//! The accept loop, and the end of it.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::activity::Activity;
use super::connection::{self, Handler};
use crate::core::config::{Deadlines, Limits};

/// What a connection is held to. It keeps the terms under which it was accepted.
#[derive(Clone, Default)]
pub struct ConnectionSettings {
    pub limits: Limits,
    pub deadlines: Deadlines,
    pub tls: Option<Arc<ServerConfig>>,
}

/// An extension of each request that came past the limit on connections. The handler words the refusal.
#[derive(Clone, Copy)]
pub struct OverLimit;

/// What the connections of one port share.
pub(super) struct Port {
    /// One for each connection, and one for each further request at once on it.
    pub places: AtomicUsize,
    pub stopping: AtomicBool,
    pub stopped: Notify,
    /// Its receiver learns when the last request is gone.
    _alive: mpsc::Sender<()>,
}

/// Connections past the limit that are being told so. Further ones wait in the kernel's backlog.
const MAX_SURPLUS: usize = 128;
/// The kernel lowers it to `somaxconn`.
const BACKLOG: u32 = 8192;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const ACCEPT_ERROR_INTERVAL: Duration = Duration::from_secs(10);
/// For the log, looks at backends, the admin port and surplus connections.
const OTHER_FILES: u64 = 512;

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
    let room = files.map(|files| (files - OTHER_FILES.min(files / 2)) / 2);
    room.ok().and_then(|room| room.try_into().ok()).unwrap_or(usize::MAX)
}

/// Answers with `handle` until `stop`, then returns once the open requests have ended.
pub async fn serve(listener: TcpListener, handle: impl Handler, stop: impl Future<Output = ()>) {
    room_for_connections();
    serve_until(listener, ConnectionSettings::default, handle, stop, std::future::pending()).await;
}

/// As [`serve`], but once `overdue` resolves, the requests that are still open are dropped.
pub async fn serve_until(
    listener: TcpListener,
    terms: impl Fn() -> ConnectionSettings,
    handle: impl Handler,
    stop: impl Future<Output = ()>,
    overdue: impl Future<Output = ()>,
) {
    let (_alive, mut all_gone) = mpsc::channel(1);
    let port = Arc::new(Port { places: 0.into(), stopping: false.into(), stopped: Notify::new(), _alive });
    let (mut admitted, mut surplus) = (JoinSet::new(), JoinSet::new());
    let take = |socket: TcpStream, admitted: &mut JoinSet<()>, surplus: &mut JoinSet<()>| {
        socket.set_nodelay(true).ok();
        let activity = Activity::new(port.clone(), terms());
        let tasks = if activity.is_surplus() { surplus } else { admitted };
        tasks.spawn(connection::serve(socket, activity, handle.clone()));
    };
    let mut stop = pin!(stop);
    let mut accept_errors = AcceptErrorLog::default();
    loop {
        tokio::select! {
            accepted = listener.accept(), if surplus.len() < MAX_SURPLUS => match accepted {
                Ok((socket, peer)) => {
                    tracing::debug!(%peer, "accepted a connection");
                    take(socket, &mut admitted, &mut surplus);
                }
                // Out of file descriptors, most likely: wait for one instead of spinning.
                Err(error) => {
                    accept_errors.log(&listener, &error);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
            // A broken connection is the client's affair; its request leaves its own record.
            Some(_) = admitted.join_next() => {}
            Some(_) = surplus.join_next() => {}
            () = &mut stop => break,
        }
    }
    // Closing the listener would reset the connections in its backlog.
    let backlog = async {
        for _ in 0..BACKLOG {
            let accepted = listener.poll_accept(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(Ok((socket, _))) = accepted else { break };
            take(socket, &mut admitted, &mut surplus);
        }
    };
    tokio::task::unconstrained(backlog).await;
    port.stopping.store(true, Relaxed);
    port.stopped.notify_waiters();
    drop((listener, port));
    tokio::select! {
        biased;
        _ = all_gone.recv() => {}
        () = overdue => {}
    }
    drop((admitted, surplus));
    // HTTP/2 requests are tasks of their own, which end a moment after their connection.
    all_gone.recv().await;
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
