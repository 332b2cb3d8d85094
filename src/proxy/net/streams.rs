//! The tasks of HTTP/2 streams. A client that takes none of a reply blocks no socket: it only withholds that stream's
//! window, and hyper then stops polling the body.

use std::cell::Cell;
use std::time::Duration;

use hyper::rt::Executor;
use tokio::time::{Instant, sleep_until};

tokio::task_local! {
    /// When the body gave its last piece, if it has not been asked for the next.
    static UNTAKEN: Cell<Option<Instant>>;
}

/// Drops a stream, and nothing else on its connection, once a piece has lain untaken for `idle`.
#[derive(Clone, Copy)]
pub struct Streams {
    pub idle: Duration,
}

/// From a stream's own task, each time that its body is polled.
pub fn note(gave_a_piece: bool) {
    UNTAKEN.try_with(|untaken| untaken.set(gave_a_piece.then(Instant::now))).ok();
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let idle = self.idle;
        let overdue = async move {
            let due = || UNTAKEN.with(Cell::get).unwrap_or_else(Instant::now) + idle;
            while due() > Instant::now() {
                sleep_until(due()).await;
            }
        };
        tokio::spawn(UNTAKEN.scope(Cell::new(None), async {
            tokio::select! {
                biased;
                () = stream => {}
                () = overdue => {}
            }
        }));
    }
}
