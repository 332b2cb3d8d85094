//! Finds metric names that would return nothing. PromQL answers those with silence, not an error.
//!
//! A [`ScannedDocument`] lists where a file mentions names, each [`MetricSource`] says whether it exports a
//! name, and the [`Linter`] combines the two into a [`LintReport`]. Nothing here reads a file or a socket.

mod advice;
mod catalogue;
mod document;
mod file_text;
mod fix;
mod ignores;
mod linter;
mod mapped_text;
mod markdown;
mod names;
mod query;
mod report;
mod roles;
mod scalars;
mod scrape;
mod source;

pub use catalogue::MetricCatalogue;
pub use document::{FileFormat, ScannedDocument};
pub use file_text::FileText;
pub use fix::TextEdit;
pub use linter::Linter;
pub use report::{LintFinding, LintReport, Severity, SkippedFile};
pub use scrape::ScrapedNames;
pub use source::MetricSource;
