//! What an operator can choose. The weights are not among it.

use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SchedulerOptions {
    pub policy: BalancePolicy,
    pub order: QueueOrder,
    /// The queue's bounds.
    pub max_requests: usize,
    pub max_bytes: u64,
    pub max_wait: Duration,
}

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum BalancePolicy {
    Prefix,
    RoundRobin,
    LeastRequests,
    SessionHash,
}

/// Which waiting request goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum QueueOrder {
    Hrrn,
    Fcfs,
    /// Nothing waits at the gateway.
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
        }
    }
}
