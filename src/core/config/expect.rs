//! The `[pools.NAME.expect]` table: the settings that a pool's backends are meant to run with.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::error::BuildError;
use super::raw::{ParamTable, Text};
use super::read::parse_optional;
use super::{Rules, is_random_seed};
use crate::core::engine::{Engine, Setting};

/// The value that each setting is meant to have, as text.
pub type Expect = BTreeMap<Setting, String>;

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawExpect {
    /// The engine's name.
    #[cfg_attr(test, schemars(schema_with = "super::schema::engine"))]
    engine: Option<Text>,
    /// The engine's version, such as 0.35.
    version: Option<Text>,
    /// The model that the engine has loaded.
    model: Option<String>,
    /// A file with a fingerprint of the weights, which tokenweir init saves.
    pub weights: Option<Text>,
    /// The context length, in tokens.
    #[cfg_attr(test, schemars(range(min = 1)))]
    context_length: Option<u64>,
    /// Whether the engine caches prefixes.
    prefix_caching: Option<bool>,
    /// The size of a cache block, in tokens.
    #[cfg_attr(test, schemars(range(min = 1)))]
    block_size: Option<u64>,
    /// The engine's scheduling policy, such as fcfs.
    scheduling_policy: Option<String>,
    /// The engine's sampling defaults.
    #[cfg_attr(test, schemars(schema_with = "super::schema::values"))]
    defaults: ParamTable,
}

impl RawExpect {
    pub fn build(&self) -> Result<Expect, BuildError> {
        let engine: Option<Engine> = parse_optional(&self.engine, str::parse)?;
        // A version is parsed alike for every family, so any will do here.
        let version = parse_optional(&self.version, |text| format!("vllm@{text}").parse::<Engine>())?;
        let version = version.or(engine.clone()).and_then(|engine| engine.version);
        let settings = [
            (Setting::Engine, engine.map(|engine| Engine { version: None, ..engine }.to_string())),
            (Setting::Version, version.map(|version| version.to_string())),
            (Setting::Model, self.model.clone()),
            (Setting::ContextLength, self.context_length.map(|length| length.to_string())),
            (Setting::PrefixCaching, self.prefix_caching.map(|on| on.to_string())),
            (Setting::BlockSize, self.block_size.map(|size| size.to_string())),
            (Setting::SchedulingPolicy, self.scheduling_policy.clone()),
        ];
        let mut expect: Expect =
            settings.into_iter().filter_map(|(setting, value)| Some((setting, value?))).collect();
        for (param, value) in Rules::forcing(&self.defaults)?.force {
            if is_random_seed(param, value.get_ref()) {
                return Err(BuildError::at(&value, "an engine's default seed is a number, or -1 for none"));
            }
            if Setting::all().all(|setting| setting != Setting::Default(param)) {
                return Err(BuildError::at(&value, format!("no engine has a default for {param}")));
            }
            expect.insert(Setting::Default(param), value.get_ref().to_string());
        }
        Ok(expect)
    }
}
