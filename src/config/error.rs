//! A fault in the configuration, shown at its place in the file.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;
use toml::Spanned;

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

    pub fn locate(mut self, file: &str, text: &str) -> ConfigError {
        let line = self.span.as_ref().map(|span| text[..span.start].matches('\n').count() + 1);
        let shown = self.span.clone().filter(|span| !may_hold_secret(text, span));
        if let Some((before, rest)) = self.message.split_once('"').filter(|_| shown != self.span)
            && before.starts_with("invalid type")
        {
            self.message =
                format!("{}{}", before.trim_end(), rest.rsplit_once('"').map_or("", |(_, after)| after));
        }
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

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        // serde says: unknown field `a`, expected one of `b`, `c`
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        let message = match (error.message().split(' ').take(2).collect::<Vec<_>>().as_slice(), quoted.next())
        {
            (["unknown", "field"], Some(name)) => unknown("key", name, quoted),
            (["unknown", "variant"], Some(name)) => unknown("value", name, quoted),
            _ => error.message().trim_end().to_owned(),
        };
        Self { span: error.span(), message }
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

/// A secret typed where its reference belongs must not reach a log by way of the error.
fn may_hold_secret(text: &str, span: &Range<usize>) -> bool {
    let start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let in_list_of_secrets = text[..start]
        .rsplit_once('=')
        .is_some_and(|(before, after)| before.trim_end().ends_with("secrets") && !after.contains(']'));
    let has_password = line.split("://").skip(1).any(|url| url.contains(['@', '?']));
    in_list_of_secrets || has_password || line.contains("secret") || line.contains("api_key")
}
