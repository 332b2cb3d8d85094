//! Tells the console what would happen to a request, without sending it.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::AdminError;
use crate::core::explain::{TrialRequest, explain};
use crate::core::record::Time;
use crate::core::request::Credentials;
use crate::proxy::audit;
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
        let trial = TrialRequest {
            head: self.head()?,
            credentials: self.key.map_or(Credentials::InHeaders, Credentials::KeyName),
            body: self.body.into(),
            time: Time(Timestamp::now()),
            admission: gateway.check_audit_log(),
        };
        // Digests under the log's key would let the caller test guesses against the log.
        let digest = |text: &[u8]| audit::digest(&blake3::hash(b""), text);
        let mut explanations =
            explain(&gateway.registry.snapshot().view, trial, &gateway.guards.stops(), &digest);
        for explanation in &mut explanations {
            explanation.record.prompt_digest = None;
            for exposure in explanation.record.experiments.values_mut() {
                exposure.unit = None;
            }
        }
        Ok(json!(explanations))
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

fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}
