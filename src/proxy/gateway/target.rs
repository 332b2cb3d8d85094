//! Which model a request means, and which backends serve it.

use std::sync::Arc;

use super::Caller;
use crate::core::config::{ANY_MODEL, Config, Model, base_of};
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::experiment::{BackendClass, Treatment};
use crate::proxy::backends::{Backend, BackendInfo, FleetSnapshot, View};

/// What the configuration makes of the name that the client sent.
#[derive(Clone)]
pub struct Wanted<'c> {
    pub model: Option<&'c Model>,
    /// The name in `[models]`, unless that is `*`.
    pub entry: Option<&'c str>,
    /// The engine's name for it; `None` leaves that to the engine.
    pub served: Option<String>,
    /// `None` is all of them.
    pub pools: Option<&'c [String]>,
    /// The client's name for it, if that may have an adapter. Else empty.
    adapted: String,
    /// An arm has put that adapter on another base, which may not have it.
    is_moved: bool,
}

pub struct Candidate {
    pub backend: Arc<Backend>,
    pub view: View,
}

const MAX_LISTED: usize = 12;

impl<'c> Wanted<'c> {
    /// `is_offered` says whether a model has a backend for this endpoint, to tell which one a request without a name means.
    pub fn of(
        config: &'c Config,
        caller: Caller,
        name: Option<&str>,
        is_offered: impl Fn(&Model) -> bool,
    ) -> Result<Self, Failure> {
        let usable = |entry: &str| entry != ANY_MODEL && caller.key.is_none_or(|key| key.may_use(entry));
        let choices = || list(config.models.keys().map(String::as_str).filter(|entry| usable(entry)));
        let found = match name {
            _ if config.models.is_empty() => None,
            Some(name) => Some(config.model(name).ok_or_else(|| unknown_model(&choices()).got(name))?),
            None => {
                let named =
                    config.models.iter().filter(|(entry, model)| *entry != ANY_MODEL && is_offered(model));
                match named.collect::<Vec<_>>()[..] {
                    [(entry, model)] => Some((entry.as_str(), model)),
                    [] if config.models.contains_key(ANY_MODEL) => config.model(ANY_MODEL),
                    _ => {
                        return Err(Failure::about(
                            Cause::InvalidValue,
                            "model",
                            format!("name a model: {}", choices()),
                        ));
                    }
                }
            }
        };
        let (entry, model) =
            (found.map(|found| found.0).filter(|entry| *entry != ANY_MODEL), found.map(|found| found.1));
        if !caller.key.is_none_or(|key| key.may_use(name.or(entry).unwrap_or(ANY_MODEL))) {
            let allowed = list(caller.key.iter().flat_map(|key| &key.models).flatten().map(String::as_str));
            return Err(Failure::about(
                Cause::ModelForbidden,
                "model",
                format!("this key may use only {allowed}"),
            ));
        }
        let adapter = name.zip(entry).and_then(|(name, entry)| name.strip_prefix(entry)).unwrap_or_default();
        let renamed =
            model.and_then(|model| model.served_as.as_ref()).map(|served| format!("{served}{adapter}"));
        Ok(Self {
            model,
            entry,
            served: renamed.or(name.or(entry).map(str::to_owned)),
            pools: model.map(|model| &model.pools[..]),
            adapted: name.filter(|name| base_of(name).is_some()).unwrap_or_default().into(),
            is_moved: false,
        })
    }

    /// What an experiment may call it, given the client's name for it.
    pub fn names<'n>(&self, name: Option<&'n str>) -> Vec<&'n str>
    where
        'c: 'n,
    {
        [self.entry, name, name.and_then(base_of)].into_iter().flatten().collect()
    }

    /// As its arms would have it.
    pub fn under<'t>(&self, treatment: &Treatment<'t>) -> Wanted<'t>
    where
        'c: 't,
    {
        Wanted {
            served: treatment.served_as(&self.adapted).or(self.served.clone()),
            is_moved: treatment.moves_adapter(&self.adapted),
            pools: treatment.pools().or(self.pools),
            ..self.clone()
        }
    }

    /// The name to write into the body, where it is not the client's.
    pub fn renaming(&self, endpoint: &Endpoint, name: Option<&str>) -> Option<String> {
        // The native routes have no model to name.
        self.served.clone().filter(|served| {
            name != Some(served) && (name.is_some() || endpoint.surface != Surface::Generate)
        })
    }

    /// The backends that serve it, up or not, and its name for metrics.
    pub(super) fn backends(
        &self,
        lineup: &FleetSnapshot,
        endpoint: &Endpoint,
    ) -> Result<(Vec<Candidate>, Option<String>), Failure> {
        let mut all = offering(lineup, self.pools, endpoint);
        // A pool that discovery has left empty may have the route or the model again in a moment.
        let awaited = || lineup.has_empty(self.pools).then(unavailable);
        if all.is_empty() {
            awaited().map_or(Ok(()), Err)?;
            return Err(Failure::new(
                Cause::UnknownPath,
                format!("no backend of this model has {}; use /v1/completions", endpoint.path),
            ));
        }
        let served = self.served.as_deref();
        let owner = |candidate: &Candidate, name: &str| {
            candidate.owner(&lineup.config, name).filter(|_| self.entry.is_none())
        };
        let lists =
            |candidate: &Candidate, name: &str| candidate.models().iter().any(|listed| listed == name);
        // An adapter that none lists may have been loaded since the last look.
        let mut names = [served, served.and_then(base_of)].into_iter().flatten();
        if let Some(name) = names.find(|name| all.iter().any(|candidate| lists(candidate, name))) {
            all.retain(|candidate| lists(candidate, name) || candidate.seen().is_none());
            if let Some(entry) = all.iter().find_map(|candidate| owner(candidate, name)) {
                return Err(unknown_model(entry).got(name));
            }
            return Ok((all, Some(self.entry.unwrap_or(name).to_owned())));
        }
        awaited().filter(|_| served.is_some()).map_or(Ok(()), Err)?;
        // SGLang would answer for any name, so the engine decides only where there is no other model to be had.
        let first = all[0].models();
        let alike = all.iter().all(|candidate| candidate.seen().is_some() && candidate.models() == first);
        let has_own_rules = |name: &String| all.iter().any(|candidate| owner(candidate, name).is_some());
        if alike && (first.len() == 1 || served.is_none()) && !first.iter().any(has_own_rules) {
            let label = self.entry.map(str::to_owned).or(first.first().cloned());
            return Ok((all, label));
        }
        let choices = list(all.iter().flat_map(Candidate::models).map(String::as_str));
        // One that has never answered, or will not list its models, may have it.
        all.retain(|candidate| candidate.seen().is_none_or(|seen| seen.models.is_none()));
        match (served, self.entry) {
            _ if !all.is_empty() => Ok((all, self.entry.map(str::to_owned))),
            (Some(served), Some(entry)) => {
                let message = format!(
                    "no backend of model `{entry}` serves it; check its served_as, for they serve {choices}"
                );
                Err(Failure::about(Cause::UnknownModel, "model", message).got(served))
            }
            (Some(served), None) => Err(unknown_model(&choices).got(served)),
            (None, _) => {
                Err(Failure::about(Cause::InvalidValue, "model", format!("name a model: {choices}")))
            }
        }
    }
}

impl Wanted<'_> {
    /// Each kind of backend that serves it, as far as they have been seen; `None` if none does.
    pub(super) fn venues(&self, lineup: &FleetSnapshot, endpoint: &Endpoint) -> Option<Vec<BackendClass>> {
        let (mut backends, label) = match self.backends(lineup, endpoint) {
            Err(failure) => return (failure.cause == Cause::NoBackend).then(Vec::new),
            Ok(found) => found,
        };
        backends.retain(|candidate| !candidate.view.excluded);
        let served = self.served.as_deref().unwrap_or_default();
        if self.is_moved && backends.iter().filter_map(Candidate::seen).any(|seen| !seen.may_serve(served)) {
            return None;
        }
        let kind = |candidate: &Candidate| {
            (candidate.seen().map(|seen| seen.profile), candidate.backend.pool.clone())
        };
        backends.sort_by_cached_key(kind);
        backends.dedup_by_key(|candidate| kind(candidate));
        let venue = |candidate: &Candidate| {
            let name = self.served.as_deref().or(label.as_deref());
            Some(BackendClass::new(
                &candidate.backend.pool,
                &candidate.seen()?.settings,
                candidate.models(),
                name,
            ))
        };
        Some(backends.iter().filter_map(venue).collect())
    }
}

impl Candidate {
    pub fn seen(&self) -> Option<&Arc<BackendInfo>> {
        self.view.seen.as_ref()
    }

    /// The entry in `[models]` that stands for its model `name`, or for the base of that. `*` is no way round that entry's rules.
    pub fn owner<'c>(&self, config: &'c Config, name: &str) -> Option<&'c str> {
        let stands_for = |(entry, model): &(&String, &Model)| {
            let served = model.served_as.as_ref().unwrap_or(entry);
            (served == name || base_of(name) == Some(served)) && model.pools.contains(&self.backend.pool)
        };
        config.models.iter().find(stands_for).map(|(entry, _)| entry.as_str())
    }

    pub fn models(&self) -> &[String] {
        self.seen().and_then(|seen| seen.models.as_deref()).unwrap_or_default()
    }
}

/// The backends in these pools that have this endpoint, or may.
pub fn offering(lineup: &FleetSnapshot, pools: Option<&[String]>, endpoint: &Endpoint) -> Vec<Candidate> {
    let in_pools =
        lineup.backends.iter().filter(|backend| pools.is_none_or(|pools| pools.contains(&backend.pool)));
    let offers = |candidate: &Candidate| {
        !endpoint.generates()
            || candidate.seen().is_none_or(|seen| seen.settings.dialect.route(endpoint).is_some())
    };
    in_pools
        .map(|backend| Candidate { backend: backend.clone(), view: backend.view() })
        .filter(offers)
        .collect()
}

pub fn unavailable() -> Failure {
    Failure::new(Cause::NoBackend, "no backend that can take this request is up; try again shortly")
}

fn unknown_model(choices: &str) -> Failure {
    Failure::about(Cause::UnknownModel, "model", format!("no such model is served here; use {choices}"))
}

fn list<'n>(names: impl Iterator<Item = &'n str>) -> String {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    names.dedup();
    let more = if names.len() > MAX_LISTED { ", or another from /v1/models" } else { "" };
    names.truncate(MAX_LISTED);
    if names.is_empty() { "one from /v1/models".into() } else { format!("{}{more}", names.join(", ")) }
}
