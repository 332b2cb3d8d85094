//! Learns a model's defaults from an engine that resolves requests for us: through its render route if that is open,
//! and else from what `/v1/responses` echoes.

use std::time::Duration;

use http::StatusCode;
use serde_json::json;

use super::client::{EngineClient, json_of};
use crate::core::engine::{
    Cap, Defaults, Endpoint, EngineSettings, Evidence, KnownValue, Param, ParamReading, Route, Surface, Value,
};
use crate::core::wire::json::Json;
use crate::proxy::net::FetchedReply;

/// The most requests that asking for an echo has the engine run.
pub const MAX_ECHO_REQUESTS: u64 = 2;
/// An echo needs a turn in the engine's queue.
const PROBE_DEADLINE: Duration = Duration::from_secs(8);
/// An echo costs a few tokens, so a busy engine is not asked for ever.
const MAX_TRIES: u32 = 5;
/// These end a probe at its first word, whatever its limit.
const STOP: [&str; 4] = [" ", "e", "a", "\n"];
/// What vLLM's render route leaves out is at the default of its `SamplingParams`. This is that of `max_tokens`.
const RENDER_DEFAULT_LIMIT: u64 = 16;

#[derive(Clone, Default)]
pub struct ProbedDefaults {
    /// Whether the engine's render route is open.
    pub renders: bool,
    /// How many requests this inspection may have had the engine run.
    pub requests: u64,
    model: Option<Defaults>,
    cap: Option<Cap>,
    /// How often an echo has been tried since the engine started.
    tries: u32,
}

/// What vLLM's render route made of a request.
pub struct RenderedRequest<'r> {
    pub sampling_params: Json<'r>,
    pub prompt_tokens: u64,
}

/// What the engine resolved for one probe.
struct ResolvedProbe {
    values: Defaults,
    limit: Option<u64>,
    prompt_tokens: u64,
}

enum ProbeError {
    /// The engine has no such route, or refuses us.
    Closed,
    /// The engine may answer next time.
    Busy,
}

struct DefaultsProbe<'a> {
    client: &'a EngineClient<'a>,
    model: Option<&'a str>,
    route: &'a Route,
    settings: &'a EngineSettings,
    uses_render: bool,
}

/// `previous` is what has been learnt since the engine started, if anything.
pub async fn probe(
    client: &EngineClient<'_>,
    model: Option<&str>,
    settings: &EngineSettings,
    previous: Option<&ProbedDefaults>,
    is_paused: bool,
) -> ProbedDefaults {
    let route_of = |surface| {
        settings.dialect.route(Endpoint::generating().find(|endpoint| endpoint.surface == surface)?)
    };
    let previous = ProbedDefaults { requests: 0, ..previous.cloned().unwrap_or_default() };
    // Rendering costs the engine nothing, so it is done at every inspection.
    if let Some(route) = route_of(Surface::Chat)
        && route.renders
        && (previous.renders || previous.tries == 0)
    {
        match (DefaultsProbe { client, model, route, settings, uses_render: true }).run().await {
            Ok(defaults) => return defaults,
            Err(ProbeError::Busy) if previous.renders => return previous,
            Err(_) => {}
        }
    }
    // A paused engine would refuse an echo or hold it.
    if is_paused {
        return previous;
    }
    let route = match route_of(Surface::Responses) {
        Some(route) if !route.echoes.is_empty() && previous.tries < MAX_TRIES => route,
        _ => return ProbedDefaults { tries: MAX_TRIES, ..previous },
    };
    let (defaults, tries) =
        match (DefaultsProbe { client, model, route, settings, uses_render: false }).run().await {
            Ok(defaults) => (defaults, MAX_TRIES),
            Err(ProbeError::Busy) => (ProbedDefaults::default(), previous.tries + 1),
            Err(ProbeError::Closed) => (ProbedDefaults::default(), MAX_TRIES),
        };
    ProbedDefaults { requests: MAX_ECHO_REQUESTS, tries, ..defaults }
}

/// Returns `None` for a reply that only repeats the request, as that of vLLM's Rust front end does.
pub fn read_rendered_request(reply: &FetchedReply) -> Option<RenderedRequest<'_>> {
    let json = json_of(reply)?;
    // The reply for `/v1/completions` is a list, with one item for each prompt.
    let json = json.items().next().unwrap_or(json);
    let sampling_params =
        json.at("sampling_params").filter(|params| params.at("repetition_penalty").is_some())?;
    Some(RenderedRequest { sampling_params, prompt_tokens: json.at("token_ids")?.items().count() as u64 })
}

impl RenderedRequest<'_> {
    /// Returns the values that the core parameters have because the reply leaves them out. A release that we have not
    /// tested may have other defaults, so it gives none.
    pub fn omitted_values(&self, settings: &EngineSettings) -> Vec<(Param, Value)> {
        if settings.dialect.untested.is_some() {
            return Vec::new();
        }
        let value_of = |param: Param| match param {
            Param::MaxTokens => Value::Integer(RENDER_DEFAULT_LIMIT.into()),
            _ => param.neutral(),
        };
        let omitted = Param::core().filter(|param| self.sampling_params.at(param.name()).is_none());
        omitted.map(|param| (param, value_of(param))).collect()
    }
}

impl ProbedDefaults {
    pub fn apply_to(&self, settings: &mut EngineSettings) {
        settings.model.overlay(self.model.as_ref());
        settings.cap = self.cap.unwrap_or(settings.cap);
    }
}

impl DefaultsProbe<'_> {
    async fn run(&self) -> Result<ProbedDefaults, ProbeError> {
        let empty = self.resolve(json!({})).await?;
        let room = self.settings.context.map(|context| context.saturating_sub(empty.prompt_tokens));
        // A greedy default would hide the filters, and the largest limit shows a cap.
        let limit_field = self.route.fields[Param::MaxTokens].written_as();
        let explicit = self.resolve(json!({"temperature": 1, limit_field: room})).await?;
        let mut model = explicit.values;
        model.0[Param::Temperature].clone_from(&empty.values.0[Param::Temperature]);
        model.0[Param::MaxTokens] = empty.limit.zip(room).map(|(limit, room)| {
            let value = if limit < room { Value::Integer(limit.into()) } else { Value::Off };
            KnownValue { value: Some(value), evidence: Evidence::Probed }
        });
        let cap = explicit
            .limit
            .zip(room)
            .map(|(limit, room)| if limit < room { Cap::At(limit) } else { Cap::None });
        Ok(ProbedDefaults { renders: self.uses_render, model: Some(model), cap, ..ProbedDefaults::default() })
    }

    async fn resolve(&self, mut body: serde_json::Value) -> Result<ResolvedProbe, ProbeError> {
        let path = if self.uses_render {
            body["messages"] = json!([{"role": "user", "content": "Hi"}]);
            "/v1/chat/completions/render"
        } else {
            body["input"] = json!("Hi");
            body["stop"] = json!(STOP);
            body["store"] = json!(false);
            "/v1/responses"
        };
        if let Some(model) = self.model {
            body["model"] = model.into();
        }
        let reply = self.client.fetch(path, Some(body.to_string().into()), PROBE_DEADLINE).await;
        let reply = reply.map_err(|_| ProbeError::Busy)?;
        if matches!(reply.status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            return Err(ProbeError::Busy);
        }
        let resolved = if self.uses_render { self.read_render(&reply) } else { self.read_echo(&reply) };
        resolved.ok_or(ProbeError::Closed)
    }

    fn read_render(&self, reply: &FetchedReply) -> Option<ResolvedProbe> {
        let rendered = read_rendered_request(reply)?;
        let has_default = |param: &Param| *param < Param::Seed;
        let mut values =
            read_values(rendered.sampling_params, Param::core().filter(has_default).map(Param::name));
        for (param, value) in rendered.omitted_values(self.settings) {
            if has_default(&param) {
                values.set(param, value, Evidence::Probed);
            }
        }
        let limit = rendered.sampling_params.at("max_tokens").map_or(Some(RENDER_DEFAULT_LIMIT), Json::u64);
        Some(ResolvedProbe { values, limit, prompt_tokens: rendered.prompt_tokens })
    }

    fn read_echo(&self, reply: &FetchedReply) -> Option<ResolvedProbe> {
        let json = json_of(reply)?;
        Some(ResolvedProbe {
            values: read_values(json, self.route.echoes.iter().map(String::as_str)),
            limit: json.at("max_output_tokens").and_then(Json::u64),
            prompt_tokens: json.at("usage.input_tokens")?.u64()?,
        })
    }
}

fn read_values<'n>(object: Json, names: impl Iterator<Item = &'n str>) -> Defaults {
    let mut values = Defaults::default();
    for (param, given) in names.filter_map(|name| Param::spelt(name).zip(object.at(name))) {
        if let ParamReading::Plain(value) = param.read(given) {
            values.set(param, value.shortest(), Evidence::Probed);
        }
    }
    values
}
