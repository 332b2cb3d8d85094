//! Why a command cannot use a line of the log, in the words that `audit list`, `export` and `show` print.

use crate::core::record::view::{LineError, RequestView};

#[derive(Debug, thiserror::Error)]
pub enum UnreadableLine {
    #[error("the line is not UTF-8")]
    NotUtf8(#[from] std::str::Utf8Error),
    #[error("not an audit line: {}", describe_json_error(.0))]
    Json(#[source] serde_json::Error),
    #[error(transparent)]
    Foreign(LineError),
    #[error("the request has no id or no time")]
    NoIdOrTime,
    #[error("the request's params cannot be read")]
    Params(#[source] serde_json::Error),
    #[error("the request's time cannot be read")]
    Time(#[source] jiff::Error),
}

/// Reads a request that can be listed. Returns `None` for a line of another type.
pub fn parse_request(line: &str) -> Result<Option<RequestView<'_>>, UnreadableLine> {
    match RequestView::parse(line) {
        Ok(Some(request)) if !request.has_id_and_time() => Err(UnreadableLine::NoIdOrTime),
        Ok(request) => Ok(request),
        Err(LineError::Json(error)) => Err(UnreadableLine::Json(error)),
        Err(error) => Err(UnreadableLine::Foreign(error)),
    }
}

/// Returns the error's message, cut short, with its column. Its line number is always 1, and so is left out.
pub fn describe_json_error(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    format!("{cause:.120} at column {}", error.column())
}
