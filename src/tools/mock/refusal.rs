//! Why a request is turned down, and how each engine says so on each route.

use http::StatusCode;
use serde_json::{Value, json};

use super::MockKind::{self, Sglang, Vllm};
use super::job::MockRoute::{self, Messages, Responses};

#[derive(Debug, thiserror::Error)]
pub enum MockRefusal {
    /// The body does not fit the route's schema. The first field is the location, such as `body.top_k`.
    #[error("1 validation error:\n  {{'loc': '{0}', 'msg': '{1}'}}")]
    Schema(String, &'static str),
    #[error("{0}")]
    Range(String),
    /// A range error for which vLLM names the parameter and its value.
    #[error("{message} (parameter={name}, value={value})")]
    Parameter { message: String, name: &'static str, value: Value },
    #[error("The model `{0}` does not exist. Valid aliases: {1}.")]
    UnknownModel(String, String),
    #[error("Response with id '{0}' not found.")]
    UnknownResponse(String),
    #[error("Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them.")]
    RenderDisabled,
    #[error("The transfer of the KV cache failed.")]
    Transfer,
    #[error("The mock engine cannot write its log: {0}")]
    Log(#[from] std::io::Error),
}

impl MockRefusal {
    pub fn field(name: &str, problem: &'static str) -> Self {
        Self::Schema(format!("body.{name}"), problem)
    }

    pub fn reply(&self, engine: MockKind, route: MockRoute) -> (StatusCode, Value) {
        let (status, kind, param) = match self {
            Self::Schema(place, _) => (StatusCode::BAD_REQUEST, "Bad Request", Some(place.as_str())),
            Self::Range(_) => (StatusCode::BAD_REQUEST, "BadRequestError", None),
            Self::Parameter { name, .. } => (StatusCode::BAD_REQUEST, "BadRequestError", Some(*name)),
            Self::UnknownModel(..) => (StatusCode::NOT_FOUND, "NotFoundError", Some("model")),
            Self::UnknownResponse(_) => (StatusCode::NOT_FOUND, "invalid_request_error", Some("response_id")),
            Self::RenderDisabled => (StatusCode::FORBIDDEN, "PermissionDeniedError", None),
            Self::Transfer | Self::Log(_) => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", None),
        };
        let message = self.to_string();
        let param = engine.pick(param, None);
        let code = status.as_u16();
        let openai =
            |kind| json!({"error": {"message": message, "type": kind, "param": param, "code": code}});
        let anthropic = |kind| json!({"type": "error", "error": {"type": kind, "message": message}});
        let body = match (engine, route, self) {
            (Vllm, Messages, Self::Schema(..)) => openai(kind),
            (Vllm, Messages, _) | (Sglang, Messages, Self::Schema(..)) => anthropic("invalid_request_error"),
            (Sglang, Messages, _) => anthropic(kind),
            (Sglang, Responses, Self::Range(_)) => openai("invalid_request_error"),
            (Vllm, ..) | (Sglang, Responses, _) => openai(kind),
            (Sglang, ..) => {
                json!({"object": "error", "message": message, "type": kind, "param": null, "code": code})
            }
        };
        (status, body)
    }
}
