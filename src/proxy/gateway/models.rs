//! The gateway's own answer to `/v1/models`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::Caller;
use super::target::{Candidate, offering};
use crate::core::config::{ANY_MODEL, base_of};
use crate::core::engine::Endpoint;
use crate::proxy::backends::FleetSnapshot;

/// The models that this caller can use. `None` if only the engines can say.
pub fn cards(lineup: &FleetSnapshot, caller: Caller) -> Option<Vec<serde_json::Value>> {
    let (config, mut cards) = (&lineup.config, BTreeMap::new());
    let card = |name: &str, backends: &[Candidate]| {
        let context = backends.iter().filter_map(|candidate| candidate.seen()?.settings.context).min();
        json!({"id": name, "object": "model", "created": 0, "owned_by": "tokenweir", "max_model_len": context})
    };
    let any = config.models.get(ANY_MODEL);
    if config.models.is_empty() || any.is_some() {
        for candidate in offering(lineup, any.map(|any| &any.pools[..]), &Endpoint::MODELS) {
            cards.extend(
                candidate
                    .models()
                    .iter()
                    .filter(|name| candidate.owner(config, name).is_none())
                    .map(|name| (name.clone(), card(name, std::slice::from_ref(&candidate)))),
            );
        }
    }
    for (name, model) in config.models.iter().filter(|(name, _)| *name != ANY_MODEL) {
        let backends = offering(lineup, Some(&model.pools), &Endpoint::MODELS);
        let served = model.served_as.as_ref().unwrap_or(name);
        let listed = backends.iter().flat_map(Candidate::models);
        let adapters =
            listed.filter_map(|listed| listed.strip_prefix(base_of(listed).filter(|base| base == served)?));
        for name in
            BTreeSet::from_iter(adapters.chain([""])).into_iter().map(|adapter| format!("{name}{adapter}"))
        {
            cards.insert(name.clone(), card(&name, &backends));
        }
    }
    let usable = |(name, _): &(String, _)| caller.key.is_none_or(|key| key.may_use(name));
    (!cards.is_empty()).then(|| cards.into_iter().filter(usable).map(|(_, card)| card).collect())
}
