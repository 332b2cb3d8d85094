//! Copies synced lines elsewhere, from a thread of its own: a reader that stalls there must not stall the log.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use arc_swap::ArcSwapOption;

/// Beyond this many waiting bytes, lines are left out of the copy. Their `seq` shows which.
const MAX_WAITING: usize = 16 << 20;
/// What waits is joined into pieces of about this size.
const PIECE: usize = 512 << 10;
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Echo {
    /// The second member is dropped once the text is out.
    sender: mpsc::Sender<(Vec<u8>, Option<mpsc::Sender<()>>)>,
    pub state: Arc<State>,
}

#[derive(Default)]
pub struct State {
    waiting: AtomicUsize,
    /// Lines that the copy lacks.
    pub missed: AtomicU64,
    /// Why the last lines did not arrive.
    pub trouble: ArcSwapOption<String>,
}

impl Echo {
    pub fn to_stdout() -> io::Result<Self> {
        Self::start("audit-stdout", |text, _| io::stdout().write_all(text).unwrap_or_default())
    }

    /// `write` gets whole lines.
    pub fn start(name: &str, mut write: impl FnMut(&[u8], &State) + Send + 'static) -> io::Result<Self> {
        let (sender, texts) = mpsc::channel();
        let echo = Self { sender, state: Arc::default() };
        let state = echo.state.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok((mut text, mut done)) = texts.recv() {
                while done.is_none()
                    && text.len() < PIECE
                    && let Ok(next) = texts.try_recv()
                {
                    text.extend(next.0);
                    done = next.1;
                }
                if !text.is_empty() {
                    write(&text, &state);
                }
                state.waiting.fetch_sub(text.len(), Relaxed);
            }
        })?;
        Ok(echo)
    }

    pub fn send(&self, text: &[u8]) {
        if self.state.waiting.load(Relaxed) >= MAX_WAITING {
            self.state.missed.fetch_add(memchr::memchr_iter(b'\n', text).count() as u64, Relaxed);
        } else if !text.is_empty() {
            self.state.waiting.fetch_add(text.len(), Relaxed);
            self.sender.send((text.to_vec(), None)).ok();
        }
    }

    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.sender.send((Vec::new(), Some(done))).ok();
        wait.recv_timeout(PATIENCE).ok();
    }

    pub fn is_behind(&self) -> bool {
        self.state.waiting.load(Relaxed) > 0
    }
}
