//! The probe's only I/O: blocking requests to an OpenAI-style server.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde_json::Value;
use tokio::runtime::Handle;

use super::ProbeError;
use super::reply::{RequestFailure, describe_error};
use crate::core::config::BaseUrl;
use crate::core::engine::EngineFamily;
use crate::proxy::net::{FetchedReply, HttpClient, backoff};

/// How often a request is sent again after a 429.
const MAX_RETRIES: u32 = 4;
/// A server that asks for a longer pause than this has a limit that the probe cannot wait out.
const MAX_PAUSE: Duration = Duration::from_secs(90);

/// The server under test. Its methods block, and must be called on a multi-threaded runtime.
pub struct ProbeTarget {
    pub client: HttpClient,
    pub url: BaseUrl,
    pub authorization: Option<HeaderValue>,
    pub timeout: Duration,
}

/// What `/v1/models` says.
pub struct ListedModels {
    pub first: String,
    pub count: usize,
    /// The engine that owns all of the models, if there is one and it is known.
    pub engine: Option<EngineFamily>,
}

impl ProbeTarget {
    pub fn models(&self) -> Result<ListedModels, ProbeError> {
        let FetchedReply { status, body, .. } = self.fetch("/v1/models", None).map_err(ProbeError::Models)?;
        let list: Value = serde_json::from_slice(&body).unwrap_or_default();
        // The name goes into the JSON report, which leaves some control characters unescaped.
        let first = list["data"][0]["id"]
            .as_str()
            .filter(|name| !name.contains(crate::core::wire::is_control_or_bidi));
        match (first, list["data"].as_array()) {
            (Some(first), Some(all)) if status.is_success() => {
                let owner = |card: &Value| EngineFamily::of_owner(card["owned_by"].as_str()?);
                let engine =
                    owner(&all[0]).filter(|&engine| all.iter().all(|card| owner(card) == Some(engine)));
                Ok(ListedModels { first: first.to_owned(), count: all.len(), engine })
            }
            _ => Err(ProbeError::Models(RequestFailure::Failed(describe_error(status, &body)))),
        }
    }

    /// Sends a chat request, and waits out a rate limit. `on_pause` is told of each wait.
    pub fn chat(
        &self,
        body: &Value,
        on_pause: impl Fn(Duration),
    ) -> Result<(StatusCode, Bytes), RequestFailure> {
        let mut retries = 0;
        loop {
            let reply = self.fetch("/v1/chat/completions", Some(body.to_string().into()))?;
            let asked = backoff::retry_after(&reply.headers, jiff::Timestamp::now());
            let pause = backoff::delay(retries, asked, fastrand::f64());
            if reply.status != StatusCode::TOO_MANY_REQUESTS || retries == MAX_RETRIES || pause > MAX_PAUSE {
                return Ok((reply.status, reply.body));
            }
            on_pause(pause);
            wait_for(tokio::time::sleep(pause));
            retries += 1;
        }
    }

    fn fetch(&self, path: &str, json: Option<Bytes>) -> Result<FetchedReply, RequestFailure> {
        let url = self.url.join(path);
        wait_for(self.client.fetch(&url, json, self.authorization.as_ref(), self.timeout))
            .map_err(|source| RequestFailure::NoReply { url, source })
    }
}

fn wait_for<T>(future: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| Handle::current().block_on(future))
}
