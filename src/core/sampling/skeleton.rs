//! A body's skeleton is the body without its text. It gets the same plan as the body itself, and most
//! requests of one client have the same skeleton, so it is the key of the plan cache.

use std::sync::Arc;

use crate::core::engine::Endpoint;
use crate::core::wire::json::{Kind, Member, Object};

/// The longest skeleton, which has room for most schemas.
const MAX_SKELETON: usize = 4096;
/// The members besides the prompt that differ from one request to the next and do not affect sampling.
pub(super) const LABELS: [&str; 6] =
    ["user", "prompt_cache_key", "safety_identifier", "request_id", "rid", "previous_response_id"];

/// It stands for the client's own seed. Clients that send one send another with each request.
pub(super) const ANY_SEED: &str = "2147450879";

/// Returns the skeleton, in which every member keeps its place and its kind, or `None` if it is too long.
pub(super) fn of(endpoint: &Endpoint, body: &Object) -> Option<Arc<str>> {
    write(endpoint, body.members().iter(), MAX_SKELETON, own_seed(body).is_some()).map(Into::into)
}

/// Returns the seed that a skeleton has [`ANY_SEED`] for: a plain whole number, given once.
pub(super) fn own_seed(body: &Object) -> Option<u64> {
    let mut seeds = body.members().iter().filter(|member| member.name == "seed");
    seeds.next().filter(|_| seeds.next().is_none())?.value.raw().parse().ok().filter(|&seed| seed < 1 << 53)
}

/// Returns the skeleton of only these members, or `None` if it is longer than `limit`.
pub(super) fn of_members<'m>(
    endpoint: &Endpoint,
    members: impl Iterator<Item = &'m Member<'m>>,
    limit: usize,
) -> Option<String> {
    write(endpoint, members, limit, false)
}

fn write<'m>(
    endpoint: &Endpoint,
    members: impl Iterator<Item = &'m Member<'m>>,
    limit: usize,
    hides_seed: bool,
) -> Option<String> {
    let mut skeleton = String::with_capacity(256);
    skeleton.push('{');
    for Member { name, key, value } in members {
        let is_text = || endpoint.prompt.iter().chain(&LABELS).any(|text| text == name);
        let value = match value.kind() {
            Kind::String if is_text() => "\"\"",
            // An empty list of tools overrides nothing. The first byte tells, without a walk through the first item.
            Kind::Array if is_text() && value.raw()[1..].trim_ascii_start().starts_with(']') => "[]",
            Kind::Array if is_text() => "[0]",
            Kind::Number if hides_seed && name == "seed" => ANY_SEED,
            _ => value.raw(),
        };
        if skeleton.len() + key.raw().len() + value.len() > limit {
            return None;
        }
        skeleton.extend([if skeleton.len() > 1 { "," } else { "" }, key.raw(), ":", value]);
    }
    skeleton.push('}');
    Some(skeleton)
}
