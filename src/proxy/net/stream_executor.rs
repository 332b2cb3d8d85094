//! Runs each HTTP/2 stream as a task, with a timeout for a client that stops reading it.
//!
//! Such a client blocks no socket, so the connection's own timeout does not see it. It only withholds that stream's
//! flow-control window.

use std::sync::Arc;

use hyper::rt::Executor;
use tokio::time::{Instant, sleep_until};

use super::state::ConnectionState;

/// An executor that drops a stream, and nothing else on its connection, once its client has taken none of the waiting
/// bytes for `deadlines.idle`.
#[derive(Clone)]
pub struct StreamExecutor(pub Arc<ConnectionState>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        // hyper calls the service with a request, and at once hands us the task for it.
        let Some(exchange) = self.0.take_newest_exchange() else {
            tokio::spawn(stream);
            return;
        };
        let idle_timeout = self.0.settings.deadlines.idle;
        let watched = exchange.clone();
        let timed_out = async move {
            let deadline = || watched.stalled_since().unwrap_or_else(Instant::now) + idle_timeout;
            while deadline() > Instant::now() {
                sleep_until(deadline()).await;
            }
        };
        let spawned = tokio::spawn(async {
            tokio::select! {
                biased;
                () = stream => {}
                () = timed_out => {}
            }
        });
        if let Some(task) = exchange.task() {
            task.set(spawned.abort_handle());
        }
    }
}
