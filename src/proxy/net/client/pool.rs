//! The pool of idle keep-alive connections.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use http::uri::{Authority, Scheme};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::task::unconstrained;

use crate::proxy::net::RestartSigns;

/// vLLM, SGLang and llama.cpp all close a connection after 5 s of silence.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_IDLE_PER_ORIGIN: usize = 1024;

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Send + Sync> ByteStream for T {}

/// A TCP connection, with or without TLS.
pub type Socket = Pin<Box<dyn ByteStream>>;
pub type Origin = (Scheme, Authority);

#[derive(Default)]
pub struct Pool(Mutex<IdleSockets>);

#[derive(Default)]
struct IdleSockets {
    /// Each list has the oldest first, with the time of each one's last use.
    sockets: HashMap<Origin, Vec<(Socket, Instant)>>,
    has_sweeper: bool,
}

impl Pool {
    /// Returns the most recently used connection that is still open, so that the others can expire. One that the peer
    /// has closed before its time is counted in `restart_signs`.
    pub fn take(&self, origin: &Origin, restart_signs: &RestartSigns) -> Option<Socket> {
        loop {
            let (mut socket, last_used) = self.idle().sockets.get_mut(origin)?.pop()?;
            if last_used.elapsed() >= IDLE_TIMEOUT {
                continue;
            }
            if is_reusable(&mut socket) {
                return Some(socket);
            }
            restart_signs.add_dropped_connection();
        }
    }

    /// Keeps a connection for another request. It closes the connection if the origin has enough idle ones.
    pub fn put(self: &Arc<Self>, origin: Origin, socket: Socket) {
        let mut idle = self.idle();
        let sockets = idle.sockets.entry(origin).or_default();
        if sockets.len() < MAX_IDLE_PER_ORIGIN {
            sockets.push((socket, Instant::now()));
        }
        if !idle.has_sweeper {
            idle.has_sweeper = true;
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }

    fn idle(&self) -> MutexGuard<'_, IdleSockets> {
        crate::core::sync::lock(&self.0)
    }
}

/// Returns whether there is nothing to read. An idle connection that is readable has been closed, or has bytes that
/// no request asked for.
fn is_reusable(socket: &mut Socket) -> bool {
    // A task that has used up its tokio budget would find every socket pending.
    pin!(unconstrained(socket.read_u8())).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

/// Closes expired connections until the pool is dropped.
async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        // Closing them takes time, which is not spent under the lock.
        let mut expired = Vec::new();
        pool.idle().sockets.retain(|_, sockets| {
            expired.extend(sockets.extract_if(.., |(_, last_used)| last_used.elapsed() >= IDLE_TIMEOUT));
            !sockets.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    fn origin(host: &'static str) -> Origin {
        (Scheme::HTTP, Authority::from_static(host))
    }

    /// Returns the engine's end.
    fn put(pool: &Arc<Pool>, host: &'static str) -> DuplexStream {
        let (ours, theirs) = duplex(1);
        pool.put(origin(host), Box::pin(ours));
        theirs
    }

    #[tokio::test]
    async fn it_keeps_so_many_for_each_origin_and_gives_none_to_another() {
        let pool = Arc::default();
        let _engines: Vec<_> = (0..=MAX_IDLE_PER_ORIGIN).map(|_| put(&pool, "a:1")).collect();
        let take = |origin| pool.take(&origin, &RestartSigns::default());
        assert!(take(origin("a:2")).is_none() && take((Scheme::HTTPS, origin("a:1").1)).is_none());
        assert_eq!(std::iter::from_fn(|| take(origin("a:1"))).count(), MAX_IDLE_PER_ORIGIN);
    }

    #[tokio::test]
    async fn one_that_the_engine_has_closed_is_a_sign_of_a_restart() {
        let pool = Arc::default();
        let signs = RestartSigns::default();
        drop(put(&pool, "a"));
        assert!(pool.take(&origin("a"), &signs).is_none());
        assert_eq!(signs.count(), 1);
    }

    #[tokio::test]
    async fn one_that_an_engine_may_be_about_to_close_is_not_used_and_is_closed_unasked() {
        let pool = Arc::default();
        let [_asked_for, mut forgotten] = ["a", "b"].map(|host| put(&pool, host));
        for (_, last_used) in pool.idle().sockets.values_mut().flatten() {
            *last_used -= IDLE_TIMEOUT;
        }
        let signs = RestartSigns::default();
        assert!(pool.take(&origin("a"), &signs).is_none());
        assert_eq!(signs.count(), 0);
        let closed = forgotten.read_u8();
        assert!(tokio::time::timeout(IDLE_TIMEOUT * 10, closed).await.unwrap().is_err());
    }
}
