//! The audit log: one JSON object a line, chained by a keyed hash, in segments that are compressed
//! once closed. `docs/audit.md` describes the format.

mod backend_context;
mod chain;
mod content;
mod error;
mod follow;
mod key;
mod key_file;
mod keyless;
mod log;
mod lookup;
mod open_segment;
mod otlp;
mod progress;
mod queue;
mod reader;
mod recovery;
mod retention;
#[cfg(test)]
mod schema;
mod segment;
mod sequence;
mod sink;
mod skipped;
mod stdout;
mod tail;
mod unreadable;
mod upkeep;
mod verify;
mod writer;

pub use backend_context::{BackendContext, FoundMeasurement, Neighbours};
pub use chain::ChainLink;
pub use content::{Capture, content_file};
pub use follow::LogFollower;
pub use key::{digest, key_id};
pub use key_file::load_all as read_keys;
pub use log::{AuditLog, Receipt, Shortfall};
pub use lookup::{LookupResult, MAX_REQUESTS, look_up};
pub use progress::clear as clear_progress;
pub use reader::{LineLocation, RawLine, duplicate_files, for_each_line, for_each_line_newest_first};
pub use sequence::{SequenceGaps, SequenceTracker};
pub use skipped::{SkippedLines, warn};
pub use tail::{runs, tail};
pub use unreadable::{UnreadableLine, describe_json_error, parse_request};
pub use verify::{ChainVerifier, VerifyReport};

pub use crate::core::record::FORMAT;
