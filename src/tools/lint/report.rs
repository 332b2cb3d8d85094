//! What a run found, and what it could not check. This is the shape of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};
use strum::Display;

use super::document::Context;
use super::repair::Edit;

#[derive(Default, Serialize)]
pub struct Report {
    pub against: Vec<String>,
    pub checked: Checked,
    pub findings: Vec<Finding>,
    /// Placed as they stood before the change.
    pub fixed: Vec<Finding>,
    pub unchecked: Unchecked,
}

#[derive(Default, Serialize)]
pub struct Checked {
    pub files: usize,
    pub queries: usize,
    pub names: usize,
}

#[derive(Default, Serialize)]
pub struct Unchecked {
    /// The names that no source speaks for, by family.
    pub families: BTreeMap<String, BTreeSet<String>>,
    /// Names that a variable or a wildcard completes.
    pub patterns: BTreeSet<String>,
    pub files: Vec<Skipped>,
    /// Files in the trees that are of no kind that is read.
    pub other_files: usize,
    pub ignored: usize,
    pub caveats: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Skipped {
    pub file: String,
    pub why: String,
}

#[derive(Serialize)]
pub struct Finding {
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub level: Level,
    pub verdict: Verdict,
    pub context: Context,
    pub name: String,
    pub message: String,
    pub replacement: Option<String>,
    #[serde(serialize_with = "new_text")]
    pub fix: Option<Edit>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Level {
    /// It would return nothing.
    Error,
    Warning,
    Note,
}

/// Best first: of several sources, the one with the best verdict is heard.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Present,
    Deprecated,
    Conditional,
    Supplied,
    Separator,
    Suffix,
    Removed,
    Absent,
    Unknown,
    // These are about the query, not about whether the name exists.
    MisleadingGauge,
    RawRatio,
    Unparsed,
}

impl Verdict {
    pub fn is_alive(self) -> bool {
        self <= Self::Supplied
    }
}

impl Report {
    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }
}

fn new_text<S: Serializer>(fix: &Option<Edit>, serializer: S) -> Result<S::Ok, S::Error> {
    fix.as_ref().map(|edit| &edit.text).serialize(serializer)
}
