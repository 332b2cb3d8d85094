//! A fault in the configuration, shown at its place in the file.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;
use toml::Spanned;

use super::hints::{may_hold_secret, slip};

#[derive(Debug, Serialize)]
pub struct ConfigError {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    #[serde(skip)]
    rendered: String,
}

/// A fault before it is set against the file's text.
#[derive(Debug)]
pub(super) struct Fault {
    span: Option<Range<usize>>,
    message: String,
}

impl ConfigError {
    /// On one line, without the file's text.
    pub fn brief(&self) -> String {
        format!("{}:{}: {}", self.file, self.line.unwrap_or(1), self.message)
    }
}

impl Fault {
    pub fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: Some(place.span()), message: message.into() }
    }

    pub fn anywhere(message: impl Into<String>) -> Self {
        Self { span: None, message: message.into() }
    }

    /// A name that is none of `known`.
    pub fn unknown<'k>(what: &str, name: &Spanned<String>, known: impl IntoIterator<Item = &'k str>) -> Self {
        Self::at(name, unknown(what, name.get_ref(), known))
    }

    /// What the TOML reader says of `text`, in the file's own terms.
    pub fn unreadable(error: &toml::de::Error, text: &str) -> Self {
        // serde says: unknown field `a`, expected one of `b`, `c`
        let said = error.message().trim_end();
        let mut quoted = said.split('`').skip(1).step_by(2);
        let mut message = match (said.split(' ').take(2).collect::<Vec<_>>().as_slice(), quoted.next()) {
            (["unknown", "field"], Some(name)) => unknown("key", name, quoted),
            (["unknown", "variant"], Some(name)) => unknown("value", name, quoted),
            (["invalid", "type:" | "value:"], _) => wrong_type(said),
            _ => said.to_owned(),
        };
        let is_clear =
            ["did you mean", "duplicate", "expected a"].iter().any(|words| message.contains(words));
        if let Some(slip) = error.span().filter(|_| !is_clear).and_then(|span| slip(text, &span)) {
            message = format!("{message}; {slip}");
        }
        Self { span: error.span(), message }
    }

    pub fn locate(self, file: &str, text: &str) -> ConfigError {
        let line = self.span.as_ref().map(|span| text[..span.start].matches('\n').count() + 1);
        let shown = self.span.clone().filter(|span| !may_hold_secret(text, span));
        let rendered = match (shown, line) {
            (Some(span), _) => {
                let snippet = Snippet::source(text).path(file).annotation(AnnotationKind::Primary.span(span));
                Renderer::plain().render(&[Level::ERROR.primary_title(&self.message).element(snippet)])
            }
            (None, Some(line)) => format!("error: {}\n --> {file}:{line}", self.message),
            (None, None) => format!("error: {}", self.message),
        };
        ConfigError { file: file.to_owned(), line, message: self.message, rendered }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rendered)
    }
}

fn unknown<'k>(what: &str, name: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let mut known: Vec<_> = known.into_iter().collect();
    let likeness = |known: &str| strsim::jaro_winkler(&name.to_lowercase(), known);
    known.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    match known.first() {
        None => format!("unknown {what} `{name}`; none is defined"),
        Some(nearest) if likeness(nearest) > 0.8 => {
            format!("unknown {what} `{name}`; did you mean `{nearest}`?")
        }
        Some(_) => format!("unknown {what} `{name}`; nearest first, there are: {}", known.join(", ")),
    }
}

/// serde says: invalid type: string "a", expected struct Key. The value is left out, for it may be a secret.
fn wrong_type(said: &str) -> String {
    let expected = match said.rsplit_once(", expected ").map_or(said, |(_, expected)| expected) {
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
