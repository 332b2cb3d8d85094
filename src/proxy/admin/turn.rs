//! Work that reads the log: off the async workers, one of its kind at a time, and only while it is wanted.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::StatusCode;
use tokio::sync::Mutex;

use super::Refusal;

/// Those that wait are bounded by the port's connections.
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Turn(Arc<Mutex<()>>);

/// Says when work should end early.
#[derive(Clone)]
pub struct Patience {
    began: Instant,
    caller: Weak<()>,
}

impl Turn {
    pub async fn take<T: Send + 'static>(
        &self,
        work: impl FnOnce(Patience) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let busy = "the gateway is still working on another question of this kind; try again";
        let turn = tokio::time::timeout(MAX_WAIT, self.0.clone().lock_owned())
            .await
            .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, busy.to_owned()))?;
        let caller = Arc::new(());
        let patience = Patience { began: Instant::now(), caller: Arc::downgrade(&caller) };
        // The turn goes with the work, which outlives a caller who hangs up.
        tokio::task::spawn_blocking(move || (work(patience), turn).0).await.map_err(failed)?
    }
}

impl Patience {
    pub fn lasts(&self, limit: Duration) -> bool {
        self.caller.strong_count() > 0 && self.began.elapsed() < limit
    }

    /// The same, counted from now.
    pub fn renewed(&self) -> Self {
        Self { began: Instant::now(), ..self.clone() }
    }
}

pub fn failed(error: impl ToString) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    #[tokio::test]
    async fn work_ends_when_its_caller_leaves_and_only_then_does_the_next_begin() {
        let (turn, ended) = (Turn::default(), Arc::new(AtomicBool::new(false)));
        let ((begin, begun), ending) = (tokio::sync::oneshot::channel(), ended.clone());
        let first = turn.take(move |patience| {
            begin.send(()).unwrap();
            while patience.lasts(2 * MAX_WAIT) {
                std::thread::yield_now();
            }
            ending.store(true, SeqCst);
            Ok(())
        });
        tokio::select! {
            _ = first => panic!("it ended while it was wanted"),
            _ = begun => {}
        }
        assert_eq!(turn.take(move |_| Ok(ended.load(SeqCst))).await, Ok(true));
    }
}
