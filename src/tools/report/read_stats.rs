//! What could not be read, or not be kept.

use std::fmt::Display;
use std::io;

use serde::Serialize;

use super::{ReportNote, format};
use crate::core::record::clip;
use crate::core::record::view::LineError;

const MAX_DAMAGE_SHOWN: usize = 100;

#[derive(Default, Serialize)]
pub struct ReadStats {
    pub lines: u64,
    pub damaged_lines: u64,
    /// The first of the damaged lines.
    pub damaged: Vec<DamagedLine>,
    /// The last lines of files that are still being written, or that a crash tore.
    pub unfinished_lines: u64,
    /// The lines that `seq` shows to be missing, whichever experiment they were about.
    pub missing_lines: u64,
    /// The missing lines that retention explains.
    pub expired_lines: u64,
    pub gaps: u64,
    /// The lines of all types that those gaps count.
    pub lost: u64,
    /// The requests without a valid key that the log only counts. They appear in a note.
    #[serde(skip)]
    pub keyless: u64,
    /// The enrolled requests that were read again, in a copy under another name.
    pub counted_twice: u64,
    pub feedback_lines: u64,
    /// The scores that are the latest for a metric of an enrolled request, in any phase.
    pub feedback_joined: u64,
    /// The scores whose id is that of no enrolled request.
    pub feedback_unmatched: u64,
    /// The scores from another key than their request's, which had no right to score others.
    #[serde(skip_serializing_if = "is_zero")]
    pub feedback_foreign: u64,
    /// The entries that were left out because a table of names was full.
    pub over_limits: u64,
}

#[derive(Serialize)]
pub struct DamagedLine {
    pub place: String,
    pub why: String,
}

pub enum IngestError {
    /// The line is skipped, and the report shows this text for it.
    Damaged(String),
    /// The report cannot go on.
    TempFile(io::Error),
}

impl ReadStats {
    pub fn add_damaged(&mut self, location: impl Display, why: &str) {
        self.damaged_lines += 1;
        if self.damaged.len() < MAX_DAMAGE_SHOWN {
            self.damaged.push(DamagedLine { place: location.to_string(), why: clip(why) });
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = ReportNote> {
        // Lines that were removed from the open segment show both in a gap line and in `seq`.
        let missing = if self.lost > 0 {
            "Lines missing from the log, which `tokenweir audit verify` names (overlaps with the lines removed from the open segment)"
        } else {
            "Lines missing from the log, which `tokenweir audit verify` names"
        };
        [
            ("gaps", self.lost, "Lines of any kind that the gateway could not write, or that were removed from its open segment"),
            ("keyless", self.keyless, "Requests without a valid key, counted but in no experiment"),
            (
                "counted_twice",
                self.counted_twice,
                "Requests read again from a copy of the log, which overstates counts and repeated answers",
            ),
            (
                "missing_lines",
                self.missing_lines,
                missing,
            ),
            ("expired_lines", self.expired_lines, "Older lines that retention has deleted, at least"),
            (
                "feedback_unmatched",
                self.feedback_unmatched,
                "Feedback left out, as its id is not that of an enrolled request",
            ),
            (
                "feedback_foreign",
                self.feedback_foreign,
                "Feedback left out, as it came from another key than its request, and that key lacked scores_others",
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
                "Entries left out for too many phases, arms, reasons, metrics or measurements",
            ),
        ]
        .into_iter()
        .filter(|(_, count, _)| *count > 0)
        .map(|(code, count, what)| ReportNote::new(code, format!("{what}: {}.", format::count(count))))
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl From<&str> for IngestError {
    fn from(why: &str) -> Self {
        Self::Damaged(why.to_owned())
    }
}

impl From<serde_json::Error> for IngestError {
    fn from(error: serde_json::Error) -> Self {
        // The line is the file's, which the caller knows.
        Self::Damaged(error.to_string().replace(" at line 1 column ", " at column "))
    }
}

impl From<LineError> for IngestError {
    fn from(error: LineError) -> Self {
        match error {
            LineError::Json(error) => error.into(),
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<io::Error> for IngestError {
    fn from(error: io::Error) -> Self {
        Self::TempFile(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_lines_are_said_to_overlap_only_where_there_is_a_gap() {
        for (lost, overlaps) in [(13, true), (0, false)] {
            let stats = ReadStats { lost, missing_lines: 13, ..ReadStats::default() };
            let notes = serde_json::to_string(&Vec::from_iter(stats.notes())).unwrap();
            assert_eq!(notes.contains("overlaps"), overlaps, "{notes}");
        }
    }
}
