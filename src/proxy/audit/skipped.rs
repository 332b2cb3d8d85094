//! Tells the terminal of what a command passes over.

use std::fmt;
use std::io::{self, Write};

use super::progress;
use super::reader::{LineLocation, RawLine, UNFINISHED};

const MAX_WARNINGS: u64 = 100;

/// Warns of the first lines that are skipped, and says at its drop how many more there were.
#[derive(Default)]
pub struct SkippedLines {
    count: u64,
    /// Whether any was damaged. A line that is still being written is not.
    pub damaged: bool,
}

impl SkippedLines {
    /// Returns the bytes of a complete line, and warns of any other.
    pub fn complete<'a>(&mut self, location: LineLocation, raw_line: RawLine<'a>) -> Option<&'a [u8]> {
        match raw_line {
            RawLine::Complete(line) => return Some(line),
            RawLine::Damaged(why) => self.warn(location, why),
            RawLine::Unfinished => self.print(location, UNFINISHED),
        }
        None
    }

    pub fn warn(&mut self, location: LineLocation, why: impl fmt::Display) {
        self.damaged = true;
        self.print(location, why);
    }

    fn print(&mut self, location: LineLocation, why: impl fmt::Display) {
        self.count += 1;
        if self.count <= MAX_WARNINGS {
            warn(format_args!("{location}: {why}"));
        }
    }
}

impl Drop for SkippedLines {
    fn drop(&mut self) {
        if self.count > MAX_WARNINGS {
            warn(format_args!("{} more lines were passed over", self.count - MAX_WARNINGS));
        }
    }
}

/// Prints a warning on standard error.
pub fn warn(text: fmt::Arguments) {
    progress::clear();
    writeln!(
        io::stderr().lock(),
        "warning: {}",
        text.to_string().replace(crate::core::wire::is_control_or_bidi, " ")
    )
    .ok();
}
