//! Learns a model's defaults from an engine that resolves requests for us: through its render
//! route if that is open, else from what `/v1/responses` echoes.

use std::time::Duration;

use http::StatusCode;
use serde_json::json;

use super::look::{self, Asker};
use crate::core::engine::{
    Cap, Defaults, Endpoint, EngineSettings, Evidence, KnownValue, Param, ParamReading, Route, Surface, Value,
};
use crate::core::wire::json::Json;

/// An echo needs a turn in the engine's queue.
const ANSWER: Duration = Duration::from_secs(8);
/// An echo costs a few tokens, so a busy engine is not asked forever.
const MAX_TRIES: u32 = 5;
/// Ends a probe at its first word, whatever its limit.
const STOP: [&str; 4] = [" ", "e", "a", "\n"];
/// What vLLM's render leaves out is at SamplingParams' own default, and this is that of `max_tokens`.
pub(super) const RENDER_LIMIT: u64 = 16;

#[derive(Clone, Default)]
pub struct Learnt {
    pub renders: bool,
    /// How many requests this look may have had the engine run.
    pub generations: u64,
    model: Option<Defaults>,
    cap: Option<Cap>,
    tries: u32,
}

/// What the engine resolved for one probe.
struct Resolved {
    values: Defaults,
    limit: Option<u64>,
    prompt_tokens: u64,
}

enum Miss {
    /// The engine has no such route, or refuses us.
    Closed,
    /// It may answer next time.
    Busy,
}

impl Learnt {
    pub fn apply(&self, settings: &mut EngineSettings) {
        settings.model.overlay(self.model.as_ref());
        settings.cap = self.cap.unwrap_or(settings.cap);
    }
}

/// `before` is what was learnt since the engine started, if anything.
pub async fn learn(
    asker: &Asker<'_>,
    model: Option<&str>,
    settings: &EngineSettings,
    before: Option<&Learnt>,
) -> Learnt {
    let route = |surface| {
        Endpoint::generating()
            .find(|endpoint| endpoint.surface == surface)
            .and_then(|endpoint| settings.dialect.route(endpoint))
    };
    let before = Learnt { generations: 0, ..before.cloned().unwrap_or_default() };
    // Render is free, so it is read at every look.
    if let Some(route) =
        route(Surface::Chat).filter(|route| route.renders && (before.renders || before.tries == 0))
    {
        match (Probe { asker, model, route, settings, render: true }).defaults().await {
            Ok(learnt) => return learnt,
            Err(Miss::Busy) if before.renders => return before,
            Err(_) => {}
        }
    }
    let route = route(Surface::Responses).filter(|route| !route.echoes.is_empty());
    let Some(route) = route.filter(|_| before.tries < MAX_TRIES) else {
        return Learnt { tries: MAX_TRIES, ..before };
    };
    let learnt = match (Probe { asker, model, route, settings, render: false }).defaults().await {
        Ok(learnt) => Learnt { tries: MAX_TRIES, ..learnt },
        Err(Miss::Busy) => Learnt { tries: before.tries + 1, ..Learnt::default() },
        Err(Miss::Closed) => Learnt { tries: MAX_TRIES, ..Learnt::default() },
    };
    Learnt { generations: 2, ..learnt }
}

struct Probe<'a> {
    asker: &'a Asker<'a>,
    model: Option<&'a str>,
    route: &'a Route,
    settings: &'a EngineSettings,
    render: bool,
}

impl Probe<'_> {
    async fn defaults(&self) -> Result<Learnt, Miss> {
        let silent = self.resolve(json!({})).await?;
        let room = self.settings.context.map(|context| context.saturating_sub(silent.prompt_tokens));
        // A greedy default hides the filters, and the largest limit shows a cap.
        let loud = self
            .resolve(json!({"temperature": 1, self.route.fields[Param::MaxTokens].written_as(): room}))
            .await?;
        let mut model = loud.values;
        model.0[Param::Temperature].clone_from(&silent.values.0[Param::Temperature]);
        let below = |limit: Option<u64>| limit.zip(room).map(|(limit, room)| (limit < room).then_some(limit));
        let limit =
            below(silent.limit).map(|limit| limit.map_or(Value::Off, |limit| Value::Integer(limit.into())));
        model.0[Param::MaxTokens] =
            limit.map(|limit| KnownValue { value: Some(limit), evidence: Evidence::Probed });
        let cap = below(loud.limit).map(|cap| cap.map_or(Cap::None, Cap::At));
        Ok(Learnt { renders: self.render, model: Some(model), cap, ..Learnt::default() })
    }

    async fn resolve(&self, mut body: serde_json::Value) -> Result<Resolved, Miss> {
        let path = if self.render {
            body["messages"] = json!([{"role": "user", "content": "Hi"}]);
            "/v1/chat/completions/render"
        } else {
            (body["input"], body["stop"], body["store"]) = (json!("Hi"), json!(STOP), json!(false));
            "/v1/responses"
        };
        if let Some(model) = self.model {
            body["model"] = model.into();
        }
        let reply = self.asker.post(path, body.to_string(), ANSWER).await.map_err(|_| Miss::Busy)?;
        let busy = [StatusCode::SERVICE_UNAVAILABLE, StatusCode::TOO_MANY_REQUESTS].contains(&reply.status);
        let json = look::json(&reply).ok_or(if busy { Miss::Busy } else { Miss::Closed })?;
        if self.render { self.read_render(json) } else { self.read_echo(json) }.ok_or(Miss::Closed)
    }

    fn read_render(&self, json: Json) -> Option<Resolved> {
        let params = rendered_params(json)?;
        let mut values = read(params, Param::core().filter(|param| *param < Param::Seed).map(Param::name));
        for param in
            Param::core().filter(|param| *param < Param::Seed && self.settings.dialect.untested.is_none())
        {
            values.0[param]
                .get_or_insert(KnownValue { value: Some(param.neutral()), evidence: Evidence::Probed });
        }
        let limit = params.at("max_tokens").map_or(Some(RENDER_LIMIT), Json::u64);
        Some(Resolved { values, limit, prompt_tokens: json.at("token_ids")?.items().count() as u64 })
    }

    fn read_echo(&self, json: Json) -> Option<Resolved> {
        let values = read(json, self.route.echoes.iter().map(String::as_str));
        Some(Resolved {
            values,
            limit: json.at("max_output_tokens").and_then(Json::u64),
            prompt_tokens: json.at("usage.input_tokens")?.u64()?,
        })
    }
}

/// `None` for a render that only repeats the request, as the Rust front end's does.
pub(super) fn rendered_params(json: Json) -> Option<Json> {
    json.at("sampling_params").filter(|params| params.at("repetition_penalty").is_some())
}

fn read<'n>(object: Json, names: impl Iterator<Item = &'n str>) -> Defaults {
    let mut values = Defaults::default();
    for (param, given) in names.filter_map(|name| Param::spelt(name).zip(object.at(name))) {
        if let ParamReading::Plain(value) = param.read(given) {
            values.set(param, value.shortest(), Evidence::Probed);
        }
    }
    values
}
