//! An experiment: its arms, and the traffic that it covers.

mod raw;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use toml::Spanned;

pub(super) use self::raw::{RawExperiment, Tables};
use super::error::BuildError;
use super::raw::Text;
use super::{Guard, Mode, Model, Rules, Unit, base_of, model_entry};
use crate::core::engine::{Param, Surface, Value};

/// One entry of `[experiments]`. It covers a request whose model, key and surface all match its lists.
#[derive(Debug)]
pub struct Experiment {
    pub name: String,
    /// A digest of the design. It changes with the arms, their weights, the unit and the salt, and not with `enroll` or
    /// when an arm is retired.
    pub phase: String,
    /// It goes into the draw of each unit.
    pub salt: Option<String>,
    /// The name of the arm that the others are compared with, and that a stopped arm's units get.
    pub baseline: String,
    /// The metric that decides the experiment.
    pub primary: Option<String>,
    pub guards: Vec<Guard>,
    /// The models that it lists, or `None` for all.
    models: Option<Vec<String>>,
    /// The names whose adapters it covers too: its `models`, or else every entry of `[models]`.
    bases: BTreeSet<String>,
    /// The keys that it lists, or `None` for all callers.
    keys: Option<BTreeSet<String>>,
    /// The surfaces that it lists, or `None` for all that generate.
    surfaces: Option<Vec<Surface>>,
    /// The places where a request may name its unit. The first that is present counts.
    pub unit: Vec<Unit>,
    /// Those places as the file has them.
    unit_names: Vec<String>,
    /// The share of units that take part.
    pub enroll: f64,
    /// Clients are told nothing of it.
    pub blind: bool,
    /// It is an A/A test, so its arms may run alike.
    pub aa: bool,
    /// Each arm gets its own `cache_salt`.
    pub isolate_cache: bool,
    /// A header may choose the arm.
    pub pin: bool,
    /// None of its arms can make another experiment's arms run alike, or keep one from running.
    pub is_independent: bool,
    /// The arms that units are drawn into, retired ones too. They are sorted by name, so that reordering them in the
    /// file reassigns no unit.
    pub all_arms: Vec<Arm>,
    /// Its name with its position in the file, for errors.
    pub(super) located_name: Text,
}

/// One variant of an experiment. What it sets overrides the model and the key.
#[derive(Debug)]
pub struct Arm {
    pub name: String,
    /// Its relative weight, in thousandths.
    pub weight: u64,
    /// Its rules, which have only `force`.
    pub rules: Rules,
    pub pools: Option<Vec<String>>,
    pub served_as: Option<String>,
    pub mode: Option<Mode>,
    /// It keeps its place in the draw, and runs no request.
    pub is_retired: bool,
    /// The byte offset of its name in the file.
    position: usize,
}

/// Finds the experiments whose arms only set values that no other experiment's depend on.
pub(super) fn mark_independent(experiments: &mut [Experiment]) {
    let params_of =
        |it: &Experiment| BTreeSet::from_iter(it.arms().flat_map(|arm| arm.rules.force.keys().copied()));
    let all = Vec::from_iter(experiments.iter().map(params_of));
    for (index, experiment) in experiments.iter_mut().enumerate() {
        let another_sets =
            |param| all.iter().enumerate().any(|(other, set)| other != index && set.contains(&param));
        let stands_alone = |(&param, value): (&Param, &Spanned<Value>)| {
            let number = value.get_ref().number();
            !another_sets(param)
                && match param {
                    // Greedy sampling would take the effect from the others.
                    Param::Temperature => number.is_some_and(|temperature| temperature >= 0.01),
                    Param::TopK | Param::MinP => number != Some(1.0),
                    Param::MaxTokens => {
                        ![Param::MinTokens, Param::ThinkingTokenBudget].into_iter().any(another_sets)
                    }
                    Param::TopP
                    | Param::PresencePenalty
                    | Param::FrequencyPenalty
                    | Param::RepetitionPenalty => true,
                    _ => false,
                }
        };
        let only_sets_values =
            |arm: &Arm| arm.pools.is_none() && arm.served_as.is_none() && arm.mode.is_none();
        let is_independent = !experiment.isolate_cache
            && experiment.arms().all(|arm| only_sets_values(arm) && arm.rules.force.iter().all(stands_alone));
        experiment.is_independent = is_independent;
    }
}

impl Experiment {
    /// Returns the arms that are not retired.
    pub fn arms(&self) -> impl Iterator<Item = &Arm> + Clone {
        self.all_arms.iter().filter(|arm| !arm.is_retired)
    }

    /// Returns the arm of this name, unless it is retired.
    pub fn arm(&self, name: &str) -> Option<&Arm> {
        self.arms().find(|arm| arm.name == name)
    }

    /// Returns whether it covers a request. `names` are all those that the request's model goes by.
    pub fn covers(&self, names: &[&str], key: Option<&str>, surface: Surface) -> bool {
        self.covers_surface(surface)
            && (self.models.is_none() || names.iter().any(|name| self.lists_model(name)))
            && self.covers_key(key)
    }

    /// Returns whether it covers the key with this name. `None` is a caller without a key.
    pub fn covers_key(&self, name: Option<&str>) -> bool {
        self.keys.as_ref().is_none_or(|keys| name.is_some_and(|name| keys.contains(name)))
    }

    /// Returns whether it has a `models` list with this name in it.
    fn lists_model(&self, name: &str) -> bool {
        self.models.is_some() && self.bases.contains(name)
    }

    /// Returns the `:adapter` in a client's name, if it covers that name through its base. An arm's `served_as`
    /// replaces only the base.
    pub fn adapter_in<'n>(&self, name: &'n str) -> Option<&'n str> {
        let base = base_of(name)?;
        if self.lists_model(name) || !self.bases.contains(base) {
            return None;
        }
        name.strip_prefix(base)
    }

    /// Returns the name that `arm` sends to the engine in place of the client's, if it sets one.
    pub fn renamed(&self, arm: &Arm, name: &str) -> Option<String> {
        Some(format!("{}{}", arm.served_as.as_ref()?, self.adapter_in(name).unwrap_or_default()))
    }

    pub fn covers_surface(&self, surface: Surface) -> bool {
        surface.generates() && self.surfaces.as_ref().is_none_or(|surfaces| surfaces.contains(&surface))
    }

    /// Returns the entries of `[models]` that its requests can fall under, each with the name that they ask for.
    pub fn models<'c>(&'c self, all: &'c BTreeMap<String, Model>) -> Vec<(&'c str, &'c Model)> {
        let entries = all.iter().map(|(name, model)| (name.as_str(), model));
        let Some(names) = &self.models else { return entries.collect() };
        let is_named = |name: &str| self.lists_model(name);
        let adapters = entries.filter(|(name, _)| !is_named(name) && base_of(name).is_some_and(is_named));
        names
            .iter()
            .filter_map(|name| Some((name.as_str(), model_entry(all, name)?.1)))
            .chain(adapters)
            .collect()
    }

    /// Returns the design that the audit log keeps for `report`, with the arms in the order of the file.
    pub fn design(&self) -> serde_json::Value {
        let mut arms: Vec<_> = self.all_arms.iter().collect();
        arms.sort_by_key(|arm| arm.position);
        let arms: serde_json::Map<_, _> =
            arms.into_iter().map(|arm| (arm.name.clone(), arm.design())).collect();
        let mut design = json!({
            "aa": self.aa,
            "enroll": self.enroll,
            "isolate_cache": self.isolate_cache,
            "unit": self.unit_names,
            "baseline": self.baseline,
            "arms": arms,
        });
        if let Some(salt) = &self.salt {
            design["salt"] = json!(salt);
        }
        if let Some(primary) = &self.primary {
            design["primary"] = json!(primary);
        }
        if !self.guards.is_empty() {
            design["guards"] = json!(self.guards);
        }
        design
    }

    /// Refuses two experiments that set one thing on the same traffic: one would silently undo the other.
    pub(super) fn verify_apart_from(&self, other: &Self) -> Result<(), BuildError> {
        if let Some(what) = self.varied_settings().intersection(&other.varied_settings()).next()
            && self.shares_traffic_with(other)
        {
            let message = format!(
                "experiments `{}` and `{}` both set {what} on the same traffic; make them one, or part them by models, keys or surfaces",
                other.name, self.name
            );
            return Err(BuildError::at(&self.located_name, message));
        }
        Ok(())
    }

    fn shares_traffic_with(&self, other: &Self) -> bool {
        let share_a_key = match (&self.keys, &other.keys) {
            (Some(ours), Some(theirs)) => !ours.is_disjoint(theirs),
            _ => true,
        };
        let share_a_surface = match (&self.surfaces, &other.surfaces) {
            (Some(ours), Some(theirs)) => ours.iter().any(|surface| theirs.contains(surface)),
            _ => true,
        };
        share_a_key && share_a_surface && (self.covers_a_model_of(other) || other.covers_a_model_of(self))
    }

    fn covers_a_model_of(&self, other: &Self) -> bool {
        let Some(names) = &other.models else { return true };
        names
            .iter()
            .any(|name| self.lists_model(name) || base_of(name).is_some_and(|base| self.lists_model(base)))
    }

    /// Returns the names of the parameters and other keys that any of its arms sets.
    fn varied_settings(&self) -> BTreeSet<&'static str> {
        let mut names = BTreeSet::new();
        for arm in self.arms() {
            names.extend(arm.rules.force.keys().map(|param| param.name()));
            if arm.pools.is_some() {
                names.insert("pool");
            }
            if arm.served_as.is_some() {
                names.insert("served_as");
            }
            if arm.mode.is_some() {
                names.insert("mode");
            }
        }
        names
    }
}

impl Arm {
    fn design(&self) -> serde_json::Value {
        let force: BTreeMap<_, _> =
            self.rules.force.iter().map(|(param, value)| (param, value.get_ref())).collect();
        let mut design = json!({"weight": self.weight as f64 / 1000.0, "force": force});
        if let Some(pools) = &self.pools {
            design["pool"] = json!(pools.join(", "));
        }
        if let Some(served_as) = &self.served_as {
            design["served_as"] = json!(served_as);
        }
        if let Some(mode) = self.mode {
            design["mode"] = json!(mode);
        }
        if self.is_retired {
            design["retired"] = json!(true);
        }
        design
    }
}
