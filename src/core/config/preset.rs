//! Vendors' sampling profiles and thinking switches, from `presets.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::{Profile, Switch, file};

#[derive(Debug)]
pub struct Preset {
    /// Which checkpoints it is for, who says so, and when we read that.
    pub origin: String,
    pub switch: Option<Switch>,
    pub profile: Profile,
}

impl Preset {
    pub fn all() -> &'static BTreeMap<String, Self> {
        static PRESETS: LazyLock<BTreeMap<String, Preset>> = LazyLock::new(|| {
            let tested = "a test loads every preset";
            let file: BTreeMap<String, file::Preset> =
                toml::from_str(include_str!("presets.toml")).expect(tested);
            let build = |preset: file::Preset| Preset {
                profile: Profile::build(preset.verbs(), &preset.thinking, &preset.non_thinking)
                    .expect(tested),
                origin: format!("{}; from {}, read {}", preset.checkpoints, preset.source, preset.read),
                switch: preset.switch,
            };
            file.into_iter().map(|(name, preset)| (name, build(preset))).collect()
        });
        &PRESETS
    }
}
