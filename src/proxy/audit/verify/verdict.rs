//! What `verify` found.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::proxy::audit::{Link, Place};

pub const CHANGED: &str = "the line does not match its hash";
/// Later ones are only counted.
const MAX_PROBLEMS: usize = 100;

#[derive(Default, Serialize)]
pub struct Verdict {
    pub intact: bool,
    pub problem_count: u64,
    /// In the order of the log.
    pub problems: Vec<Problem>,
    pub segments: u64,
    pub lines: u64,
    pub requests: u64,
    /// Entries that gap lines count.
    pub lost: u64,
    pub unclean_stops: u64,
    pub deleted_segments: usize,
    /// Captured exchanges that are still there, and as they were.
    pub content_files: u64,
    /// Checkpoints that the log reaches.
    pub checkpoints: u64,
    /// Last lines that neither a stop nor a successor vouches for.
    pub open_ends: Vec<Spot>,
    pub unfinished: Vec<Spot>,
    /// Each instance's last line.
    #[serde(skip)]
    pub ends: Vec<Link>,
    /// Segments for which no key was given.
    #[serde(skip)]
    pub without_key: u64,
    /// Problems that lie in captured content, and not in the log.
    #[serde(skip)]
    pub content_faults: u64,
}

#[derive(Serialize)]
pub struct Problem {
    #[serde(flatten)]
    pub spot: Spot,
    pub kind: Kind,
    pub message: String,
    /// Lines that may yet turn up further down.
    #[serde(skip)]
    missing: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Changed,
    Removed,
    Reordered,
    Unreadable,
    UnknownKey,
}

#[derive(Clone, Serialize)]
pub struct Spot {
    pub file: String,
    pub line: u64,
}

impl Verdict {
    pub(super) fn add(&mut self, spot: impl Into<Spot>, kind: Kind, message: impl Into<String>) {
        self.push(Problem { spot: spot.into(), kind, message: message.into(), missing: 0..0 });
    }

    pub(super) fn missing(&mut self, place: Place, missing: Range<u64>) {
        let message = format!("{} should come before this line", lines(missing.start, missing.end - 1));
        self.push(Problem { spot: place.into(), kind: Kind::Removed, message, missing });
    }

    pub(super) fn out_of_order(&mut self, place: Place, seq: u64, after: u64) {
        let spot = Spot::from(place);
        match self.problems.iter_mut().find(|hole| hole.spot.file == spot.file && hole.missing.contains(&seq))
        {
            Some(hole) if hole.kind == Kind::Reordered => {}
            Some(hole) => {
                hole.kind = Kind::Reordered;
                hole.message =
                    format!("seq {seq} should come before this line, and is at line {}", spot.line);
            }
            None => self.add(spot, Kind::Reordered, format!("seq {seq} does not belong after seq {after}")),
        }
    }

    /// `witness` says that the chain went on to `due`.
    pub(super) fn cut_off(&mut self, last: &Spot, seq: u64, due: u64, witness: &Spot) {
        let message = format!("the end is cut off: by {witness}, {} should follow", lines(seq + 1, due));
        self.add(Spot { file: last.file.clone(), line: last.line + 1 }, Kind::Removed, message);
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.problem_count += other.problem_count - other.problems.len() as u64;
        other.problems.into_iter().for_each(|problem| self.push(problem));
    }

    pub(super) fn sorted(mut self) -> Self {
        self.sort();
        Self { intact: self.problem_count == 0, ..self }
    }

    fn push(&mut self, problem: Problem) {
        self.problem_count += 1;
        self.problems.push(problem);
        if self.problems.len() >= 2 * MAX_PROBLEMS {
            self.sort();
        }
    }

    fn sort(&mut self) {
        self.problems.sort_by_cached_key(|Problem { spot, .. }| {
            (Path::new(&spot.file).file_name().map(ToOwned::to_owned), spot.line)
        });
        self.problems.truncate(MAX_PROBLEMS);
    }
}

fn lines(first: u64, last: u64) -> String {
    if first == last { format!("seq {first}") } else { format!("seq {first} to {last}") }
}

impl Spot {
    pub(super) fn folder(&self) -> PathBuf {
        Path::new(&self.file).parent().unwrap_or(Path::new("")).to_owned()
    }
}

impl From<Place<'_>> for Spot {
    fn from(place: Place) -> Self {
        Self { file: place.file.display().to_string(), line: place.line }
    }
}

impl fmt::Display for Spot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}
