//! What a request reads or leaves at an engine, which matters to whatever sends it a second time.

use super::{RequestBody, SamplingPlan};
use crate::core::engine::Surface;
use crate::core::wire::json::Json;

/// The fields in which a client names its request. An engine refuses a second request with such an id, or aborts both.
const ID_FIELDS: [&str; 2] = ["rid", "request_id"];
/// With these a request reads or leaves state at the engine.
const STATEFUL_FIELDS: [&str; 7] = [
    "previous_response_id",
    "conversation",
    "background",
    "session_id",
    "session_params",
    "kv_transfer_params",
    "bootstrap_host",
];

/// Returns the field by which a request reads or leaves state, so that it must not run a second time.
pub fn stateful_field(request: &RequestBody) -> Option<&'static str> {
    // The engine itself runs any other kind of tool, such as an MCP server's.
    let is_run_by_client =
        |tool: Json| matches!(tool.at("type").and_then(Json::str).as_deref(), Some("function" | "custom"));
    let runs_tools = request.endpoint.surface == Surface::Responses
        && request.body.at("tools").is_some_and(|tools| !tools.items().all(is_run_by_client));
    STATEFUL_FIELDS.into_iter().find(|field| request.is_set(field)).or(runs_tools.then_some("tools"))
}

/// Edits a plan so that the engine stores nothing of the request, and cannot take it for another.
pub fn leave_no_trace(plan: &mut SamplingPlan, request: &RequestBody) {
    if request.endpoint.surface == Surface::Responses || request.body.at("store").is_some() {
        plan.edit("store", "false");
    }
    for field in ID_FIELDS.into_iter().filter(|field| request.body.at(field).is_some()) {
        plan.remove(field);
    }
}
