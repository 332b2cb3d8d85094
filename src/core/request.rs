//! A request that has arrived whole, parsed once. It owns its bytes, so it can wait in a queue, be planned again or
//! move to another task.

mod caller;
mod coding;
mod routes;

use std::borrow::Cow;

use bytes::Bytes;
use http::request::Parts;

pub use self::caller::{Caller, Credentials, bearer};
pub use self::coding::ContentCoding;
pub use self::routes::{find_endpoint, surface_of};
use crate::core::config::Size;
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::sampling::RequestBody;
use crate::core::wire::json::Json;

pub struct ParsedRequest {
    pub head: Parts,
    pub endpoint: &'static Endpoint,
    pub credentials: Credentials,
    body: IndexedBytes,
}

type OptionalBody<'a> = Option<RequestBody<'a>>;

self_cell::self_cell!(
    /// The client's bytes, and the index that points into them.
    struct IndexedBytes {
        owner: Bytes,
        #[covariant]
        dependent: OptionalBody,
    }
);

impl ParsedRequest {
    /// Refuses a body that is not one JSON object, unless no rule applies on its endpoint.
    pub fn parse(
        head: Parts,
        endpoint: &'static Endpoint,
        credentials: Credentials,
        bytes: Bytes,
    ) -> Result<Self, Failure> {
        let body = IndexedBytes::try_new(bytes, |bytes| match RequestBody::read(endpoint, bytes) {
            Ok(body) => Ok(Some(body)),
            Err(_) if is_opaque(endpoint) => Ok(None),
            Err(failure) => Err(failure),
        })?;
        Ok(Self { head, endpoint, credentials, body })
    }

    pub fn bytes(&self) -> &Bytes {
        self.body.borrow_owner()
    }

    /// Returns `None` for an opaque request whose body is not JSON.
    pub fn body(&self) -> Option<&RequestBody<'_>> {
        self.body.borrow_dependent().as_ref()
    }

    /// Returns whether the request passes through without needing a body or a model.
    pub fn is_opaque(&self) -> bool {
        is_opaque(self.endpoint)
    }

    pub fn streams(&self) -> bool {
        self.body().is_some_and(RequestBody::streams)
    }

    /// Returns whether it is safe for two engines to run the request. Nothing is known of a path in `pass_paths`.
    pub fn is_repeatable(&self) -> bool {
        self.endpoint.surface != Surface::Other || self.head.method.is_idempotent()
    }

    /// Returns the id of the stored response that the request reads, cancels or continues.
    pub fn stored_response_id(&self) -> Option<Cow<'_, str>> {
        match self.endpoint.surface {
            Surface::Responses => self.body()?.body.at("previous_response_id").and_then(Json::str),
            Surface::StoredResponse => routes::stored_response_id(self.head.uri.path()).map(Cow::Borrowed),
            _ => None,
        }
    }
}

fn is_opaque(endpoint: &Endpoint) -> bool {
    matches!(endpoint.surface, Surface::Other | Surface::Models | Surface::StoredResponse)
}

pub fn body_too_large(limit: usize) -> Failure {
    Failure::new(Cause::BodyTooLarge, format!("the body is over {}", Size(limit as u64)))
}
