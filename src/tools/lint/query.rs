//! Finds the names in one query. The PromQL parser knows neither positions nor template variables,
//! so it gets a copy with plain values for the variables and each name replaced by its number.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::catalogue::BUILT_IN;
use super::names::{self, pattern};
use super::roles::{self, MAX_ALTERNATIVES, SelectorRole};
use super::scalars::{first_line, quoted_length};

/// The longest query that is parsed, in bytes. The parser recurses, so this bounds its stack too.
const MAX_QUERY_LEN: usize = 8 << 10;
const GROUPING_KEYWORDS: [&str; 6] = ["by", "without", "on", "ignoring", "group_left", "group_right"];
const KEYWORDS: [&str; 8] = ["and", "or", "unless", "bool", "offset", "atan2", "inf", "nan"];
/// The pattern of a template variable: Grafana's three forms, Helm's, and prometheus-adapter's.
const VARIABLES: &str = r"\$\{[^}]*\}|\$[A-Za-z0-9_]+|\[\[[A-Za-z0-9_:.]+\]\]|(?s:\{\{.*?\}\})|<<[^>]*>>";

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(VARIABLES));
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^(?:{VARIABLES}|[A-Za-z0-9_:.])+")));
/// Matches a Go template's control action or comment, which adds no text to the query.
static TEMPLATE_CONTROL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\{\{-?\s*(?:(?:if|else|end|range|with)(?-u:\b)|/\*)(?s:.*?)\}\}"));
/// Matches what follows the name of a function or an aggregation.
static CALL_ARGUMENTS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*(?:\(|(?i:by|without)\s*\()"));
/// Matches Grafana's own functions for dashboard variables, and captures the query inside.
static GRAFANA_FUNCTION: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?s)^\s*(?:label_values\s*\((?:(.*),)?[^,]*\)|(?:query_result|label_names)\s*\((.*)\))\s*$")
});
/// Matches the text before a string that is a metric's name, among a selector's matchers.
static NAME_MATCHER: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?:__name__"?\s*=~?|^\s*\{)\s*$"#));

#[derive(Default)]
pub struct Query {
    pub selectors: Vec<Selector>,
    /// The parser's error, if the query does not parse.
    pub error: Option<String>,
}

#[derive(Default)]
pub struct Selector {
    pub name: Range<usize>,
    /// Whether this is only part of a name, which a variable or a wildcard completes.
    pub is_partial: bool,
    /// Where its matchers and its range are. It is `None` where no expression could replace the selector.
    pub tail: Option<(Range<usize>, Range<usize>)>,
    pub role: SelectorRole,
}

impl Query {
    pub fn read(text: &str) -> Self {
        let wrapper = GRAFANA_FUNCTION.captures(text);
        let inner = match &wrapper {
            Some(found) => found.get(1).or(found.get(2)).map_or(0..0, |inner| inner.range()),
            None => 0..text.len(),
        };
        let mut query = Self::default();
        let parsable = query.rewrite(&text[..inner.end], inner.start);
        match parsable.trim().len() {
            0 => {}
            1..=MAX_QUERY_LEN => query.error = roles::assign(&parsable, &mut query.selectors).err(),
            _ => query.error = Some(format!("it is over {} KiB", MAX_QUERY_LEN >> 10)),
        }
        if wrapper.is_some() || query.error.is_some() {
            for selector in &mut query.selectors {
                selector.tail = None;
            }
        }
        query
    }

    /// Collects the selectors in `text` from `at` on, and returns the copy for the parser.
    fn rewrite(&mut self, text: &str, mut at: usize) -> String {
        let mut parsable = String::new();
        while let Some(next) = text[at..].chars().next() {
            let rest = &text[at..];
            at += if next.is_whitespace() {
                parsable.push(' ');
                rest.len() - rest.trim_start().len()
            } else if let Some(control) = TEMPLATE_CONTROL.find(rest) {
                control.len()
            } else if let Some(word) = WORD.find(rest) {
                self.rewrite_word(text, at..at + word.len(), &mut parsable)
            } else {
                let (length, stand_in) = match next {
                    '#' => (first_line(rest).len(), ""),
                    '"' | '\'' | '`' => {
                        quoted_length(rest, false).map_or((1, "\""), |length| (length, "\"x\""))
                    }
                    '{' => self.rewrite_matchers(text, at),
                    '[' => bracketed_len(rest, ']').map_or((1, "["), |length| {
                        let subquery = VARIABLE.replace_all(&rest[1..length], "").contains(':');
                        (length, if subquery { "[5m:]" } else { "[5m]" })
                    }),
                    _ => (next.len_utf8(), &rest[..next.len_utf8()]),
                };
                parsable.push_str(stand_in);
                length
            };
        }
        parsable
    }

    /// Appends the stand-in for the word at `range` to `parsable`, and returns how many bytes it consumed.
    fn rewrite_word(&mut self, text: &str, range: Range<usize>, parsable: &mut String) -> usize {
        let word = &text[range.clone()];
        let rest = &text[range.end..];
        let is_one_of = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
        let variable = VARIABLE.find(word);
        if is_one_of(&GROUPING_KEYWORDS) {
            let list = if rest.trim_start().starts_with('(') { bracketed_len(rest, ')') } else { None };
            parsable.extend([word, if list.is_some() { "()" } else { "" }]);
            return word.len() + list.unwrap_or(0);
        }
        if variable.is_some_and(|variable| variable.len() == word.len()) {
            // A name may hide in a template's string: `{{ .Values.metric | default "..." }}`.
            self.add_quoted_names(text, range.clone());
            parsable.push_str(match rest.trim_start().chars().next() {
                _ if parsable.trim_end().ends_with("offset") => "5m",
                _ if CALL_ARGUMENTS.is_match(rest) => "sum",
                Some('{' | '[') => "v",
                Some(')') if parsable.ends_with('(') => "v",
                _ => "1",
            });
        } else if is_one_of(&KEYWORDS)
            || word.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            || CALL_ARGUMENTS.is_match(rest)
        {
            parsable.push_str(word);
        } else if let Some(end) = variable.map(|found| found.start())
            && BUILT_IN.find_by_series(&word[..end]).is_some()
        {
            // After a whole name, a variable holds matchers: `name{{ .Values.selector }}`.
            parsable.push_str(&format!("m{} ", self.selectors.len()));
            self.selectors.push(Selector { name: range.start..range.start + end, ..Selector::default() });
            if TEMPLATE_CONTROL.is_match(&word[end..]) {
                return end;
            }
        } else {
            parsable.push_str(&format!("m{}", self.selectors.len()));
            let is_partial = variable.is_some() || word.ends_with('_');
            // A full stop ends a sentence that was taken for a query.
            let name = range.start..range.start + word.trim_end_matches(['.', ':']).len();
            self.selectors.push(Selector {
                name,
                is_partial,
                tail: find_tail(text, range.end),
                role: SelectorRole::default(),
            });
        }
        word.len()
    }

    /// Collects the names among the matchers at `start`, and returns the matchers' length and their stand-in.
    fn rewrite_matchers(&mut self, text: &str, start: usize) -> (usize, &'static str) {
        let Some(length) = bracketed_len(&text[start..], '}') else { return (1, "{") };
        let end = start + length;
        let mut at = start;
        while let Some(quote) = text[at..end].find(['"', '\'', '`']).map(|quote| at + quote) {
            at = quote + quoted_length(&text[quote..end], false).unwrap_or(1);
            if NAME_MATCHER.is_match(&text[start..quote]) {
                self.add_quoted_names(text, quote..at);
            }
        }
        (length, "{a=\"x\"}")
    }

    /// Collects the names in a string. The names in one regular expression are fallbacks for each other.
    fn add_quoted_names(&mut self, text: &str, range: Range<usize>) {
        let first = self.selectors.len();
        let found: Vec<_> = names::find(&text[range.clone()]).take(MAX_QUERY_LEN >> 4).collect();
        for (index, (name, is_partial)) in found.iter().cloned().enumerate() {
            let alternatives =
                (0..found.len()).filter(|other| *other != index).map(|other| vec![first + other]);
            let role = SelectorRole {
                alternatives: alternatives.take(MAX_ALTERNATIVES).collect(),
                ..SelectorRole::default()
            };
            let name = range.start + name.start..range.start + name.end;
            self.selectors.push(Selector { name, is_partial, tail: None, role });
        }
    }
}

/// Finds the matchers and the range after a name. Returns `None` if one is unclosed, or `offset` or `@`
/// follows.
fn find_tail(text: &str, name_end: usize) -> Option<(Range<usize>, Range<usize>)> {
    let part = |at: usize, open, close| {
        let present = text[at..].trim_start().starts_with(open);
        Some(at..at + if present { bracketed_len(&text[at..], close)? } else { 0 })
    };
    let matchers = part(name_end, '{', '}')?;
    let range = part(matchers.end, '[', ']')?;
    let rest = text[range.end..].trim_start();
    let is_time_shifted =
        rest.starts_with('@') || rest.get(..6).is_some_and(|word| word.eq_ignore_ascii_case("offset"));
    (!is_time_shifted).then_some((matchers, range))
}

/// Returns the length up to the `close` that matches the first bracket, past strings and nested pairs.
fn bracketed_len(text: &str, close: char) -> Option<usize> {
    let open = text.trim_start().chars().next()?;
    let mut depth = 0;
    let mut at = 0;
    while at < MAX_QUERY_LEN {
        let next = text[at..].chars().next()?;
        depth += i32::from(next == open) - i32::from(next == close);
        at += if "\"'`".contains(next) { quoted_length(&text[at..], false)? } else { next.len_utf8() };
        if next == close && depth == 0 {
            return Some(at);
        }
    }
    None
}
