//! The gateway's own answer to `/v1/models`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::core::config::{ANY_MODEL, base_of};
use crate::core::engine::Endpoint;
use crate::core::fleet::{BackendGroup, FleetView, ModelList};
use crate::core::request::Caller;

/// Returns a card for each model that this caller can use, or `None` if only the engines can say.
pub fn model_cards(fleet: &FleetView, caller: Caller) -> Option<Vec<Value>> {
    let config = fleet.config();
    let groups_in =
        |pools| fleet.groups_with(&Endpoint::MODELS, pools).into_iter().map(|group| &fleet.groups[group]);
    let mut context_lengths = BTreeMap::new();
    let any_model = config.models.get(ANY_MODEL);
    if config.models.is_empty() || any_model.is_some() {
        for group in groups_in(any_model.map(|model| &model.pools[..]).unwrap_or_default()) {
            for name in group.models().map(ModelList::names).unwrap_or_default() {
                if fleet.active.entry_for(&group.pool, name).is_none() {
                    context_lengths.insert(name.clone(), context_length(group));
                }
            }
        }
    }
    for (entry, model) in config.models.iter().filter(|(entry, _)| *entry != ANY_MODEL) {
        let shortest = groups_in(&model.pools).filter_map(context_length).min();
        context_lengths.insert(entry.clone(), shortest);
        let served = model.served_as.as_ref().unwrap_or(entry);
        let adapter_prefix = format!("{served}:");
        for models in groups_in(&model.pools).filter_map(BackendGroup::models) {
            for adapter in models.starting_with(&adapter_prefix).filter(|name| base_of(name) == Some(served))
            {
                context_lengths.insert(format!("{entry}{}", &adapter[served.len()..]), shortest);
            }
        }
    }
    if context_lengths.is_empty() {
        return None;
    }
    let card = |(name, context): (String, Option<u64>)| json!({"id": name, "object": "model", "created": 0, "owned_by": "tokenweir", "max_model_len": context});
    Some(context_lengths.into_iter().filter(|(name, _)| caller.may_use(name)).map(card).collect())
}

fn context_length(group: &BackendGroup) -> Option<u64> {
    group.profile.as_ref()?.settings.context
}
