//! Reads the console's question of what would happen to a body.

use std::time::Duration;

use http::request::Parts;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Refusal;
use crate::core::explain::{TrialRequest, explain};
use crate::core::record::Time;
use crate::core::request::Credentials;
use crate::proxy::audit;
use crate::proxy::gateway::Gateway;

const MAX_QUESTION: usize = 1 << 20;
const MAX_UPLOAD: Duration = Duration::from_secs(10);
const MAX_HEADERS: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    path: String,
    /// Each is written like `x-user-id: 42`.
    #[serde(default)]
    headers: Vec<String>,
    key: Option<String>,
    /// The body stays text, because a parsed one has lost its duplicate keys and the spelling of its numbers.
    body: String,
}

impl Question {
    pub async fn read(body: Incoming) -> Result<Self, Refusal> {
        let read = tokio::time::timeout(MAX_UPLOAD, Limited::new(body, MAX_QUESTION).collect()).await;
        let read =
            read.map_err(|_| (StatusCode::REQUEST_TIMEOUT, format!("no body within {MAX_UPLOAD:?}")))?;
        let bytes = read.map_err(|error| {
            if !error.is::<LengthLimitError>() {
                return bad(error);
            }
            let advice = "that is over 1 MiB; shorten the prompt, or use `tokenweir explain`";
            (StatusCode::PAYLOAD_TOO_LARGE, advice.to_owned())
        })?;
        serde_json::from_slice(&bytes.to_bytes()).map_err(bad)
    }

    pub fn answer(self, gateway: &Gateway) -> Result<Value, Refusal> {
        let trial = TrialRequest {
            head: self.head()?,
            credentials: self.key.map_or(Credentials::InHeaders, Credentials::KeyName),
            body: self.body.into(),
            time: Time(Timestamp::now()),
            admission: gateway.check_audit_log(),
        };
        // Digests under the log's key would let the caller test guesses against the log.
        let digest = |text: &[u8]| audit::digest(&blake3::hash(b""), text);
        let mut explanations = explain(&gateway.registry.snapshot().view, trial, &digest);
        for explanation in &mut explanations {
            explanation.record.prompt_digest = None;
            for exposure in explanation.record.experiments.values_mut() {
                exposure.unit = None;
            }
        }
        Ok(json!(explanations))
    }

    fn head(&self) -> Result<Parts, Refusal> {
        if self.headers.len() > MAX_HEADERS {
            return Err(bad(format!("there are over {MAX_HEADERS} headers")));
        }
        let request = Request::post(&self.path).body(());
        let (mut head, ()) =
            request.map_err(|_| bad("write the path like /v1/chat/completions"))?.into_parts();
        for (index, line) in self.headers.iter().enumerate() {
            let (name, value): (http::HeaderName, _) = line
                .split_once(':')
                .and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()))
                .ok_or_else(|| bad(format!("write header {} like `x-user-id: 42`", index + 1)))?;
            head.headers.append(name, value);
        }
        Ok(head)
    }
}

fn bad(why: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, why.to_string())
}
