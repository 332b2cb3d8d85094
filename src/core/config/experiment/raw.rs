//! The `[experiments]` tables.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::{Arm, Experiment};
use crate::core::config::error::BuildError;
use crate::core::config::located::Located;
use crate::core::config::raw::{Named, ParamTable, Text};
use crate::core::config::read::{defined_name, model_names, parse_list, pool_names};
use crate::core::config::{ANY_MODEL, Key, Mode, Model, Pool, Rules, Unit};
use crate::core::engine::Surface;

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("required" = ["unit", "arms"])))]
#[serde(default, deny_unknown_fields)]
pub(in crate::core::config) struct RawExperiment {
    /// The models that the experiment covers. By default it covers all.
    models: Option<Vec<Text>>,
    /// The keys that the experiment covers. By default it covers all callers.
    keys: Option<Vec<Text>>,
    /// The APIs that the experiment covers. By default it covers all that sample.
    #[cfg_attr(test, schemars(schema_with = "crate::core::config::schema::surfaces"))]
    surfaces: Option<Vec<Located<Surface>>>,
    /// What is assigned to an arm: header:NAME, body:PATH or key. The first that is present counts.
    unit: Vec<Text>,
    /// The share of units that take part.
    #[cfg_attr(test, schemars(range(min = 0, max = 1), extend("default" = 1)))]
    enroll: Option<Located<f64>>,
    /// Whether clients are told nothing of the experiment.
    blind: bool,
    /// Whether the arms are meant to run alike, as in an A/A test.
    aa: bool,
    /// Whether each arm gets its own cache_salt.
    isolate_cache: bool,
    /// Whether the header x-tokenweir-arm may choose the arm.
    pin: bool,
    /// The arms, by name. There are from 2 to 16.
    arms: Named<RawArm>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
struct RawArm {
    /// The arm's share of units, relative to the other arms' weights.
    #[cfg_attr(test, schemars(extend("default" = 1)))]
    weight: Option<Located<f64>>,
    /// Values that run whatever the client sends.
    #[cfg_attr(test, schemars(schema_with = "crate::core::config::schema::values"))]
    force: ParamTable,
    /// The pool that serves the arm in place of the model's, or a list of pools.
    #[cfg_attr(test, schemars(schema_with = "crate::core::config::schema::pool_names"))]
    pool: Option<Located<toml::Value>>,
    /// The model that the engine is asked for in this arm.
    served_as: Option<String>,
    /// The mode that runs in this arm.
    mode: Option<Mode>,
}

/// The other tables of the configuration, which experiments refer to.
pub(in crate::core::config) struct Tables<'a> {
    pub pools: &'a BTreeMap<String, Pool>,
    pub models: &'a BTreeMap<String, Model>,
    pub keys: &'a BTreeMap<String, Key>,
}

/// Every request is planned once for each arm, so their number is bounded.
const MAX_ARMS: usize = 16;
const MAX_NAME_BYTES: usize = 64;

impl RawExperiment {
    pub fn build(&self, name: &Text, tables: &Tables) -> Result<Experiment, BuildError> {
        self.verify_own_keys(name)?;
        let checked_name = plain_name(name)?;
        // A list with `*` in it covers all models, like no list.
        let models = model_names(&self.models, tables.models)?
            .filter(|names| names.iter().all(|name| name != ANY_MODEL));
        let keys = match &self.keys {
            Some(names) => Some(
                names.iter().map(|name| defined_name("key", name, tables.keys)).collect::<Result<_, _>>()?,
            ),
            None => None,
        };
        let unit = parse_list(&self.unit, Unit::parse)?;
        let arms: Vec<_> =
            self.arms.iter().map(|(name, arm)| arm.build(name, tables)).collect::<Result<_, _>>()?;
        Ok(Experiment {
            name: checked_name,
            phase: phase(&arms, &self.unit, self.isolate_cache),
            bases: match &models {
                Some(names) => names.iter().cloned().collect(),
                None => tables.models.keys().cloned().collect(),
            },
            models,
            keys,
            surfaces: self
                .surfaces
                .as_ref()
                .map(|all| all.iter().map(|surface| *surface.get_ref()).collect()),
            unit,
            enroll: self.enroll.as_ref().map_or(1.0, |share| *share.get_ref()),
            blind: self.blind,
            aa: self.aa,
            isolate_cache: self.isolate_cache,
            pin: self.pin,
            arms,
            located_name: name.clone(),
        })
    }

    /// Checks what does not depend on other tables.
    fn verify_own_keys(&self, name: &Text) -> Result<(), BuildError> {
        if !(2..=MAX_ARMS).contains(&self.arms.len()) {
            let message = format!(
                "experiment `{name}` needs from 2 to {MAX_ARMS} [experiments.{name}.arms.NAME] tables"
            );
            return Err(BuildError::at(name, message));
        }
        if self.unit.is_empty() {
            let message = format!(
                "experiment `{name}` needs a unit, like unit = [\"header:x-user-id\", \"body:user\"]"
            );
            return Err(BuildError::at(name, message));
        }
        if let Some(share) = &self.enroll
            && !(0.0..=1.0).contains(share.get_ref())
        {
            return Err(BuildError::at(share, "enroll is a share of units, from 0 to 1"));
        }
        if let Some(surface) = self.surfaces.iter().flatten().find(|surface| !surface.get_ref().generates()) {
            let message = "only chat, completions, responses, messages and generate have sampling parameters";
            return Err(BuildError::at(surface, message));
        }
        if self.models.as_ref().is_some_and(Vec::is_empty)
            || self.keys.as_ref().is_some_and(Vec::is_empty)
            || self.surfaces.as_ref().is_some_and(Vec::is_empty)
        {
            let message =
                "an empty list of models, keys or surfaces covers no request; leave it out to cover all";
            return Err(BuildError::at(name, message));
        }
        Ok(())
    }
}

impl RawArm {
    fn build(&self, name: &Text, tables: &Tables) -> Result<Arm, BuildError> {
        if let Some(weight) = &self.weight
            && !(0.001..=1e9).contains(weight.get_ref())
        {
            return Err(BuildError::at(
                weight,
                "a weight is from 0.001 to 1000000000; to end an arm, take it out",
            ));
        }
        let weight = self.weight.as_ref().map_or(1.0, |weight| *weight.get_ref());
        Ok(Arm {
            name: plain_name(name)?,
            weight: (weight * 1000.0).round() as u64,
            rules: Rules::forcing(&self.force)?,
            pools: self.pool.as_ref().map(|names| pool_names(names, tables.pools)).transpose()?,
            served_as: self.served_as.clone(),
            mode: self.mode,
            position: name.span().start,
        })
    }
}

/// Checks the name of an experiment or an arm, which goes into headers, metric labels and command lines.
fn plain_name(name: &Text) -> Result<String, BuildError> {
    let text = name.get_ref();
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if !is_plain || !(1..=MAX_NAME_BYTES).contains(&text.len()) {
        return Err(BuildError::at(
            name,
            format!("a name has up to {MAX_NAME_BYTES} of a-z, A-Z, 0-9, _, - and ."),
        ));
    }
    Ok(text.clone())
}

/// Returns an experiment's phase. The text that is hashed must never change, or an upgrade would start a new one.
fn phase(arms: &[Arm], unit: &[Text], isolate_cache: bool) -> String {
    let total: u64 = arms.iter().map(|arm| arm.weight).sum();
    let describe = |arm: &Arm| {
        let force: BTreeMap<_, _> =
            arm.rules.force.iter().map(|(param, value)| (param.name(), value.get_ref().json())).collect();
        json!([arm.name, arm.weight as f64 / total as f64, force, arm.pools, arm.served_as, arm.mode])
    };
    let text = json!([arms.iter().map(describe).collect::<Vec<_>>(), unit, isolate_cache]).to_string();
    blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
}
