//! The keys that change which paths are served: `root_path` and `pass_paths`.

use crate::core::engine::{Endpoint, Surface};

const MAX_ROOT: usize = 256;

/// Validates `root_path`. An empty one is none, as it is for the engines.
pub(super) fn root_path(path: &str) -> Result<Option<String>, String> {
    if path.is_empty() {
        return Ok(None);
    }
    // Paths match letter for letter, so a prefix must be one that no client or proxy would spell otherwise.
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
    };
    if !path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain)) {
        return Err(
            "write a prefix like /llm or /team/llm: letters, digits and -._~, with no slash at its end"
                .into(),
        );
    }
    if path.len() > MAX_ROOT {
        return Err(format!("write a prefix of at most {MAX_ROOT} characters"));
    }
    if format!("{path}/").starts_with(Endpoint::MODEL.path) {
        return Err(format!(
            "every path under {} names a model; choose another prefix",
            Endpoint::MODELS.path
        ));
    }
    Ok(Some(path.to_owned()))
}

/// Validates one entry of `pass_paths`.
pub(super) fn pass_path(path: &str, root: Option<&str>) -> Result<String, String> {
    if !path.starts_with('/') || path.contains(['?', '*', ' ']) {
        return Err("write one whole path, like /v1/audio/speech".into());
    }
    // Configurations of 0.1.0 reach these surfaces through `pass_paths`, and no sampling rule holds on them.
    let may_pass =
        |endpoint: &Endpoint| matches!(endpoint.surface, Surface::Score | Surface::Classify | Surface::Audio);
    if !Endpoint::find(path).is_none_or(may_pass) || path == Endpoint::MODELS.path {
        return Err(format!("{path} is served already, and cannot be made ungoverned"));
    }
    if let Some(rest) = root.and_then(|root| below_root(path, root)) {
        return Err(format!("root_path is taken off before a path is looked up; write {rest}"));
    }
    Ok(path.to_owned())
}

/// Returns what follows `root` in `path`, if `root` is a whole number of its segments.
pub fn below_root<'p>(path: &'p str, root: &str) -> Option<&'p str> {
    path.strip_prefix(root).filter(|rest| rest.starts_with('/'))
}
