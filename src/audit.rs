//! The audit log: one JSON object a line, written by a thread of its own.

mod key;
mod reader;
mod writer;

pub use key::digest;
pub use reader::{Place, each_line};
pub use writer::{FORMAT, Log};
