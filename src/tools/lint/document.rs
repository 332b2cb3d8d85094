//! Scans one file for metric names, and tells whether each is in a query, a setting or prose.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::Serialize;

use super::catalogue::{BUILT_IN, GATEWAY_FAMILY};
use super::ignores::IgnoredLines;
use super::mapped_text::MappedText;
use super::markdown::{self, MarkdownPart};
use super::names::{self, pattern};
use super::query::Query;
use super::roles::SelectorRole;
use super::scalars::{COMMENT, Scalar, ScalarScanner};

/// The deepest that documents are parsed inside one another; a dashboard in a ConfigMap in a page is three
/// deep. Deeper text is only searched for names.
const MAX_NESTING: usize = 6;
/// The keys whose values are queries. A key matches by its ending, whatever the case.
const QUERY_KEYS: [&str; 6] = ["expr", "expression", "query", "queries", "promql", "definition"];
/// The keys that hold selectors in promtool's test cases.
const SERIES_KEYS: [&str; 2] = ["series", "labels"];
/// The keys that define a new name: in a recording rule, a prometheus-adapter alias and a relabelling.
const SUPPLYING_KEYS: [&str; 3] = ["record", "as", "replacement"];
/// The keys whose values can look like metric names, but name something else.
const NON_METRIC_KEYS: [&str; 4] = ["image", "repository", "alert", "alertname"];
/// The keys that can follow the `name` of a group of rules.
const RULE_GROUP_KEYS: [&str; 4] = ["record", "alert", "interval", "expr"];
const PROSE_KEYS: [&str; 18] = [
    COMMENT,
    "description",
    "title",
    "summary",
    "message",
    "content",
    "text",
    "format",
    "displayname",
    "alias",
    "help",
    "comment",
    "note",
    "notes",
    "runbook",
    "options",
    "url",
    // A relabelling lists old names on purpose.
    "regex",
];

/// Matches a series as a page shows it, alone or with its value as in a scrape. PromQL would take `a -1.0`
/// for a subtraction.
static SERIES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:\s*#.*\n)*\s*[A-Za-z0-9_:]+(?:\{[^{}]*\})?(?: +[-+]?(?:[0-9][0-9.e+-]*|Inf))?\s*$")
});
/// Matches a command such as grep, or Grafana's `metrics(`. A name after it is a pattern, and may be a
/// prefix.
static SEARCH_COMMAND: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:(?-u:\b)(?:e?grep|rg|awk|findstr|Select-String) |^\s*metrics\()"));

#[derive(Clone, Copy, PartialEq)]
pub enum FileFormat {
    Json,
    Yaml,
    Markdown,
    Promql,
}

/// The metric names that one file mentions and defines.
#[derive(Default)]
pub struct ScannedDocument {
    /// The mentions, in the file's order.
    pub groups: Vec<MentionGroup>,
    /// The names that the file's own rules define.
    pub supplies: Vec<String>,
    /// Whether the file is a manual, whose rules are examples and supply nothing to other files.
    pub is_example: bool,
    pub queries: usize,
    /// Why part of the file may have gone unread.
    pub read_problem: Option<String>,
}

/// The names in one query, or a single name outside any query.
pub struct MentionGroup {
    pub context: MentionContext,
    pub mentions: Vec<Mention>,
    /// The parser's error, if the query does not parse.
    pub parse_error: Option<String>,
    /// The file offset of the query's key. An ignore comment on that line covers the whole group.
    anchor: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MentionContext {
    Query,
    /// A value that a program reads, such as an autoscaler's metric or a container's flag.
    Setting,
    Prose,
}

/// One occurrence of a name in a file.
#[derive(Default)]
pub struct Mention {
    pub name: String,
    pub span: Range<usize>,
    pub line: usize,
    pub column: usize,
    /// Whether this is only part of a name, which a variable or a wildcard completes.
    pub is_partial: bool,
    /// Whether an ignore comment covers it.
    pub ignored: bool,
    /// What follows the name. It is `None` where no expression could stand in the name's place.
    pub tail: Option<SelectorTail>,
    pub role: SelectorRole,
}

/// A selector's `{matchers}` and `[range]` as the file spells them, escapes included. Either may be empty.
pub struct SelectorTail {
    pub matchers: String,
    pub range: String,
}

impl FileFormat {
    pub fn from_path(path: &Path) -> Option<Self> {
        Some(match &*path.extension()?.to_str()?.to_ascii_lowercase() {
            "json" => Self::Json,
            "yaml" | "yml" | "rules" | "tpl" | "gotmpl" | "tmpl" | "j2" => Self::Yaml,
            "md" | "markdown" | "mdx" => Self::Markdown,
            "promql" => Self::Promql,
            _ => return None,
        })
    }
}

impl ScannedDocument {
    pub fn read(text: &str, format: FileFormat) -> Self {
        let document = Self { is_example: format == FileFormat::Markdown, ..Self::default() };
        let mut scanner = DocumentScanner { file: text, document };
        // Where lines end in CR alone, a copy with LF is scanned. Its offsets are the same as the file's.
        let with_lf: Cow<str> =
            if text.contains('\n') { text.into() } else { text.replace('\r', "\n").into() };
        let text = &*with_lf;
        let whole = MappedText::whole(text);
        match format {
            FileFormat::Json | FileFormat::Yaml => scanner.read_structured(&whole, 0),
            FileFormat::Markdown => scanner.read_parts(&whole, markdown::parts(text)),
            FileFormat::Promql => {
                scanner.read_parts(&whole, markdown::queries(text, 0..text.len(), || MarkdownPart::Query))
            }
        }
        let mut document = scanner.document;
        if text.trim().is_empty() {
            document.read_problem = Some("it is empty".into());
        } else if format == FileFormat::Json {
            let parsed = serde_json::from_str::<serde::de::IgnoredAny>(text);
            document.read_problem = parsed
                .err()
                .map(|error| format!("it is not valid JSON ({error}); what could be read was checked"));
        }
        document.set_positions(text);
        document
    }

    /// Sets each mention's line, column and `ignored`. Mentions are in the file's order, so one pass is
    /// enough.
    fn set_positions(&mut self, text: &str) {
        let ignores = IgnoredLines::find(text);
        let mut at = 0;
        let mut line = 1;
        let mut column = 1;
        for group in &mut self.groups {
            for mention in &mut group.mentions {
                let passed = &text[at..mention.span.start];
                line += memchr::memchr_iter(b'\n', passed.as_bytes()).count();
                column = match passed.rsplit_once('\n') {
                    Some((_, last)) => 1 + last.chars().count(),
                    None => column + passed.chars().count(),
                };
                at = mention.span.start;
                mention.line = line;
                mention.column = column;
                mention.ignored = ignores.contains(at) || ignores.contains(group.anchor);
            }
        }
    }
}

struct DocumentScanner<'a> {
    file: &'a str,
    document: ScannedDocument,
}

impl DocumentScanner<'_> {
    fn read_parts(&mut self, page: &MappedText, parts: Vec<(MarkdownPart, Range<usize>)>) {
        for (part, range) in parts {
            let fragment = page.slice(range);
            match part {
                MarkdownPart::Prose => self.add_names(&fragment, MentionContext::Prose),
                MarkdownPart::Command => self.read_commands(&fragment),
                MarkdownPart::Structured => self.read_structured(&fragment, 1),
                MarkdownPart::Query => {
                    self.add_query(&fragment, Query::read(&fragment.text), fragment.offset(0), true)
                }
                MarkdownPart::Code => {
                    self.read_possible_query(&fragment, fragment.offset(0), MentionContext::Prose)
                }
            }
        }
    }

    /// Scans a shell block. Names in commands are settings, and names in comments are prose.
    fn read_commands(&mut self, fragment: &MappedText) {
        let mut at = 0;
        for line in fragment.text.split_inclusive('\n') {
            let comment = if line.trim_start().starts_with('#') { Some(0) } else { line.find(" # ") };
            let comment_start = at + comment.unwrap_or(line.len());
            let end = at + line.len();
            self.add_names(&fragment.slice(at..comment_start), MentionContext::Setting);
            self.add_names(&fragment.slice(comment_start..end), MentionContext::Prose);
            at = end;
        }
    }

    /// Scans JSON or YAML. Each value's key decides how the value is read.
    fn read_structured(&mut self, fragment: &MappedText, nesting: usize) {
        let mut scalars = ScalarScanner::new(fragment).peekable();
        while let Some(Scalar { key, anchor, value, is_bare_in_flow }) = scalars.next() {
            if key == COMMENT {
                self.add_names(&value, MentionContext::Prose);
                continue;
            }
            let key = key.to_ascii_lowercase();
            let key_ends_with = |endings: &[&str]| endings.iter().any(|ending| key.ends_with(ending));
            let names_rule_group = key == "name"
                && scalars.peek().is_some_and(|next| RULE_GROUP_KEYS.contains(&next.key))
                && BUILT_IN.related(&value.text).next().is_none();
            if names_rule_group || key_ends_with(&NON_METRIC_KEYS) && !value.text.trim().contains(' ') {
                continue;
            }
            if nesting < MAX_NESTING && markdown::is_structured(&value.text) {
                self.read_structured(&value, nesting + 1);
            } else if value.text.starts_with("metrics(") {
                self.add_names(&value, MentionContext::Setting);
            } else if key_ends_with(&QUERY_KEYS) || SERIES_KEYS.contains(&&*key) {
                self.add_query(
                    &value,
                    Query::read(&value.text),
                    anchor,
                    !is_bare_in_flow && key_ends_with(&QUERY_KEYS),
                );
            } else if SUPPLYING_KEYS.contains(&&*key) {
                self.document.supplies.push(value.text.trim().to_owned());
            } else if key_ends_with(&PROSE_KEYS) || key == "name" && value.text.trim().contains(' ') {
                self.add_names(&value, MentionContext::Prose);
            } else if is_bare_in_flow {
                self.add_names(&value, MentionContext::Setting);
            } else {
                self.read_possible_query(&value, anchor, MentionContext::Setting);
            }
        }
    }

    /// Reads text as a query if it parses and is more than a series, and else in the context `otherwise`.
    fn read_possible_query(&mut self, fragment: &MappedText, anchor: usize, otherwise: MentionContext) {
        if names::find(&fragment.text).next().is_none() {
            return;
        }
        let is_more_than_series =
            fragment.text.trim().contains(['(', '{', '[', ' ']) && !SERIES.is_match(&fragment.text);
        if is_more_than_series {
            let query = Query::read(&fragment.text);
            if query.error.is_none() {
                self.add_query(fragment, query, anchor, true);
                return;
            }
        }
        self.add_names(fragment, otherwise);
    }

    /// Adds a query's names. `allows_expression` says whether a fix may replace a name there by an
    /// expression.
    fn add_query(&mut self, fragment: &MappedText, query: Query, anchor: usize, allows_expression: bool) {
        let source_text = |range| self.file[fragment.span(range)].to_owned();
        let mut mentions = Vec::new();
        for selector in query.selectors {
            let tail = match selector.tail {
                Some((matchers, range)) if allows_expression => {
                    Some(SelectorTail { matchers: source_text(matchers), range: source_text(range) })
                }
                _ => None,
            };
            mentions.push(Mention {
                name: fragment.text[selector.name.clone()].to_owned(),
                span: fragment.span(selector.name),
                is_partial: selector.is_partial,
                tail,
                role: selector.role,
                ..Mention::default()
            });
        }
        // Grafana keeps SQL and plain words under `query` too.
        if mentions.iter().any(|mention| mention.name.contains([':', '_'])) {
            self.document.queries += 1;
            self.document.groups.push(MentionGroup {
                context: MentionContext::Query,
                mentions,
                parse_error: query.error,
                anchor,
            });
        } else if query.error.is_some() {
            self.add_names(fragment, MentionContext::Setting);
        }
    }

    /// Adds each name in text that is no query, as a group of its own.
    fn add_names(&mut self, fragment: &MappedText, context: MentionContext) {
        let mut line = 0..0;
        let mut pattern_start = None;
        for (range, is_partial) in names::find(&fragment.text) {
            if names::is_image(&fragment.text[..range.start]) {
                continue;
            }
            if !line.contains(&range.start) {
                let (before, after) = fragment.text.split_at(range.start);
                line = before.rfind('\n').map_or(0, |end| end + 1)
                    ..range.start + after.find('\n').unwrap_or(after.len());
                pattern_start =
                    SEARCH_COMMAND.find(&fragment.text[line.clone()]).map(|found| line.start + found.end());
            }
            let is_pattern = pattern_start.is_some_and(|from| from <= range.start);
            let name = fragment.text[range.clone()].to_owned();
            let span = fragment.span(range);
            let is_partial = is_partial
                || is_pattern
                    && (names::family(&name) == GATEWAY_FAMILY || BUILT_IN.is_prefix_of_current(&name));
            let anchor = span.start;
            let mentions = vec![Mention { name, span, is_partial, ..Mention::default() }];
            self.document.groups.push(MentionGroup { context, mentions, parse_error: None, anchor });
        }
    }
}
