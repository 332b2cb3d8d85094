//! What the commands other than `serve` are made of. No request passes through this code.

pub mod lint;
pub mod mock;
mod page;
pub mod plot;
pub mod probe;
pub mod replay;
pub mod report;
pub mod simulate;
pub mod statement;
pub mod usage;
