//! Finds the names in one query. The PromQL parser knows neither positions nor template variables,
//! so it gets a copy with plain values for the variables and each name replaced by its number.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::catalogue::BUILT_IN;
use super::names::{self, pattern};
use super::scalars::{line, quoted_length};
use super::shape::{self, MAX_ALTERNATIVES, Role};

/// The parser recurses, so this bounds its stack too.
const MAX_PARSED: usize = 8 << 10;
const LABEL_LISTS: [&str; 6] = ["by", "without", "on", "ignoring", "group_left", "group_right"];
const KEYWORDS: [&str; 8] = ["and", "or", "unless", "bool", "offset", "atan2", "inf", "nan"];
/// Grafana's three forms, Helm's, and prometheus-adapter's.
const VARIABLES: &str = r"\$\{[^}]*\}|\$[A-Za-z0-9_]+|\[\[[A-Za-z0-9_:.]+\]\]|(?s:\{\{.*?\}\})|<<[^>]*>>";

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(VARIABLES));
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^(?:{VARIABLES}|[A-Za-z0-9_:.])+")));
static CONTROL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\{\{-?\s*(?:(?:if|else|end|range|with)(?-u:\b)|/\*)(?s:.*?)\}\}"));
static CALLED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*(?:\(|(?i:by|without)\s*\()"));
/// Grafana's own functions, for dashboard variables.
static WRAPPER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?s)^\s*(?:label_values\s*\((?:(.*),)?[^,]*\)|(?:query_result|label_names)\s*\((.*)\))\s*$")
});
/// What precedes a string that is a metric's name, among the matchers.
static NAMING: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?:__name__"?\s*=~?|^\s*\{)\s*$"#));

#[derive(Default)]
pub struct Query {
    pub selectors: Vec<Selector>,
    /// Why it does not parse.
    pub error: Option<String>,
}

#[derive(Default)]
pub struct Selector {
    pub name: Range<usize>,
    /// Only part of a name: a variable or a wildcard supplies the rest.
    pub open: bool,
    /// Its matchers, then its range. `None` where no expression could stand in the selector's place.
    pub tail: Option<(Range<usize>, Range<usize>)>,
    pub role: Role,
}

impl Query {
    pub fn read(text: &str) -> Self {
        let wrapper = WRAPPER.captures(text);
        let inner = match &wrapper {
            Some(found) => found.get(1).or(found.get(2)).map_or(0..0, |inner| inner.range()),
            None => 0..text.len(),
        };
        let mut query = Self::default();
        let plain = query.rewrite(&text[..inner.end], inner.start);
        match plain.trim().len() {
            0 => {}
            1..=MAX_PARSED => query.error = shape::describe(&plain, &mut query.selectors).err(),
            _ => query.error = Some(format!("it is over {} KiB", MAX_PARSED >> 10)),
        }
        if wrapper.is_some() || query.error.is_some() {
            query.selectors.iter_mut().for_each(|selector| selector.tail = None);
        }
        query
    }

    fn rewrite(&mut self, text: &str, mut at: usize) -> String {
        let mut plain = String::new();
        while let Some(next) = text[at..].chars().next() {
            let rest = &text[at..];
            at += if next.is_whitespace() {
                plain.push(' ');
                rest.len() - rest.trim_start().len()
            } else if let Some(control) = CONTROL.find(rest) {
                control.len()
            } else if let Some(word) = WORD.find(rest) {
                self.word(text, at..at + word.len(), &mut plain)
            } else {
                let (length, stand_in) = match next {
                    '#' => (line(rest).len(), ""),
                    '"' | '\'' | '`' => {
                        quoted_length(rest, false).map_or((1, "\""), |length| (length, "\"x\""))
                    }
                    '{' => self.matchers(text, at),
                    '[' => enclosed(rest, ']').map_or((1, "["), |length| {
                        let subquery = VARIABLE.replace_all(&rest[1..length], "").contains(':');
                        (length, if subquery { "[5m:]" } else { "[5m]" })
                    }),
                    _ => (next.len_utf8(), &rest[..next.len_utf8()]),
                };
                plain.push_str(stand_in);
                length
            };
        }
        plain
    }

    /// Returns how much it has read.
    fn word(&mut self, text: &str, range: Range<usize>, plain: &mut String) -> usize {
        let (word, rest) = (&text[range.clone()], &text[range.end..]);
        let is = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
        let variable = VARIABLE.find(word);
        if is(&LABEL_LISTS) {
            let list = rest.trim_start().starts_with('(').then(|| enclosed(rest, ')')).flatten();
            plain.extend([word, if list.is_some() { "()" } else { "" }]);
            return word.len() + list.unwrap_or(0);
        }
        if variable.is_some_and(|variable| variable.len() == word.len()) {
            // A name may hide in a template's string: `{{ .Values.metric | default "..." }}`.
            self.scan(text, range.clone());
            plain.push_str(match rest.trim_start().chars().next() {
                _ if plain.trim_end().ends_with("offset") => "5m",
                _ if CALLED.is_match(rest) => "sum",
                Some('{' | '[') => "v",
                Some(')') if plain.ends_with('(') => "v",
                _ => "1",
            });
        } else if is(&KEYWORDS)
            || word.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            || CALLED.is_match(rest)
        {
            plain.push_str(word);
        } else if let Some(end) = variable.map(|found| found.start())
            && BUILT_IN.exporting(&word[..end]).is_some()
        {
            // After a whole name, a variable holds matchers: `name{{ .Values.selector }}`.
            plain.push_str(&format!("m{} ", self.selectors.len()));
            self.selectors.push(Selector { name: range.start..range.start + end, ..Selector::default() });
            if CONTROL.is_match(&word[end..]) {
                return end;
            }
        } else {
            plain.push_str(&format!("m{}", self.selectors.len()));
            let open = variable.is_some() || word.ends_with('_');
            // A full stop ends a sentence that was taken for a query.
            let name = range.start..range.start + word.trim_end_matches(['.', ':']).len();
            self.selectors.push(Selector { name, open, tail: tail(text, range.end), role: Role::default() });
        }
        word.len()
    }

    fn matchers(&mut self, text: &str, start: usize) -> (usize, &'static str) {
        let Some(length) = enclosed(&text[start..], '}') else { return (1, "{") };
        let (mut at, end) = (start, start + length);
        while let Some(quote) = text[at..end].find(['"', '\'', '`']).map(|quote| at + quote) {
            at = quote + quoted_length(&text[quote..end], false).unwrap_or(1);
            if NAMING.is_match(&text[start..quote]) {
                self.scan(text, quote..at);
            }
        }
        (length, "{a=\"x\"}")
    }

    /// Takes the names in a string. Those of one regular expression stand in for each other.
    fn scan(&mut self, text: &str, range: Range<usize>) {
        let first = self.selectors.len();
        let found: Vec<_> = names::find(&text[range.clone()]).take(MAX_PARSED >> 4).collect();
        for (own, (name, open)) in found.iter().cloned().enumerate() {
            let alternatives =
                (0..found.len()).filter(|other| *other != own).map(|other| vec![first + other]);
            let role =
                Role { alternatives: alternatives.take(MAX_ALTERNATIVES).collect(), ..Role::default() };
            let name = range.start + name.start..range.start + name.end;
            self.selectors.push(Selector { name, open, tail: None, role });
        }
    }
}

fn tail(text: &str, name_end: usize) -> Option<(Range<usize>, Range<usize>)> {
    let part = |at: usize, open, close| {
        let present = text[at..].trim_start().starts_with(open);
        Some(at..at + if present { enclosed(&text[at..], close)? } else { 0 })
    };
    let matchers = part(name_end, '{', '}')?;
    let range = part(matchers.end, '[', ']')?;
    let rest = text[range.end..].trim_start();
    let shifted =
        rest.starts_with('@') || rest.get(..6).is_some_and(|word| word.eq_ignore_ascii_case("offset"));
    (!shifted).then_some((matchers, range))
}

/// The length up to the `close` that matches the first bracket, past strings and nested pairs.
fn enclosed(text: &str, close: char) -> Option<usize> {
    let open = text.trim_start().chars().next()?;
    let (mut depth, mut at) = (0, 0);
    while at < MAX_PARSED {
        let next = text[at..].chars().next()?;
        depth += i32::from(next == open) - i32::from(next == close);
        at += if "\"'`".contains(next) { quoted_length(&text[at..], false)? } else { next.len_utf8() };
        if next == close && depth == 0 {
            return Some(at);
        }
    }
    None
}
