//! Which events are logged: `RUST_LOG`, read strictly.
//!
//! The parser of `tracing_subscriber` takes any unknown word for a module's name, so that `RUST_LOG=verbose` would
//! silence the log without a word.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

const VARIABLE: &str = "RUST_LOG";
const OWN_CRATE: &str = env!("CARGO_CRATE_NAME");
/// No setting shows more of a library than this. At `debug` and `trace`, h2 quotes a malformed request's path
/// and query, and kube quotes the API server's headers and bodies.
const MAX_LIBRARY_LEVEL: LevelFilter = LevelFilter::INFO;

#[derive(Debug, thiserror::Error)]
#[error(
    "{VARIABLE} has {directive:?}, which is neither LEVEL nor MODULE=LEVEL; \
     the levels are off, error, warn, info, debug and trace"
)]
pub struct FilterError {
    directive: String,
}

pub fn is_set() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty())
}

pub fn from_env() -> Result<Targets, FilterError> {
    parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
}

/// Returns whether `target` is one of our own modules, and not a library's.
pub fn is_own_target(target: &str) -> bool {
    target.split("::").next() == Some(OWN_CRATE)
}

/// Reads directives that commas separate. What they do not name keeps its default.
fn parse(directives: &str) -> Result<Targets, FilterError> {
    let mut own_level = LevelFilter::INFO;
    let mut library_level = LevelFilter::WARN;
    let mut modules = Vec::new();
    for directive in directives.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
        let error = || FilterError { directive: directive.to_owned() };
        let Some((module, level)) = directive.split_once('=') else {
            own_level = parse_level(directive).ok_or_else(error)?;
            library_level = own_level.min(MAX_LIBRARY_LEVEL);
            continue;
        };
        if !is_module_path(module) {
            return Err(error());
        }
        let level = parse_level(level).ok_or_else(error)?;
        if is_own_target(module) {
            modules.push((module, level));
        } else {
            modules.push((module, level.min(MAX_LIBRARY_LEVEL)));
        }
    }
    Ok(Targets::new().with_default(library_level).with_target(OWN_CRATE, own_level).with_targets(modules))
}

fn parse_level(name: &str) -> Option<LevelFilter> {
    // `LevelFilter` would read an empty name as `error`.
    if name.is_empty() { None } else { name.parse().ok() }
}

fn is_module_path(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | ':'))
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    fn most_verbose(directives: &str, target: &str) -> Option<Level> {
        let filter = parse(directives).unwrap();
        let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
        levels.into_iter().find(|level| filter.would_enable(target, level))
    }

    #[test]
    fn directives_change_only_what_they_name_and_no_library_goes_below_info() {
        for (directives, own, library) in [
            ("", Some(Level::INFO), Some(Level::WARN)),
            ("off", None, None),
            ("ERROR", Some(Level::ERROR), Some(Level::ERROR)),
            ("trace", Some(Level::TRACE), Some(Level::INFO)),
            ("h2=trace", Some(Level::INFO), Some(Level::INFO)),
            ("h=trace,h2::codec=debug", Some(Level::INFO), Some(Level::INFO)),
            ("tokenweir=debug, error", Some(Level::DEBUG), Some(Level::ERROR)),
            ("tokenweir::proxy=debug,", Some(Level::DEBUG), Some(Level::WARN)),
            ("tokenweir::cli=off", Some(Level::INFO), Some(Level::WARN)),
        ] {
            assert_eq!(most_verbose(directives, "tokenweir::proxy::net"), own, "{directives}");
            assert_eq!(most_verbose(directives, "h2::codec"), library, "{directives}");
        }
    }

    #[test]
    fn a_wrong_directive_is_named() {
        for wrong in ["verbose", "h2=loud", "h2=", "=info", "a=b=info", "h2[span]=info"] {
            let error = parse(&format!("info,{wrong}")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("RUST_LOG has \"{wrong}\"")), "{error}");
        }
    }
}
