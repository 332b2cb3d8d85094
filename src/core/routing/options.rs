//! The scheduler's settings that an operator can choose. The weights of the cost function are not among them.

use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SchedulerOptions {
    pub policy: BalancePolicy,
    pub order: QueueOrder,
    /// The most requests that may wait. A request that would exceed it is shed.
    pub max_requests: usize,
    /// The most bytes that waiting requests may hold. A request that would exceed it is shed.
    pub max_bytes: u64,
    /// The time after which a waiting request is shed.
    pub max_wait: Duration,
    /// The longest that a session's turn waits for room in a cache.
    pub max_pause: Duration,
}

/// The rule that chooses a request's backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum BalancePolicy {
    Prefix,
    RoundRobin,
    LeastRequests,
    SessionHash,
}

/// The order in which waiting requests leave the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum QueueOrder {
    /// Highest response ratio next.
    Hrrn,
    /// First come, first served.
    Fcfs,
    /// Nothing waits at the gateway, except for paused backends.
    Off,
}

impl Default for SchedulerOptions {
    fn default() -> Self {
        Self {
            policy: BalancePolicy::Prefix,
            order: QueueOrder::Hrrn,
            max_requests: 16_384,
            max_bytes: 512 << 20,
            // By then the OpenAI and Anthropic clients have given up.
            max_wait: Duration::from_secs(600),
            max_pause: Duration::from_secs(120),
        }
    }
}
