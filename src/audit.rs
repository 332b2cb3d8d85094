//! The audit log: one JSON object a line, written by a thread of its own.

mod key;
mod writer;

pub use key::digest;
pub use writer::{FORMAT, Log};
