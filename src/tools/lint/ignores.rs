//! Comments that switch findings off: `tokenweir-lint: ignore`, `ignore-start` and `ignore-end`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::names::pattern;

/// Matches an ignore comment, but not after a backtick, where a page only explains it.
static COMMENT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:^|[^`])(#|<!--|//|/\*) *tokenweir-lint: *ignore(-start|-end)?"));

/// The byte ranges of the lines that ignore comments cover, in order.
pub struct IgnoredLines(Vec<Range<usize>>);

impl IgnoredLines {
    pub fn find(text: &str) -> Self {
        if !text.contains("tokenweir-lint:") {
            return Self(Vec::new());
        }
        let mut ranges = Vec::new();
        let mut at = 0;
        let mut in_ignored_block = false;
        let mut covers_next_line = false;
        for line in text.split_inclusive('\n') {
            let range = at..at + line.len();
            at = range.end;
            let mut ignored = std::mem::take(&mut covers_next_line);
            if let Some(found) = COMMENT.captures(line) {
                match found.get(2).map(|suffix| suffix.as_str()) {
                    Some(suffix) => in_ignored_block = suffix == "-start",
                    None => {
                        let before = &line[..found.get(1).map_or(0, |opener| opener.start())];
                        ignored = true;
                        // A comment on a line of its own covers the next line too.
                        covers_next_line = !before.contains(char::is_alphanumeric);
                    }
                }
            }
            if ignored || in_ignored_block {
                ranges.push(range);
            }
        }
        Self(ranges)
    }

    pub fn contains(&self, offset: usize) -> bool {
        let first = self.0.partition_point(|range| range.end <= offset);
        self.0.get(first).is_some_and(|range| range.contains(&offset))
    }
}
