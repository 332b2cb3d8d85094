//! Copies synced lines elsewhere, from a thread of its own: a reader that stalls there must not stall the log.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;

use crate::core::sync::lock;

/// Beyond this many waiting bytes, lines are left out of the copy. Their `seq` shows which.
const MAX_BACKLOG: usize = 16 << 20;
/// Waiting lines are joined into batches of about this size.
const BATCH_SIZE: usize = 512 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A reader that takes longer over one batch counts as stalled.
const STALLED_AFTER: Duration = Duration::from_secs(5);

/// The handle of a thread that copies lines to standard output or to a collector.
#[derive(Clone)]
pub struct LogSink {
    sender: mpsc::Sender<SinkBatch>,
    pub state: Arc<SinkState>,
}

#[derive(Default)]
pub struct SinkState {
    /// The bytes that wait for the thread.
    backlog: AtomicUsize,
    /// The number of lines that the copy lacks.
    pub missed: AtomicU64,
    /// Why the last lines did not arrive.
    pub error: ArcSwapOption<String>,
    /// When the thread began on the batch that it is writing.
    writing_since: ArcSwapOption<Instant>,
    /// Whether a flush has begun that no wait has ended for yet.
    is_flush_due: Mutex<bool>,
    flush_began: Condvar,
}

struct SinkBatch {
    text: Vec<u8>,
    /// A flush waits for this to be dropped, which happens once the text is written.
    flushed: Option<mpsc::Sender<()>>,
}

impl LogSink {
    /// Starts a thread with this name, which calls `write` with whole lines.
    pub fn start(name: &str, mut write: impl FnMut(&[u8], &SinkState) + Send + 'static) -> io::Result<Self> {
        let (sender, batches) = mpsc::channel();
        let sink = Self { sender, state: Arc::default() };
        let state = sink.state.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok(mut batch) = batches.recv() {
                while batch.flushed.is_none()
                    && batch.text.len() < BATCH_SIZE
                    && let Ok(next) = batches.try_recv()
                {
                    batch.text.extend(next.text);
                    batch.flushed = next.flushed;
                }
                if !batch.text.is_empty() {
                    state.writing_since.store(Some(Arc::new(Instant::now())));
                    write(&batch.text, &state);
                    state.writing_since.store(None);
                }
                state.backlog.fetch_sub(batch.text.len(), Relaxed);
            }
        })?;
        Ok(sink)
    }

    pub fn send(&self, text: &[u8]) {
        if self.state.backlog.load(Relaxed) >= MAX_BACKLOG {
            self.state.missed.fetch_add(count_lines(text), Relaxed);
        } else if !text.is_empty() {
            self.state.backlog.fetch_add(text.len(), Relaxed);
            self.sender.send(SinkBatch { text: text.to_vec(), flushed: None }).ok();
        }
    }

    pub fn flush(&self) {
        *lock(&self.state.is_flush_due) = true;
        self.state.flush_began.notify_one();
        let (done, wait) = mpsc::channel();
        self.sender.send(SinkBatch { text: Vec::new(), flushed: Some(done) }).ok();
        wait.recv_timeout(FLUSH_TIMEOUT).ok();
    }

    /// Returns why lines do not arrive.
    pub fn error(&self) -> Option<Arc<String>> {
        let is_stalled = self.state.backlog.load(Relaxed) >= MAX_BACKLOG
            || self.state.writing_since.load().as_ref().is_some_and(|since| since.elapsed() >= STALLED_AFTER);
        self.state.error.load_full().or_else(|| is_stalled.then(|| Arc::new("it does not keep up".into())))
    }

    pub fn is_behind(&self) -> bool {
        self.state.backlog.load(Relaxed) > 0
    }
}

impl SinkState {
    /// Blocks for `limit` at most. A flush ends the wait, so that a stop gives waiting lines one more try.
    pub fn wait_for_flush(&self, limit: Duration) {
        let is_due = lock(&self.is_flush_due);
        let waited = self.flush_began.wait_timeout_while(is_due, limit, |is_due| !*is_due);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

pub fn count_lines(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}
