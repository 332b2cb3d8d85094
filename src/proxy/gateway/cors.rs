//! CORS on the gateway's own replies.
//!
//! Where keys are required, any page may read them. A preflight cannot carry a key, so it must not reach an engine, and
//! the gateway answers it. That gives a page nothing: its real request still needs a key.
//!
//! Where they are not, the engines' policy says who may read them. The gateway still answers the preflight of a page that
//! it would refuse without a key, so that such a page reaches no engine and cannot fill the log.

mod engine_policy;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;

pub use self::engine_policy::EnginePolicy;
use super::Gateway;
use crate::core::config::Config;
use crate::core::request::Admission;

/// The page in a browser that sent a request.
#[derive(Clone)]
pub enum Page {
    /// Keys are required, so its origin does not matter.
    NeedsKey,
    /// It may read what the engines would let this origin read.
    From(HeaderValue),
}

impl Page {
    pub fn of(config: &Config, head: &Parts) -> Option<Self> {
        let origin = head.headers.get(header::ORIGIN)?;
        Some(if config.requires_key() { Self::NeedsKey } else { Self::From(origin.clone()) })
    }

    /// Lets the page read a reply of the gateway's own, such as why its request was refused, if it may.
    pub async fn allow_reading(&self, gateway: &Gateway, reply: &mut HeaderMap) {
        match self {
            Self::NeedsKey => {
                reply.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
                reply.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
            }
            Self::From(origin) => {
                let grant = Box::pin(gateway.engine_cors.grant_for(origin, &gateway.registry)).await;
                reply.extend(grant);
                reply.append(header::VARY, HeaderValue::from_static("Origin"));
            }
        }
    }

    /// Notes what an engine's reply lets the page read, which still holds when no engine can be asked.
    pub fn learn_from(&self, gateway: &Gateway, reply: &HeaderMap) {
        if let Self::From(origin) = self {
            gateway.engine_cors.observe(origin, reply, &gateway.config());
        }
    }
}

/// Returns whether the request is a preflight that the gateway has to answer.
pub fn is_preflight(config: &Config, head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && (config.requires_key() || Admission::page_refusal(head).is_some())
        && head.headers.contains_key(header::ORIGIN)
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
