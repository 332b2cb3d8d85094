//! Copies synced lines to standard output, from a thread of its own: a reader that stalls there must not
//! stall the log.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

/// Beyond this many waiting bytes, lines are left out of the copy. Their `seq` shows which.
const MAX_WAITING: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Echo {
    /// The second member is dropped once the text is out.
    sender: mpsc::Sender<(Vec<u8>, Option<mpsc::Sender<()>>)>,
    waiting: Arc<AtomicUsize>,
}

impl Echo {
    pub fn start() -> io::Result<Self> {
        let (sender, texts) = mpsc::channel();
        let echo = Self { sender, waiting: Arc::default() };
        let waiting = echo.waiting.clone();
        thread::Builder::new().name("audit-stdout".into()).spawn(move || {
            for (text, _done) in texts {
                io::stdout().write_all(&text).ok();
                waiting.fetch_sub(text.len(), Relaxed);
            }
        })?;
        Ok(echo)
    }

    pub fn send(&self, text: &[u8]) {
        if !text.is_empty() && self.waiting.load(Relaxed) < MAX_WAITING {
            self.waiting.fetch_add(text.len(), Relaxed);
            self.sender.send((text.to_vec(), None)).ok();
        }
    }

    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.sender.send((Vec::new(), Some(done))).ok();
        wait.recv_timeout(PATIENCE).ok();
    }
}
