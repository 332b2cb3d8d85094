//! The audit log: one JSON object a line, chained by a keyed hash, in segments that are compressed
//! once closed. `docs/audit.md` describes the format.

mod chain;
mod content;
mod echo;
mod follow;
mod keeper;
mod key;
mod log;
mod lookup;
mod mend;
mod otlp;
mod progress;
mod queue;
mod reader;
pub mod row;
#[cfg(test)]
mod schema;
mod segment;
mod sequence;
mod skipped;
mod tail;
mod verify;
mod writer;

pub use chain::{Link, foreign};
pub use content::Capture;
pub use follow::Follower;
pub use key::{digest, found_in as key_in};
pub use log::{AuditLog, Receipt};
pub use lookup::{Found, MAX_REQUESTS, look_up};
pub use progress::clear as clear_progress;
pub use reader::{Piece, Place, each_piece, newest_first, spare_copies};
pub use sequence::{Sequence, Shortfall};
pub use skipped::{Skipped, warn};
pub use tail::tail;
pub use verify::{Verdict, Verifier};

pub use crate::core::record::FORMAT;
