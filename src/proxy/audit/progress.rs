//! One line on standard error that says how far long work has come, if a person is there to see it.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const FIRST_DRAW_AFTER: Duration = Duration::from_secs(1);
const REDRAW_EVERY: Duration = Duration::from_millis(200);
/// Whether the line is on the terminal now. It is global, because all other output must clear the line first.
static SHOWN: AtomicBool = AtomicBool::new(false);

pub struct ProgressLine {
    /// When to draw the line next, or `None` without a terminal.
    next_draw: Option<Instant>,
    files: usize,
    lines: u64,
}

impl ProgressLine {
    pub fn new(files: usize) -> Self {
        Self {
            next_draw: io::stderr().is_terminal().then(|| Instant::now() + FIRST_DRAW_AFTER),
            files,
            lines: 0,
        }
    }

    /// Counts a line of the file with this index.
    pub fn count_line(&mut self, file: usize) {
        self.lines += 1;
        if self.lines.is_multiple_of(4096) && self.next_draw.is_some_and(|next| Instant::now() >= next) {
            self.next_draw = Some(Instant::now() + REDRAW_EVERY);
            SHOWN.store(true, Relaxed);
            let text =
                format!("\r\x1b[Kreading file {} of {}, {} lines so far", file + 1, self.files, self.lines);
            io::stderr().write_all(text.as_bytes()).ok();
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        clear();
    }
}

/// Takes the line off the terminal. It must be called before other output.
pub fn clear() {
    if SHOWN.swap(false, Relaxed) {
        io::stderr().write_all(b"\r\x1b[K").ok();
    }
}
