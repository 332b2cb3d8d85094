//! Reads from a scrape how busy an engine is at this moment.

use std::collections::BTreeMap;

use super::EngineFamily;
use crate::core::wire::exposition::samples;

/// One data-parallel rank's load. Engines count sequences: each sample of each prompt is one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineLoad {
    pub running: u64,
    /// Those that wait for room or for their prefill.
    pub waiting: u64,
    /// The tokens generated since the engine started, if it counts them step by step.
    pub generated: Option<u64>,
    /// The share of the KV memory that running sequences hold, if the engine says.
    pub memory: Option<f64>,
}

struct GaugeNames {
    running: &'static [&'static str],
    waiting: &'static [&'static str],
    generated: &'static [&'static str],
    memory: &'static [&'static str],
    /// The gauge that splits the waiting by reason, if there is one.
    waiting_by_reason: &'static [&'static str],
    rank_label: &'static str,
}

fn gauge_names(family: EngineFamily) -> GaugeNames {
    match family {
        EngineFamily::Vllm => GaugeNames {
            running: &["vllm:num_requests_running"],
            waiting: &["vllm:num_requests_waiting"],
            generated: &["vllm:generation_tokens_total"],
            memory: &["vllm:kv_cache_usage_perc"],
            waiting_by_reason: &["vllm:num_requests_waiting_by_reason"],
            rank_label: "engine",
        },
        // SGLang 1.0.1 sets its gauges only at every 40th decode step, so they cannot be set against a count of tokens.
        EngineFamily::Sglang => GaugeNames {
            running: &["sglang:num_running_reqs", "sglang_num_running_reqs"],
            waiting: &["sglang:num_queue_reqs", "sglang_num_queue_reqs"],
            generated: &[],
            memory: &["sglang:token_usage", "sglang_token_usage"],
            waiting_by_reason: &[],
            rank_label: "dp_rank",
        },
        // llama.cpp counts a request's tokens when it ends.
        EngineFamily::LlamaCpp => GaugeNames {
            running: &["llamacpp:requests_processing"],
            waiting: &["llamacpp:requests_deferred"],
            generated: &[],
            memory: &[],
            waiting_by_reason: &[],
            rank_label: "",
        },
        EngineFamily::Openai => GaugeNames {
            running: &[],
            waiting: &[],
            generated: &[],
            memory: &[],
            waiting_by_reason: &[],
            rank_label: "",
        },
    }
}

impl EngineLoad {
    /// Returns the load of each rank. The list is empty if the scrape does not say, or if its ranks are not numbered
    /// from 0, as on one node of several.
    pub fn read(scrape: &str, family: EngineFamily) -> Vec<Self> {
        let gauges = gauge_names(family);
        let [running, waiting, generated, memory] =
            [gauges.running, gauges.waiting, gauges.generated, gauges.memory]
                .map(|names| by_rank(scrape, names, gauges.rank_label, None));
        // A deferred request waits for a grammar, an adapter or remote KV, and leaves room for others.
        let deferred = by_rank(scrape, gauges.waiting_by_reason, gauges.rank_label, Some("deferred"));
        let of_rank = |rank| {
            Some(Self {
                running: *running.get(&rank)? as u64,
                waiting: (waiting.get(&rank)? - deferred.get(&rank).unwrap_or(&0.0)) as u64,
                generated: generated.get(&rank).map(|&tokens| tokens as u64),
                memory: memory.get(&rank).map(|share| share.min(1.0)),
            })
        };
        (0..waiting.len()).map(of_rank).collect::<Option<_>>().unwrap_or_default()
    }
}

fn by_rank(scrape: &str, names: &[&str], rank_label: &str, reason: Option<&str>) -> BTreeMap<usize, f64> {
    let mut ranks = BTreeMap::new();
    let all = names.iter().flat_map(|name| samples(scrape, name));
    for sample in all.filter(|sample| reason.is_none() || sample.label("reason") == reason) {
        // Tensor-parallel workers repeat a rank's count, and priorities divide it, so the largest is the whole.
        let rank = sample.label(rank_label).and_then(|rank| rank.parse().ok()).unwrap_or(0);
        let most = ranks.entry(rank).or_insert(0.0);
        *most = sample.value.max(*most);
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vllm(ranks: &[u64]) -> Vec<EngineLoad> {
        let lines = |rank: &u64| {
            format!(
                "vllm:num_requests_waiting{{engine=\"{rank}\"}} {}.0\n\
                 vllm:num_requests_waiting_by_reason{{engine=\"{rank}\",reason=\"capacity\"}} {rank}.0\n\
                 vllm:num_requests_waiting_by_reason{{engine=\"{rank}\",reason=\"deferred\"}} 9.0\n\
                 vllm:num_requests_running{{engine=\"{rank}\"}} 4.0\n\
                 vllm:kv_cache_usage_perc{{engine=\"{rank}\"}} 0.25\n\
                 vllm:generation_tokens_total{{engine=\"{rank}\"}} 1e3\n",
                rank + 9
            )
        };
        EngineLoad::read(&ranks.iter().map(lines).collect::<String>(), EngineFamily::Vllm)
    }

    #[test]
    fn ranks_are_read_apart_and_only_if_all_are_there() {
        let both = [0, 1].map(|waiting| EngineLoad {
            running: 4,
            waiting,
            generated: Some(1000),
            memory: Some(0.25),
        });
        assert_eq!([vllm(&[1, 0]), vllm(&[2, 3]), vllm(&[])], [both.to_vec(), vec![], vec![]]);
    }

    #[test]
    fn tensor_parallel_workers_count_once_and_one_gauge_alone_is_no_reading() {
        let waiting = "sglang:num_queue_reqs{tp_rank=\"0\"} 3\nsglang:num_queue_reqs{tp_rank=\"1\"} 3\n";
        let read = |scrape: &str| EngineLoad::read(scrape, EngineFamily::Sglang);
        assert_eq!(read(waiting), []);
        assert_eq!(
            read(&format!("{waiting}sglang:num_running_reqs 7\n")),
            [EngineLoad { running: 7, waiting: 3, generated: None, memory: None }]
        );
    }
}
