//! The `[routing]` and `[queue]` tables.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use strum::VariantNames;
use toml::Spanned;

use super::error::Fault;
use super::file::Text;
use super::limits::count;
use super::quantity::{Amount, size, time};
use super::read::{list, optional};
use super::unit::unit;
use super::{Limits, Unit};
use crate::core::routing::{BalancePolicy, SchedulerOptions};

#[derive(Debug)]
pub struct Routing {
    pub options: SchedulerOptions,
    /// Where a request names its session; empty unless the policy goes by sessions.
    pub session: Vec<Unit>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WrittenRouting {
    /// `prefix`, `round_robin`, `least_requests` or `session_hash`.
    policy: Option<Text>,
    /// For `session_hash`: where a request names its session. The first that it has counts.
    session: Option<Spanned<Vec<Text>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WrittenQueue {
    /// `hrrn`, `fcfs` or `off`.
    order: Option<Text>,
    /// The most requests that may wait.
    max_requests: Option<Spanned<i64>>,
    /// The most that their bodies may hold together.
    max_bytes: Option<Amount>,
    /// The longest that one may wait.
    max_wait: Option<Amount>,
}

impl WrittenRouting {
    pub fn build(&self, queue: &WrittenQueue, limits: &Limits) -> Result<Routing, Fault> {
        let usual = SchedulerOptions::default();
        let options = SchedulerOptions {
            policy: choice("policy", &self.policy)?.unwrap_or(usual.policy),
            order: choice("order", &queue.order)?.unwrap_or(usual.order),
            max_requests: count(&queue.max_requests)?.map_or(usual.max_requests, |count| count as usize),
            // Half of the memory for bodies, so that requests which need not wait still get in.
            max_bytes: optional(&queue.max_bytes, |text| size(text, 1 << 10, 1 << 40))?
                .unwrap_or(limits.bodies as u64 / 2),
            max_wait: optional(&queue.max_wait, |text| time(text, Duration::from_millis(10)))?
                .unwrap_or(usual.max_wait),
        };
        let session = match (options.policy, &self.session) {
            (BalancePolicy::SessionHash, Some(given)) if given.get_ref().is_empty() => {
                return Err(Fault::at(given, "name a place, like session = [\"header:x-session-id\"]"));
            }
            (BalancePolicy::SessionHash, Some(given)) => list(given.get_ref(), unit)?,
            (BalancePolicy::SessionHash, None) => [Unit::Header(HeaderName::from_static("x-session-id"))]
                .into_iter()
                .chain(["prompt_cache_key", "user", "metadata.user_id"].map(|path| Unit::Body(path.into())))
                .collect(),
            (_, Some(given)) => {
                return Err(Fault::at(given, "only policy = \"session_hash\" goes by sessions"));
            }
            (_, None) => Vec::new(),
        };
        Ok(Routing { options, session })
    }
}

fn choice<T: FromStr + VariantNames>(what: &str, given: &Option<Text>) -> Result<Option<T>, Fault> {
    let read = |name: &Text| {
        name.get_ref().parse().map_err(|_| Fault::unknown(what, name, T::VARIANTS.iter().copied()))
    };
    given.as_ref().map(read).transpose()
}
