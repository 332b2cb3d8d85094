//! The `[experiments]` tables.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use super::{Arm, Experiment};
use crate::core::config::error::Fault;
use crate::core::config::file::{Named, Text};
use crate::core::config::read::{known, list, model_name, pool_names};
use crate::core::config::unit::unit;
use crate::core::config::{ANY_MODEL, Key, Mode, Model, Pool, Rules};
use crate::core::engine::Surface;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::core::config) struct Written {
    models: Option<Vec<Text>>,
    keys: Option<Vec<Text>>,
    surfaces: Option<Vec<Spanned<Surface>>>,
    unit: Vec<Text>,
    enroll: Option<Spanned<f64>>,
    blind: bool,
    aa: bool,
    isolate_cache: bool,
    pin: bool,
    arms: Named<WrittenArm>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenArm {
    weight: Option<Spanned<f64>>,
    force: Named<Spanned<toml::Value>>,
    pool: Option<Spanned<toml::Value>>,
    served_as: Option<String>,
    mode: Option<Mode>,
}

/// The rest of the configuration, which experiments refer to.
pub(in crate::core::config) struct Context<'a> {
    pub pools: &'a BTreeMap<String, Pool>,
    pub models: &'a BTreeMap<String, Model>,
    pub keys: &'a BTreeMap<String, Key>,
}

/// Every request is planned once for each arm.
const MAX_ARMS: usize = 16;
const MAX_NAME: usize = 64;

impl Written {
    pub fn build(&self, name: &Text, context: &Context) -> Result<Experiment, Fault> {
        if !(2..=MAX_ARMS).contains(&self.arms.len()) {
            return Err(Fault::at(
                name,
                format!(
                    "experiment `{name}` needs from 2 to {MAX_ARMS} [experiments.{name}.arms.NAME] tables"
                ),
            ));
        }
        if self.unit.is_empty() {
            return Err(Fault::at(
                name,
                format!(
                    "experiment `{name}` needs a unit, like unit = [\"header:x-user-id\", \"body:user\"]"
                ),
            ));
        }
        if let Some(share) = self.enroll.as_ref().filter(|share| !(0.0..=1.0).contains(share.get_ref())) {
            return Err(Fault::at(share, "enroll is a share of units, from 0 to 1"));
        }
        if let Some(surface) = self.surfaces.iter().flatten().find(|surface| !surface.get_ref().generates()) {
            return Err(Fault::at(
                surface,
                "only chat, completions, responses, messages and generate have sampling parameters",
            ));
        }
        if [
            self.models.as_ref().map(Vec::len),
            self.keys.as_ref().map(Vec::len),
            self.surfaces.as_ref().map(Vec::len),
        ]
        .contains(&Some(0))
        {
            return Err(Fault::at(
                name,
                "an empty list of models, keys or surfaces covers no request; leave it out to cover all",
            ));
        }
        let model = |name| model_name(name, context.models);
        let mut experiment = Experiment {
            name: label(name)?,
            phase: String::new(),
            bases: BTreeSet::new(),
            models: self.models.as_ref().map(|names| names.iter().map(model).collect()).transpose()?,
            keys: self
                .keys
                .as_ref()
                .map(|names| names.iter().map(|name| known("key", name, context.keys)).collect())
                .transpose()?,
            surfaces: self
                .surfaces
                .as_ref()
                .map(|surfaces| surfaces.iter().map(|surface| *surface.get_ref()).collect()),
            unit: list(&self.unit, unit)?,
            enroll: self.enroll.as_ref().map_or(1.0, |share| *share.get_ref()),
            blind: self.blind,
            aa: self.aa,
            isolate_cache: self.isolate_cache,
            pin: self.pin,
            arms: self.arms.iter().map(|(name, arm)| arm.build(name, context)).collect::<Result<_, _>>()?,
            place: name.clone(),
        };
        experiment.models = experiment.models.filter(|models| models.iter().all(|name| name != ANY_MODEL));
        experiment.bases = match &experiment.models {
            Some(names) => names.iter().cloned().collect(),
            None => context.models.keys().cloned().collect(),
        };
        experiment.phase = experiment.phase(&self.unit);
        Ok(experiment)
    }
}

impl WrittenArm {
    fn build(&self, name: &Text, context: &Context) -> Result<Arm, Fault> {
        if let Some(weight) = self.weight.as_ref().filter(|weight| !(0.001..=1e9).contains(weight.get_ref()))
        {
            return Err(Fault::at(
                weight,
                "a weight is from 0.001 to 1000000000; to end an arm, take it out",
            ));
        }
        Ok(Arm {
            name: label(name)?,
            weight: (self.weight.as_ref().map_or(1.0, |weight| *weight.get_ref()) * 1000.0).round() as u64,
            rules: Rules::forcing(&self.force)?,
            pools: self.pool.as_ref().map(|names| pool_names(names, context.pools)).transpose()?,
            served_as: self.served_as.clone(),
            mode: self.mode,
            position: name.span().start,
        })
    }
}

/// Names go into headers, labels and command lines.
fn label(name: &Text) -> Result<String, Fault> {
    let text = name.get_ref();
    let plain = (1..=MAX_NAME).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    plain
        .then(|| text.clone())
        .ok_or_else(|| Fault::at(name, format!("a name has up to {MAX_NAME} of a-z, A-Z, 0-9, _, - and .")))
}
