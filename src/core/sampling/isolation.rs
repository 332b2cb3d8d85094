//! What a plan does to keep its caller apart from others. The planner adds it to a copy of the cached plan.

use serde::Serialize;

use crate::core::wire::edit::Prefixes;

#[derive(Clone, Default)]
pub struct Isolation {
    pub cache: Option<CacheRecord>,
    pub priority: Option<PriorityRecord>,
    /// The headers that take the place of the client's. `None` removes one.
    pub headers: Vec<(String, Option<String>)>,
    /// What goes before the ids in the body.
    pub prefixes: Prefixes,
    /// Whether each attempt must put a new response id into `request_id`.
    pub names_response: bool,
}

/// How a request's prompt was kept from other keys.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CacheRecord {
    pub isolation: CacheIsolation,
    /// The key's `cache`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CacheIsolation {
    /// It had the salt of its key or group.
    Salted,
    /// The route has no salt, so the request read no cache.
    ReuseOff,
    /// The route has neither a salt nor a switch.
    Unsalted,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct PriorityRecord {
    /// The priority of the caller's key. A higher one comes first.
    pub key: i32,
    /// What the client asked for, in the engine's own order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<i32>,
    /// What the engine was sent, in its own order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<i32>,
}

impl Isolation {
    pub fn is_reuse_off(&self) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.isolation == CacheIsolation::ReuseOff)
    }
}
