//! The `[experiments]` tables.

use std::collections::{BTreeMap, BTreeSet};

use http::HeaderName;
use serde::Deserialize;
use serde_json::json;
use toml::Spanned;

use super::build::{known, list, pool_names};
use super::error::Fault;
use super::file::{Named, Text};
use super::{ANY_MODEL, Key, Mode, Model, Pool, Rules};
use crate::api::Surface;

#[derive(Debug)]
pub struct Experiment {
    pub name: String,
    /// Changes with the arms, their weights and the unit; not with `enroll`.
    pub phase: String,
    models: Option<Vec<String>>,
    keys: Option<Vec<String>>,
    surfaces: Option<Vec<Surface>>,
    /// The first that is present counts.
    pub unit: Vec<Unit>,
    pub enroll: f64,
    pub blind: bool,
    pub aa: bool,
    pub isolate_cache: bool,
    /// A header may choose the arm.
    pub pin: bool,
    /// By name, so that their order in the file moves nobody.
    pub arms: Vec<Arm>,
    /// Its name, at its place in the file.
    pub(super) place: Text,
}

#[derive(Debug)]
pub struct Arm {
    pub name: String,
    /// In thousandths.
    pub weight: u64,
    pub rules: Rules,
    pub pools: Option<Vec<String>>,
    pub served_as: Option<String>,
    pub mode: Option<Mode>,
    /// Where it stands in the file.
    position: usize,
}

#[derive(Debug)]
pub enum Unit {
    Header(HeaderName),
    Body(String),
    Key,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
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
pub(super) struct Context<'a> {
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
        let model = |name: &Text| match context.models.contains_key(ANY_MODEL) || name.get_ref() == ANY_MODEL
        {
            true => Ok(name.get_ref().clone()),
            false => known("model", name, context.models),
        };
        let mut experiment = Experiment {
            name: label(name)?,
            phase: String::new(),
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

impl Experiment {
    /// `names` are those that the request's model goes by.
    pub fn covers(&self, names: &[&str], key: Option<&str>, surface: Surface) -> bool {
        self.covers_surface(surface)
            && self.models.iter().all(|models| models.iter().any(|model| names.contains(&model.as_str())))
            && self.keys.iter().all(|keys| keys.iter().any(|name| Some(name.as_str()) == key))
    }

    pub fn covers_surface(&self, surface: Surface) -> bool {
        surface.generates() && self.surfaces.iter().all(|surfaces| surfaces.contains(&surface))
    }

    /// The entries of `[models]` that its requests can fall under, each with the name that they ask for.
    pub fn models<'c>(&'c self, all: &'c BTreeMap<String, Model>) -> Vec<(&'c str, &'c Model)> {
        match &self.models {
            Some(names) => names
                .iter()
                .filter_map(|name| Some((name.as_str(), all.get(name).or(all.get(ANY_MODEL))?)))
                .collect(),
            None => all.iter().map(|(name, model)| (name.as_str(), model)).collect(),
        }
    }

    /// The callers that can be enrolled; `None` is one without rules of its own.
    pub fn callers<'c>(&self, all: &'c BTreeMap<String, Key>) -> Vec<Option<&'c Key>> {
        let named =
            all.iter().filter(|(name, key)| !key.exact && self.keys.iter().all(|keys| keys.contains(name)));
        self.keys.is_none().then_some(None).into_iter().chain(named.map(|(_, key)| Some(key))).collect()
    }

    /// What the log keeps of it, for `report`.
    pub fn design(&self) -> serde_json::Value {
        let mut arms: Vec<_> = self.arms.iter().collect();
        arms.sort_by_key(|arm| arm.position);
        let arm = |arm: &Arm| {
            let force: BTreeMap<_, _> =
                arm.rules.force.iter().map(|(param, value)| (param, value.get_ref())).collect();
            let pool = arm.pools.as_ref().map(|pools| pools.join(", "));
            let mut all = json!({"weight": arm.weight as f64 / 1000.0, "force": force, "pool": pool, "served_as": arm.served_as, "mode": arm.mode});
            all.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
            (arm.name.clone(), all)
        };
        let arms: serde_json::Map<_, _> = arms.into_iter().map(arm).collect();
        json!({"aa": self.aa, "enroll": self.enroll, "isolate_cache": self.isolate_cache, "arms": arms})
    }

    /// Refuses two that set one thing on the same traffic: one would silently undo the other.
    pub(super) fn verify_apart_from(&self, other: &Self) -> Result<(), Fault> {
        fn meet<T: PartialEq>(a: &Option<Vec<T>>, b: &Option<Vec<T>>) -> bool {
            a.iter().zip(b).all(|(a, b)| a.iter().any(|item| b.contains(item)))
        }
        let bases = |names: &Option<Vec<String>>| {
            names.as_ref().map(|names| {
                names.iter().filter_map(|name| name.split(':').next().map(str::to_owned)).collect()
            })
        };
        let same_traffic = meet(&bases(&self.models), &bases(&other.models))
            && meet(&self.keys, &other.keys)
            && meet(&self.surfaces, &other.surfaces);
        match self.sets().intersection(&other.sets()).next().filter(|_| same_traffic) {
            Some(what) => Err(Fault::at(
                &self.place,
                format!(
                    "experiments `{}` and `{}` both set {what} on the same traffic; make them one, or part them by models, keys or surfaces",
                    other.name, self.name
                ),
            )),
            None => Ok(()),
        }
    }

    fn sets(&self) -> BTreeSet<&'static str> {
        let of_arm = |arm: &Arm| {
            let others = [
                (arm.pools.is_some(), "pool"),
                (arm.served_as.is_some(), "served_as"),
                (arm.mode.is_some(), "mode"),
            ];
            let others = others.into_iter().filter_map(|(set, name)| set.then_some(name));
            arm.rules.force.keys().map(|param| param.name()).chain(others).collect::<Vec<_>>()
        };
        self.arms.iter().flat_map(of_arm).collect()
    }

    /// The text that is hashed must never change, or an upgrade would start a new phase.
    fn phase(&self, unit: &[Text]) -> String {
        let total: u64 = self.arms.iter().map(|arm| arm.weight).sum();
        let arm = |arm: &Arm| {
            let force: BTreeMap<_, _> =
                arm.rules.force.iter().map(|(param, value)| (param.name(), value.get_ref().json())).collect();
            json!([arm.name, arm.weight as f64 / total as f64, force, arm.pools, arm.served_as, arm.mode])
        };
        let text =
            json!([self.arms.iter().map(arm).collect::<Vec<_>>(), unit, self.isolate_cache]).to_string();
        blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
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

pub(super) fn unit(text: &str) -> Result<Unit, String> {
    let unit = match text.split_once(':') {
        Some(("header", name)) => name.trim().parse().ok().map(Unit::Header),
        Some(("body", path)) => {
            Some(path.trim()).filter(|path| !path.is_empty()).map(|path| Unit::Body(path.into()))
        }
        _ => (text == "key").then_some(Unit::Key),
    };
    unit.ok_or_else(|| "write \"header:NAME\", \"body:PATH\" (like body:metadata.user_id) or \"key\"".into())
}
