//! The `[pools.NAME.expect]` table: the settings that a pool's backends are meant to run with.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::Rules;
use super::error::Fault;
use super::file::{Named, Text};
use super::read::optional;
use crate::core::engine::{Engine, Setting};

pub type Expect = BTreeMap<Setting, String>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    engine: Option<Text>,
    version: Option<Text>,
    model: Option<String>,
    context_length: Option<u64>,
    prefix_caching: Option<bool>,
    block_size: Option<u64>,
    scheduling_policy: Option<String>,
    defaults: Named<Spanned<toml::Value>>,
}

impl Written {
    pub fn build(&self) -> Result<Expect, Fault> {
        let engine: Option<Engine> = optional(&self.engine, str::parse)?;
        let version = optional(&self.version, |text| format!("vllm@{text}").parse::<Engine>())?;
        let version = version.or(engine.clone()).and_then(|engine| engine.version);
        let plain = [
            (Setting::Engine, engine.map(|engine| Engine { version: None, ..engine }.to_string())),
            (Setting::Version, version.map(|version| version.to_string())),
            (Setting::Model, self.model.clone()),
            (Setting::ContextLength, self.context_length.map(|length| length.to_string())),
            (Setting::PrefixCaching, self.prefix_caching.map(|on| on.to_string())),
            (Setting::BlockSize, self.block_size.map(|size| size.to_string())),
            (Setting::SchedulingPolicy, self.scheduling_policy.clone()),
        ];
        let mut expect: Expect =
            plain.into_iter().filter_map(|(setting, value)| Some((setting, value?))).collect();
        for (param, value) in Rules::forcing(&self.defaults)?.force {
            if Setting::all().all(|setting| setting != Setting::Default(param)) {
                return Err(Fault::at(&value, format!("no engine has a default for {param}")));
            }
            expect.insert(Setting::Default(param), value.get_ref().to_string());
        }
        Ok(expect)
    }
}
