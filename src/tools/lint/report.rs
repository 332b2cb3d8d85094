//! What a run found, and what it could not check. This is the shape of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};
use strum::Display;

use super::document::MentionContext;
use super::fix::TextEdit;

#[derive(Default, Serialize)]
pub struct LintReport {
    pub against: Vec<String>,
    pub checked: CheckedCounts,
    pub findings: Vec<LintFinding>,
    /// The findings that `--fix` mended, with their positions before the change.
    pub fixed: Vec<LintFinding>,
    pub unchecked: UncheckedItems,
}

#[derive(Default, Serialize)]
pub struct CheckedCounts {
    pub files: usize,
    pub queries: usize,
    pub names: usize,
}

#[derive(Default, Serialize)]
pub struct UncheckedItems {
    /// The names that no source speaks for, by family.
    pub families: BTreeMap<String, BTreeSet<String>>,
    /// Names that a variable or a wildcard completes.
    pub patterns: BTreeSet<String>,
    pub files: Vec<SkippedFile>,
    /// How many files in the folders are of no kind that `lint` reads.
    pub other_files: usize,
    /// How many mentions a comment or `--ignore` excluded.
    pub ignored: usize,
    pub caveats: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct SkippedFile {
    pub file: String,
    pub why: String,
}

#[derive(Serialize)]
pub struct LintFinding {
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub level: Severity,
    pub verdict: LintVerdict,
    pub context: MentionContext,
    pub name: String,
    pub message: String,
    pub replacement: Option<String>,
    #[serde(serialize_with = "serialize_new_text")]
    pub fix: Option<TextEdit>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// The query would return nothing.
    Error,
    Warning,
    Note,
}

/// What is wrong with a name, if anything; docs/lint.md explains each value. They are ordered best first, and
/// when sources disagree the best verdict wins.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LintVerdict {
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

impl LintVerdict {
    /// Returns whether a query for the name can return data.
    pub fn returns_data(self) -> bool {
        self <= Self::Supplied
    }
}

impl LintReport {
    pub fn count(&self, level: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }
}

fn serialize_new_text<S: Serializer>(fix: &Option<TextEdit>, serializer: S) -> Result<S::Ok, S::Error> {
    fix.as_ref().map(|edit| &edit.text).serialize(serializer)
}
