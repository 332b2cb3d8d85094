//! What the audit log holds. `docs/audit.md` describes the format; keys are only ever added.

mod attempt;
mod finding;
mod measurement;
mod mirror;
mod prefill;
#[cfg(test)]
pub mod schema;
mod usage;
pub mod view;

use std::collections::BTreeMap;
use std::time::Duration;

pub use attempt::{AttemptCause, AttemptRecord};
pub use finding::{Finding, FindingCode};
use jiff::Timestamp;
pub use measurement::{MeasuredArm, MeasurementRecord};
pub use mirror::{DropReason, MirrorRecord, Pair, PairSide};
pub use prefill::{PrefillRecord, SkipReason};
use serde::{Serialize, Serializer};
pub use usage::{BackgroundEnd, Estimated, Usage, UsageRecord};

use crate::core::config::Mode;
use crate::core::engine::{Failure, Outcome, Surface};
use crate::core::experiment::Exposure;
use crate::core::measure::ShortId;
use crate::core::routing::RouteReason;
use crate::core::sampling::{
    CacheRecord, Mismatch, Params, PriorityRecord, Sampling, SamplingPlan, Warnings,
};

/// A line of the log other than a request's, without the keys that the writer adds to every line.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LogEntry {
    /// A check with the engine that ended after its request.
    Confirmation {
        time: Time,
        id: String,
        params: Params,
        mismatches: Vec<Mismatch>,
    },
    Finding {
        time: Time,
        cleared: bool,
        #[serde(flatten)]
        finding: Finding,
    },
    /// A score for an earlier request, which this replica need not have seen.
    Feedback {
        time: Time,
        id: String,
        metric: String,
        value: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<String>,
        /// Whether that key may score other keys' requests.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        scores_others: bool,
    },
    /// An experiment as it is set from now on.
    Experiment {
        time: Time,
        name: String,
        phase: String,
        #[serde(flatten)]
        #[cfg_attr(test, schemars(with = "schema::ExperimentKeys"))]
        design: serde_json::Value,
    },
    Measurement(Box<MeasurementRecord>),
    /// A reload. With `error`, it was refused and the old configuration stays.
    Reload {
        time: Time,
        config: String,
        changes: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    /// The rules of a configuration, or a part of them. Each segment repeats those that are in force.
    Rules {
        time: Time,
        config: String,
        /// The tables as the file has them, without secrets.
        #[cfg_attr(test, schemars(with = "BTreeMap<String, serde_json::Value>"))]
        values: serde_json::Map<String, serde_json::Value>,
    },
    /// What an id in requests' `settings` stands for. Each backend repeats its own every hour.
    Settings {
        time: Time,
        id: ShortId,
        pool: String,
        backend: String,
        /// The value of each setting that can be read, by its key in `expect`.
        values: BTreeMap<String, String>,
    },
    Start {
        time: Time,
        version: &'static str,
        config: String,
    },
    Stop {
        time: Time,
    },
    Usage(UsageRecord),
}

/// The line that every request leaves in the log, whether it was served, refused or abandoned.
///
/// It says what the client asked for, what was sent, what ran and how that is known. A value that is not known is
/// absent, and never a guess; only `usage` may hold estimates, which it names. It holds no prompt, reply, secret or
/// text of the engine's. Its keys and values are public: they may be added to, and never renamed or removed.
/// [`view::RequestView`] reads it back.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "type", rename = "request")]
pub struct RequestRecord {
    pub time: Time,
    pub id: String,
    /// The client's `x-request-id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The id in the reply's body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_id: Option<String>,
    /// The id of its trace, if its spans are exported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// The id of its server span in that trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span_id: Option<String>,
    /// It is there if the request is a mirror's copy, which has no `key` and is in no experiment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Box<MirrorRecord>>,
    pub config: String,
    pub surface: Surface,
    pub path: String,
    /// Whether the rules covered it: false for a path in `pass_paths`.
    #[serde(skip_serializing_if = "Clone::clone")]
    pub governed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_model: Option<String>,
    #[serde(serialize_with = "or_unknown")]
    #[cfg_attr(test, schemars(schema_with = "schema::mode_or_unknown"))]
    pub mode: Option<Mode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Who the identity provider says called, if the request had a token with its signature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    pub stream: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub experiments: BTreeMap<String, Exposure>,
    pub sampling: Sampling,
    pub params: Params,
    pub edits: Vec<String>,
    pub warnings: Warnings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<PriorityRecord>,
    /// The response that it made, or that it read, cancelled or deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_id: Option<String>,
    /// The stored response that it continued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_response_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// The backend's settings when the request was sent. A `settings` line with this id has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<ShortId>,
    /// The backend's weights when the request was sent, as `measurement` lines name them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<ShortId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<RouteRecord>,
    /// Each time that it was given to a backend, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<AttemptRecord>,
    /// It is there if the request was given to a decode pool. All other keys are about the decode worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<Box<PrefillRecord>>,
    /// How long it had waited, if it ended in the queue.
    #[serde(rename = "queue_ms", skip_serializing_if = "Option::is_none")]
    pub queue: Option<Millis>,
    /// How long it waited for room under its key's `concurrency`.
    #[serde(rename = "key_wait_ms", skip_serializing_if = "Option::is_none")]
    pub key_wait: Option<Millis>,
    /// The HTTP status. It is absent if the client left before there was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The status that a stream would have had, if its 200 had not gone out while it waited in the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_status: Option<u16>,
    pub outcome: Outcome,
    /// The gateway's own refusal or failure. It never holds an engine's text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_reason: Option<String>,
    #[serde(skip_serializing_if = "Usage::is_empty")]
    pub usage: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(schema_with = "schema::hash"))]
    pub prompt_digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(schema_with = "schema::hash"))]
    pub answer_digest: Option<String>,
    #[serde(rename = "ttft_ms", skip_serializing_if = "Option::is_none")]
    pub ttft: Option<Millis>,
    #[serde(rename = "duration_ms")]
    pub duration: Millis,
}

#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RouteRecord {
    pub reason: RouteReason,
    /// The data-parallel rank, if the backend has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u16>,
    /// Whether the queue held it back as a turn of a session.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    pub predicted_cached_tokens: u64,
    #[serde(rename = "queue_ms")]
    pub queue: Millis,
    pub attempts: u32,
}

/// The ids of a span, in hexadecimal as in a `traceparent` header.
pub struct SpanIds {
    pub trace_id: String,
    pub span_id: String,
}

/// A time that is written as RFC 3339 in UTC, always with milliseconds, so that the text sorts.
#[derive(Clone, Copy, Debug)]
pub struct Time(pub Timestamp);

/// A duration that is written in milliseconds, to the microsecond.
#[derive(Clone, Copy, Debug, Default)]
pub struct Millis(pub Duration);

/// The `v` of every line.
pub const FORMAT: u32 = 1;
/// The `mode` of a request whose mode is not known.
pub const UNKNOWN_MODE: &str = "unknown";
/// The largest score or figure whose square a report can still add up.
pub const MAX_MAGNITUDE: f64 = 1e100;
/// The most bytes that a record keeps of a client's model name, path or request id.
const MAX_TEXT: usize = 200;

impl RequestRecord {
    /// Starts a record whose outcome is `client_closed`, which is right if nothing else is ever set.
    pub fn new(id: String, time: Time, config: &str, surface: Surface, path: &str) -> Self {
        Self {
            time,
            id,
            request_id: None,
            reply_id: None,
            trace_id: None,
            span_id: None,
            mirror: None,
            prefill: None,
            config: config.to_owned(),
            surface,
            path: clip(path),
            governed: true,
            model: None,
            served_model: None,
            mode: None,
            key: None,
            subject: None,
            stream: false,
            experiments: BTreeMap::new(),
            sampling: Sampling::Unknown,
            params: Params::default(),
            edits: Vec::new(),
            warnings: Warnings::default(),
            cache: None,
            priority: None,
            response_id: None,
            previous_response_id: None,
            pool: None,
            backend: None,
            engine: None,
            settings: None,
            weights: None,
            route: None,
            attempts: Vec::new(),
            queue: None,
            key_wait: None,
            status: None,
            late_status: None,
            outcome: Outcome::ClientClosed,
            error: None,
            finish_reason: None,
            usage: Usage::default(),
            prompt_digest: None,
            answer_digest: None,
            ttft: None,
            duration: Millis::default(),
        }
    }

    /// Returns whether a prefill worker computed the prompt, so that `usage` has that one's cached tokens.
    pub fn was_handed_over(&self) -> bool {
        self.prefill.as_ref().is_some_and(|prefill| prefill.backend.is_some())
    }

    pub fn aliases(&self) -> Vec<String> {
        let others = [&self.request_id, &self.reply_id, &self.response_id].map(Option::as_deref);
        aliases(&self.id, Some(self.surface), others)
    }

    /// Takes the mode, the parameters, the edits and the warnings from a plan.
    pub fn follow(&mut self, plan: &SamplingPlan) {
        self.mode = plan.mode;
        self.sampling = plan.params.sampling();
        self.params.clone_from(&plan.params);
        self.edits.clone_from(&plan.edited);
        self.warnings.clone_from(&plan.warnings);
        self.cache = plan.isolation.as_ref().and_then(|isolation| isolation.cache.clone());
        self.priority = plan.isolation.as_ref().and_then(|isolation| isolation.priority);
    }

    /// Takes back what the plan would have sent, because nothing was.
    pub fn nothing_sent(&mut self) {
        self.params.nothing_sent();
        self.edits.clear();
        self.cache = None;
        if let Some(priority) = &mut self.priority {
            priority.sent = None;
        }
    }

    /// Records that the gateway itself answered, with this failure.
    pub fn fail(&mut self, failure: &Failure) {
        self.status = Some(failure.cause.status().as_u16());
        self.outcome = failure.cause.outcome();
        self.error = Some(failure.clone());
        self.sampling = Sampling::Unknown;
        self.params.nothing_ran();
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.3}", self.0))
    }
}

impl Serialize for Millis {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.number())
    }
}

impl Millis {
    pub fn number(self) -> f64 {
        self.0.as_micros() as f64 / 1000.0
    }
}

/// Returns our own id of a request, if `text` is a spelling of one. vLLM makes a reply's id of ours, as `chatcmpl-ID`,
/// and a ULID means the same in lower case.
pub fn own_id_in(text: &str) -> Option<String> {
    let bare = ["chatcmpl-", "cmpl-"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    bare.parse::<ulid::Ulid>().is_ok().then(|| bare.to_ascii_uppercase())
}

/// Returns the text by which any id that a client has seen is matched.
pub fn normal_id(text: &str) -> String {
    let text = text.trim();
    own_id_in(text).unwrap_or_else(|| clip(text))
}

/// Returns the other ids that a client may know a request by, each in its normal form. An id that only reads a stored
/// response is the name of the request that made it.
pub fn aliases(id: &str, surface: Option<Surface>, others: [Option<&str>; 3]) -> Vec<String> {
    let [request_id, reply_id, response_id] = others;
    let response_id =
        response_id.filter(|_| surface != Some(Surface::StoredResponse) && response_id != reply_id);
    let all = [request_id, reply_id, response_id].into_iter().flatten();
    all.map(normal_id).filter(|alias| alias != id && !alias.is_empty()).collect()
}

/// Cuts a client's text to the length that a record keeps.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}

fn or_unknown<S: Serializer>(mode: &Option<Mode>, serializer: S) -> Result<S::Ok, S::Error> {
    match mode {
        Some(mode) => mode.serialize(serializer),
        None => serializer.serialize_str(UNKNOWN_MODE),
    }
}
