//! A body without its text. It gets the same plan as the body itself, and so do most other requests of its client.

use std::sync::Arc;

use crate::api::Endpoint;
use crate::wire::json::{Kind, Member, Object};

/// Room for most schemas.
const MAX_GIST: usize = 4096;
/// Besides the prompt, these differ from one request to the next and have no say in sampling.
pub(super) const LABELS: [&str; 6] =
    ["user", "prompt_cache_key", "safety_identifier", "request_id", "rid", "previous_response_id"];

/// Every member keeps its place and its kind.
pub(super) fn of(endpoint: &Endpoint, body: &Object) -> Option<Arc<str>> {
    let mut gist = String::with_capacity(256);
    gist.push('{');
    for Member { name, key, value } in body.members() {
        let is_text = || endpoint.prompt.iter().chain(&LABELS).any(|text| text == name);
        let value = match value.kind() {
            Kind::String if is_text() => "\"\"",
            Kind::Array if is_text() => "[]",
            _ => value.raw(),
        };
        if gist.len() + key.raw().len() + value.len() > MAX_GIST {
            return None;
        }
        gist.extend([if gist.len() > 1 { "," } else { "" }, key.raw(), ":", value]);
    }
    gist.push('}');
    Some(gist.into())
}
