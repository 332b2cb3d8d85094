//! What a backend's `/v1/models` says. With many adapters that is a long text, so it is indexed once.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::core::engine::EngineFamily;
use crate::core::fleet::ModelList;
use crate::core::wire::json::{Document, Json};
use crate::proxy::net::FetchedReply;

const MAX_MODELS: usize = 4096;
/// The most base models that the setting `model` names.
const MAX_BASES: usize = 8;
const MAX_NAME: usize = 256;

pub struct ModelListing<'r> {
    /// It is `None` if the backend refused, or did not answer with JSON.
    document: Option<Document<'r>>,
}

impl<'r> ModelListing<'r> {
    pub fn read(reply: &'r FetchedReply) -> Self {
        Self { document: if reply.status.is_success() { Document::parse(&reply.body).ok() } else { None } }
    }

    pub fn first_card(&self) -> Option<Json<'_>> {
        self.cards()?.items().next()
    }

    /// Returns the models, each as a request has to spell it. If those are the same as in `previous`, it returns that.
    pub fn models(&self, family: EngineFamily, previous: Option<&Arc<ModelList>>) -> Option<Arc<ModelList>> {
        let names = self.cards()?.items().filter_map(|card| name_in_requests(card, family));
        let names: Vec<_> = names.filter(|name| name.len() <= MAX_NAME).take(MAX_MODELS).collect();
        match previous {
            Some(previous) if names == previous.names() => Some(previous.clone()),
            _ => Some(Arc::new(ModelList::new(names.into_iter().map(Cow::into_owned).collect()))),
        }
    }

    /// Returns the names and the paths of the base models, as one text. Adapters come and go, so they are left out.
    pub fn base_models(&self) -> Option<String> {
        let mut names = BTreeSet::new();
        for card in self.cards()?.items().filter(|card| card.at("parent").is_none()).take(MAX_BASES) {
            let both = ["id", "root"].into_iter().filter_map(|field| card.at(field)?.str());
            names.extend(both.filter(|name| name.len() <= MAX_NAME));
        }
        (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))
    }

    fn cards(&self) -> Option<Json<'_>> {
        self.document.as_ref()?.json().at("data")
    }
}

fn name_in_requests(card: Json<'_>, family: EngineFamily) -> Option<Cow<'_, str>> {
    let id = card.at("id")?.str()?;
    if family.splits_adapters()
        && let Some(base) = card.at("parent").and_then(Json::str)
    {
        return Some(format!("{base}:{id}").into());
    }
    Some(id)
}
