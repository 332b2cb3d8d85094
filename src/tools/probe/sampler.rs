//! Measures the sampler behind the URL, by the gateway's own method: did the values that were sent run?

use std::collections::HashMap;
use std::ops::RangeInclusive;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::reply::RequestFailure;
use super::session::{ProbeSession, merged};
use super::{ProbeError, ProbeEvent};
use crate::core::engine::{Dialect, Endpoint, Engine, EngineFamily, Param, Route};
use crate::core::measure::logprobs::{Completion, Step};
use crate::core::measure::sampler::{
    Claim, Progress, RankShare, SamplerMeasurement, SamplerResult, SamplerVerdict,
};
use crate::tools::report::format::count;

/// The measurement gives up after this many failed requests in a row.
const MAX_FAILURES: u32 = 4;
/// Outputs of this many tokens do not have the same logprobs by chance.
const DISTINCT_TOKENS: usize = 8;

/// What to send, and how much output to read.
pub struct SamplerPlan {
    pub claim: Claim,
    pub engine: Engine,
    pub tokens: RangeInclusive<u64>,
}

/// A finished measurement. It serializes as its result, and the rest is for the plots.
#[derive(Debug)]
pub struct SamplerReport {
    pub result: SamplerResult,
    pub progress: Vec<Progress>,
    pub rank_shares: Vec<RankShare>,
}

/// Exposes a response cache that gives each reply a new id. It maps the hash of an output to that of its prompt.
#[derive(Default)]
struct SeenOutputs(HashMap<u64, u64>);

/// Fails only if the server no longer answers at all.
pub fn measure(
    session: &mut ProbeSession,
    plan: &SamplerPlan,
    on_event: &mut dyn FnMut(ProbeEvent),
) -> Result<SamplerReport, ProbeError> {
    let dialect = Dialect::of(plan.engine.clone());
    let Some(route) = Endpoint::find("/v1/chat/completions").and_then(|chat| dialect.route(chat)) else {
        return Ok(plan.not_measured("the engine has no chat route"));
    };
    let planned = plan.fields(route);
    let switched_off = match plan.engine.family {
        EngineFamily::Openai => accepted_switches(session),
        _ => Map::new(),
    };
    let mut measurement = plan.start(session.fresh_seed().into());
    let mut seen = SeenOutputs::default();
    let mut failures = 0;
    let mut last_refusal = None;
    while let Some(request) = measurement.next_request() {
        let body = merged(switched_off.clone().into(), &request.body(&planned, route));
        match session.send_measuring(body.clone()).and_then(|reply| seen.admit(&body["messages"], reply)) {
            Ok(reply) => {
                (failures, last_refusal) = (0, None);
                measurement.add_reply(reply);
                on_event(ProbeEvent::Measuring(&measurement.result()));
            }
            Err(RequestFailure::Refused(why)) => {
                last_refusal = Some(why);
                measurement.add_refusal();
            }
            // Its earlier replies may be another run's, so none of them counts.
            Err(replayed @ RequestFailure::Replayed) => return Ok(plan.not_measured(&replayed.to_string())),
            Err(failure) if failures + 1 == MAX_FAILURES => {
                session.check_alive().map_err(ProbeError::ServerGone)?;
                let note =
                    format!("it ended early, since {MAX_FAILURES} requests in a row failed: {failure}");
                return Ok(SamplerReport::of(&measurement, Some(note)));
            }
            Err(_) => {
                failures += 1;
                measurement.add_failure();
            }
        }
    }
    Ok(SamplerReport::of(&measurement, last_refusal.map(|why| format!("the server said {why}"))))
}

/// Returns the fields outside the OpenAI API that switch off a default of the model, as far as the server takes them.
fn accepted_switches(session: &mut ProbeSession) -> Map<String, Value> {
    let switches = [("top_k", -1), ("min_p", 0), ("repetition_penalty", 1)];
    let is_accepted = |&(field, off): &(&str, i32)| {
        matches!(session.refusal(json!({session.limit_field: 1, field: off})), Ok(None))
    };
    switches.into_iter().filter(is_accepted).map(|(field, off)| (field.into(), off.into())).collect()
}

impl SamplerPlan {
    pub(super) fn not_measured(&self, why: &str) -> SamplerReport {
        let result = SamplerResult { message: format!("not measured: {why}"), ..self.start(0).result() };
        SamplerReport { result, progress: Vec::new(), rank_shares: Vec::new() }
    }

    fn start(&self, nonce: u64) -> SamplerMeasurement {
        SamplerMeasurement::new(self.claim, &self.engine, self.tokens.clone(), nonce)
    }

    /// Returns the claimed values under the engine's names.
    fn fields(&self, route: &Route) -> Map<String, Value> {
        let field = |param: Param| {
            let value = self.claim.value(param)?;
            let value = if param == Param::TopK { json!(value as u64) } else { json!(value) };
            Some((route.fields[param].written_as().to_owned(), value))
        };
        Claim::PARAMS.into_iter().filter_map(field).collect()
    }
}

impl SamplerReport {
    fn of(measurement: &SamplerMeasurement, note: Option<String>) -> Self {
        let mut result = measurement.result();
        if let Some(note) = note {
            result.message += &format!("; {note}");
        }
        Self { result, progress: measurement.progress().to_vec(), rank_shares: measurement.rank_shares() }
    }

    pub fn differs(&self) -> bool {
        self.result.verdict == SamplerVerdict::Differs
    }

    /// Returns the verdict in words.
    pub fn verdict(&self) -> String {
        self.result.verdict.to_string().replace('_', " ")
    }

    /// Returns a sentence on what was sent and how much was read.
    pub fn effort(&self) -> String {
        let SamplerResult { claimed, tokens, found_after, .. } = self.result;
        let certain = found_after.map(|tokens| format!(", of which {} made it certain", count(tokens)));
        format!("The probe sent {claimed} and read {} tokens{}.", count(tokens), certain.unwrap_or_default())
    }
}

impl Serialize for SamplerReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.result.serialize(serializer)
    }
}

impl SeenOutputs {
    /// Fails if another prompt got this very output, with the same logprobs.
    fn admit(&mut self, messages: &Value, reply: Completion) -> Result<Completion, RequestFailure> {
        if reply.steps.len() < DISTINCT_TOKENS {
            return Ok(reply);
        }
        let sampled = Vec::from_iter(reply.steps.iter().map(|Step { sampled, .. }| sampled));
        let prompt = xxh3_64(messages.to_string().as_bytes());
        match self.0.insert(xxh3_64(format!("{sampled:?}").as_bytes()), prompt) {
            Some(earlier) if earlier != prompt => Err(RequestFailure::Replayed),
            _ => Ok(reply),
        }
    }
}
