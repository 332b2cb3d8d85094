//! Answers `POST /api/backends/NAME/announce`, by which `check --live` and `init` announce a request of their own.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::AdminError;
use crate::proxy::backends::BackendRegistry;

/// A backend that is not ours is no error, since a new configuration may add one.
pub fn answer(registry: &BackendRegistry, method: &Method, name: &str) -> Result<Value, AdminError> {
    if method != Method::POST {
        return Err(AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST"));
    }
    Ok(json!({"known": registry.allow_for_announced(name)}))
}
