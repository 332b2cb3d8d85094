//! Which backend takes a request, and when. The scheduler has no sockets and no clock: its caller
//! tells it what happened, and when.

mod fingerprint;
mod load;
mod options;
mod policy;
mod prefix_index;
mod queue;
mod scheduler;
mod shared;
mod targets;

pub use fingerprint::Fingerprint;
pub use options::{BalancePolicy, QueueOrder, SchedulerOptions};
pub use policy::RouteReason;
pub use scheduler::{Arrival, BackendCache, Placement, RequestEnd, Scheduler, SchedulerAction, ShedReason};
pub use targets::BackendId;

/// One request, from its arrival to its end. An earlier one is less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);
