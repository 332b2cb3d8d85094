//! The `[routing]` and `[queue]` tables.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use strum::VariantNames;

use super::error::BuildError;
use super::located::Located;
use super::quantity::{RawSize, RawTime, size, time, time_or_off};
use super::raw::Text;
use super::read::{parse_list, parse_optional, positive_count};
use super::{Limits, Unit};
use crate::core::routing::{BalancePolicy, SchedulerOptions};

/// Load balancers commonly close a connection that has been silent for 30 or 60 s.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Routing {
    pub options: SchedulerOptions,
    /// The places where a request may name its session. It is empty unless the policy is `session_hash`.
    pub session: Vec<Unit>,
    /// How often a stream that waits in the queue gets a comment, if at all.
    pub keep_alive: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawRouting {
    /// The policy that chooses a backend.
    #[cfg_attr(test, schemars(schema_with = "super::schema::variant::<BalancePolicy>", extend("default" = "prefix")))]
    policy: Option<Text>,
    /// Where session_hash finds the session: header:NAME, body:PATH or key. The first that is present counts.
    session: Option<Located<Vec<Text>>>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawQueue {
    /// The order in which waiting requests are sent.
    #[cfg_attr(test, schemars(schema_with = "super::schema::variant::<crate::core::routing::QueueOrder>", extend("default" = "hrrn")))]
    order: Option<Text>,
    /// The most requests that may wait.
    #[cfg_attr(test, schemars(range(min = 1), extend("default" = 16384)))]
    max_requests: Option<Located<i64>>,
    /// The most that their bodies may hold together. By default it is half of limits.bodies.
    max_bytes: Option<RawSize>,
    /// The longest that a request may wait.
    #[cfg_attr(test, schemars(extend("default" = "600s")))]
    max_wait: Option<RawTime>,
    /// The longest that an agent's turn waits for room in a cache, while sessions evict each other.
    #[cfg_attr(test, schemars(extend("default" = "120s")))]
    max_pause: Option<RawTime>,
    /// How often a stream that waits gets a comment, so that load balancers keep its connection open.
    #[cfg_attr(test, schemars(extend("default" = "15s")))]
    keep_alive: Option<RawTime>,
}

impl RawRouting {
    pub fn build(&self, queue: &RawQueue, limits: &Limits) -> Result<Routing, BuildError> {
        let default = SchedulerOptions::default();
        let options = SchedulerOptions {
            policy: parse_variant("policy", &self.policy)?.unwrap_or(default.policy),
            order: parse_variant("order", &queue.order)?.unwrap_or(default.order),
            max_requests: positive_count(&queue.max_requests)?
                .map_or(default.max_requests, |count| count as usize),
            // The default is half of the memory for bodies, so that requests which need not wait still get in.
            max_bytes: parse_optional(&queue.max_bytes, |text| size(text, 1 << 10, 1 << 40))?
                .unwrap_or(limits.bodies as u64 / 2),
            max_wait: parse_optional(&queue.max_wait, |text| time(text, Duration::from_millis(10)))?
                .unwrap_or(default.max_wait),
            max_pause: parse_optional(&queue.max_pause, |text| time_or_off(text, Duration::from_secs(1)))?
                .map_or(default.max_pause, Option::unwrap_or_default),
        };
        let session = match (options.policy, &self.session) {
            (BalancePolicy::SessionHash, Some(raw)) if raw.get_ref().is_empty() => {
                return Err(BuildError::at(raw, "name a place, like session = [\"header:x-session-id\"]"));
            }
            (BalancePolicy::SessionHash, Some(raw)) => parse_list(raw.get_ref(), Unit::parse)?,
            (BalancePolicy::SessionHash, None) => vec![
                Unit::Header(HeaderName::from_static("x-session-id")),
                Unit::Body("prompt_cache_key".into()),
                Unit::Body("user".into()),
                Unit::Body("metadata.user_id".into()),
            ],
            (_, Some(raw)) => {
                return Err(BuildError::at(raw, "only policy = \"session_hash\" goes by sessions"));
            }
            (_, None) => Vec::new(),
        };
        let keep_alive =
            parse_optional(&queue.keep_alive, |text| time_or_off(text, Duration::from_millis(10)))?;
        Ok(Routing { options, session, keep_alive: keep_alive.unwrap_or(Some(KEEP_ALIVE)) })
    }
}

/// Parses the name of one of an enum's variants. `what` is the key that it stands under, for the error.
fn parse_variant<T: FromStr + VariantNames>(
    what: &str,
    name: &Option<Text>,
) -> Result<Option<T>, BuildError> {
    let Some(name) = name else { return Ok(None) };
    match name.get_ref().parse() {
        Ok(variant) => Ok(Some(variant)),
        Err(_) => Err(BuildError::unknown(what, name, T::VARIANTS.iter().copied())),
    }
}
