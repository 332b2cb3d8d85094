//! The gateway's own answers to `/v1/models` and `/v1/models/ID`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::core::config::{ANY_MODEL, base_of};
use crate::core::engine::{Cause, Endpoint, Failure};
use crate::core::fleet::{BackendGroup, BackendProfile, FleetView, ModelList};
use crate::core::request::{Caller, leaves_model_path, model_id};

/// Returns the list of models, or the one card that `path` asks for. It is `None` if only the engines can say.
pub fn answer_models(fleet: &FleetView, caller: Caller, path: &str) -> Result<Option<Value>, Failure> {
    let models = usable_models(fleet, caller);
    let Some(id) = model_id(path) else { return Ok(models.as_ref().map(list)) };
    match models.as_ref().map(|models| models.get(&*id)) {
        Some(Some(context)) => Ok(Some(card(&id, *context))),
        None if caller.may_use(&id) && !leaves_model_path(&id) => Ok(None),
        // A model that the key may not use is answered like one that does not exist, since the list hides it too.
        _ => {
            let message = "no such model is served here; use one from /v1/models";
            Err(Failure::about(Cause::UnknownModel, "model", message).got(&id))
        }
    }
}

/// The last three members are the one page that Anthropic's SDK expects.
fn list(models: &BTreeMap<String, Option<u64>>) -> Value {
    let cards: Vec<_> = models.iter().map(|(name, context)| card(name, *context)).collect();
    json!({
        "object": "list",
        "data": cards,
        "has_more": false,
        "first_id": models.keys().next(),
        "last_id": models.keys().next_back(),
    })
}

/// The members up to `max_model_len` are OpenAI's and the engines', and the rest are Anthropic's.
fn card(name: &str, context: Option<u64>) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "tokenweir",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

/// Returns each model that this caller can use with its context length, or `None` if no model is known at all.
fn usable_models(fleet: &FleetView, caller: Caller) -> Option<BTreeMap<String, Option<u64>>> {
    let config = fleet.config();
    let groups_in =
        |pools| fleet.groups_with(&Endpoint::MODELS, pools).into_iter().map(|group| &fleet.groups[group]);
    let mut context_lengths = BTreeMap::new();
    let any_model = config.models.get(ANY_MODEL);
    if config.models.is_empty() || any_model.is_some() {
        for group in groups_in(any_model.map(|model| &model.pools[..]).unwrap_or_default()) {
            let listed = group.models().map(ModelList::names).unwrap_or_default();
            let has_entry = |name: &str| fleet.active.entry_for(&group.pool, name).is_some();
            let adapters = numbered_adapters(group).filter(|name| !base_of(name).is_some_and(has_entry));
            for name in listed.iter().cloned().chain(adapters).filter(|name| !has_entry(name)) {
                context_lengths.insert(name, context_length(group));
            }
        }
    }
    for (entry, model) in config.models.iter().filter(|(entry, _)| *entry != ANY_MODEL) {
        let shortest = groups_in(&model.pools).filter_map(context_length).min();
        context_lengths.insert(entry.clone(), shortest);
        let served = model.served_as.as_ref().unwrap_or(entry);
        let adapter_prefix = format!("{served}:");
        for adapter in groups_in(&model.pools).flat_map(numbered_adapters) {
            if let Some(number) = adapter.strip_prefix(&adapter_prefix) {
                context_lengths.insert(format!("{entry}:{number}"), shortest);
            }
        }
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
    context_lengths.retain(|name, _| caller.may_use(name));
    Some(context_lengths)
}

fn numbered_adapters(group: &BackendGroup) -> impl Iterator<Item = String> {
    group.profile.iter().flat_map(BackendProfile::numbered_adapters)
}

fn context_length(group: &BackendGroup) -> Option<u64> {
    group.profile.as_ref()?.settings.context
}
