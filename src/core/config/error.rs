//! Errors in the configuration, shown at their position in the file.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;
use toml::Spanned;

use super::hints::{likely_mistake, may_hold_secret};

/// The reason why a file is not a valid configuration. It displays with an excerpt of the file.
#[derive(Debug, Serialize, thiserror::Error)]
#[error("{rendered}")]
pub struct ConfigError {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    #[serde(skip)]
    rendered: String,
}

/// An error with a byte range, which [`Self::render`] turns into a [`ConfigError`].
#[derive(Debug)]
pub(super) struct BuildError {
    span: Option<Range<usize>>,
    message: String,
}

impl ConfigError {
    /// Returns the error on one line, without an excerpt.
    pub fn brief(&self) -> String {
        format!("{}:{}: {}", self.file, self.line.unwrap_or(1), self.message)
    }
}

impl BuildError {
    pub fn at<T>(value: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: Some(value.span()), message: message.into() }
    }

    pub fn without_position(message: impl Into<String>) -> Self {
        Self { span: None, message: message.into() }
    }

    /// Reports a name that is not in `known`, and suggests the nearest.
    pub fn unknown<'k>(what: &str, name: &Spanned<String>, known: impl IntoIterator<Item = &'k str>) -> Self {
        Self::at(name, unknown_name(what, name.get_ref(), known))
    }

    /// Rewords an error of the TOML parser for an operator. `text` is the file.
    pub fn from_toml(error: &toml::de::Error, text: &str) -> Self {
        // serde writes: unknown field `a`, expected one of `b`, `c`
        let original = error.message().trim_end();
        let first_words: Vec<_> = original.split(' ').take(2).collect();
        let mut quoted = original.split('`').skip(1).step_by(2);
        let mut message = match (first_words.as_slice(), quoted.next()) {
            (["unknown", "field"], Some(name)) => unknown_name("key", name, quoted),
            (["unknown", "variant"], Some(name)) => unknown_name("value", name, quoted),
            (["invalid", "type:" | "value:"], _) => wrong_type(original),
            _ => original.to_owned(),
        };
        let is_clear =
            ["did you mean", "duplicate", "expected a"].iter().any(|words| message.contains(words));
        if !is_clear
            && let Some(span) = error.span()
            && let Some(hint) = likely_mistake(text, &span)
        {
            message = format!("{message}; {hint}");
        }
        Self { span: error.span(), message }
    }

    /// Adds the file's name and line, and quotes the line unless it may hold a secret.
    pub fn render(self, file: &str, text: &str) -> ConfigError {
        let Self { span, message } = self;
        let Some(span) = span else {
            return ConfigError {
                file: file.to_owned(),
                line: None,
                rendered: format!("error: {message}"),
                message,
            };
        };
        let line = text[..span.start].matches('\n').count() + 1;
        let rendered = if may_hold_secret(text, &span) {
            format!("error: {message}\n --> {file}:{line}")
        } else {
            let snippet = Snippet::source(text).path(file).annotation(AnnotationKind::Primary.span(span));
            Renderer::plain().render(&[Level::ERROR.primary_title(&message).element(snippet)])
        };
        ConfigError { file: file.to_owned(), line: Some(line), message, rendered }
    }
}

fn unknown_name<'k>(what: &str, name: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let mut known: Vec<_> = known.into_iter().collect();
    let similarity = |known: &str| strsim::jaro_winkler(&name.to_lowercase(), known);
    known.sort_by(|a, b| similarity(b).total_cmp(&similarity(a)));
    match known.first() {
        None => format!("unknown {what} `{name}`; none is defined"),
        Some(nearest) if similarity(nearest) > 0.8 => {
            format!("unknown {what} `{name}`; did you mean `{nearest}`?")
        }
        Some(_) => format!("unknown {what} `{name}`; nearest first, there are: {}", known.join(", ")),
    }
}

/// Rewords serde's `invalid type: string "a", expected struct RawKey`, without the value, which may be a secret.
fn wrong_type(original: &str) -> String {
    let expected = match original.rsplit_once(", expected ").map_or(original, |(_, expected)| expected) {
        "a sequence" => "a list, in [ ]",
        "a boolean" => "a plain true or false",
        "a string" => "a string, in quotes",
        "f64" => "a number, without quotes",
        "i64" | "u64" => "a whole number, without quotes",
        table if table == "a map" || table.starts_with("struct ") => "a table",
        other => other,
    };
    format!("wrong type; expected {expected}")
}
