//! Reads the engines' own counters from a scrape, under whichever name each version gives them. A gauge of a
//! ratio is never read.

use super::{Engine, EngineFamily};
use crate::core::wire::exposition::samples;

/// An engine's totals since it started, over all its ranks. A metric that the scrape lacks is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineCounters {
    /// The tokens looked up in the prefix cache, and the tokens found.
    pub cache: Option<(u64, u64)>,
    /// The finished requests. Each sample of a request counts as one, and the request may add one more.
    pub requests: Option<u64>,
}

/// The names of one engine's metrics, the newest first. Only the first that a scrape has is read, so an old name
/// is never added to its replacement.
struct MetricNames {
    /// The metrics that add up to the queries, and the hits.
    cache: &'static [(&'static [&'static str], &'static str)],
    requests: &'static [&'static str],
    /// Whether a counter has no series until it has counted something.
    lazy: bool,
}

/// The first vLLM whose cache counters count tokens. Earlier ones count blocks.
const VLLM_COUNTS_TOKENS: [u32; 3] = [0, 9, 0];

fn metric_names(family: EngineFamily) -> MetricNames {
    match family {
        EngineFamily::Vllm => MetricNames {
            cache: &[
                (&["vllm:prefix_cache_queries_total"], "vllm:prefix_cache_hits_total"),
                (&["vllm:gpu_prefix_cache_queries_total"], "vllm:gpu_prefix_cache_hits_total"),
            ],
            requests: &["vllm:request_success_total"],
            lazy: false,
        },
        // Some collectors turn the colon into an underscore.
        EngineFamily::Sglang => MetricNames {
            cache: &[
                (&["sglang:prompt_tokens_total"], "sglang:cached_tokens_total"),
                (&["sglang_prompt_tokens_total"], "sglang_cached_tokens_total"),
            ],
            requests: &["sglang:num_requests_total", "sglang_num_requests_total"],
            lazy: true,
        },
        // llama.cpp's `prompt_tokens_total` leaves out the cached tokens.
        EngineFamily::LlamaCpp => MetricNames {
            cache: &[(
                &["llamacpp:prompt_tokens_total", "llamacpp:prompt_tokens_cached_total"],
                "llamacpp:prompt_tokens_cached_total",
            )],
            requests: &[],
            lazy: false,
        },
        EngineFamily::Openai => MetricNames { cache: &[], requests: &[], lazy: false },
    }
}

impl EngineCounters {
    pub fn read(scrape: &str, engine: &Engine) -> Self {
        let MetricNames { cache, requests, lazy, .. } = metric_names(engine.family);
        let total =
            |name: &str| samples(scrape, name).map(|sample| sample.value as u64).reduce(u64::saturating_add);
        let pair = |(queries, hits): &(&[&str], &str)| {
            let queries =
                queries.iter().try_fold(0, |sum: u64, name| Some(sum.saturating_add(total(name)?)))?;
            Some((queries, total(hits).or(lazy.then_some(0))?))
        };
        let counts_blocks = engine.family == EngineFamily::Vllm
            && engine.version.as_ref().is_some_and(|version| version.numbers < VLLM_COUNTS_TOKENS);
        Self {
            cache: if counts_blocks { None } else { cache.iter().find_map(pair) },
            requests: requests.iter().find_map(|name| total(name)),
        }
    }

    /// Returns whether an engine that has served nothing has no series yet.
    pub fn are_lazy(family: EngineFamily) -> bool {
        metric_names(family).lazy
    }

    /// Returns the newest names of the counters that `before` has and this reading lacks.
    pub fn gone_since(self, before: Self, family: EngineFamily) -> Vec<&'static str> {
        let MetricNames { cache, requests, .. } = metric_names(family);
        let mut gone = Vec::new();
        if before.cache.is_some()
            && self.cache.is_none()
            && let Some((_, hits)) = cache.first()
        {
            gone.push(*hits);
        }
        if before.requests.is_some()
            && self.requests.is_none()
            && let Some(name) = requests.first()
        {
            gone.push(*name);
        }
        gone
    }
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
