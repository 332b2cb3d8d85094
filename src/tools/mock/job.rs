//! A request to generate, read into what the model and the reply need.

use serde_json::Value;

use super::Engine::{self, Sglang, Vllm};
use super::Mock;
use super::fields::Fields;
use super::params::Params;
use super::refusal::Refusal;
use super::tokens::{self, Token};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
}

pub struct Job {
    pub engine: Engine,
    pub route: Route,
    pub body: Value,
    pub id: String,
    pub created: i64,
    pub model: String,
    pub prompt: Vec<Token>,
    /// Jobs share cache blocks only if this is equal.
    pub salt: String,
    pub params: Params,
    pub rank: usize,
    pub stream: bool,
    pub thinks: bool,
    pub reports_cache: bool,
}

impl Route {
    pub fn at(path: &str) -> Option<Self> {
        match path {
            "/v1/chat/completions" => Some(Self::Chat),
            "/v1/completions" => Some(Self::Completions),
            "/v1/responses" => Some(Self::Responses),
            "/v1/messages" => Some(Self::Messages),
            _ => None,
        }
    }
}

impl Job {
    /// Checks the schema only: [`Job::settle`] must pass before the job runs.
    pub fn read(mock: &Mock, route: Route, body: Value, request_id: Option<&str>) -> Result<Self, Refusal> {
        let engine = mock.options.engine;
        let fields = Fields { engine, route, body: &body };
        let (model, prompt) = (model(mock, &body)?, prompt(mock, route, &body)?);
        let stream = fields.flag("stream")?;
        let takes_options = matches!((engine, route), (Vllm, Route::Chat | Route::Completions));
        if takes_options && !stream && body["stream_options"].is_object() {
            return Err(Refusal::field("stream_options", "Stream options need `stream=True`"));
        }
        let room = mock.options.context_length as i64 - prompt.len() as i64;
        let params = Params::read(&fields, &mock.defaults, room)?;
        Ok(Self {
            engine,
            route,
            id: id(&fields, request_id, params.n),
            created: jiff::Timestamp::now().as_second(),
            model,
            prompt,
            salt: salt(engine, &body)?,
            params,
            rank: 0,
            stream,
            thinks: route == Route::Chat && body["chat_template_kwargs"]["enable_thinking"] == true,
            reports_cache: !mock.options.no_cache_report,
            body,
        })
    }

    pub fn settle(&mut self, mock: &Mock) -> Result<(), Refusal> {
        if mock.options.speed.is_some() && self.params.n > 1 {
            return Err(Refusal::Range("n must be 1 on a mock engine with --speed.".into()));
        }
        self.params.settle(self.engine, self.prompt.len() as i64, mock.options.context_length as i64)
    }
}

pub fn prompt(mock: &Mock, route: Route, body: &Value) -> Result<Vec<Token>, Refusal> {
    match route {
        Route::Chat | Route::Messages if body["messages"].is_array() => {
            Ok(tokens::conversation(body, &body["messages"]))
        }
        Route::Chat | Route::Messages => Err(Refusal::field("messages", "Input should be a valid list")),
        Route::Completions => {
            let text = body["prompt"].as_str().map(|text| tokens::encode(text).collect());
            let tokens: Option<Vec<_>> = text.or_else(|| serde_json::from_value(body["prompt"].clone()).ok());
            let problem = "Input should be one non-empty string or list of token ids";
            tokens.filter(|tokens| !tokens.is_empty()).ok_or_else(|| Refusal::field("prompt", problem))
        }
        Route::Responses if body["input"].is_null() => Err(Refusal::field("input", "Field required")),
        Route::Responses => {
            let turns = tokens::conversation(body, &body["input"]);
            let Some(id) = body["previous_response_id"].as_str() else { return Ok(turns) };
            let history = mock.state().stored.get(id).map(|stored| stored.history.clone());
            Ok([history.ok_or_else(|| Refusal::UnknownResponse(id.into()))?, turns].concat())
        }
    }
}

fn model(mock: &Mock, body: &Value) -> Result<String, Refusal> {
    let options = &mock.options;
    match body["model"].as_str().filter(|name| !name.is_empty()) {
        None => Ok(options.engine.pick(options.first_model(), "default").into()),
        Some(name) if options.engine == Sglang || options.models.iter().any(|it| it == name) => {
            Ok(name.into())
        }
        Some(name) => Err(Refusal::UnknownModel(name.into(), options.models.join(", "))),
    }
}

fn id(fields: &Fields, header: Option<&str>, choices: i64) -> String {
    let sent = |name: &str| fields.body[name].as_str();
    let random =
        fields.engine.pick(format!("{:016x}", fastrand::u64(..)), format!("{:032x}", fastrand::u128(..)));
    match (fields.engine, fields.route) {
        (_, Route::Responses) => sent("request_id").map_or(format!("resp_{random}"), String::from),
        (Vllm, Route::Completions) => format!("cmpl-{}", header.or(sent("request_id")).unwrap_or(&random)),
        (Vllm, _) => format!("chatcmpl-{}", header.or(sent("request_id")).unwrap_or(&random)),
        (Sglang, Route::Messages) => format!("msg_{random}"),
        (Sglang, _) => sent("rid").filter(|_| choices == 1).map_or(random, String::from),
    }
}

fn salt(engine: Engine, body: &Value) -> Result<String, Refusal> {
    let invalid =
        |salt: &str| !(1..=128).contains(&salt.chars().count()) || salt.contains(['@', '/', '\\', '\0']);
    if engine == Vllm && body["cache_salt"].as_str().is_some_and(invalid) {
        let rule = r"must be at most 128 characters and must not contain '@', '/', '\\', or NUL";
        return Err(Refusal::Range(format!("Parameter 'cache_salt' {rule}.")));
    }
    Ok(format!("{} {}", body["cache_salt"], engine.pick(&Value::Null, &body["extra_key"])))
}
