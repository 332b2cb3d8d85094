//! What could not be read, or not be kept.

use std::fmt::Display;
use std::io;

use serde::Serialize;

use super::{Remark, words};
use crate::core::record::clip;

const MAX_DAMAGE_SHOWN: usize = 100;

/// How the reading went.
#[derive(Default, Serialize)]
pub struct Reading {
    pub lines: u64,
    pub damaged_lines: u64,
    /// The first of them.
    pub damaged: Vec<Damage>,
    /// At the end of a file: still being written, or torn by a crash.
    pub unfinished_lines: u64,
    /// By `seq`, whichever experiment they were about.
    pub missing_lines: u64,
    /// The same, where retention explains it.
    pub expired_lines: u64,
    pub gaps: u64,
    /// The lines of all types that those gaps count.
    pub lost: u64,
    /// Enrolled requests that were read again, in a copy under another name.
    pub counted_twice: u64,
    pub feedback_lines: u64,
    /// Those that are the latest for a metric of an enrolled request, in any phase.
    pub feedback_joined: u64,
    /// Scores whose id is that of no enrolled request.
    pub feedback_unmatched: u64,
    pub over_limits: u64,
}

#[derive(Serialize)]
pub struct Damage {
    pub place: String,
    pub why: String,
}

pub enum Trouble {
    Damaged(String),
    Scratch(io::Error),
}

impl Reading {
    pub fn damage(&mut self, place: impl Display, why: &str) {
        self.damaged_lines += 1;
        if self.damaged.len() < MAX_DAMAGE_SHOWN {
            self.damaged.push(Damage { place: place.to_string(), why: clip(why) });
        }
    }

    pub fn remarks(&self) -> impl Iterator<Item = Remark> {
        [
            ("gaps", self.lost, "Records that a failing disk lost, of any type or experiment"),
            (
                "counted_twice",
                self.counted_twice,
                "Requests read again from a copy of the log, which overstates counts and repeated answers",
            ),
            (
                "missing_lines",
                self.missing_lines,
                "Lines missing from the log, which `tokenweir audit verify` names",
            ),
            ("expired_lines", self.expired_lines, "Older lines that retention has deleted, at least"),
            (
                "feedback_unmatched",
                self.feedback_unmatched,
                "Feedback left out, as its id is not the x-tokenweir-id of an enrolled request",
            ),
            ("damaged_lines", self.damaged_lines, "Damaged or foreign lines, left out"),
            (
                "unfinished_lines",
                self.unfinished_lines,
                "Last lines still being written or torn by a crash, left out",
            ),
            (
                "over_limits",
                self.over_limits,
                "Entries left out for too many phases, arms, reasons or metrics",
            ),
        ]
        .into_iter()
        .filter(|(_, count, _)| *count > 0)
        .map(|(code, count, what)| Remark::new(code, format!("{what}: {}.", words::count(count))))
    }
}

impl From<&str> for Trouble {
    fn from(why: &str) -> Self {
        Self::Damaged(why.to_owned())
    }
}

impl From<serde_json::Error> for Trouble {
    fn from(error: serde_json::Error) -> Self {
        // The line is the file's, which the caller knows.
        Self::Damaged(error.to_string().replace(" at line 1 column ", " at column "))
    }
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Scratch(error)
    }
}
