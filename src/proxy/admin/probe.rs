//! Answers `POST /api/backends/NAME/probe`, by which `check --live` and `init` announce a request of their own.

use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::AdminError;
use crate::proxy::backends::BackendRegistry;

/// Returns the name in the path, still encoded, if the path is this route's.
pub fn name_in(path: &str) -> Option<&str> {
    path.strip_prefix("/api/backends/")?.strip_suffix("/probe")
}

/// A backend that is not ours is no error, since a new configuration may add one.
pub fn answer(registry: &BackendRegistry, method: &Method, name: &str) -> Result<Value, AdminError> {
    if method != Method::POST {
        return Err(AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST"));
    }
    Ok(json!({"known": registry.expect_probe(&percent_decode_str(name).decode_utf8_lossy())}))
}
