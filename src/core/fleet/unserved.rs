//! Finds the models that a configuration names and no backend serves.

use std::collections::BTreeSet;

use super::{BackendGroup, FleetView, is_among};
use crate::core::config::{ANY_MODEL, base_of};
use crate::core::drift::join;
use crate::core::engine::EngineFamily;

/// The most names that a message offers as alternatives.
const MAX_LISTED: usize = 5;

/// A name whose requests would get 404, from the gateway or from the engine.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "no backend serves `{name}`, which {user} needs; its backends serve {listed}: correct the name or \
     served_as, or load that model"
)]
pub struct UnservedModel {
    /// The model, arm or mirror that needs the name, such as ``model `qwen` ``.
    pub user: String,
    pub name: String,
    /// No pools means all.
    pools: Vec<String>,
    listed: String,
}

impl FleetView {
    pub fn unserved_models(&self) -> Vec<UnservedModel> {
        let config = self.config();
        let mut unserved = Vec::new();
        let mut require = |user: &dyn Fn() -> String, name: &str, pools: &[String]| {
            if let Some(listed) = self.listed_instead_of(name, pools) {
                let model = UnservedModel { user: user(), name: name.into(), pools: pools.into(), listed };
                if unserved.last() != Some(&model) {
                    unserved.push(model);
                }
            }
        };
        for (entry, model) in &config.models {
            require(&|| format!("model `{entry}`"), model.served_as.as_ref().unwrap_or(entry), &model.pools);
        }
        for experiment in &config.experiments {
            for arm in experiment.arms().filter(|arm| arm.served_as.is_some() || arm.pools.is_some()) {
                for (entry, model) in experiment.models(&config.models) {
                    let name = arm.served_as.as_deref().or(model.served_as.as_deref()).unwrap_or(entry);
                    let user = || format!("arm `{}` of `{}`", arm.name, experiment.name);
                    require(&user, name, arm.pools.as_ref().unwrap_or(&model.pools));
                }
            }
        }
        for mirror in
            config.mirrors.iter().filter(|mirror| mirror.served_as.is_some() || mirror.pools.is_some())
        {
            for (entry, model) in config.models.iter().filter(|(entry, _)| mirror.covers_model(Some(entry))) {
                let name = mirror.served_as.as_ref().or(model.served_as.as_ref()).unwrap_or(entry);
                require(
                    &|| format!("mirror `{}`", mirror.name),
                    name,
                    mirror.pools.as_ref().unwrap_or(&model.pools),
                );
            }
            if let (Some(name), Some(pools)) = (&mirror.served_as, &mirror.pools) {
                require(&|| format!("mirror `{}`", mirror.name), name, pools);
            }
        }
        unserved
    }

    /// Returns the models that these pools serve, if it is certain that `name` is not one of them.
    fn listed_instead_of(&self, name: &str, pools: &[String]) -> Option<String> {
        let is_used =
            |group: &&BackendGroup| is_among(&group.pool, pools) && !self.active.only_prefills(&group.pool);
        let profiles: Option<Vec<_>> =
            self.groups.iter().filter(is_used).map(|group| group.profile.as_ref()).collect();
        let profiles = profiles.filter(|profiles| !profiles.is_empty())?;
        let names = [Some(name), base_of(name)];
        let is_served =
            profiles.iter().any(|profile| names.iter().flatten().any(|name| profile.may_serve(name)));
        if is_served || name == ANY_MODEL || self.has_empty_pool(pools) {
            return None;
        }
        let lists = profiles.iter().filter_map(|profile| profile.models.as_deref());
        let listed = BTreeSet::from_iter(lists.flat_map(|models| models.starting_with("").take(MAX_LISTED)));
        // With only one model to be had, the engine is asked. All but vLLM then answer to any name.
        let is_strict =
            profiles.iter().any(|profile| profile.settings.dialect.engine.family == EngineFamily::Vllm);
        (listed.len() != 1 || is_strict || self.once_listed(name, pools))
            .then(|| Vec::from_iter(listed.into_iter().take(MAX_LISTED)).join(", "))
    }
}

impl UnservedModel {
    /// Returns a finding's message about those of `all` that are looked for in this pool.
    pub fn in_pool(all: &[Self], pool: &str) -> Option<String> {
        join(all.iter().filter(|model| is_among(pool, &model.pools)).map(Self::to_string))
    }
}
