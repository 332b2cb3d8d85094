//! Finds out whether an engine that asks for an API key also generates without one.

use http::StatusCode;

use super::EngineClient;
use super::inspect::INFO_DEADLINE;
use crate::core::config::{BaseUrl, Pool};
use crate::core::engine::EngineFamily;
use crate::proxy::net::{RestartSigns, Transport};

/// Returns the route on which the engine generates for anyone, though its other routes need a key.
pub async fn find_side_door(
    transport: &dyn Transport,
    url: &BaseUrl,
    pool: &Pool,
    family: EngineFamily,
) -> Option<&'static str> {
    let path = match family {
        // Up to 0.36 at least, the key guards only paths under `/v1`, `/v2`, `/inference` and `/cohere`.
        EngineFamily::Vllm => "/invocations",
        EngineFamily::Sglang | EngineFamily::LlamaCpp | EngineFamily::Openai => return None,
    };
    let pool = &Pool { authorization: None, ..pool.clone() };
    let keyless = EngineClient { transport, url, pool, restart_signs: &RestartSigns::default() };
    let status = keyless.get("/v1/models").await.ok()?.status;
    if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        return None;
    }
    // An empty request generates nothing. That the engine finds fault with it shows that it was let in.
    let status = keyless.fetch(path, Some("{}".into()), INFO_DEADLINE).await.ok()?.status;
    matches!(status, StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY).then_some(path)
}
