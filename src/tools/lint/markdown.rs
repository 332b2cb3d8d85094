//! Cuts a page into prose, inline code and fenced blocks.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use super::query::Query;
use super::scalars;

pub enum MarkdownPart {
    Prose,
    /// A JSON or YAML document.
    Structured,
    Query,
    /// Code in no named language. It is read as a query if it parses as one, and otherwise as prose.
    Code,
    Command,
}

/// Splits a page into parts, which cover all of it except the fences themselves.
pub fn parts(page: &str) -> Vec<(MarkdownPart, Range<usize>)> {
    let mut parts = Vec::new();
    let mut prose_start = 0;
    for (event, range) in Parser::new(page).into_offset_iter() {
        let whole = &page[range.clone()];
        let (language, inner) = match &event {
            Event::Code(_) => {
                let ticks = whole.len() - whole.trim_start_matches('`').len();
                ("", range.start + ticks..range.end - ticks)
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                let start = range.start + scalars::first_line(whole).len();
                let end = range.start + whole.trim_end().trim_end_matches(['`', '~']).len();
                (info.split([' ', ',', '{']).next().unwrap_or_default(), start..end.max(start))
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => ("", range.clone()),
            _ => continue,
        };
        parts.push((MarkdownPart::Prose, prose_start.min(range.start)..range.start));
        prose_start = range.end;
        let text = &page[inner.clone()];
        match &*language.to_ascii_lowercase() {
            "promql" | "prometheus" | "metricsql" => {
                parts.extend(queries(page, inner, || MarkdownPart::Query))
            }
            "sh" | "bash" | "shell" | "zsh" => parts.push((MarkdownPart::Command, inner)),
            "json" | "jsonc" | "yaml" | "yml" | "helm" => parts.push((MarkdownPart::Structured, inner)),
            "" if is_structured(text) => parts.push((MarkdownPart::Structured, inner)),
            "" | "text" | "sql" => parts.extend(queries(page, inner, || MarkdownPart::Code)),
            _ => parts.push((MarkdownPart::Prose, inner)),
        }
    }
    parts.push((MarkdownPart::Prose, prose_start..page.len()));
    parts
}

/// Returns whether a block or a string holds a whole JSON or YAML document.
pub fn is_structured(text: &str) -> bool {
    let text = text.trim();
    let json = text.starts_with(['{', '[']) && text.contains("\":");
    let mut lines = text.lines().map(|line| line.trim_start_matches([' ', '-']));
    json || text.contains('\n')
        && lines
            .find(|line| !line.is_empty() && !line.starts_with(['#', '{']))
            .and_then(scalars::leading_key)
            .is_some()
}

/// Splits a block into its queries. A query ends with the first line at which it parses, unless the next line
/// starts with an operator. One that never parses ends at an empty line.
pub fn queries(
    page: &str,
    block: Range<usize>,
    part: impl Fn() -> MarkdownPart,
) -> Vec<(MarkdownPart, Range<usize>)> {
    const MAX_LINES: usize = 64;
    const OPERATORS: [&str; 15] =
        ["/", "*", "+", "-", ">", "<", "=", "!", "^", "or ", "and ", "unless ", "by ", "by(", "without "];
    let mut parts = Vec::new();
    let mut start = block.start;
    let mut end = block.start;
    let mut lines = 0;
    for line in page[block.clone()].split_inclusive('\n') {
        end += line.len();
        lines += 1;
        let text = &page[start..end];
        let next = scalars::first_line(page[end..block.end].trim_start());
        let continues =
            OPERATORS.iter().any(|operator| next.starts_with(operator) || next == operator.trim());
        let unclosed = text.matches('(').count() > text.matches(')').count();
        let complete = || line.trim().is_empty() || Query::read(text).error.is_none();
        if end == block.end || lines == MAX_LINES || !continues && !unclosed && complete() {
            parts.push((part(), start..end));
            start = end;
            lines = 0;
        }
    }
    parts
}
