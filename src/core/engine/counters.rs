//! The engines' own counters, across their renames. A gauge of a ratio is never read.

use std::collections::BTreeMap;

use super::{Engine, EngineFamily};
use crate::core::wire::exposition::samples;

/// Totals since the engine started, over all its ranks. `None` is a metric that the scrape lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineCounters {
    /// Tokens looked up in the prefix cache, and tokens found.
    pub cache: Option<(u64, u64)>,
    /// Finished requests; one for each sample, and perhaps one more.
    pub requests: Option<u64>,
}

/// The newest names first. The first that a scrape has is the only one read, so an old name beside
/// its replacement is never added to it.
struct Names {
    /// The metrics that add up to the queries, and the hits.
    cache: &'static [(&'static [&'static str], &'static str)],
    requests: &'static [&'static str],
    /// The gauge of requests that wait for their prefill, and its label for a data-parallel rank.
    waiting: (&'static [&'static str], &'static str),
    /// A counter has no series until it has counted something.
    lazy: bool,
}

/// Before this, vLLM's cache counters were of blocks, not tokens.
const VLLM_COUNTS_TOKENS: [u32; 3] = [0, 9, 0];

fn names(family: EngineFamily) -> Names {
    match family {
        EngineFamily::Vllm => Names {
            cache: &[
                (&["vllm:prefix_cache_queries_total"], "vllm:prefix_cache_hits_total"),
                (&["vllm:gpu_prefix_cache_queries_total"], "vllm:gpu_prefix_cache_hits_total"),
            ],
            requests: &["vllm:request_success_total"],
            waiting: (&["vllm:num_requests_waiting"], "engine"),
            lazy: false,
        },
        // Some collectors turn the colon into an underscore.
        EngineFamily::Sglang => Names {
            cache: &[
                (&["sglang:prompt_tokens_total"], "sglang:cached_tokens_total"),
                (&["sglang_prompt_tokens_total"], "sglang_cached_tokens_total"),
            ],
            requests: &["sglang:num_requests_total", "sglang_num_requests_total"],
            waiting: (&["sglang:num_queue_reqs", "sglang_num_queue_reqs"], "dp_rank"),
            lazy: true,
        },
        // Its `prompt_tokens_total` leaves out the cached ones.
        EngineFamily::LlamaCpp => Names {
            cache: &[(
                &["llamacpp:prompt_tokens_total", "llamacpp:prompt_tokens_cached_total"],
                "llamacpp:prompt_tokens_cached_total",
            )],
            requests: &[],
            waiting: (&["llamacpp:requests_deferred"], ""),
            lazy: false,
        },
        EngineFamily::Openai => Names { cache: &[], requests: &[], waiting: (&[], ""), lazy: false },
    }
}

impl EngineCounters {
    pub fn read(scrape: &str, engine: &Engine) -> Self {
        let Names { cache, requests, lazy, .. } = names(engine.family);
        let total =
            |name: &str| samples(scrape, name).map(|sample| sample.value as u64).reduce(u64::saturating_add);
        let pair = |(queries, hits): &(&[&str], &str)| {
            let queries =
                queries.iter().try_fold(0, |sum: u64, name| Some(sum.saturating_add(total(name)?)))?;
            Some((queries, total(hits).or(lazy.then_some(0))?))
        };
        let in_blocks = engine.family == EngineFamily::Vllm
            && engine.version.as_ref().is_some_and(|version| version.numbers < VLLM_COUNTS_TOKENS);
        Self {
            cache: cache.iter().find_map(pair).filter(|_| !in_blocks),
            requests: requests.iter().find_map(|name| total(name)),
        }
    }

    /// Whether an engine that has served nothing has no series yet.
    pub fn are_lazy(family: EngineFamily) -> bool {
        names(family).lazy
    }

    /// The newest names of those that `before` has and this lacks.
    pub fn gone_since(self, before: Self, family: EngineFamily) -> Vec<&'static str> {
        let Names { cache, requests, .. } = names(family);
        let cache =
            cache.first().filter(|_| before.cache.is_some() && self.cache.is_none()).map(|(_, hits)| *hits);
        cache
            .into_iter()
            .chain(requests.first().copied().filter(|_| before.requests.is_some() && self.requests.is_none()))
            .collect()
    }
}

/// The requests that wait in each data-parallel rank. Empty if the scrape does not say, or if its ranks
/// are not numbered from 0, as on one node of several.
pub fn waiting(scrape: &str, family: EngineFamily) -> Vec<u64> {
    let (names, rank_label) = names(family).waiting;
    let mut ranks = BTreeMap::new();
    for sample in names.iter().flat_map(|name| samples(scrape, name)) {
        // Its tensor-parallel parts repeat a rank's count, and its priorities divide it.
        let most = ranks
            .entry(sample.label(rank_label).and_then(|rank| rank.parse().ok()).unwrap_or(0))
            .or_insert(0);
        *most = (sample.value as u64).max(*most);
    }
    if ranks.keys().copied().eq(0..ranks.len()) { ranks.into_values().collect() } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(engine: &str, scrape: &str) -> Option<(u64, u64)> {
        EngineCounters::read(scrape, &engine.parse().unwrap()).cache
    }

    #[test]
    fn ranks_are_summed_and_an_old_name_is_never_added_to_the_new() {
        let old = "vllm:gpu_prefix_cache_queries_total{engine=\"0\"} 7\nvllm:gpu_prefix_cache_hits_total{engine=\"0\"} 3\n";
        let ranks: String = (0..2).map(|rank| format!("vllm:prefix_cache_queries_total{{engine=\"{rank}\"}} 1e2\nvllm:prefix_cache_hits_total{{engine=\"{rank}\"}} 40.0\nvllm:prefix_cache_hits_created 1.7e9\n")).collect();
        assert_eq!(
            [cache("vllm", old), cache("vllm", &format!("{old}{ranks}")), cache("vllm@0.8.5", old)],
            [Some((7, 3)), Some((200, 80)), None]
        );
    }

    #[test]
    fn sglang_is_read_in_either_spelling_and_its_gauge_is_not() {
        let cold = "sglang:prompt_tokens_total{is_streaming=\"true\"} 1000\nsglang:prompt_tokens_total{is_streaming=\"false\"} 10\nsglang:cache_hit_rate 0.5\n";
        let warm = format!("{cold}sglang:cached_tokens_total{{cache_source=\"device\"}} 900\n");
        assert_eq!(
            [cache("sglang", cold), cache("sglang", &warm), cache("sglang", &warm.replace(':', "_"))],
            [Some((1010, 0)), Some((1010, 900)), Some((1010, 900))]
        );
    }

    #[test]
    fn waiting_requests_are_read_by_rank() {
        let vllm = |ranks: &[u32]| {
            let line = |rank| format!("vllm:num_requests_waiting{{engine=\"{rank}\"}} {rank}.0\n");
            waiting(&ranks.iter().map(line).collect::<String>(), EngineFamily::Vllm)
        };
        assert_eq!([vllm(&[1, 0]), vllm(&[2, 3]), vllm(&[])], [vec![0, 1], vec![], vec![]]);
        let parts = "sglang:num_queue_reqs{tp_rank=\"0\"} 3\nsglang:num_queue_reqs{tp_rank=\"1\"} 3\n";
        assert_eq!(waiting(parts, EngineFamily::Sglang), [3]);
    }

    #[test]
    fn llama_cpps_computed_tokens_alone_are_no_queries() {
        let computed = "llamacpp:prompt_tokens_total 151\n";
        assert_eq!(
            [
                cache("llama_cpp", computed),
                cache("llama_cpp", &format!("{computed}llamacpp:prompt_tokens_cached_total 149\n"))
            ],
            [None, Some((300, 149))]
        );
    }
}
