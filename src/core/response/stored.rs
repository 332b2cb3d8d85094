//! Reads what an engine says of a response that it has stored.

use crate::core::record::{BackgroundEnd, Usage};
use crate::core::wire::json::Json;

#[derive(Debug, PartialEq)]
pub enum StoredStatus {
    Running,
    Ended(BackgroundEnd, Usage),
}

/// Reads the reply to `GET /v1/responses/ID`. Returns `None` if it has no status that we know.
pub fn read_stored_response(body: &[u8]) -> Option<StoredStatus> {
    let response = Json::parse(body).ok()?;
    let end = match &*response.at("status")?.str()? {
        "queued" | "in_progress" => return Some(StoredStatus::Running),
        "completed" | "incomplete" => BackgroundEnd::Finished,
        "cancelled" => BackgroundEnd::Cancelled,
        "failed" => BackgroundEnd::Failed,
        _ => return None,
    };
    let count = |path| response.at(path)?.u64();
    let usage = Usage {
        prompt_tokens: count("usage.input_tokens"),
        cached_tokens: count("usage.input_tokens_details.cached_tokens"),
        completion_tokens: count("usage.output_tokens"),
        ..Usage::default()
    };
    // No prompt is empty, so such counts are only placeholders.
    Some(StoredStatus::Ended(end, if usage.prompt_tokens == Some(0) { Usage::default() } else { usage }))
}
