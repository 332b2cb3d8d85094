//! Cuts a page into prose, inline code and fenced blocks.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use super::query::Query;
use super::scalars;

pub enum Part {
    Prose,
    /// JSON or YAML.
    Structured,
    Query,
    /// A query if it parses as one, and otherwise prose.
    Code,
    Command,
}

/// The parts cover the whole page but for the fences themselves.
pub fn parts(page: &str) -> Vec<(Part, Range<usize>)> {
    let (mut parts, mut done) = (Vec::new(), 0);
    for (event, range) in Parser::new(page).into_offset_iter() {
        let whole = &page[range.clone()];
        let (language, inner) = match &event {
            Event::Code(_) => {
                let ticks = whole.len() - whole.trim_start_matches('`').len();
                ("", range.start + ticks..range.end - ticks)
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                let start = range.start + scalars::line(whole).len();
                let end = range.start + whole.trim_end().trim_end_matches(['`', '~']).len();
                (info.split([' ', ',', '{']).next().unwrap_or_default(), start..end.max(start))
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => ("", range.clone()),
            _ => continue,
        };
        parts.push((Part::Prose, done.min(range.start)..range.start));
        done = range.end;
        let text = &page[inner.clone()];
        match &*language.to_ascii_lowercase() {
            "promql" | "prometheus" | "metricsql" => parts.extend(queries(page, inner, || Part::Query)),
            "sh" | "bash" | "shell" | "zsh" => parts.push((Part::Command, inner)),
            "json" | "jsonc" | "yaml" | "yml" | "helm" => parts.push((Part::Structured, inner)),
            "" if is_structured(text) => parts.push((Part::Structured, inner)),
            "" | "text" | "sql" => parts.extend(queries(page, inner, || Part::Code)),
            _ => parts.push((Part::Prose, inner)),
        }
    }
    parts.push((Part::Prose, done..page.len()));
    parts
}

/// Whether a block or a string holds a whole JSON or YAML document.
pub fn is_structured(text: &str) -> bool {
    let text = text.trim();
    let json = text.starts_with(['{', '[']) && text.contains("\":");
    let mut lines = text.lines().map(|line| line.trim_start_matches([' ', '-']));
    json || text.contains('\n')
        && lines
            .find(|line| !line.is_empty() && !line.starts_with(['#', '{']))
            .and_then(scalars::key)
            .is_some()
}

/// A block may hold several queries. One ends with the first line at which it parses, unless the next
/// goes on with an operator; failing that, at an empty line.
pub fn queries(page: &str, block: Range<usize>, part: impl Fn() -> Part) -> Vec<(Part, Range<usize>)> {
    const MAX_LINES: usize = 64;
    const OPERATORS: [&str; 15] =
        ["/", "*", "+", "-", ">", "<", "=", "!", "^", "or ", "and ", "unless ", "by ", "by(", "without "];
    let (mut parts, mut start, mut end, mut lines) = (Vec::new(), block.start, block.start, 0);
    for line in page[block.clone()].split_inclusive('\n') {
        (end, lines) = (end + line.len(), lines + 1);
        let (text, next) = (&page[start..end], scalars::line(page[end..block.end].trim_start()));
        let goes_on = OPERATORS.iter().any(|operator| next.starts_with(operator) || next == operator.trim());
        let unclosed = text.matches('(').count() > text.matches(')').count();
        let complete = || line.trim().is_empty() || Query::read(text).error.is_none();
        if end == block.end || lines == MAX_LINES || !goes_on && !unclosed && complete() {
            parts.push((part(), start..end));
            (start, lines) = (end, 0);
        }
    }
    parts
}
