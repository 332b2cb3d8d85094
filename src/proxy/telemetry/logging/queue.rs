//! A bounded queue of lines in front of a writer that may block for ever.
//!
//! `tracing-appender` has such a queue, but its guard prints to standard output when the queue is full at exit.
//! That blocks where both outputs share a pipe, and elsewhere puts a foreign line among the audit records.

use std::io::{self, ErrorKind, Write};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::core::sync::lock;

/// The pause before an output in non-blocking mode is tried again.
const WOULD_BLOCK_PAUSE: Duration = Duration::from_millis(20);

/// Any thread may [`push`](Self::push) without waiting for the output, because the lock is never held during a
/// write. One thread runs [`write_forever`](Self::write_forever). A line that finds the queue full, or whose
/// write fails, is dropped and counted.
pub struct LineQueue {
    capacity: usize,
    state: Mutex<QueueState>,
    line_queued: Condvar,
    batch_written: Condvar,
}

struct QueueState {
    lines: Vec<String>,
    /// Whether the writer holds lines that it has not yet written.
    is_writing: bool,
    dropped: u64,
}

impl LineQueue {
    pub const fn new(capacity: usize) -> Self {
        Self {
            capacity,
            state: Mutex::new(QueueState { lines: Vec::new(), is_writing: false, dropped: 0 }),
            line_queued: Condvar::new(),
            batch_written: Condvar::new(),
        }
    }

    pub fn push(&self, line: String) {
        let mut state = lock(&self.state);
        if state.lines.len() < self.capacity {
            state.lines.push(line);
            self.line_queued.notify_one();
        } else {
            state.dropped += 1;
        }
    }

    pub fn dropped(&self) -> u64 {
        lock(&self.state).dropped
    }

    /// Waits until every queued line has been written, or until `timeout` has passed.
    pub fn flush(&self, timeout: Duration) {
        let is_busy = |state: &mut QueueState| state.is_writing || !state.lines.is_empty();
        drop(self.batch_written.wait_timeout_while(lock(&self.state), timeout, is_busy));
    }

    /// Writes the lines in their order. Where some were dropped, it writes what `notice` makes of their number.
    pub fn write_forever(&self, mut output: impl Write, notice: impl Fn(u64) -> String) {
        let mut reported = 0;
        loop {
            let (batch, dropped) = self.take_batch();
            let mut failed = 0;
            for line in batch {
                if write_line(&mut output, &line).is_err() {
                    failed += 1;
                }
            }
            // The queue drops lines only when it is full, so they came after all of this batch.
            let unreported = dropped + failed - reported;
            if unreported > 0 && write_line(&mut output, &notice(unreported)).is_ok() {
                reported += unreported;
            }
            let mut state = lock(&self.state);
            state.dropped += failed;
            state.is_writing = false;
            self.batch_written.notify_all();
        }
    }

    /// Waits for lines, and returns them all with the number dropped so far.
    fn take_batch(&self) -> (Vec<String>, u64) {
        let waited = self.line_queued.wait_while(lock(&self.state), |state| state.lines.is_empty());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_writing = true;
        (std::mem::take(&mut state.lines), state.dropped)
    }
}

/// Works as `write_all`, but waits where the parent process has left the output in non-blocking mode.
fn write_line(output: &mut impl Write, line: &str) -> io::Result<()> {
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match output.write(rest) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => rest = &rest[written..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(WOULD_BLOCK_PAUSE),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use super::*;

    /// An output that blocks until the test takes each write, and fails to write "unwritable".
    struct Rendezvous(SyncSender<String>);

    impl Write for Rendezvous {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if bytes == b"unwritable" {
                return Err(ErrorKind::StorageFull.into());
            }
            self.0.send(String::from_utf8(bytes.into()).unwrap()).map_err(io::Error::other)?;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn start_writer(queue: &Arc<LineQueue>) -> Receiver<String> {
        let (output, written) = sync_channel(0);
        let queue = queue.clone();
        std::thread::spawn(move || queue.write_forever(Rendezvous(output), |count| format!("lost {count}")));
        written
    }

    #[test]
    fn lines_past_the_bound_are_counted_and_reported_once_where_they_are_missing() {
        let queue = Arc::new(LineQueue::new(2));
        for line in ["a", "b", "c", "d", "e"] {
            queue.push(line.into());
        }
        let written = start_writer(&queue);
        queue.flush(Duration::from_millis(1));
        assert_eq!(written.recv().unwrap(), "a");
        queue.push("f".into());
        assert_eq!(Vec::from_iter(written.iter().take(3)), ["b", "lost 3", "f"]);

        queue.push("unwritable".into());
        assert_eq!(written.recv().unwrap(), "lost 1");
        queue.flush(Duration::from_secs(60));
        assert_eq!(queue.dropped(), 4);
    }
}
