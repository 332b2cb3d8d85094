//! The `keys` of `/api/state`: each key's limits, and how much of them is in use.

use serde_json::{Value, json};

use crate::core::config::Key;
use crate::core::quota::Balance;
use crate::core::record::Time;
use crate::proxy::gateway::{Gateway, KeyStatus};

pub fn all(gateway: &Gateway) -> Value {
    let config = gateway.config();
    config.keys.iter().map(|(name, key)| one(name, key, gateway.key_limiter.status(name))).collect()
}

/// Nothing is counted for a key without limits, so its `open` is not known.
fn one(name: &str, key: &Key, status: Option<KeyStatus>) -> Value {
    json!({
        "name": name,
        "priority": key.priority,
        "weight": key.weight,
        "open": status.as_ref().map(|status| status.open),
        "waiting": status.as_ref().map_or(0, |status| status.waiting),
        "concurrency": key.quota.concurrency,
        "rate": key.quota.rate.map(|rate| rate.to_string()),
        "tokens": Vec::from_iter(status.iter().flat_map(|status| &status.budgets).map(budget)),
    })
}

fn budget(balance: &Balance) -> Value {
    json!({
        "limit": balance.limit.tokens,
        "period": balance.limit.period.to_string(),
        "used": balance.used,
        "reserved": balance.reserved,
        "resets_at": Time(balance.resets_at),
    })
}
