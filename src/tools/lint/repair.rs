//! The changes that keep a query's meaning.

use std::ops::Range;

use super::document::{Context, Group, Mention};
use super::report::Verdict;
use super::source::Standing;

const HIT_RATE: &str = "vllm:gpu_prefix_cache_hit_rate";
/// Newest first.
const HIT_COUNTERS: [[&str; 2]; 2] = [
    ["vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"],
    ["vllm:gpu_prefix_cache_hits_total", "vllm:gpu_prefix_cache_queries_total"],
];

#[derive(Clone)]
pub struct Edit {
    pub span: Range<usize>,
    pub text: String,
}

/// `usable` says whether a source exports a name.
pub fn edit(
    group: &Group,
    mention: &Mention,
    standing: &Standing,
    usable: impl Fn(&str) -> bool,
) -> Option<Edit> {
    // Prose may be about the old name. A name with an escape or a fold in it is not worth the risk.
    if group.context == Context::Prose || mention.span.len() != mention.name.len() {
        return None;
    }
    if mention.name == HIT_RATE && standing.verdict == Verdict::Removed {
        let tail = mention.tail.as_ref()?;
        let counters = HIT_COUNTERS.iter().find(|pair| pair.iter().all(|name| usable(name)))?;
        // No `sum`: like the gauge, the ratio keeps its labels for legends and outer aggregations.
        let [hits, queries] = counters.map(|name| format!("rate({name}{}[5m])", tail.matchers));
        let subquery = tail.range.strip_suffix(']').map(|range| format!("{range}:]")).unwrap_or_default();
        let is_subquery = tail.range.contains(':');
        let end = mention.span.end + tail.matchers.len() + tail.range.len();
        let text = format!("({hits} / {queries}){subquery}");
        return (!is_subquery).then_some(Edit { span: mention.span.start..end, text });
    }
    let new = standing.respelling.clone()?;
    let buckets = mention.role.in_quantile.then(|| format!("{new}_bucket"));
    let new = &[new].into_iter().chain(buckets).find(|new| usable(new))?;
    // Anywhere else, `_sum` or `_count` may be what was meant.
    let guesses =
        standing.verdict == Verdict::Suffix && new.ends_with("_bucket") && !mention.role.in_quantile;
    // `old + new` would count everything twice.
    let doubles = group.mentions.iter().any(|other| other.name == *new);
    (!guesses && !doubles).then(|| Edit { span: mention.span.clone(), text: new.clone() })
}

/// `edits` are in the order of the text.
pub fn apply<'a>(text: &str, edits: impl Iterator<Item = &'a Edit>) -> String {
    let (mut fixed, mut at) = (String::new(), 0);
    for edit in edits {
        if let Some(kept) = text.get(at..edit.span.start) {
            fixed.extend([kept, &edit.text]);
            at = edit.span.end;
        }
    }
    fixed + &text[at..]
}
