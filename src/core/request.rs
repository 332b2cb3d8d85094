//! A request that has arrived whole, parsed once. It owns its bytes, so it can wait in a queue, be planned again or
//! move to another task.

mod browser;
mod caller;
mod coding;
mod form;
mod routes;
mod sequences;
mod token;

use std::borrow::Cow;

use bytes::Bytes;
use http::request::Parts;

pub use self::browser::{check_page, is_from_browser, is_origin_of, is_own_host, requested_host};
pub use self::caller::{Admission, Caller, Credentials, bearer, presented_token};
pub use self::coding::ContentCoding;
use self::form::Form;
#[cfg(test)]
pub use self::routes::find_endpoint;
pub use self::routes::{
    endpoint_of, is_response_id, leaves_model_path, model_id, strip_root_path, surface_of,
};
pub use self::sequences::MAX_SEQUENCES;
#[cfg(test)]
pub use self::token::tests::TestProvider;
pub use self::token::{TokenError, VerifiedToken};
use crate::core::config::Size;
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::sampling::{RequestBody, SamplingPlan};
use crate::core::wire::json::Json;
use crate::core::wire::pieces::Pieces;

pub struct ParsedRequest {
    pub head: Parts,
    pub endpoint: &'static Endpoint,
    pub credentials: Credentials,
    body: IndexedBytes,
    /// The client's bytes, if they are a form. `body` then holds its fields.
    form: Option<Box<Form>>,
}

type OptionalBody<'a> = Option<RequestBody<'a>>;

self_cell::self_cell!(
    /// The body's JSON, and the index that points into it.
    struct IndexedBytes {
        owner: Bytes,
        #[covariant]
        dependent: OptionalBody,
    }
);

impl ParsedRequest {
    /// Refuses a body that is not what its endpoint takes: a form for audio, and else one JSON object. Where no rule
    /// applies it may be anything, but a form that says it is one must be clear.
    pub fn parse(
        head: Parts,
        endpoint: &'static Endpoint,
        credentials: Credentials,
        bytes: Bytes,
    ) -> Result<Self, Failure> {
        let form = if is_form(&head, endpoint) {
            Some(Box::new(Form::read(&head.headers, bytes.clone())?))
        } else if endpoint.surface == Surface::Audio {
            let message =
                "this path takes a form; send `multipart/form-data`, with the fields `file` and `model`";
            return Err(Failure::new(Cause::MalformedBody, message));
        } else {
            None
        };
        let json = form.as_ref().map_or(bytes, |form| form.fields_as_json());
        let body = IndexedBytes::try_new(json, |bytes| match RequestBody::read(endpoint, bytes) {
            Ok(body) => Ok(Some(body)),
            Err(_) if is_opaque(endpoint) => Ok(None),
            Err(failure) => Err(failure),
        })?;
        Ok(Self { head, endpoint, credentials, body, form })
    }

    pub fn bytes(&self) -> &Bytes {
        self.form.as_ref().map_or(self.body.borrow_owner(), |form| form.bytes())
    }

    /// Returns the bytes to send under `plan`, or `None` if they are the client's own.
    pub fn edited(&self, plan: &SamplingPlan) -> Option<Pieces> {
        let edited = plan.body(self.body()?)?;
        let Some(form) = &self.form else { return Some(edited.into_pieces(self.bytes())) };
        // No sampling rule applies to a form, so a plan changes only its model.
        let fields = edited.into_vec();
        Some(form.with_model(&Json::parse(&fields).ok()?.at("model")?.str()?))
    }

    /// Returns the memory that parsing has added to the client's bytes.
    pub fn index_size(&self) -> usize {
        // A form's names are kept in its parts, and again in the JSON of its fields.
        let fields = if self.is_form() { 2 * self.body.borrow_owner().len() } else { 0 };
        fields + self.body().map_or(0, RequestBody::heap_size)
    }

    pub fn is_form(&self) -> bool {
        self.form.is_some()
    }

    /// Returns `None` for an opaque request whose body is neither JSON nor a form.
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
            Surface::Responses | Surface::Other => {
                self.body()?.body.at("previous_response_id").and_then(Json::str)
            }
            Surface::StoredResponse => routes::stored_response_id(self.head.uri.path()).map(Cow::Borrowed),
            _ => None,
        }
    }
}

/// Returns whether the request's body is to be read as a form.
pub fn is_form(head: &Parts, endpoint: &Endpoint) -> bool {
    matches!(endpoint.surface, Surface::Audio | Surface::Other)
        && !head.method.is_safe()
        && Form::is_announced(&head.headers)
}

fn is_opaque(endpoint: &Endpoint) -> bool {
    matches!(endpoint.surface, Surface::Other | Surface::Models | Surface::StoredResponse)
}

pub fn body_too_large(limit: usize) -> Failure {
    Failure::new(Cause::BodyTooLarge, format!("the body is over {}", Size(limit as u64)))
}
