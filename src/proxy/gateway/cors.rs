//! CORS, where keys are required. A preflight cannot carry a key, so it must not reach an engine, and the gateway
//! answers it. That gives a page nothing: its real request still needs a key.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;

use crate::core::config::Config;

/// Returns whether the gateway's own replies to this request need CORS headers.
pub fn applies(config: &Config, head: &Parts) -> bool {
    config.requires_key() && head.headers.contains_key(header::ORIGIN)
}

/// Returns whether the request is a preflight that the gateway has to answer.
pub fn is_preflight(config: &Config, head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && applies(config, head)
        && head.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
}

pub fn preflight_reply(head: &Parts) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::default());
    *reply.status_mut() = StatusCode::NO_CONTENT;
    // A wildcard would not cover `Authorization`, so the reply repeats what was asked for.
    for (asked, allowed) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        if let Some(value) = head.headers.get(asked) {
            reply.headers_mut().insert(allowed, value.clone());
        }
    }
    reply.headers_mut().insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    reply
}

/// Returns the CORS headers for a head that goes out before the engine's. It is `None` if only the engine can say
/// whether the page may read the reply.
pub fn for_early_head(config: &Config, head: &Parts) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    if applies(config, head) {
        allow_reading(&mut headers);
    } else if head.headers.contains_key(header::ORIGIN) {
        return None;
    }
    Some(headers)
}

/// Lets a page read a reply of the gateway's own, such as why its key was refused.
pub fn allow_reading(reply: &mut HeaderMap) {
    reply.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    reply.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
}
