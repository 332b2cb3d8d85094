//! What an operator can choose. The weights are not among it.

use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub policy: Policy,
    pub order: Order,
    /// The queue's bounds.
    pub max_requests: usize,
    pub max_bytes: u64,
    pub max_wait: Duration,
}

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Policy {
    Prefix,
    RoundRobin,
    LeastRequests,
    SessionHash,
}

/// Which waiting request goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Order {
    Hrrn,
    Fcfs,
    /// Nothing waits at the gateway.
    Off,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            policy: Policy::Prefix,
            order: Order::Hrrn,
            max_requests: 16_384,
            max_bytes: 512 << 20,
            // By then the OpenAI and Anthropic clients have given up.
            max_wait: Duration::from_secs(600),
        }
    }
}
