//! Which endpoint a method and a path mean.

use std::borrow::Cow;

use http::request::Parts;
use http::{Method, Uri, header};
use percent_encoding::percent_decode_str;

use crate::core::config::{Config, below_root};
use crate::core::engine::{Cause, Endpoint, Failure, Surface};

const ADMIN_PATHS: [&str; 4] = ["/healthz", "/ready", "/readyz", "/metrics"];
/// Only this much of an unknown path is compared with the known ones.
const MAX_COMPARED: usize = 64;

/// Takes `root_path` off the request's path, and returns whether it was there. Rules, records and engines then see
/// the same path with the prefix as without it.
pub fn strip_root_path(config: &Config, head: &mut Parts) -> bool {
    let Some(root) = &config.root_path else { return false };
    let path = head.uri.path();
    // A prefix such as /inference also begins a path of ours, which must keep its meaning.
    if below_root(path, root).is_none() || served(path).is_some() {
        return false;
    }
    let rest = head.uri.path_and_query().and_then(|whole| below_root(whole.as_str(), root));
    let Some(Ok(uri)) = rest.map(Uri::try_from) else { return false };
    head.uri = uri;
    true
}

/// Returns the endpoint that a request is for, once [`strip_root_path`] has seen it.
pub fn endpoint_of(config: &Config, head: &Parts) -> Result<&'static Endpoint, Failure> {
    let path = head.uri.path();
    // Codex falls back to HTTP at once on a 426, and on any other status only after several tries.
    if asks_for_websocket(head) && served(path).is_some() && !config.passes(path) {
        let message = "WebSocket is not served; send plain HTTP, with `\"stream\": true` for a stream";
        return Err(Failure::new(Cause::NoWebsocket, message));
    }
    find_endpoint(config, &head.method, path)
}

/// Paths match letter for letter: engines decode `%63ompletions`, and no rule would see that.
pub fn find_endpoint(config: &Config, method: &Method, path: &str) -> Result<&'static Endpoint, Failure> {
    if config.passes(path) {
        return Ok(&Endpoint::OTHER);
    }
    let (endpoint, methods) = served(path).ok_or_else(|| unknown_path(path))?;
    if methods.contains(method) {
        Ok(endpoint)
    } else if method == Method::OPTIONS && !model_id(path).is_some_and(|id| leaves_model_path(&id)) {
        // A browser's preflight is the engine's to answer.
        Ok(&Endpoint::OTHER)
    } else {
        Err(Failure::new(Cause::WrongMethod, format!("this path takes {}", methods[0])).got(method.as_str()))
    }
}

/// Returns the endpoint that the gateway has at `path` under any configuration, and the methods that it takes.
fn served(path: &str) -> Option<(&'static Endpoint, &'static [Method])> {
    Some(if let Some(endpoint) = Endpoint::find(path) {
        (endpoint, &[Method::POST])
    } else if path == Endpoint::HEALTH.path {
        (&Endpoint::HEALTH, &[Method::GET, Method::HEAD])
    } else if path == Endpoint::MODELS.path {
        (&Endpoint::MODELS, &[Method::GET])
    } else if model_id(path).is_some() {
        (&Endpoint::MODEL, &[Method::GET])
    } else if stored_response_id(path).is_none() {
        return None;
    } else if path.ends_with("/cancel") {
        (&Endpoint::STORED_RESPONSE, &[Method::POST])
    } else {
        (&Endpoint::STORED_RESPONSE, &[Method::GET, Method::DELETE])
    })
}

fn asks_for_websocket(head: &Parts) -> bool {
    let lists = head.headers.get_all(header::UPGRADE).into_iter();
    let mut protocols = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    head.method == Method::GET && protocols.any(|name| name.trim_ascii().eq_ignore_ascii_case(b"websocket"))
}

/// Returns the API in whose shape a request is answered. A near miss such as `/v1/messages/` has no endpoint, and
/// still gets its error in that API's shape.
pub fn surface_of(endpoint: Option<&Endpoint>, path: &str) -> Surface {
    let endpoint = endpoint.or_else(|| Endpoint::find(path.trim_end_matches('/')));
    endpoint.map_or(Surface::Other, |endpoint| endpoint.surface)
}

/// Returns the name in `/v1/models/ID`. Some SDKs encode its slashes, and some do not.
pub fn model_id(path: &str) -> Option<Cow<'_, str>> {
    let id = percent_decode_str(path.strip_prefix(Endpoint::MODEL.path)?).decode_utf8().ok()?;
    (!id.is_empty()).then_some(id)
}

/// Returns whether a proxy in front of an engine could resolve `/v1/models/ID` to another route.
pub fn leaves_model_path(id: &str) -> bool {
    id.contains('%') || id.split(['/', '\\']).any(|segment| segment.starts_with(".."))
}

/// Returns the id in `/v1/responses/ID` or `/v1/responses/ID/cancel`.
pub(super) fn stored_response_id(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(Endpoint::STORED_RESPONSE.path)?;
    let id = rest.strip_suffix("/cancel").unwrap_or(rest);
    // The engines keep other routes here too, such as `render`.
    is_response_id(id).then_some(id)
}

pub fn is_response_id(text: &str) -> bool {
    text.starts_with("resp") && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

fn unknown_path(path: &str) -> Failure {
    if ADMIN_PATHS.contains(&path) {
        let message = "/healthz, /readyz and /metrics are on the admin port, not on this one";
        return Failure::new(Cause::UnknownPath, message).got(path);
    }
    let typed = &path[..path.floor_char_boundary(MAX_COMPARED)];
    let known = Endpoint::ALL.iter().chain([&Endpoint::MODELS]).map(|endpoint| endpoint.path);
    let nearest = known.map(|known| (strsim::levenshtein(typed, known), known)).min();
    let message = match nearest.filter(|(distance, known)| 3 * distance <= known.len()) {
        Some((_, known)) => format!("this path is not served; the nearest is {known}, and pass_paths opens others"),
        None => "this path is not served; the gateway forwards an engine's other routes only if pass_paths lists them".into(),
    };
    Failure::new(Cause::UnknownPath, message).got(path)
}
