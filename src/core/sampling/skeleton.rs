//! A body without its text. It gets the same plan as the body itself, and so do most other requests of its client.

use std::sync::Arc;

use crate::core::engine::Endpoint;
use crate::core::wire::json::{Kind, Member, Object};

/// Room for most schemas.
const MAX_SKELETON: usize = 4096;
/// Besides the prompt, these differ from one request to the next and have no say in sampling.
pub(super) const LABELS: [&str; 6] =
    ["user", "prompt_cache_key", "safety_identifier", "request_id", "rid", "previous_response_id"];

/// Every member keeps its place and its kind.
pub(super) fn of(endpoint: &Endpoint, body: &Object) -> Option<Arc<str>> {
    let mut skeleton = String::with_capacity(256);
    skeleton.push('{');
    for Member { name, key, value } in body.members() {
        let is_text = || endpoint.prompt.iter().chain(&LABELS).any(|text| text == name);
        let value = match value.kind() {
            Kind::String if is_text() => "\"\"",
            Kind::Array if is_text() => "[]",
            _ => value.raw(),
        };
        if skeleton.len() + key.raw().len() + value.len() > MAX_SKELETON {
            return None;
        }
        skeleton.extend([if skeleton.len() > 1 { "," } else { "" }, key.raw(), ":", value]);
    }
    skeleton.push('}');
    Some(skeleton.into())
}
