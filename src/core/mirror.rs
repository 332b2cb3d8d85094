//! What makes a request a mirror's copy, and how a copy compares with its original.

use http::request::Parts;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::core::answer::Answer;
use crate::core::config::{Config, Mirror};
use crate::core::engine::{Cause, Failure, Outcome, Param};
use crate::core::experiment::{ARM_HEADER, ChosenArms};
use crate::core::fleet::ActiveConfig;
use crate::core::metric::{BuiltInMetric, RequestFacts};
use crate::core::record::{AttemptCause, MeasuredArm, Pair, PairSide, RequestRecord};
use crate::core::request::Admission;
use crate::core::routing::{KeyId, Tenant};
use crate::core::sampling::{RequestBody, Sampling};
use crate::core::wire::json::Json;

/// The priority of a copy. No key has a lower one.
pub const COPY_PRIORITY: i32 = -1000;
/// These name the original, or would put the copy into its client's trace.
const ORIGINALS_HEADERS: [&str; 5] =
    ["x-request-id", "x-override-rid", ARM_HEADER, "traceparent", "tracestate"];
/// The places where a request asks for JSON by a type that starts with `json`, and where it does by a schema.
const FORMAT_TYPES: [&str; 3] = ["response_format.type", "text.format.type", "output_config.format.type"];
const SCHEMAS: [&str; 4] = [
    "structured_outputs.json",
    "structured_outputs.json_object",
    "json_schema",
    "sampling_params.json_schema",
];

/// Marks a request as a copy. It travels in the extensions of the request's head, where no client can put it.
#[derive(Clone)]
pub struct CopyOf {
    pub mirror: String,
    pub phase: String,
    /// The original's id.
    pub original: String,
}

/// One of the two requests of a pair, after its end.
pub struct Ended<'a> {
    pub record: &'a RequestRecord,
    /// The reply's bytes, if all of them were kept.
    pub reply: Option<&'a [u8]>,
}

impl CopyOf {
    /// Returns the mirrors that copy this request. Its id decides whether it is in their share.
    pub fn draw(config: &Config, id: &str, model: Option<&str>, key: Option<&str>) -> Vec<Self> {
        let is_exact = key.and_then(|name| config.keys.get(name)).is_some_and(|key| key.exact);
        let copies = |mirror: &&Mirror| {
            let seed = xxh3_64_with_seed(mirror.name.as_bytes(), 0);
            let draw = (xxh3_64_with_seed(id.as_bytes(), seed) >> 11) as f64 / (1_u64 << 53) as f64;
            // No rule may change an exact key's values.
            draw < mirror.share && mirror.covers(model, key) && (!is_exact || mirror.rules.is_empty())
        };
        let mark = |mirror: &Mirror| Self {
            mirror: mirror.name.clone(),
            phase: mirror.phase.clone(),
            original: id.into(),
        };
        config.mirrors.iter().filter(copies).map(mark).collect()
    }

    /// Fails if a reload has removed or changed the mirror.
    pub fn mirror_in<'c>(&self, config: &'c Config) -> Result<&'c Mirror, Failure> {
        let mirror = config.mirror(&self.mirror).filter(|mirror| mirror.phase == self.phase);
        mirror.ok_or_else(|| Failure::new(Cause::ShuttingDown, "the mirror has ended"))
    }

    /// Returns the part of an original's head that its copies have.
    pub fn head_of(original: &Parts) -> Parts {
        let mut head = original.clone();
        head.extensions.clear();
        if let Some(admission) = original.extensions.get::<Admission>() {
            head.extensions.insert(admission.clone());
        }
        for name in ORIGINALS_HEADERS {
            head.headers.remove(name);
        }
        head
    }

    /// Marks such a head as this copy's, which runs under the arms that the original had.
    pub fn mark(&self, mut head: Parts, original: &RequestRecord) -> Parts {
        let arms =
            MeasuredArm::all_in(&original.experiments).into_iter().map(|arm| (arm.experiment, arm.arm));
        head.extensions.insert(ChosenArms(arms.collect()));
        head.extensions.insert(self.clone());
        head
    }
}

/// Returns the tenant that all copies are on the engines where their originals' key would be `own`. No key pays for it.
pub fn copies_tenant(own: Tenant) -> Tenant {
    Tenant {
        key: KeyId(u64::MAX),
        scope: own.scope,
        priority: COPY_PRIORITY - 1,
        outranked_by: u8::MAX,
        ..Tenant::default()
    }
}

/// Returns whether an engine broke under the original, so that its copy must stay away from users' backends.
pub fn endangers_users(original: &RequestRecord, mirror: &Mirror, active: &ActiveConfig) -> bool {
    let attempts = original.attempts.iter().chain(original.prefill.iter().flat_map(|leg| &leg.attempts));
    let is_shared = |pool: &String| {
        let prefill = active.config.prefill_side(pool);
        active.serves_users(pool) || prefill.is_some_and(|side| active.works_for_users(&side.pool))
    };
    attempts.filter_map(|attempt| attempt.error).any(AttemptCause::may_have_killed_engine)
        && mirror.pools.as_ref().is_none_or(|pools| pools.iter().any(is_shared))
}

pub fn compare(request: &RequestBody, original: Ended, copy: Ended) -> Pair {
    let records = [original.record, copy.record];
    let answers = [original, copy].map(|ended| ended.answer());
    let is_json_type =
        |path: &&str| request.body.at(path).and_then(Json::str).is_some_and(|it| it.starts_with("json"));
    let wants_json = FORMAT_TYPES.iter().any(is_json_type)
        || SCHEMAS.iter().any(|path| request.body.at(path).is_some())
        || answers.iter().flatten().any(Answer::is_json_document);
    let offers_tools = request.body.at("tools").is_some_and(|tools| tools.items().next().is_some());
    let side = |record: &RequestRecord, answer: Option<&Answer>| {
        let facts = RequestFacts::from(record);
        let figure = |metric: BuiltInMetric| Some(metric.measure(&facts)?.total);
        PairSide {
            pool: record.pool.clone(),
            served_model: record.served_model.clone(),
            weights: record.weights.map(|id| id.to_string()),
            error: figure(BuiltInMetric::Error) == Some(1.0),
            ttft_ms: figure(BuiltInMetric::TtftMs),
            duration_ms: figure(BuiltInMetric::DurationMs),
            output_tokens: figure(BuiltInMetric::OutputTokens),
            cut_off: figure(BuiltInMetric::CutOff).map(|share| share == 1.0),
            json_parses: answer.filter(|_| wants_json).and_then(Answer::is_json),
            calls_tool: answer.filter(|_| offers_tools).map(|answer| answer.tool_calls_parse().is_some()),
            tool_calls_parse: answer.and_then(Answer::tool_calls_parse),
        }
    };
    Pair {
        original: side(records[0], answers[0].as_ref()),
        copy: side(records[1], answers[1].as_ref()),
        differ_in: differences(records[0], records[1]),
        greedy: records.iter().all(|record| record.sampling == Sampling::Greedy),
        same_answer: answers[0].as_ref().zip(answers[1].as_ref()).map(|(one, other)| one == other),
    }
}

impl Ended<'_> {
    fn answer(&self) -> Option<Answer> {
        let reply = self.reply.filter(|_| self.record.outcome == Outcome::Ok)?;
        Answer::read(self.record.surface, reply)
    }
}

/// Returns the settings that are known for both requests, and differ.
fn differences(original: &RequestRecord, copy: &RequestRecord) -> Vec<String> {
    fn differ<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
        one.zip(other).is_some_and(|(one, other)| one != other)
    }
    let settings = [
        ("pool", differ(original.pool.as_ref(), copy.pool.as_ref())),
        ("served_model", differ(original.served_model.as_ref(), copy.served_model.as_ref())),
        ("mode", differ(original.mode, copy.mode)),
    ];
    let params = Param::ALL.iter().map(|&param| {
        // A parameter that a record leaves out was neither sent nor set.
        let value = |record: &RequestRecord| match record.params.get(param) {
            Some(decision) => decision.effective.clone(),
            None => Some(param.neutral()),
        };
        (param.name(), differ(value(original), value(copy)))
    });
    settings
        .into_iter()
        .chain(params)
        .filter(|(_, differs)| *differs)
        .map(|(name, _)| name.to_owned())
        .collect()
}
