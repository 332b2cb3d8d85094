//! Runs the console's blocking work, such as reading the audit log, off the async workers.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::StatusCode;
use tokio::sync::Mutex;

use super::AdminError;

/// The longest wait for the job ahead. The admin port's limit on connections bounds how many jobs wait.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// A queue that runs the blocking jobs of one kind, one at a time.
#[derive(Default)]
pub struct JobQueue(Arc<Mutex<()>>);

/// Tells a job when to end early: once its caller has left, or it has run for too long.
#[derive(Clone)]
pub struct JobBudget {
    started: Instant,
    caller: Weak<()>,
}

impl JobQueue {
    /// Runs `work` on a blocking thread once the job ahead has ended. A job that waits too long is refused with 503.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(JobBudget) -> Result<T, AdminError> + Send + 'static,
    ) -> Result<T, AdminError> {
        let busy = "the gateway is still working on another question of this kind; try again";
        let permit = tokio::time::timeout(MAX_WAIT, self.0.clone().lock_owned())
            .await
            .map_err(|_| AdminError::new(StatusCode::SERVICE_UNAVAILABLE, busy))?;
        let caller = Arc::new(());
        let budget = JobBudget { started: Instant::now(), caller: Arc::downgrade(&caller) };
        let job = move || {
            // The job holds the permit, because it outlives a caller who hangs up.
            let _permit = permit;
            work(budget)
        };
        tokio::task::spawn_blocking(job).await.map_err(AdminError::internal)?
    }
}

impl JobBudget {
    /// Returns whether the caller still waits, and the job has run for less than `limit`.
    pub fn is_within(&self, limit: Duration) -> bool {
        self.caller.strong_count() > 0 && self.started.elapsed() < limit
    }

    /// Returns a budget for the same caller whose time counts from now.
    pub fn restarted(&self) -> Self {
        Self { started: Instant::now(), ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    #[tokio::test]
    async fn work_ends_when_its_caller_leaves_and_only_then_does_the_next_begin() {
        let queue = JobQueue::default();
        let ended = Arc::new(AtomicBool::new(false));
        let ending = ended.clone();
        let (begin, begun) = tokio::sync::oneshot::channel();
        let first = queue.run(move |budget| {
            begin.send(()).unwrap();
            while budget.is_within(2 * MAX_WAIT) {
                std::thread::yield_now();
            }
            ending.store(true, SeqCst);
            Ok(())
        });
        tokio::select! {
            _ = first => panic!("it ended while it was wanted"),
            _ = begun => {}
        }
        assert_eq!(queue.run(move |_| Ok(ended.load(SeqCst))).await, Ok(true));
    }
}
