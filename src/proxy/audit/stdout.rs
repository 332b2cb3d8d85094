//! Copies the log's lines to standard output, and counts those that do not get there.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::sink::{LogSink, SinkState, count_lines};

/// The pause before writing again to a full pipe that another process has made non-blocking.
const FULL_PIPE_PAUSE: Duration = Duration::from_millis(10);

struct LineCopier<W> {
    target: W,
    /// Whether a failure left half a line, which must not run into the next.
    is_mid_line: bool,
}

pub fn start() -> io::Result<LogSink> {
    // The buffer of `io::stdout` would hide how much of a failed write has arrived.
    let target = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut copier = LineCopier { target, is_mid_line: false };
    LogSink::start("audit-stdout", move |text, state| copier.copy(text, state))
}

impl<W: Write> LineCopier<W> {
    fn copy(&mut self, mut text: &[u8], state: &SinkState) {
        let mut line_end: &[u8] = if self.is_mid_line { b"\n" } else { b"" };
        let copied = self.write(&mut line_end).and_then(|()| self.write(&mut text));
        state.error.store(copied.err().map(|error| Arc::new(error.to_string())));
        state.missed.fetch_add(count_lines(text), Relaxed);
    }

    /// Leaves in `text` what has not been written.
    fn write(&mut self, text: &mut &[u8]) -> io::Result<()> {
        while !text.is_empty() {
            match self.target.write(text) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => {
                    self.is_mid_line = text[count - 1] != b'\n';
                    *text = &text[count..];
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(FULL_PIPE_PAUSE),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_stops_half_way_counts_the_rest_and_spoils_no_later_line() {
        let state = SinkState::default();
        let (mut small, mut large) = ([0; 6], [0; 5]);
        let mut copier = LineCopier { target: &mut small[..], is_mid_line: false };
        copier.copy(b"aaa\nbbb\nccc\n", &state);
        assert_eq!((state.missed.load(Relaxed), state.error.load().is_some()), (2, true));
        copier.target = &mut large[..];
        copier.copy(b"ddd\n", &state);
        assert_eq!((state.missed.load(Relaxed), state.error.load().is_some()), (2, false));
        assert_eq!([&small[..], &large[..]].concat(), b"aaa\nbb\nddd\n");
    }
}
