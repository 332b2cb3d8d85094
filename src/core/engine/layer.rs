//! When a layer of an engine's tables applies.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::identity::Version;
use super::{Flag, Surface};

/// The reason why loading a table cannot fail.
pub(super) const TESTED: &str = "a test loads every table";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LayerCondition {
    on: Vec<Surface>,
    from: Option<Version>,
    before: Option<Version>,
    with: BTreeSet<Flag>,
    without: BTreeSet<Flag>,
}

impl LayerCondition {
    pub fn holds(&self, surface: Surface, version: [u32; 3], flags: &BTreeSet<Flag>) -> bool {
        self.covers(surface)
            && self.from.as_ref().is_none_or(|from| version >= from.numbers)
            && self.before.as_ref().is_none_or(|before| version < before.numbers)
            && self.with.is_subset(flags)
            && self.without.is_disjoint(flags)
    }

    /// Returns whether the layer applies to this surface on some version.
    pub fn covers(&self, surface: Surface) -> bool {
        self.on.is_empty() || self.on.contains(&surface)
    }
}
