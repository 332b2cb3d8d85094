//! One line on standard error that says how far long work has come, if a person is there to see it.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const FIRST_AFTER: Duration = Duration::from_secs(1);
const EVERY: Duration = Duration::from_millis(200);
/// There is one terminal, and results go to it too.
static SHOWN: AtomicBool = AtomicBool::new(false);

pub struct Progress {
    next: Option<Instant>,
    files: usize,
    lines: u64,
}

impl Progress {
    pub fn new(files: usize) -> Self {
        Self { next: io::stderr().is_terminal().then(|| Instant::now() + FIRST_AFTER), files, lines: 0 }
    }

    pub fn line_in(&mut self, file: usize) {
        self.lines += 1;
        if self.lines.is_multiple_of(4096) && self.next.is_some_and(|next| Instant::now() >= next) {
            self.next = Some(Instant::now() + EVERY);
            SHOWN.store(true, Relaxed);
            let text =
                format!("\r\x1b[Kreading file {} of {}, {} lines so far", file + 1, self.files, self.lines);
            io::stderr().write_all(text.as_bytes()).ok();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        clear();
    }
}

/// Call it before other output.
pub fn clear() {
    if SHOWN.swap(false, Relaxed) {
        io::stderr().write_all(b"\r\x1b[K").ok();
    }
}
