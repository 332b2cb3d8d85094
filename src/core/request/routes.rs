//! Which endpoint a method and a path mean.

use http::Method;

use crate::core::config::Config;
use crate::core::engine::{Cause, Endpoint, Failure, Surface};

const ADMIN_PATHS: [&str; 5] = ["/health", "/healthz", "/ready", "/readyz", "/metrics"];
/// Only this much of an unknown path is compared with the known ones.
const MAX_COMPARED: usize = 64;

/// Paths match letter for letter: engines decode `%63ompletions`, and no rule would see that.
pub fn find_endpoint(config: &Config, method: &Method, path: &str) -> Result<&'static Endpoint, Failure> {
    let (endpoint, methods): (_, &[Method]) = if let Some(endpoint) = Endpoint::find(path) {
        (endpoint, &[Method::POST])
    } else if config.pass_paths.iter().any(|passed| passed == path) {
        return Ok(&Endpoint::OTHER);
    } else if path == Endpoint::MODELS.path {
        (&Endpoint::MODELS, &[Method::GET])
    } else if stored_response_id(path).is_none() {
        return Err(unknown_path(path));
    } else if path.ends_with("/cancel") {
        (&Endpoint::STORED_RESPONSE, &[Method::POST])
    } else {
        (&Endpoint::STORED_RESPONSE, &[Method::GET, Method::DELETE])
    };
    if methods.contains(method) {
        Ok(endpoint)
    } else if method == Method::OPTIONS {
        // A browser's preflight is the engine's to answer.
        Ok(&Endpoint::OTHER)
    } else {
        Err(Failure::new(Cause::WrongMethod, format!("this path takes {}", methods[0])).got(method.as_str()))
    }
}

/// Returns the API in whose shape a request is answered. A near miss such as `/v1/messages/` has no endpoint, and
/// still gets its error in that API's shape.
pub fn surface_of(endpoint: Option<&Endpoint>, path: &str) -> Surface {
    let endpoint = endpoint.or_else(|| Endpoint::find(path.trim_end_matches('/')));
    endpoint.map_or(Surface::Other, |endpoint| endpoint.surface)
}

/// Returns the id in `/v1/responses/ID` or `/v1/responses/ID/cancel`.
pub(super) fn stored_response_id(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(Endpoint::STORED_RESPONSE.path)?;
    let id = rest.strip_suffix("/cancel").unwrap_or(rest);
    // The engines keep other routes here too, such as `render`.
    let is_id = id.starts_with("resp")
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    is_id.then_some(id)
}

fn unknown_path(path: &str) -> Failure {
    if ADMIN_PATHS.contains(&path) {
        let message = "/healthz, /readyz and /metrics are on the admin port, not on this one";
        return Failure::new(Cause::UnknownPath, message).got(path);
    }
    let typed = &path[..path.floor_char_boundary(MAX_COMPARED)];
    let known = Endpoint::ALL.iter().chain([&Endpoint::MODELS]).map(|endpoint| endpoint.path);
    let nearest = known.min_by_key(|known| strsim::levenshtein(typed, known)).unwrap_or_default();
    let message = format!("this path is not served; the nearest is {nearest}, and pass_paths opens others");
    Failure::new(Cause::UnknownPath, message).got(path)
}
