//! The `[experiments]` tables.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::{Arm, Experiment};
use crate::core::config::error::BuildError;
use crate::core::config::located::Located;
use crate::core::config::raw::{Named, ParamTable, Text};
use crate::core::config::read::{
    key_names, listed_pools, model_names, parse_list, plain_name, pool_names, share,
};
use crate::core::config::{ANY_MODEL, Key, Mode, Model, Pool, Rules, Unit, guard};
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
    /// Any text. A new one draws all units afresh, and starts a new phase.
    salt: Option<Text>,
    /// The arm that the others are compared with. By default it is control, or else the first.
    baseline: Option<Text>,
    /// The one metric that decides the experiment.
    primary: Option<Text>,
    /// The metrics in which no arm may be worse than the baseline, each with its good direction.
    #[cfg_attr(test, schemars(schema_with = "crate::core::config::schema::guards"))]
    guard: Named<Located<toml::Value>>,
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
    /// Whether the arm has ended. Its units run as if not enrolled, and nobody else moves.
    retired: bool,
}

/// The other tables of the configuration, which experiments refer to.
pub(in crate::core::config) struct Tables<'a> {
    pub pools: &'a BTreeMap<String, Pool>,
    pub models: &'a BTreeMap<String, Model>,
    pub keys: &'a BTreeMap<String, Key>,
}

/// Every request is planned once for each arm, so their number is bounded.
const MAX_ARMS: usize = 16;
const MAX_SALT_BYTES: usize = 128;

impl RawExperiment {
    pub fn build(&self, name: &Text, tables: &Tables) -> Result<Experiment, BuildError> {
        self.verify_own_keys(name)?;
        let checked_name = plain_name(name)?;
        // A list with `*` in it covers all models, like no list.
        let models = model_names(&self.models, tables.models)?
            .filter(|names| names.iter().all(|name| name != ANY_MODEL));
        let keys = key_names(&self.keys, tables.keys)?;
        let unit = parse_list(&self.unit, Unit::parse)?;
        let arms: Vec<_> =
            self.arms.iter().map(|(name, arm)| arm.build(name, tables)).collect::<Result<_, _>>()?;
        let salt = self.salt.as_ref().map(|salt| salt.get_ref().clone());
        let guards = guard::build(&self.guard)?;
        let baseline = self.baseline(&arms)?;
        if baseline.is_retired && !guards.is_empty() {
            let message = format!(
                "the guards of `{name}` compare with `{}`, which is retired; name another arm as `baseline`",
                baseline.name
            );
            return Err(BuildError::at(name, message));
        }
        Ok(Experiment {
            is_independent: false,
            name: checked_name,
            phase: phase(&arms, &self.unit, self.isolate_cache, salt.as_deref()),
            salt,
            baseline: baseline.name.clone(),
            primary: self.primary.as_ref().map(guard::metric_name).transpose()?,
            guards,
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
            unit_names: self.unit.iter().map(|unit| unit.get_ref().clone()).collect(),
            enroll: share(&self.enroll, "enroll is a share of units, from 0 to 1")?,
            blind: self.blind,
            aa: self.aa,
            isolate_cache: self.isolate_cache,
            pin: self.pin,
            all_arms: arms,
            located_name: name.clone(),
        })
    }

    fn baseline<'a>(&self, arms: &'a [Arm]) -> Result<&'a Arm, BuildError> {
        let named = |name: &str| arms.iter().find(|arm| arm.name == name);
        match &self.baseline {
            Some(name) => named(name.get_ref())
                .ok_or_else(|| BuildError::unknown("arm", name, arms.iter().map(|arm| &*arm.name))),
            None => named("control")
                .or_else(|| arms.iter().min_by_key(|arm| arm.position))
                .ok_or_else(|| BuildError::without_position("an experiment needs arms")),
        }
    }

    /// Checks what does not depend on other tables.
    fn verify_own_keys(&self, name: &Text) -> Result<(), BuildError> {
        if !(2..=MAX_ARMS).contains(&self.arms.len()) {
            let message = format!(
                "experiment `{name}` needs from 2 to {MAX_ARMS} [experiments.{name}.arms.NAME] tables"
            );
            return Err(BuildError::at(name, message));
        }
        if self.arms.values().all(|arm| arm.retired) {
            return Err(BuildError::at(
                name,
                format!("every arm of `{name}` is retired; remove the experiment"),
            ));
        }
        if let Some(salt) = &self.salt
            && !(1..=MAX_SALT_BYTES).contains(&salt.get_ref().len())
        {
            return Err(BuildError::at(salt, format!("a salt is a text of 1 to {MAX_SALT_BYTES} bytes")));
        }
        if self.unit.is_empty() {
            let message = format!(
                "experiment `{name}` needs a unit, like unit = [\"header:x-user-id\", \"body:user\"]"
            );
            return Err(BuildError::at(name, message));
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
                "a weight is from 0.001 to 1000000000; to end an arm, leave its weight and write retired = true",
            ));
        }
        let weight = self.weight.as_ref().map_or(1.0, |weight| *weight.get_ref());
        // A retired arm keeps its keys, which are part of the phase, though its pool may be gone.
        let pools = |names| if self.retired { listed_pools(names) } else { pool_names(names, tables.pools) };
        Ok(Arm {
            name: plain_name(name)?,
            weight: (weight * 1000.0).round() as u64,
            rules: Rules::forcing(&self.force)?,
            pools: self.pool.as_ref().map(pools).transpose()?,
            served_as: self.served_as.clone(),
            mode: self.mode,
            is_retired: self.retired,
            position: name.span().start,
        })
    }
}

/// Returns an experiment's phase. The text that is hashed must never change, or an upgrade would start a new one.
fn phase(arms: &[Arm], unit: &[Text], isolate_cache: bool, salt: Option<&str>) -> String {
    let total: u64 = arms.iter().map(|arm| arm.weight).sum();
    let describe = |arm: &Arm| {
        let force: BTreeMap<_, _> =
            arm.rules.force.iter().map(|(param, value)| (param.name(), value.get_ref().json())).collect();
        json!([arm.name, arm.weight as f64 / total as f64, force, arm.pools, arm.served_as, arm.mode])
    };
    let design = json!([arms.iter().map(describe).collect::<Vec<_>>(), unit, isolate_cache]);
    let text = format!("{design}{}", salt.unwrap_or_default());
    blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
}
