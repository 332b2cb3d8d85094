//! Takes one fingerprint of a backend's weights.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::join_all;

use super::{MeasuringClient, NoCompletion};
use crate::core::config::{BaseUrl, Pool};
use crate::core::engine::{Endpoint, Role};
use crate::core::fleet::{BackendInfo, WeightsSample};
use crate::core::measure::weights::{Fingerprint, PROMPTS, Reading, TopTokens, request};
use crate::core::record::clip;
use crate::core::wire::json::Json;
use crate::proxy::backends::EngineClient;
use crate::proxy::net::{RestartSigns, Transport, own_request_id};

/// The second reading sends this many prompts at once. A batch runs other kernels than a lone request, so the noise of
/// load shows on an idle engine too.
const BATCH: usize = 4;
/// An engine that has given no logprobs for so many prompts is not asked for the rest.
const GIVE_UP_AFTER: usize = 5;

/// One attempt at a fingerprint.
pub struct Fingerprinting {
    /// The `x-request-id` of each of its requests starts with this.
    pub id: String,
    pub requests: u64,
    pub system_fingerprint: Option<String>,
    pub result: Result<WeightsSample, NoFingerprint>,
}

/// Each message is a clause that can follow "because".
#[derive(Debug, thiserror::Error)]
pub enum NoFingerprint {
    #[error("{0}")]
    NotObservable(String),
    #[error("its completions fail ({0})")]
    Failed(String),
}

struct Reader<'a> {
    client: &'a MeasuringClient<'a>,
    id: &'a str,
    requests: AtomicU64,
}

/// Fingerprints a backend for a command that does not keep running.
pub async fn fingerprint_once(
    transport: &dyn Transport,
    url: &BaseUrl,
    pool: &Pool,
    info: &BackendInfo,
) -> Result<WeightsSample, NoFingerprint> {
    let engine = EngineClient { transport, url, pool, restart_signs: &RestartSigns::default() };
    fingerprint(&MeasuringClient::standalone(engine, info.settings()), info).await.result
}

/// Sends at most two requests for each of [`PROMPTS`].
pub async fn fingerprint(client: &MeasuringClient<'_>, info: &BackendInfo) -> Fingerprinting {
    let id = own_request_id();
    let reader = Reader { client, id: &id, requests: AtomicU64::new(0) };
    let mut system_fingerprint = None;
    let result = reader.sample(info, &mut system_fingerprint).await;
    let requests = reader.requests.into_inner();
    Fingerprinting { id, requests, system_fingerprint, result }
}

impl Reader<'_> {
    async fn sample(
        &self,
        info: &BackendInfo,
        system_fingerprint: &mut Option<String>,
    ) -> Result<WeightsSample, NoFingerprint> {
        let not_observable = |why: &str| NoFingerprint::NotObservable(why.into());
        if !self.client.may_generate().await? {
            return Err(not_observable(match info.settings().pairing.role {
                Some(Role::Decode) => "a decode worker of SGLang computes no prompt",
                _ => "only vLLM, SGLang and llama.cpp with one model that generates are measured",
            }));
        }
        // Adapters are listed after their base.
        let model =
            info.model_names().first().ok_or_else(|| not_observable("it does not list its models"))?;
        let batch = info.max_sequences.map_or(BATCH, |places| BATCH.min(places as usize).max(1));
        // On a busy engine no request is alone, and each waits for a step of the others.
        let alone =
            self.read(model, || if self.client.is_busy() { batch } else { 1 }, system_fingerprint).await?;
        let in_batch = self.read(model, || batch, system_fingerprint).await?;
        Ok(WeightsSample {
            fingerprint: Fingerprint::new(alone, &in_batch).ok_or_else(NoFingerprint::no_logprobs)?.into(),
            family: info.running.family,
            served_model: model.to_owned(),
        })
    }

    async fn read(
        &self,
        model: &str,
        at_once: impl Fn() -> usize,
        system_fingerprint: &mut Option<String>,
    ) -> Result<Reading, NoFingerprint> {
        let mut reading = Reading::default();
        while let Some(prompts) = PROMPTS[reading.0.len()..].chunks(at_once()).next() {
            self.requests.fetch_add(prompts.len() as u64, Ordering::Relaxed);
            let send =
                |prompt: &&str| self.client.send(self.id, Endpoint::COMPLETIONS, request(model, prompt));
            for reply in join_all(prompts.iter().map(send)).await {
                let body = reply?.body;
                reading.0.push(TopTokens::parse(&body));
                let json = Json::parse(&body).ok();
                *system_fingerprint =
                    json.and_then(|json| Some(clip(&json.at("system_fingerprint")?.str()?)));
            }
            if reading.0.iter().filter(|top| top.is_empty()).count() >= GIVE_UP_AFTER {
                return Err(NoFingerprint::no_logprobs());
            }
        }
        Ok(reading)
    }
}

impl NoFingerprint {
    fn no_logprobs() -> Self {
        Self::NotObservable("its completions have no top logprobs".into())
    }
}

impl From<NoCompletion> for NoFingerprint {
    fn from(error: NoCompletion) -> Self {
        match error {
            NoCompletion::Refused { reason, .. } => {
                Self::NotObservable(format!("it refuses a completion with logprobs ({reason})"))
            }
            NoCompletion::TryLater(reason) => Self::Failed(reason),
        }
    }
}
