//! Vendors' sampling profiles and thinking switches, from `presets.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::raw::RawPreset;
use super::{Profile, Switch};

/// A vendor's recommended values and thinking switch for a family of checkpoints.
#[derive(Debug)]
pub struct Preset {
    /// A text that names the checkpoints that it is for, its source, and when that was read.
    pub origin: String,
    pub switch: Option<Switch>,
    pub profile: Profile,
}

impl Preset {
    /// Returns every preset, by name.
    pub fn all() -> &'static BTreeMap<String, Self> {
        static PRESETS: LazyLock<BTreeMap<String, Preset>> = LazyLock::new(|| {
            let tested = "a test loads every preset";
            let file: BTreeMap<String, RawPreset> =
                toml::from_str(include_str!("presets.toml")).expect(tested);
            let build = |raw: RawPreset| Preset {
                profile: Profile::build(raw.verbs(), &raw.thinking, &raw.non_thinking).expect(tested),
                origin: format!("{}; from {}, read {}", raw.checkpoints, raw.source, raw.read),
                switch: raw.switch,
            };
            file.into_iter().map(|(name, raw)| (name, build(raw))).collect()
        });
        &PRESETS
    }
}
