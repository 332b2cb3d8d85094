//! Where one file mentions metric names, and in what capacity.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::Serialize;

use super::catalogue::{BUILT_IN, OWN};
use super::ignores::Ignores;
use super::markdown::{self, Part};
use super::names::{self, pattern};
use super::piece::Piece;
use super::query::Query;
use super::scalars::{COMMENT, Scalar, Scalars};
use super::shape::Role;

/// A dashboard in a ConfigMap in a page is three deep. Below this, text is only scanned for names.
const MAX_NESTING: usize = 6;
/// Keys are matched by their ending, whatever the case.
const QUERY_KEYS: [&str; 6] = ["expr", "expression", "query", "queries", "promql", "definition"];
/// Selectors in promtool's test cases.
const SERIES_KEYS: [&str; 2] = ["series", "labels"];
/// A recording rule, prometheus-adapter's alias, and a relabelling.
const SUPPLYING_KEYS: [&str; 3] = ["record", "as", "replacement"];
/// Their values only look like metrics.
const NAMING_KEYS: [&str; 4] = ["image", "repository", "alert", "alertname"];
/// What follows the `name` of a group of rules.
const GROUP_KEYS: [&str; 4] = ["record", "alert", "interval", "expr"];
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

/// A series as a page shows it, alone or with its value as in a scrape. PromQL takes `a -1.0` for a difference.
static SERIES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:\s*#.*\n)*\s*[A-Za-z0-9_:]+(?:\{[^{}]*\})?(?: +[-+]?(?:[0-9][0-9.e+-]*|Inf))?\s*$")
});
/// What precedes a pattern, which also finds longer names: grep's, or that of Grafana's `metrics`.
static SEARCH: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:(?-u:\b)(?:e?grep|rg|awk|findstr|Select-String) |^\s*metrics\()"));

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Yaml,
    Markdown,
    Promql,
}

#[derive(Default)]
pub struct Document {
    /// The names of one query, or a single name outside any.
    pub groups: Vec<Group>,
    pub supplies: Vec<String>,
    /// A rule in a manual is an example, and supplies nothing to other files.
    pub is_example: bool,
    pub queries: usize,
    /// Why part of it may have gone unread.
    pub flaw: Option<String>,
}

pub struct Group {
    pub context: Context,
    pub mentions: Vec<Mention>,
    pub unparsed: Option<String>,
    anchor: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Context {
    Query,
    /// An autoscaler's metric, a container's flag.
    Setting,
    Prose,
}

#[derive(Default)]
pub struct Mention {
    pub name: String,
    pub span: Range<usize>,
    pub line: usize,
    pub column: usize,
    pub open: bool,
    pub ignored: bool,
    /// As the file spells them. `None` where no expression could stand in the name's place.
    pub tail: Option<Tail>,
    pub role: Role,
}

pub struct Tail {
    pub matchers: String,
    pub range: String,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        Some(match &*path.extension()?.to_str()?.to_ascii_lowercase() {
            "json" => Self::Json,
            "yaml" | "yml" | "rules" | "tpl" | "gotmpl" | "tmpl" | "j2" => Self::Yaml,
            "md" | "markdown" | "mdx" => Self::Markdown,
            "promql" => Self::Promql,
            _ => return None,
        })
    }
}

impl Document {
    pub fn read(text: &str, format: Format) -> Self {
        let document = Self { is_example: format == Format::Markdown, ..Self::default() };
        let (mut reader, whole) = (Reader { file: text, document }, Piece::whole(text));
        match format {
            Format::Json | Format::Yaml => reader.structured(&whole, 0),
            Format::Markdown => reader.parts(&whole, markdown::parts(text)),
            Format::Promql => reader.parts(&whole, markdown::queries(text, 0..text.len(), || Part::Query)),
        }
        let mut document = reader.document;
        if text.trim().is_empty() {
            document.flaw = Some("it is empty".into());
        } else if format == Format::Json {
            let parsed = serde_json::from_str::<serde::de::IgnoredAny>(text);
            document.flaw = parsed
                .err()
                .map(|error| format!("it is not valid JSON ({error}); what could be read was checked"));
        }
        document.place(text);
        document
    }

    /// Mentions are in the file's order, so one pass counts lines and columns.
    fn place(&mut self, text: &str) {
        let ignores = Ignores::of(text);
        let line_end = if text.contains('\n') { b'\n' } else { b'\r' };
        let (mut at, mut line, mut column) = (0, 1, 1);
        for group in &mut self.groups {
            for mention in &mut group.mentions {
                let passed = &text[at..mention.span.start];
                line += memchr::memchr_iter(line_end, passed.as_bytes()).count();
                column = match passed.rsplit_once(char::from(line_end)) {
                    Some((_, last)) => 1 + last.chars().count(),
                    None => column + passed.chars().count(),
                };
                at = mention.span.start;
                (mention.line, mention.column) = (line, column);
                mention.ignored = ignores.cover(at) || ignores.cover(group.anchor);
            }
        }
    }
}

struct Reader<'a> {
    file: &'a str,
    document: Document,
}

impl Reader<'_> {
    fn parts(&mut self, page: &Piece, parts: Vec<(Part, Range<usize>)>) {
        for (part, range) in parts {
            let piece = page.slice(range);
            match part {
                Part::Prose => self.scan(&piece, Context::Prose),
                Part::Command => self.commands(&piece),
                Part::Structured => self.structured(&piece, 1),
                Part::Query => self.query(&piece, Query::read(&piece.text), piece.offset(0), true),
                Part::Code => self.guess(&piece, piece.offset(0), Context::Prose),
            }
        }
    }

    fn commands(&mut self, piece: &Piece) {
        let mut at = 0;
        for line in piece.text.split_inclusive('\n') {
            let comment = if line.trim_start().starts_with('#') { Some(0) } else { line.find(" # ") };
            let (cut, end) = (at + comment.unwrap_or(line.len()), at + line.len());
            self.scan(&piece.slice(at..cut), Context::Setting);
            self.scan(&piece.slice(cut..end), Context::Prose);
            at = end;
        }
    }

    fn structured(&mut self, piece: &Piece, nesting: usize) {
        let mut scalars = Scalars::of(piece).peekable();
        while let Some(Scalar { key, anchor, value, fragile }) = scalars.next() {
            if key == COMMENT {
                self.scan(&value, Context::Prose);
                continue;
            }
            let key = key.to_ascii_lowercase();
            let ends = |endings: &[&str]| endings.iter().any(|ending| key.ends_with(ending));
            let is_group = key == "name"
                && scalars.peek().is_some_and(|next| GROUP_KEYS.contains(&next.key))
                && BUILT_IN.related(&value.text).next().is_none();
            if is_group || ends(&NAMING_KEYS) && !value.text.trim().contains(' ') {
                continue;
            }
            if nesting < MAX_NESTING && markdown::is_structured(&value.text) {
                self.structured(&value, nesting + 1);
            } else if value.text.starts_with("metrics(") {
                self.scan(&value, Context::Setting);
            } else if ends(&QUERY_KEYS) || SERIES_KEYS.contains(&&*key) {
                self.query(&value, Query::read(&value.text), anchor, !fragile && ends(&QUERY_KEYS));
            } else if SUPPLYING_KEYS.contains(&&*key) {
                self.document.supplies.push(value.text.trim().to_owned());
            } else if ends(&PROSE_KEYS) || key == "name" && value.text.trim().contains(' ') {
                self.scan(&value, Context::Prose);
            } else if fragile {
                self.scan(&value, Context::Setting);
            } else {
                self.guess(&value, anchor, Context::Setting);
            }
        }
    }

    /// Takes text for a query if it parses and is more than a series.
    fn guess(&mut self, piece: &Piece, anchor: usize, otherwise: Context) {
        if names::find(&piece.text).next().is_none() {
            return;
        }
        let is_more = piece.text.trim().contains(['(', '{', '[', ' ']) && !SERIES.is_match(&piece.text);
        let query = is_more.then(|| Query::read(&piece.text));
        match query.filter(|query| query.error.is_none()) {
            Some(query) => self.query(piece, query, anchor, true),
            None => self.scan(piece, otherwise),
        }
    }

    fn query(&mut self, piece: &Piece, query: Query, anchor: usize, may_grow: bool) {
        let spelled = |range| self.file[piece.span(range)].to_owned();
        let mentions = query.selectors.into_iter().map(|selector| Mention {
            name: piece.text[selector.name.clone()].to_owned(),
            span: piece.span(selector.name),
            open: selector.open,
            tail: (selector.tail.filter(|_| may_grow))
                .map(|(matchers, range)| Tail { matchers: spelled(matchers), range: spelled(range) }),
            role: selector.role,
            ..Mention::default()
        });
        let mentions: Vec<_> = mentions.collect();
        // Grafana keeps SQL and plain words under `query` too.
        if mentions.iter().any(|mention| mention.name.contains([':', '_'])) {
            self.document.queries += 1;
            self.document.groups.push(Group {
                context: Context::Query,
                mentions,
                unparsed: query.error,
                anchor,
            });
        } else if query.error.is_some() {
            self.scan(piece, Context::Setting);
        }
    }

    fn scan(&mut self, piece: &Piece, context: Context) {
        let (mut line, mut search) = (0..0, None);
        for (range, open) in names::find(&piece.text) {
            if names::is_image(&piece.text[..range.start]) {
                continue;
            }
            if !line.contains(&range.start) {
                let (before, after) = piece.text.split_at(range.start);
                line = before.rfind('\n').map_or(0, |end| end + 1)
                    ..range.start + after.find('\n').unwrap_or(after.len());
                search = SEARCH.find(&piece.text[line.clone()]).map(|found| line.start + found.end());
            }
            let searched = search.is_some_and(|from| from <= range.start);
            let (name, span) = (piece.text[range.clone()].to_owned(), piece.span(range));
            let open = open || searched && (names::family(&name) == OWN || BUILT_IN.completes(&name));
            let anchor = span.start;
            let mentions = vec![Mention { name, span, open, ..Mention::default() }];
            self.document.groups.push(Group { context, mentions, unparsed: None, anchor });
        }
    }
}
