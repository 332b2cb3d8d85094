//! What an engine offers to keep callers apart on one surface: a cache salt, a priority, and ids. The facts are in
//! `tenancy.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::Deserialize;
use toml::Table;

use super::layer::{LayerCondition, TESTED};
use super::{EngineFamily, Flag, Route, Surface};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenancy {
    /// Whether requests with different salts share no cache.
    pub salts: bool,
    /// The field that takes the salt, if that is not `cache_salt`.
    salt_field: Option<String>,
    /// The paths that `pass_paths` can open, and that take a salt and a priority.
    pub salted_paths: Vec<String>,
    /// The field whose `false` keeps a request from reading the cache.
    pub reuse_switch: Option<String>,
    /// A field that wins over that one.
    pub reuse_override: Option<String>,
    /// It is `None` unless the engine is known to accept a priority.
    pub priority: Option<PriorityOrder>,
    /// The header that wins over the field `priority`.
    pub priority_header: Option<String>,
    /// Whether the route reads a priority only in that header.
    pub priority_in_header: bool,
    /// Whether a request without a priority comes after all others, and not at 0.
    pub priority_defaults_to_last: bool,
    /// Whether a response gets the body's `request_id` as its id.
    pub takes_response_id: bool,
    /// Whether requests with the same `x-request-id` or `request_id` can abort each other.
    pub trusts_request_id: bool,
    /// The paths of the ids under which the engine caches media, whatever the salt. A path goes through lists.
    pub media_ids: Vec<String>,
    /// The paths of the ids of sessions, whose earlier turns the engine keeps.
    pub session_ids: Vec<String>,
    /// The route that opens a session under the body's `session_id`.
    pub opens_session: Option<String>,
    /// Whether a request may reach stored text by `conversation`, or by an item's id.
    pub may_store_items: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PriorityOrder {
    LowerFirst,
    HigherFirst,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TenancyLayer {
    when: LayerCondition,
    set: Table,
}

impl Tenancy {
    /// `route` is the surface's, if it generates.
    pub(super) fn of(
        family: EngineFamily,
        surface: Surface,
        version: [u32; 3],
        flags: &BTreeSet<Flag>,
        route: Option<&Route>,
    ) -> Self {
        static LAYERS: LazyLock<BTreeMap<String, Vec<TenancyLayer>>> =
            LazyLock::new(|| toml::from_str(include_str!("tenancy.toml")).expect(TESTED));
        let layers = LAYERS[&family.to_string()].iter();
        let layers = layers.filter(|layer| layer.when.holds(surface, version, flags));
        let merged: Table = layers.flat_map(|layer| layer.set.clone()).collect();
        let mut tenancy: Self = merged.try_into().expect(TESTED);
        tenancy.salts |= route.is_some_and(|route| route.salts);
        tenancy
    }

    pub fn salt_field(&self) -> &str {
        self.salt_field.as_deref().unwrap_or("cache_salt")
    }

    /// Returns whether one caller's prompts can be kept from another.
    pub fn isolates_cache(&self) -> bool {
        self.salts || self.reuse_switch.is_some()
    }
}

impl PriorityOrder {
    /// Returns the engine's value for a key's priority, of which a higher one comes first.
    pub fn value_for(self, priority: i32) -> i32 {
        match self {
            Self::LowerFirst => priority.saturating_neg(),
            Self::HigherFirst => priority,
        }
    }

    /// Returns the one of two values that the engine serves later.
    pub fn later(self, a: i32, b: i32) -> i32 {
        match self {
            Self::LowerFirst => a.max(b),
            Self::HigherFirst => a.min(b),
        }
    }
}
