//! Runs each HTTP/2 stream as a task, with a timeout for a client that stops reading it.
//!
//! Such a client blocks no socket, so the connection's own timeout does not see it. It only withholds that stream's
//! flow-control window, and hyper then stops polling the body.

use std::cell::Cell;
use std::time::Duration;

use hyper::rt::Executor;
use tokio::time::{Instant, sleep_until};

tokio::task_local! {
    /// The time at which the body gave its last frame, unless hyper has asked for the next since.
    static UNSENT_SINCE: Cell<Option<Instant>>;
}

/// An executor that drops a stream, and nothing else on its connection, once a frame has been unsent for
/// `idle_timeout`.
#[derive(Clone, Copy)]
pub struct StreamExecutor {
    pub idle_timeout: Duration,
}

/// Records a poll of the body. It must be called from the stream's own task.
pub fn on_body_polled(gave_frame: bool) {
    UNSENT_SINCE.try_with(|unsent_since| unsent_since.set(gave_frame.then(Instant::now))).ok();
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let idle_timeout = self.idle_timeout;
        let timed_out = async move {
            let deadline = || UNSENT_SINCE.with(Cell::get).unwrap_or_else(Instant::now) + idle_timeout;
            while deadline() > Instant::now() {
                sleep_until(deadline()).await;
            }
        };
        tokio::spawn(UNSENT_SINCE.scope(Cell::new(None), async {
            tokio::select! {
                biased;
                () = stream => {}
                () = timed_out => {}
            }
        }));
    }
}
