//! What the commands other than `serve` are made of. No request passes through this code.

pub mod lint;
pub mod mock;
pub mod probe;
pub mod report;
pub mod simulate;
pub mod usage;
