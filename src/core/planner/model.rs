//! Which model a request means, and which backends serve it.

use super::no_backend;
use super::weights::ChosenWeights;
use crate::core::config::{ANY_MODEL, Mirror, Model, base_of};
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::experiment::{BackendClass, Treatment};
use crate::core::fleet::{BackendGroup, FleetView, ModelList};
use crate::core::request::Caller;

/// The most names that an error offers as alternatives.
const MAX_LISTED: usize = 12;

/// What the configuration makes of the model that a client named.
#[derive(Clone)]
pub struct ResolvedModel<'c> {
    /// The entry of `[models]` whose rules apply.
    pub config: Option<&'c Model>,
    /// That entry's name, unless it is `*`.
    pub entry: Option<&'c str>,
    /// The engine's name for the model. `None` leaves the choice to the engine.
    pub served: Option<String>,
    /// No pools means all.
    pools: &'c [String],
    /// The client's name if it has the form `base:adapter`, and else empty.
    adapter_name: String,
    /// Whether an arm has put the client's adapter on another base, which may not have it.
    adapter_is_moved: bool,
}

/// The backends that serve a model, whether they are up or not.
pub struct ServingGroups {
    /// The indexes of the groups in the fleet's view.
    pub groups: Vec<usize>,
    /// The model's name in metrics.
    pub label: Option<String>,
}

impl<'c> ResolvedModel<'c> {
    pub fn resolve(
        fleet: &'c FleetView,
        endpoint: &Endpoint,
        caller: Caller,
        name: Option<&str>,
    ) -> Result<Self, Failure> {
        let found = find_entry(fleet, endpoint, caller, name)?;
        let config = found.map(|(_, model)| model);
        let entry = found.map(|(entry, _)| entry).filter(|entry| *entry != ANY_MODEL);
        if !caller.may_use(name.or(entry).unwrap_or(ANY_MODEL)) {
            let allowed = list(caller.key.iter().flat_map(|key| &key.models).flatten().map(String::as_str));
            return Err(Failure::about(
                Cause::ModelForbidden,
                "model",
                format!("this key may use only {allowed}"),
            ));
        }
        let served = match config.and_then(|model| model.served_as.as_ref()) {
            Some(served_as) => {
                let adapter = name.zip(entry).and_then(|(name, entry)| name.strip_prefix(entry));
                Some(format!("{served_as}{}", adapter.unwrap_or_default()))
            }
            None => name.or(entry).map(str::to_owned),
        };
        Ok(Self {
            config,
            entry,
            served,
            pools: config.map(|model| &model.pools[..]).unwrap_or_default(),
            adapter_name: name.filter(|name| base_of(name).is_some()).unwrap_or_default().into(),
            adapter_is_moved: false,
        })
    }

    /// Returns the names by which an experiment may cover the model, given the client's name for it.
    pub fn names<'n>(&self, name: Option<&'n str>) -> Vec<&'n str>
    where
        'c: 'n,
    {
        [self.entry, name, name.and_then(base_of)].into_iter().flatten().collect()
    }

    /// Returns the model with the name and the pools that these arms give it.
    pub fn under<'t>(&self, treatment: &Treatment<'t>) -> ResolvedModel<'t>
    where
        'c: 't,
    {
        ResolvedModel {
            config: self.config,
            entry: self.entry,
            served: treatment.served_as(&self.adapter_name).or_else(|| self.served.clone()),
            pools: treatment.pools().unwrap_or(self.pools),
            adapter_name: self.adapter_name.clone(),
            adapter_is_moved: treatment.moves_adapter(&self.adapter_name),
        }
    }

    /// Returns the model with the name and the pools that a mirror gives its copies.
    pub fn mirrored(self, mirror: &'c Mirror) -> Self {
        Self {
            served: mirror.renamed(&self.adapter_name).or(self.served),
            pools: mirror.pools.as_deref().unwrap_or(self.pools),
            ..self
        }
    }

    /// Returns the name to write into the body, if that is not the client's own.
    pub fn name_to_send(
        &self,
        endpoint: &Endpoint,
        name: Option<&str>,
        weights: Option<&ChosenWeights>,
    ) -> Option<String> {
        let served = self.served.as_deref()?;
        // The engines' native routes have no model to name.
        if name.is_none() && endpoint.surface == Surface::Generate || name == Some(served) {
            return None;
        }
        // An adapter that is in a field of its own stays out of the name, which the reply repeats.
        let to_send = weights.and_then(|weights| weights.base_in(served)).unwrap_or(served);
        (name != Some(to_send)).then(|| to_send.to_owned())
    }

    /// Returns this base model with several adapters on it. `name` is the client's name for the whole.
    pub fn with_adapters(self, name: String, adapters: &str) -> Self {
        Self { served: self.served.map(|base| format!("{base}:{adapters}")), adapter_name: name, ..self }
    }

    pub fn serving_groups(&self, fleet: &FleetView, endpoint: &Endpoint) -> Result<ServingGroups, Failure> {
        let groups = fleet.groups_with(endpoint, self.pools);
        // An adapter that no backend lists may have been loaded since the last inspection, so its base will do.
        let served = self.served.as_deref();
        for name in [served, served.and_then(base_of)].into_iter().flatten() {
            if groups.iter().any(|&group| fleet.groups[group].lists(name)) {
                return self.groups_that_list(fleet, groups, name);
            }
        }
        // A pool that discovery has left empty may have the route or the model again in a moment.
        if fleet.has_empty_pool(self.pools) && (groups.is_empty() || served.is_some()) {
            return Err(no_backend());
        }
        if groups.is_empty() {
            let message = format!("no backend of this model has {}; use /v1/completions", endpoint.path);
            return Err(Failure::new(Cause::UnknownPath, message));
        }
        self.groups_for_unlisted(fleet, groups)
    }

    fn groups_that_list(
        &self,
        fleet: &FleetView,
        mut groups: Vec<usize>,
        name: &str,
    ) -> Result<ServingGroups, Failure> {
        groups.retain(|&group| fleet.groups[group].lists(name) || fleet.groups[group].profile.is_none());
        if let Some(entry) = groups.iter().find_map(|&group| self.other_entry(fleet, group, name)) {
            return Err(unknown_model(entry).got(name));
        }
        Ok(ServingGroups { groups, label: Some(self.entry.unwrap_or(name).to_owned()) })
    }

    fn groups_for_unlisted(&self, fleet: &FleetView, groups: Vec<usize>) -> Result<ServingGroups, Failure> {
        let names_of = |group: usize| fleet.groups[group].models().map(ModelList::names).unwrap_or_default();
        let entry = self.entry.map(str::to_owned);
        // SGLang would answer for any name, so the engine decides only where there is no other model to be had.
        let names = names_of(groups[0]);
        let has_own_rules =
            |name: &String| groups.iter().any(|&group| self.other_entry(fleet, group, name).is_some());
        if (names.len() == 1 || self.served.is_none())
            && groups.iter().all(|&group| fleet.groups[group].profile.is_some() && names_of(group) == names)
            && !names.iter().any(has_own_rules)
        {
            if let Some(served) = &self.served
                && [Some(served.as_str()), base_of(served)]
                    .into_iter()
                    .flatten()
                    .any(|name| fleet.once_listed(name, self.pools))
            {
                let message = format!(
                    "its backends now serve {} in its place; ask for that, or reload the gateway to accept the change",
                    names[0]
                );
                return Err(Failure::about(Cause::UnknownModel, "model", message).got(served));
            }
            return Ok(ServingGroups { groups, label: entry.or(names.first().cloned()) });
        }
        // A backend that has never answered, or does not list its models, may have this one.
        let unknown: Vec<_> =
            groups.iter().copied().filter(|&group| fleet.groups[group].models().is_none()).collect();
        if !unknown.is_empty() {
            return Ok(ServingGroups { groups: unknown, label: entry });
        }
        let lists = groups.iter().filter_map(|&group| fleet.groups[group].models());
        let names = lists.flat_map(|models| models.starting_with("").take(MAX_LISTED + 1));
        Err(match (&self.served, entry) {
            (Some(served), Some(entry)) => {
                let message = format!(
                    "no backend of model `{entry}` serves it; check its served_as against what they serve: {}",
                    list(names)
                );
                Failure::about(Cause::UnknownModel, "model", message).got(served)
            }
            (Some(served), None) => unknown_model(&list(names)).got(served),
            (None, _) => unnamed_model(names),
        })
    }

    /// Returns the entry of `[models]` whose rules a request under `*` would get round by asking this group for `name`.
    fn other_entry<'f>(&self, fleet: &'f FleetView, group: usize, name: &str) -> Option<&'f str> {
        if self.entry.is_some() {
            return None;
        }
        fleet.active.entry_for(&fleet.groups[group].pool, name)
    }

    /// Returns each kind of backend that serves the model and has answered, for comparing arms on. It is `None` if no
    /// backend can serve the model.
    pub fn classes(&self, fleet: &FleetView, endpoint: &Endpoint) -> Option<Vec<BackendClass>> {
        let serving = match self.serving_groups(fleet, endpoint) {
            Ok(serving) => serving,
            Err(failure) if failure.cause == Cause::NoBackend => return Some(Vec::new()),
            Err(_) => return None,
        };
        let name = self.served.as_deref().or(serving.label.as_deref());
        let mut seen: Vec<&BackendGroup> = Vec::new();
        let mut classes = Vec::new();
        for group in serving.groups.iter().map(|&group| &fleet.groups[group]) {
            let Some(profile) = &group.profile else { continue };
            if group.is_wholly_excluded() {
                continue;
            }
            if self.adapter_is_moved && !profile.may_serve(self.served.as_deref().unwrap_or_default()) {
                return None;
            }
            let is_alike = |other: &&BackendGroup| {
                other.pool == group.pool
                    && other.profile.as_ref().is_some_and(|its| its.has_settings(&profile.settings))
            };
            if !seen.iter().any(is_alike) {
                seen.push(group);
                let models = group.models().map(ModelList::names).unwrap_or_default();
                let class = BackendClass::new(&group.pool, &profile.settings, models, name);
                if !class.can_serve(endpoint) {
                    return None;
                }
                classes.push(class);
            }
        }
        Some(classes)
    }
}

/// Returns `None` if the configuration has no `[models]`.
fn find_entry<'c>(
    fleet: &'c FleetView,
    endpoint: &Endpoint,
    caller: Caller,
    name: Option<&str>,
) -> Result<Option<(&'c str, &'c Model)>, Failure> {
    let config = fleet.config();
    if config.models.is_empty() {
        return Ok(None);
    }
    let named_entries = config.models.iter().map(|(entry, model)| (entry.as_str(), model));
    let named_entries = named_entries.filter(|(entry, _)| *entry != ANY_MODEL);
    let usable_entries =
        || named_entries.clone().map(|(entry, _)| entry).filter(|entry| caller.may_use(entry));
    if let Some(name) = name {
        return config.model(name).map(Some).ok_or_else(|| unknown_model(&list(usable_entries())).got(name));
    }
    // A request without a name means the one model that has this endpoint.
    let mut offered = named_entries.clone().filter(|(_, model)| {
        fleet.has_empty_pool(&model.pools) || !fleet.groups_with(endpoint, &model.pools).is_empty()
    });
    match (offered.next(), offered.next()) {
        (Some(only), None) => Ok(Some(only)),
        (None, _) if config.models.contains_key(ANY_MODEL) => Ok(config.model(ANY_MODEL)),
        _ => Err(unnamed_model(usable_entries())),
    }
}

fn unknown_model(choices: &str) -> Failure {
    Failure::about(Cause::UnknownModel, "model", format!("no such model is served here; use {choices}"))
}

pub fn unnamed_model<'n>(choices: impl Iterator<Item = &'n str>) -> Failure {
    Failure::about(Cause::InvalidValue, "model", format!("name a model: {}", list(choices)))
}

fn list<'n>(names: impl Iterator<Item = &'n str>) -> String {
    let mut names: Vec<_> = names.collect();
    if names.is_empty() {
        return "one from /v1/models".into();
    }
    names.sort_unstable();
    names.dedup();
    let more = if names.len() > MAX_LISTED { ", or another from /v1/models" } else { "" };
    names.truncate(MAX_LISTED);
    format!("{}{more}", names.join(", "))
}
