//! CORS, where keys are required. A preflight cannot carry a key, so it must not reach an engine, and
//! we answer it. That gives a page nothing: its real request still needs a key.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;

use crate::core::config::Config;

pub fn is_ours_to_answer(config: &Config, head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && config.requires_key()
        && [header::ORIGIN, header::ACCESS_CONTROL_REQUEST_METHOD]
            .iter()
            .all(|name| head.headers.contains_key(name))
}

pub fn preflight(head: &Parts) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::default());
    *reply.status_mut() = StatusCode::NO_CONTENT;
    // A wildcard would not cover `Authorization`.
    for (asked, allowed) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        reply.headers_mut().extend(head.headers.get(asked).map(|value| (allowed, value.clone())));
    }
    reply.headers_mut().insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    reply
}

/// Lets a page read a reply of our own, such as why its key was refused.
pub fn share(config: &Config, head: &Parts, reply: &mut HeaderMap) {
    if config.requires_key() && head.headers.contains_key(header::ORIGIN) {
        reply.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        reply.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
}
