//! Parses a request into a job: all that the model and the reply need.

use serde_json::Value;

use super::MockEngine;
use super::MockKind::{self, Sglang, Vllm};
use super::fields::RequestFields;
use super::params::SamplerParams;
use super::refusal::MockRefusal;
use super::room::Stay;
use super::tokens::{self, Token};

/// The most sequences in one request, which bounds the memory that a small body can take.
const MAX_SEQUENCES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum MockRoute {
    Chat,
    Completions,
    Responses,
    Messages,
}

pub struct MockJob {
    pub engine: MockKind,
    pub route: MockRoute,
    pub body: Value,
    pub id: String,
    pub created: i64,
    pub model: String,
    pub prompt: Vec<Token>,
    /// The prompts after the first, in a list of prompts. Only a mock with `--speed` takes any.
    pub more_prompts: Vec<Vec<Token>>,
    /// Jobs share cache blocks only if this is equal.
    pub salt: String,
    /// The values that the engine reports.
    pub params: SamplerParams,
    /// The values that its sampler runs, which differ only by a fault.
    pub sampled_with: SamplerParams,
    pub config_hash: String,
    pub rank: usize,
    pub stream: bool,
    pub is_thinking: bool,
    pub reports_cache: bool,
    /// What the prefill worker had cached, if one has computed the prompt.
    pub prefill_cached: Option<usize>,
    /// Where a decode worker waits for this prompt.
    pub room: Option<Stay>,
}

impl MockRoute {
    pub fn from_path(path: &str) -> Option<Self> {
        match path {
            "/v1/chat/completions" => Some(Self::Chat),
            "/v1/completions" => Some(Self::Completions),
            "/v1/responses" => Some(Self::Responses),
            "/v1/messages" => Some(Self::Messages),
            _ => None,
        }
    }
}

impl MockJob {
    /// Parses a request, and checks only its schema. [`MockJob::validate`] must pass before the job runs.
    pub fn read(
        mock: &MockEngine,
        route: MockRoute,
        body: Value,
        request_id: Option<&str>,
    ) -> Result<Self, MockRefusal> {
        let engine = mock.options.engine;
        let fields = RequestFields { engine, route, body: &body };
        let model = model(mock, &body)?;
        let (prompt, more_prompts) = match prompt_list(mock, route, &body) {
            Some([first, more @ ..]) => {
                (completion_prompt(first)?, more.iter().map(completion_prompt).collect::<Result<_, _>>()?)
            }
            _ => (prompt(mock, route, &body)?, Vec::new()),
        };
        let stream = fields.flag("stream")?;
        let takes_options = matches!((engine, route), (Vllm, MockRoute::Chat | MockRoute::Completions));
        if takes_options && !stream && body["stream_options"].is_object() {
            return Err(MockRefusal::field("stream_options", "Stream options need `stream=True`"));
        }
        let room = mock.options.context_length as i64 - prompt.len() as i64;
        let params = SamplerParams::read(&fields, &mock.defaults, room)?;
        Ok(Self {
            engine,
            route,
            id: reply_id(&fields, request_id, params.n),
            created: jiff::Timestamp::now().as_second(),
            model,
            prompt,
            more_prompts,
            salt: salt(engine, &body)?,
            sampled_with: params.clone(),
            params,
            config_hash: mock.options.config_hash.clone(),
            rank: 0,
            stream,
            is_thinking: route == MockRoute::Chat && body["chat_template_kwargs"]["enable_thinking"] == true,
            reports_cache: !mock.options.no_cache_report,
            prefill_cached: None,
            room: None,
            body,
        })
    }

    /// Checks the values' ranges, and applies the engine's silent rewrites.
    pub fn validate(&mut self, mock: &MockEngine) -> Result<(), MockRefusal> {
        let longest = self.prompts().map(<[Token]>::len).max().unwrap_or(0);
        self.params.validate(self.engine, longest as i64, mock.options.context_length as i64)?;
        if (1 + self.more_prompts.len()) * self.params.n as usize > MAX_SEQUENCES {
            return Err(MockRefusal::Range(format!("prompts times n must be at most {MAX_SEQUENCES}.")));
        }
        self.sampled_with = mock.options.faults.applied_to(&self.params);
        Ok(())
    }

    pub fn prompts(&self) -> impl Iterator<Item = &[Token]> {
        [&self.prompt].into_iter().chain(&self.more_prompts).map(Vec::as_slice)
    }
}

/// Returns the request's prompts, if it has a list of them and this mock takes one.
fn prompt_list<'a>(mock: &MockEngine, route: MockRoute, body: &'a Value) -> Option<&'a [Value]> {
    let list = body["prompt"].as_array().filter(|list| !list.iter().any(Value::is_number))?;
    (route == MockRoute::Completions && mock.options.speed.is_some()).then_some(list.as_slice())
}

fn completion_prompt(prompt: &Value) -> Result<Vec<Token>, MockRefusal> {
    let text = prompt.as_str().map(|text| tokens::encode(text).collect());
    let tokens: Option<Vec<_>> = text.or_else(|| serde_json::from_value(prompt.clone()).ok());
    let problem = "Input should be one non-empty string or list of token ids";
    tokens.filter(|tokens| !tokens.is_empty()).ok_or_else(|| MockRefusal::field("prompt", problem))
}

/// Returns the prompt's tokens, with the history of a stored response where the request continues one.
pub fn prompt(mock: &MockEngine, route: MockRoute, body: &Value) -> Result<Vec<Token>, MockRefusal> {
    match route {
        MockRoute::Chat | MockRoute::Messages if body["messages"].is_array() => {
            Ok(tokens::conversation(body, &body["messages"]))
        }
        MockRoute::Chat | MockRoute::Messages => {
            Err(MockRefusal::field("messages", "Input should be a valid list"))
        }
        MockRoute::Completions => completion_prompt(&body["prompt"]),
        MockRoute::Responses if body["input"].is_null() => Err(MockRefusal::field("input", "Field required")),
        MockRoute::Responses => {
            let turns = tokens::conversation(body, &body["input"]);
            let Some(id) = body["previous_response_id"].as_str() else { return Ok(turns) };
            let history = mock.state().stored.get(id).map(|stored| stored.history.clone());
            Ok([history.ok_or_else(|| MockRefusal::UnknownResponse(id.into()))?, turns].concat())
        }
    }
}

fn model(mock: &MockEngine, body: &Value) -> Result<String, MockRefusal> {
    let options = &mock.options;
    match body["model"].as_str().filter(|name| !name.is_empty()) {
        None => Ok(options.engine.pick(options.first_model(), "default").into()),
        Some(name) if options.engine == Sglang || options.models.iter().any(|served| served == name) => {
            Ok(name.into())
        }
        Some(name) => Err(MockRefusal::UnknownModel(name.into(), options.models.join(", "))),
    }
}

/// Returns the reply's id, which each engine derives from the client's own id on some routes.
fn reply_id(fields: &RequestFields, header: Option<&str>, choices: i64) -> String {
    let sent = |name: &str| fields.body[name].as_str();
    let random =
        fields.engine.pick(format!("{:016x}", fastrand::u64(..)), format!("{:032x}", fastrand::u128(..)));
    match (fields.engine, fields.route) {
        (_, MockRoute::Responses) => sent("request_id").map_or(format!("resp_{random}"), String::from),
        (Vllm, MockRoute::Completions) => {
            format!("cmpl-{}", header.or(sent("request_id")).unwrap_or(&random))
        }
        (Vllm, _) => format!("chatcmpl-{}", header.or(sent("request_id")).unwrap_or(&random)),
        (Sglang, MockRoute::Messages) => format!("msg_{random}"),
        (Sglang, _) if choices == 1 => sent("rid").map_or(random, String::from),
        (Sglang, _) => random,
    }
}

fn salt(engine: MockKind, body: &Value) -> Result<String, MockRefusal> {
    let invalid =
        |salt: &str| !(1..=128).contains(&salt.chars().count()) || salt.contains(['@', '/', '\\', '\0']);
    if engine == Vllm && body["cache_salt"].as_str().is_some_and(invalid) {
        let rule = r"must be at most 128 characters and must not contain '@', '/', '\\', or NUL";
        return Err(MockRefusal::Range(format!("Parameter 'cache_salt' {rule}.")));
    }
    Ok(format!("{} {}", body["cache_salt"], engine.pick(&Value::Null, &body["extra_key"])))
}
