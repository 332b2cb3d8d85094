//! Works out the edits that `--fix` makes: only those that keep a query's meaning.

use std::ops::Range;

use super::document::{Mention, MentionContext, MentionGroup};
use super::report::LintVerdict;
use super::source::NameStatus;

const HIT_RATE: &str = "vllm:gpu_prefix_cache_hit_rate";
/// The counters of hits and of queries that replace the gauge, newest spelling first.
const HIT_COUNTERS: [[&str; 2]; 2] = [
    ["vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"],
    ["vllm:gpu_prefix_cache_hits_total", "vllm:gpu_prefix_cache_queries_total"],
];

/// A replacement of `span`, a byte range of a file's decoded text, by `text`.
#[derive(Clone)]
pub struct TextEdit {
    pub span: Range<usize>,
    pub text: String,
}

/// Returns the edit that mends a mention, if there is a safe one. `usable` says whether a source exports a
/// name.
pub fn safe_edit(
    group: &MentionGroup,
    mention: &Mention,
    status: &NameStatus,
    usable: impl Fn(&str) -> bool,
) -> Option<TextEdit> {
    // Prose may be about the old name. A name with an escape or a fold in it is not worth the risk.
    if group.context == MentionContext::Prose || mention.span.len() != mention.name.len() {
        return None;
    }
    if mention.name == HIT_RATE && status.verdict == LintVerdict::Removed {
        return hit_ratio_edit(mention, usable);
    }
    let new = status.respelling.clone()?;
    let buckets = mention.role.in_quantile.then(|| format!("{new}_bucket"));
    let new = &[new].into_iter().chain(buckets).find(|new| usable(new))?;
    // Outside `histogram_quantile`, `_sum` or `_count` may be what was meant.
    let is_guess =
        status.verdict == LintVerdict::Suffix && new.ends_with("_bucket") && !mention.role.in_quantile;
    // `old + new` would count everything twice.
    let would_count_twice = group.mentions.iter().any(|other| other.name == *new);
    if is_guess || would_count_twice {
        return None;
    }
    Some(TextEdit { span: mention.span.clone(), text: new.clone() })
}

/// Replaces the hit-rate gauge by a ratio of rates with the same matchers.
fn hit_ratio_edit(mention: &Mention, usable: impl Fn(&str) -> bool) -> Option<TextEdit> {
    let tail = mention.tail.as_ref()?;
    let is_subquery = tail.range.contains(':');
    if is_subquery {
        return None;
    }
    let counters = HIT_COUNTERS.iter().find(|pair| pair.iter().all(|name| usable(name)))?;
    // There is no `sum`: like the gauge, the ratio keeps its labels for legends and outer aggregations.
    let [hits, queries] = counters.map(|name| format!("rate({name}{}[5m])", tail.matchers));
    let subquery = tail.range.strip_suffix(']').map(|range| format!("{range}:]")).unwrap_or_default();
    let end = mention.span.end + tail.matchers.len() + tail.range.len();
    Some(TextEdit { span: mention.span.start..end, text: format!("({hits} / {queries}){subquery}") })
}
