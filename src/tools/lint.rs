//! Finds metric names that would return nothing. PromQL answers those with silence, not an error.
//!
//! A [`Document`] lists where a file mentions names, each [`Source`] says how a name stands with it,
//! and the [`Judge`] makes a [`Report`] of the two. Nothing here reads a file or a socket.

mod catalogue;
mod document;
mod encoding;
mod ignores;
mod judge;
mod markdown;
mod names;
mod piece;
mod query;
mod repair;
mod report;
mod scalars;
mod scrape;
mod shape;
mod source;

pub use catalogue::Catalogue;
pub use document::{Document, Format};
pub use encoding::Encoding;
pub use judge::Judge;
pub use repair::apply;
pub use report::{Finding, Level, Report, Skipped};
pub use scrape::Scrape;
pub use source::Source;
