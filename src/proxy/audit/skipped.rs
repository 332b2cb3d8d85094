//! Tells the terminal of what a command passes over.

use std::fmt;
use std::io::{self, Write};

use super::progress;
use super::reader::{Piece, Place, UNFINISHED};

const MAX_WARNINGS: u64 = 100;

/// Warns of each line, up to a point.
#[derive(Default)]
pub struct Skipped {
    count: u64,
    /// More than a line that is still being written.
    pub damaged: bool,
}

impl Skipped {
    /// The line, if the piece is one.
    pub fn line<'a>(&mut self, place: Place, piece: Piece<'a>) -> Option<&'a [u8]> {
        match piece {
            Piece::Line(line) => return Some(line),
            Piece::Damage(why) => self.warn(place, why),
            Piece::Unfinished => self.mention(place, UNFINISHED),
        }
        None
    }

    pub fn warn(&mut self, place: Place, why: impl fmt::Display) {
        self.damaged = true;
        self.mention(place, why);
    }

    fn mention(&mut self, place: Place, why: impl fmt::Display) {
        self.count += 1;
        if self.count <= MAX_WARNINGS {
            warn(format_args!("{place}: {why}"));
        }
    }
}

impl Drop for Skipped {
    fn drop(&mut self) {
        if self.count > MAX_WARNINGS {
            warn(format_args!("{} more lines were passed over", self.count - MAX_WARNINGS));
        }
    }
}

/// On standard error.
pub fn warn(text: fmt::Arguments) {
    progress::clear();
    writeln!(
        io::stderr().lock(),
        "warning: {}",
        text.to_string().replace(crate::core::wire::is_control_or_bidi, " ")
    )
    .ok();
}
