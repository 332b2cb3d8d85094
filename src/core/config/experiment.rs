//! An experiment: its arms, and the traffic that it covers.

mod written;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

pub(super) use self::written::{Context, Written};
use super::error::Fault;
use super::file::Text;
use super::{Mode, Model, Rules, Unit, base_of, entry};
use crate::core::engine::Surface;

#[derive(Debug)]
pub struct Experiment {
    pub name: String,
    /// Changes with the arms, their weights and the unit; not with `enroll`.
    pub phase: String,
    models: Option<Vec<String>>,
    /// The names whose adapters it covers too: its models, or else every entry of `[models]`.
    bases: BTreeSet<String>,
    keys: Option<BTreeSet<String>>,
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

impl Experiment {
    /// `names` are those that the request's model goes by.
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

    /// The `:adapter` in a client's name, if it covers that through its base. An arm's `served_as` replaces only the base.
    pub fn adapter_in<'n>(&self, name: &'n str) -> Option<&'n str> {
        let base = base_of(name)?;
        if self.lists_model(name) || !self.bases.contains(base) {
            return None;
        }
        name.strip_prefix(base)
    }

    /// The name that `arm` gives the engine for a client's.
    pub fn renamed(&self, arm: &Arm, name: &str) -> Option<String> {
        Some(format!("{}{}", arm.served_as.as_ref()?, self.adapter_in(name).unwrap_or_default()))
    }

    pub fn covers_surface(&self, surface: Surface) -> bool {
        surface.generates() && self.surfaces.iter().all(|surfaces| surfaces.contains(&surface))
    }

    /// The entries of `[models]` that its requests can fall under, each with the name that they ask for.
    pub fn models<'c>(&'c self, all: &'c BTreeMap<String, Model>) -> Vec<(&'c str, &'c Model)> {
        let entries = all.iter().map(|(name, model)| (name.as_str(), model));
        let Some(names) = &self.models else { return entries.collect() };
        let is_named = |name: &str| self.lists_model(name);
        let adapters = entries.filter(|(name, _)| !is_named(name) && base_of(name).is_some_and(is_named));
        names.iter().filter_map(|name| Some((name.as_str(), entry(all, name)?.1))).chain(adapters).collect()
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
        if let Some(what) = self.sets().intersection(&other.sets()).next()
            && self.shares_traffic_with(other)
        {
            let message = format!(
                "experiments `{}` and `{}` both set {what} on the same traffic; make them one, or part them by models, keys or surfaces",
                other.name, self.name
            );
            return Err(Fault::at(&self.place, message));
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
