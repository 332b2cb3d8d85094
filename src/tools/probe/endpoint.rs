//! The probe's only I/O: blocking requests to an OpenAI-style server.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde_json::Value;
use tokio::runtime::Handle;

use super::ProbeError;
use super::reply::{RequestFailure, describe_error};
use crate::core::config::BaseUrl;
use crate::proxy::net::HttpClient;

/// The server under test. Its methods block, and must be called on a multi-threaded runtime.
pub struct ProbeTarget {
    pub client: HttpClient,
    pub url: BaseUrl,
    pub authorization: Option<HeaderValue>,
    pub timeout: Duration,
}

impl ProbeTarget {
    /// Returns the first model that the server lists, and how many it lists.
    pub fn first_model(&self) -> Result<(String, usize), ProbeError> {
        let (status, body) = self.fetch("/v1/models", None).map_err(ProbeError::Models)?;
        let list: Value = serde_json::from_slice(&body).unwrap_or_default();
        // The name goes into the JSON report, which leaves some control characters unescaped.
        let first = list["data"][0]["id"]
            .as_str()
            .filter(|name| !name.contains(crate::core::wire::is_control_or_bidi));
        match (first, list["data"].as_array()) {
            (Some(first), Some(all)) if status.is_success() => Ok((first.to_owned(), all.len())),
            _ => Err(ProbeError::Models(RequestFailure::Failed(describe_error(status, &body)))),
        }
    }

    pub fn chat(&self, body: &Value) -> Result<(StatusCode, Bytes), RequestFailure> {
        self.fetch("/v1/chat/completions", Some(body.to_string().into()))
    }

    fn fetch(&self, path: &str, json: Option<Bytes>) -> Result<(StatusCode, Bytes), RequestFailure> {
        let url = self.url.join(path);
        let fetch = self.client.fetch(&url, json, self.authorization.as_ref(), self.timeout);
        let fetched = tokio::task::block_in_place(|| Handle::current().block_on(fetch));
        fetched
            .map(|reply| (reply.status, reply.body))
            .map_err(|source| RequestFailure::NoReply { url, source })
    }
}
