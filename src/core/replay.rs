//! Rebuilds a captured request as it ran: the client's body, the gateway's edits, and the values that were in effect.

use serde::Deserialize;
use serde_json::{Map, Value as JsonValue};
use toml::Spanned;

use crate::core::config::{Rules, Source};
use crate::core::engine::{Endpoint, EngineSettings, Param, ParamReading, Value};
use crate::core::record::view::{DecisionView, ParamsView, RequestView};
use crate::core::sampling::{Action, RequestBody, Rewrite, RuleContext, SamplingPlan};
use crate::core::sampling::{leave_no_trace, stateful_field};
use crate::core::wire::edit::Edits;
use crate::core::wire::json::{Json, quote};

/// The fields by which the gateway keeps callers apart. They change no answer, and a salt must not be stored.
const ISOLATION_FIELDS: [&str; 5] = ["cache_salt", "extra_key", "priority", "request_id", "cache_prompt"];
/// The other edits that a replay makes again from the record alone.
const REDONE_EDITS: [&str; 3] = ["model", "stream", "stream_options.include_usage"];

/// A file of the content folder, as far as a replay reads it.
#[derive(Deserialize)]
pub struct CapturedExchange {
    request: String,
    request_cut: bool,
    /// Release 0.1.0 kept none.
    edits: Option<Map<String, JsonValue>>,
    pub reply: String,
    reply_cut: bool,
}

/// Why a request cannot be sent again as it ran.
#[derive(Debug, thiserror::Error)]
pub enum NotReplayable {
    #[error("its capture was cut, at max_body or for lack of memory")]
    Cut,
    #[error("it reached no engine, or not to generate")]
    NothingGenerated,
    #[error("its `{0}` reads or leaves state at the engine")]
    Stateful(&'static str),
    #[error("its capture is from release 0.1.0, and lacks what the gateway made of `{0}`")]
    EditUnknown(String),
    #[error("its capture or its record is damaged: {0}")]
    Damaged(String),
    #[error("that engine would not run it as it ran: {0}")]
    Undeliverable(String),
}

/// Returns a plan's edits as a capture keeps them: each path with its new JSON text, or with `null` if it was removed.
pub fn edits_to_keep(plan: &SamplingPlan) -> Map<String, JsonValue> {
    let kept = plan.edits().iter().filter(|(path, _)| !ISOLATION_FIELDS.contains(path));
    kept.map(|(path, json)| (path.to_owned(), json.into())).collect()
}

/// Returns the endpoint of a request that an engine was asked to generate for.
pub fn endpoint_of(record: &RequestView) -> Result<&'static Endpoint, NotReplayable> {
    let endpoint = record.path.as_deref().and_then(Endpoint::find);
    let endpoint = endpoint.filter(|endpoint| endpoint.generates() && record.backend.is_some());
    endpoint.ok_or(NotReplayable::NothingGenerated)
}

/// Returns the body that runs as the recorded request did, on an engine with these settings. `served_as` takes the
/// place of the model that ran, and `salt` that of the cache's salt, if there was one.
pub fn body(
    record: &RequestView,
    capture: &CapturedExchange,
    settings: &EngineSettings,
    served_as: Option<&str>,
    salt: &str,
) -> Result<Vec<u8>, NotReplayable> {
    if capture.request_cut || capture.reply_cut {
        return Err(NotReplayable::Cut);
    }
    let endpoint = endpoint_of(record)?;
    let read =
        |bytes| RequestBody::read(endpoint, bytes).map_err(|failure| NotReplayable::Damaged(failure.message));
    let original = read(capture.request.as_bytes())?;
    if let Some(field) = stateful_field(&original) {
        return Err(NotReplayable::Stateful(field));
    }
    let params: ParamsView =
        serde_json::from_str(record.params()).map_err(|error| NotReplayable::Damaged(error.to_string()))?;
    let mut edits = gateway_edits(record, &params, capture)?;
    // The prompt must not land in a cache that others can probe, nor run at a priority that its key was denied.
    for path in record.edits() {
        match &*path {
            "cache_salt" | "extra_key" => edits.set(&path, quote(salt)),
            "cache_prompt" => edits.set(&path, "false"),
            "priority" => edits.remove(&path),
            _ => {}
        }
    }
    let mut rules = Rules::default();
    for (name, decision) in params.iter() {
        let Some(param) = Param::spelt(name).filter(|param| param.is_core()) else { continue };
        let is_ignored = decision.action.is(Action::Ignored);
        if is_ignored {
            edits.remove(endpoint.place(name));
        }
        // What the engine chose by itself is sent too, where a route takes it, because its defaults may have changed.
        let verb = if decision.sent.is_some() && !is_ignored { &mut rules.force } else { &mut rules.default };
        verb.extend(value_to_pin(param, decision).map(|value| (param, Spanned::new(0..0, value))));
    }
    let sent = edits.apply(original.bytes, original.json()).into_vec();
    let request = read(&sent)?;
    let renamed = record
        .served_model
        .as_deref()
        .filter(|_| capture.edits.is_none() && request.body.at("model").is_some());
    let served_as = served_as.or(renamed).map(str::to_owned);
    let context = RuleContext { arms: vec![&rules], served_as, lenient: true, ..RuleContext::default() };
    let mut plan = SamplingPlan::new(&request, &context, settings);
    if let Some(refusal) = plan.refusal {
        // The refusal's own advice is for a client under rules.
        let why = refusal.param.map(|param| format!("this route does not take its {param}"));
        return Err(NotReplayable::Undeliverable(why.unwrap_or(refusal.message)));
    }
    leave_no_trace(&mut plan, &request);
    Ok(plan.body(&request).map_or_else(|| sent.clone(), |edited| edited.into_vec()))
}

fn gateway_edits(
    record: &RequestView,
    params: &ParamsView,
    capture: &CapturedExchange,
) -> Result<Edits, NotReplayable> {
    let mut edits = Edits::default();
    let Some(kept) = &capture.edits else {
        let is_lost =
            |path: &String| !REDONE_EDITS.contains(&&**path) && !ISOLATION_FIELDS.contains(&&**path);
        let was_ruled = |(name, decision): &(&str, &DecisionView)| {
            !decision.source.is(Source::Client)
                && decision.sent.is_some()
                && !Param::spelt(name).is_some_and(Param::is_core)
        };
        let lost_param = params.iter().find(was_ruled).map(|(name, _)| name.to_owned());
        let lost = record.edits().into_iter().find(is_lost).or(lost_param);
        return lost.map_or(Ok(edits), |path| Err(NotReplayable::EditUnknown(path)));
    };
    for (path, json) in kept {
        match json.as_str() {
            Some(json) => edits.set(path, json),
            None => edits.remove(path),
        }
    }
    Ok(edits)
}

/// Returns `None` for a value that is not known or is off, which the body then says as well as we could.
fn value_to_pin(param: Param, decision: &DecisionView) -> Option<Value> {
    let effective = decision.effective?;
    // An engine would rewrite its own rewrite of a limit once more.
    let value = match (decision.rewrite.known(), decision.sent) {
        (Some(Rewrite::Context | Rewrite::LimitOffset), None) => return None,
        (Some(_), Some(sent)) if param == Param::MaxTokens => sent,
        _ => effective,
    };
    match param.read(Json::parse(value.get().as_bytes()).ok()?.non_null()?) {
        ParamReading::Plain(value) | ParamReading::Respelt(value) => Some(value),
        _ => None,
    }
}
