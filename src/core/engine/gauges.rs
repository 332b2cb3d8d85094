//! Reads from a scrape how busy an engine is at this moment.

use std::collections::BTreeMap;

use super::EngineFamily;
use crate::core::wire::exposition::samples;

/// One data-parallel rank's load. Engines count sequences: each sample of each prompt is one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineLoad {
    pub running: u64,
    pub waiting: u64,
    /// The tokens generated since the engine started, if it counts them step by step.
    pub generated: Option<u64>,
}

struct GaugeNames {
    running: &'static [&'static str],
    waiting: &'static [&'static str],
    generated: &'static [&'static str],
    rank_label: &'static str,
}

fn gauge_names(family: EngineFamily) -> GaugeNames {
    match family {
        EngineFamily::Vllm => GaugeNames {
            running: &["vllm:num_requests_running"],
            waiting: &["vllm:num_requests_waiting"],
            generated: &["vllm:generation_tokens_total"],
            rank_label: "engine",
        },
        // SGLang 1.0.1 sets its gauges only at every 40th decode step, so they cannot be set against a count of tokens.
        EngineFamily::Sglang => GaugeNames {
            running: &["sglang:num_running_reqs", "sglang_num_running_reqs"],
            waiting: &["sglang:num_queue_reqs", "sglang_num_queue_reqs"],
            generated: &[],
            rank_label: "dp_rank",
        },
        // llama.cpp counts a request's tokens when it ends.
        EngineFamily::LlamaCpp => GaugeNames {
            running: &["llamacpp:requests_processing"],
            waiting: &["llamacpp:requests_deferred"],
            generated: &[],
            rank_label: "",
        },
        EngineFamily::Openai => GaugeNames { running: &[], waiting: &[], generated: &[], rank_label: "" },
    }
}

impl EngineLoad {
    /// Returns the load of each rank. The list is empty if the scrape does not say, or if its ranks are not numbered
    /// from 0, as on one node of several.
    pub fn read(scrape: &str, family: EngineFamily) -> Vec<Self> {
        let gauges = gauge_names(family);
        let [running, waiting, generated] = [gauges.running, gauges.waiting, gauges.generated]
            .map(|names| by_rank(scrape, names, gauges.rank_label));
        let of_rank = |rank| {
            Some(Self {
                running: *running.get(&rank)?,
                waiting: *waiting.get(&rank)?,
                generated: generated.get(&rank).copied(),
            })
        };
        (0..waiting.len()).map(of_rank).collect::<Option<_>>().unwrap_or_default()
    }
}

fn by_rank(scrape: &str, names: &[&str], rank_label: &str) -> BTreeMap<usize, u64> {
    let mut ranks = BTreeMap::new();
    for sample in names.iter().flat_map(|name| samples(scrape, name)) {
        // Tensor-parallel workers repeat a rank's count, and priorities divide it, so the largest is the whole.
        let rank = sample.label(rank_label).and_then(|rank| rank.parse().ok()).unwrap_or(0);
        let most = ranks.entry(rank).or_insert(0);
        *most = (sample.value as u64).max(*most);
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vllm(ranks: &[u64]) -> Vec<EngineLoad> {
        let lines = |rank| {
            format!(
                "vllm:num_requests_waiting{{engine=\"{rank}\"}} {rank}.0\n\
                 vllm:num_requests_waiting_by_reason{{engine=\"{rank}\"}} 9.0\n\
                 vllm:num_requests_running{{engine=\"{rank}\"}} 4.0\n\
                 vllm:generation_tokens_total{{engine=\"{rank}\"}} 1e3\n"
            )
        };
        EngineLoad::read(&ranks.iter().map(lines).collect::<String>(), EngineFamily::Vllm)
    }

    #[test]
    fn ranks_are_read_apart_and_only_if_all_are_there() {
        let both = [0, 1].map(|waiting| EngineLoad { running: 4, waiting, generated: Some(1000) });
        assert_eq!([vllm(&[1, 0]), vllm(&[2, 3]), vllm(&[])], [both.to_vec(), vec![], vec![]]);
    }

    #[test]
    fn tensor_parallel_workers_count_once_and_one_gauge_alone_is_no_reading() {
        let waiting = "sglang:num_queue_reqs{tp_rank=\"0\"} 3\nsglang:num_queue_reqs{tp_rank=\"1\"} 3\n";
        let read = |scrape: &str| EngineLoad::read(scrape, EngineFamily::Sglang);
        assert_eq!(read(waiting), []);
        assert_eq!(
            read(&format!("{waiting}sglang:num_running_reqs 7\n")),
            [EngineLoad { running: 7, waiting: 3, generated: None }]
        );
    }
}
