//! The prefill leg of a request to a decode pool.

use serde::Serialize;
use strum::IntoStaticStr;

use super::{AttemptRecord, RouteRecord};
use crate::core::measure::ShortId;

#[derive(Clone, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct PrefillRecord {
    pub pool: String,
    /// Why nothing was handed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<SkipReason>,
    /// The worker that handed the prompt over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<ShortId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<ShortId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<RouteRecord>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<AttemptRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SkipReason {
    /// The prompt is too short to be worth a transfer.
    Short,
    /// So is the part of it that the decode worker has not cached.
    Cached,
    /// A handover carries one sequence.
    SeveralSequences,
    /// The prompt's logprobs are computed with the prompt, and are not handed over.
    PromptLogprobs,
    /// The request reads or leaves state at the decode worker, or brings its own handover.
    Stateful,
    /// The decode worker cannot take a handover by any protocol that the gateway speaks.
    OtherEngine,
    /// No prefill worker that has the model takes requests.
    NoWorker,
    /// The prefill worker refused the request, so the decode worker is left to say why.
    Refused,
    /// The prefill workers that were tried have failed.
    Failed,
    /// The prefill worker answered without a handover.
    NoHandover,
}

impl PrefillRecord {
    /// Returns the pool, the backend and the route of the worker whose cache the request's usage is about.
    pub fn handed_over_by(&self) -> Option<(&str, &str, &RouteRecord)> {
        Some((&self.pool, self.backend.as_deref()?, self.route.as_ref()?))
    }
}
