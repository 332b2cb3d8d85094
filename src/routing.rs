//! Which backend takes a request. The scheduler has no sockets and no clock: its caller tells it
//! what happened, and when.

mod fingerprint;
mod mirror;
mod scheduler;
mod shared;

pub use fingerprint::Fingerprint;
pub use scheduler::{BackendId, Placement, Reason, Scheduler};
