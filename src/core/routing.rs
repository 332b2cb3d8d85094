//! Decides which backend takes a request, and when.
//!
//! A prompt is hashed into a [`Fingerprint`], and the [`Scheduler`] queues and places it. Nothing
//! here has a socket or a clock, so the gateway and the simulator run the same code.

mod accounts;
mod density;
mod displacement;
mod event_rate;
mod fingerprint;
mod gate;
mod headroom;
mod load;
mod options;
mod policy;
mod prefix_index;
mod queue;
mod room;
mod scheduler;
mod sessions;
mod shared_prefixes;
mod shortlist;
mod speed;
mod targets;
mod tenant;

pub use displacement::QueuedByKey;
pub use fingerprint::{BYTES_PER_TOKEN, Fingerprint};
pub use headroom::Capacity;
pub use options::{BalancePolicy, QueueOrder, SchedulerOptions};
pub use policy::RouteReason;
pub use queue::{Holding, Precedence};
pub use scheduler::{
    Arrival, BackendCache, BackendLoad, Placement, RequestEnd, Scheduler, SchedulerAction, ShedReason,
    TargetState,
};
pub use targets::BackendId;
pub use tenant::{KeyId, Tenant};

/// Identifies one request in one scheduler, from its arrival to its end. Tickets sort by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// Identifies one of the gateways that share their state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaId(pub u128);
