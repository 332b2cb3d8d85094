//! Tells the console what would happen to a request, without sending it.

use std::time::Duration;

use http::request::Parts;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::AdminError;
use crate::core::config::Config;
use crate::core::explain::{TrialRequest, explain, parse_header};
use crate::core::record::Time;
use crate::core::request::{Credentials, presented_token};
use crate::proxy::gateway::Gateway;

const MAX_BODY: usize = 1 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADERS: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainRequest {
    path: String,
    /// Each is written like `x-user-id: 42`.
    #[serde(default)]
    headers: Vec<String>,
    key: Option<String>,
    /// The body stays text, because a parsed one has lost its duplicate keys and the spelling of its numbers.
    body: String,
}

impl ExplainRequest {
    pub async fn read(body: Incoming) -> Result<Self, AdminError> {
        let upload = Limited::new(body, MAX_BODY).collect();
        let bytes = match tokio::time::timeout(UPLOAD_TIMEOUT, upload).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                let advice = "that is over 1 MiB; shorten the prompt, or use `tokenweir explain`";
                return Err(AdminError::new(StatusCode::PAYLOAD_TOO_LARGE, advice));
            }
            Ok(Err(error)) => return Err(AdminError::bad_request(error)),
            Err(_) => {
                let message = format!("no body within {UPLOAD_TIMEOUT:?}");
                return Err(AdminError::new(StatusCode::REQUEST_TIMEOUT, message));
            }
        };
        serde_json::from_slice(&bytes).map_err(AdminError::bad_request)
    }

    pub fn explain(self, gateway: &Gateway) -> Result<Value, AdminError> {
        let snapshot = gateway.registry.snapshot();
        let head = self.head()?;
        let (credentials, key_note) = credentials(snapshot.config(), &head, self.key);
        let trial = TrialRequest {
            head,
            credentials,
            body: self.body.into(),
            time: Time(Timestamp::now()),
            admission: gateway.check_audit_log(),
        };
        // Digests under the log's key would let the caller test guesses against the log, and no others are of use.
        let mut explanations = explain(&snapshot.view, trial, &gateway.guards.stops(), &|_| String::new());
        for explanation in &mut explanations {
            explanation.record.prompt_digest = None;
            for exposure in explanation.record.experiments.values_mut() {
                exposure.unit = None;
            }
        }
        Ok(json!({"plans": explanations, "key_note": key_note}))
    }

    fn head(&self) -> Result<Parts, AdminError> {
        if self.headers.len() > MAX_HEADERS {
            return Err(AdminError::bad_request(format!("there are over {MAX_HEADERS} headers")));
        }
        let Ok(request) = Request::post(&self.path).body(()) else {
            return Err(AdminError::bad_request("write the path like /v1/chat/completions"));
        };
        let (mut head, ()) = request.into_parts();
        for (index, line) in self.headers.iter().enumerate() {
            let Some((name, value)) = parse_header(line) else {
                let advice = format!("write header {} like `x-user-id: 42`", index + 1);
                return Err(AdminError::bad_request(advice));
            };
            head.headers.append(name, value);
        }
        Ok(head)
    }
}

/// Decides who sends the request. If the headers compete with a key that was chosen by name, it also says which counts.
fn credentials(config: &Config, head: &Parts, chosen: Option<String>) -> (Credentials, Option<String>) {
    let Some(name) = chosen else { return (Credentials::InHeaders, None) };
    if !head.headers.contains_key(header::AUTHORIZATION) && !head.headers.contains_key("x-api-key") {
        return (Credentials::KeyName(name), None);
    }
    if config.jwt.is_some() && presented_token(config, &head.headers).is_some() {
        let note = format!(
            "The token in the headers is not verified here. This is the plan for the key {name}, whichever key the \
             token stands for."
        );
        return (Credentials::KeyName(name), Some(note));
    }
    let note = format!(
        "The secret in the headers decides the key, as it does in a real request. Remove that header to plan for the \
         key that you chose, {name}."
    );
    (Credentials::InHeaders, Some(note))
}
