//! Comments that switch findings off: `tokenweir-lint: ignore`, `ignore-start` and `ignore-end`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::names::pattern;

/// After a backtick it is a page that explains the comment.
static COMMENT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:^|[^`])(#|<!--|//|/\*) *tokenweir-lint: *ignore(-start|-end)?"));

pub struct Ignores(Vec<Range<usize>>);

impl Ignores {
    pub fn of(text: &str) -> Self {
        if !text.contains("tokenweir-lint:") {
            return Self(Vec::new());
        }
        let (mut ranges, mut opened, mut at, mut next_line) = (Vec::new(), false, 0, false);
        for line in text.split_inclusive('\n') {
            let range = at..at + line.len();
            at = range.end;
            let mut ignored = std::mem::take(&mut next_line);
            if let Some(found) = COMMENT.captures(line) {
                match found.get(2).map(|which| which.as_str()) {
                    Some(which) => opened = which == "-start",
                    None => {
                        let before = &line[..found.get(1).map_or(0, |opener| opener.start())];
                        (ignored, next_line) = (true, !before.contains(char::is_alphanumeric));
                    }
                }
            }
            if ignored || opened {
                ranges.push(range);
            }
        }
        Self(ranges)
    }

    pub fn cover(&self, offset: usize) -> bool {
        let first = self.0.partition_point(|range| range.end <= offset);
        self.0.get(first).is_some_and(|range| range.contains(&offset))
    }
}
