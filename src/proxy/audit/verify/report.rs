//! What `verify` found.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::proxy::audit::{ChainLink, LineLocation};

pub const HASH_MISMATCH: &str = "the line does not match its hash";
/// Problems beyond this many are only counted.
const MAX_PROBLEMS: usize = 100;

#[derive(Default, Serialize)]
pub struct VerifyReport {
    pub intact: bool,
    pub problem_count: u64,
    /// The first problems, in the order of the log.
    pub problems: Vec<ChainProblem>,
    pub segments: u64,
    pub lines: u64,
    pub requests: u64,
    /// The number of requests that `keyless` lines count.
    #[serde(skip_serializing_if = "is_zero")]
    pub keyless: u64,
    /// The number of entries that gap lines count.
    pub lost: u64,
    pub unclean_stops: u64,
    /// A lower bound, since retention also deletes the lines that name its earlier deletions.
    pub deleted_segments: usize,
    /// The number of captured exchanges that are still there, and unchanged.
    pub content_files: u64,
    /// The number of checkpoints that the log reaches.
    pub checkpoints: u64,
    /// The last lines that neither a stop nor a successor vouches for.
    pub open_ends: Vec<FileLine>,
    pub unfinished: Vec<FileLine>,
    /// Each instance's last line.
    #[serde(skip)]
    pub ends: Vec<ChainLink>,
    /// The number of segments for which no key was given.
    #[serde(skip)]
    pub without_key: u64,
    /// The number of problems that lie in captured content, and not in the log.
    #[serde(skip)]
    pub content_faults: u64,
}

#[derive(Serialize)]
pub struct ChainProblem {
    #[serde(flatten)]
    pub file_line: FileLine,
    pub kind: ProblemKind,
    pub message: String,
    /// The `seq` of missing lines, which may yet turn up further down.
    #[serde(skip)]
    missing: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProblemKind {
    Changed,
    Removed,
    Reordered,
    Unreadable,
    UnknownKey,
}

/// A [`LineLocation`] that owns its path.
#[derive(Clone, Serialize)]
pub struct FileLine {
    pub file: String,
    pub line: u64,
}

impl VerifyReport {
    pub(super) fn add(
        &mut self,
        file_line: impl Into<FileLine>,
        kind: ProblemKind,
        message: impl Into<String>,
    ) {
        self.push(ChainProblem { file_line: file_line.into(), kind, message: message.into(), missing: 0..0 });
    }

    pub(super) fn missing(&mut self, location: LineLocation, missing: Range<u64>) {
        let message = format!("{} should come before this line", seq_range(missing.start, missing.end - 1));
        self.push(ChainProblem { file_line: location.into(), kind: ProblemKind::Removed, message, missing });
    }

    pub(super) fn out_of_order(&mut self, location: LineLocation, seq: u64, after: u64) {
        let file_line = FileLine::from(location);
        match self
            .problems
            .iter_mut()
            .find(|gap| gap.file_line.file == file_line.file && gap.missing.contains(&seq))
        {
            Some(gap) if gap.kind == ProblemKind::Reordered => {}
            Some(gap) => {
                gap.kind = ProblemKind::Reordered;
                gap.message =
                    format!("seq {seq} should come before this line, and is at line {}", file_line.line);
            }
            None => self.add(
                file_line,
                ProblemKind::Reordered,
                format!("seq {seq} does not belong after seq {after}"),
            ),
        }
    }

    /// Reports a chain that ends at `seq`, although the line at `witness` says that it went on to `expected_seq`.
    pub(super) fn cut_off(&mut self, last: &FileLine, seq: u64, expected_seq: u64, witness: &FileLine) {
        let message =
            format!("the end is cut off: by {witness}, {} should follow", seq_range(seq + 1, expected_seq));
        self.add(FileLine { file: last.file.clone(), line: last.line + 1 }, ProblemKind::Removed, message);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.problem_count += other.problem_count - other.problems.len() as u64;
        for problem in other.problems {
            self.push(problem);
        }
    }

    pub(super) fn sorted(mut self) -> Self {
        self.sort();
        Self { intact: self.problem_count == 0, ..self }
    }

    fn push(&mut self, problem: ChainProblem) {
        self.problem_count += 1;
        self.problems.push(problem);
        if self.problems.len() >= 2 * MAX_PROBLEMS {
            self.sort();
        }
    }

    fn sort(&mut self) {
        self.problems.sort_by_cached_key(|ChainProblem { file_line, .. }| {
            (Path::new(&file_line.file).file_name().map(ToOwned::to_owned), file_line.line)
        });
        self.problems.truncate(MAX_PROBLEMS);
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

fn seq_range(first: u64, last: u64) -> String {
    if first == last { format!("seq {first}") } else { format!("seq {first} to {last}") }
}

impl FileLine {
    pub(super) fn folder(&self) -> PathBuf {
        Path::new(&self.file).parent().unwrap_or(Path::new("")).to_owned()
    }
}

impl From<LineLocation<'_>> for FileLine {
    fn from(location: LineLocation) -> Self {
        Self { file: location.file.display().to_string(), line: location.line }
    }
}

impl fmt::Display for FileLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}
