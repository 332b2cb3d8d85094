//! `/metrics`: the series that tell of the cache and the load, under each engine's names.

use std::fmt::Write;

use super::{MockEngine, MockKind};

/// The counters and gauges of one rank.
#[derive(Clone, Copy, Default)]
pub struct RankCounters {
    pub running_requests: usize,
    pub waiting_requests: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// The tokens in the memory of running requests.
    pub held_tokens: usize,
    /// The prompt tokens that are yet to be prefilled.
    pub pending_tokens: usize,
    /// The tokens generated in a second of the model's time, over the last tick.
    pub throughput: f64,
    /// How many choices ended by themselves.
    pub stopped: usize,
    /// How many choices ended at their token limit.
    pub cut_off: usize,
}

impl RankCounters {
    /// Returns the share of the memory that running requests hold.
    pub fn usage(&self, mock: &MockEngine) -> f64 {
        (self.held_tokens as f64 / mock.options.capacity().max(1) as f64).min(1.0)
    }
}

/// A series' name, its labels and its value.
type MetricSeries = (&'static str, String, f64);

pub fn page(mock: &MockEngine) -> String {
    let ranks = Vec::from_iter(mock.ranks.iter().map(|rank| rank.counters()));
    let mut series = match mock.options.engine {
        MockKind::Vllm => {
            ranks.iter().enumerate().flat_map(|(rank, counters)| vllm(mock, rank, counters)).collect()
        }
        MockKind::Sglang => sglang(mock, &ranks),
    };
    // The format wants a metric's series together.
    series.sort_by_key(|(name, ..)| *name);
    let started = mock.started.as_duration().as_secs_f64();
    let mut page =
        format!("# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {started:.3}\n");
    for metric in series.chunk_by(|a, b| a.0 == b.0) {
        let name = metric[0].0;
        writeln!(page, "# TYPE {name} {}", if name.ends_with("_total") { "counter" } else { "gauge" }).ok();
        for (_, labels, value) in metric {
            writeln!(page, "{name}{{{labels}}} {value:?}").ok();
        }
    }
    page
}

fn vllm(mock: &MockEngine, rank: usize, counters: &RankCounters) -> Vec<MetricSeries> {
    let block_size = mock.options.block_size();
    let blocks = mock.options.cache_blocks();
    let capacity = mock.options.capacity();
    let caching = if blocks > 0 { "True" } else { "False" };
    let labels = format!("engine=\"{rank}\",model_name={:?}", mock.options.first_model());
    let series =
        |name, extra_labels: &str, value: usize| (name, format!("{labels}{extra_labels}"), value as f64);
    let config = format!(
        "block_size=\"{block_size}\",enable_prefix_caching=\"{caching}\",engine=\"{rank}\",\
         kv_cache_size_tokens=\"{capacity}\",num_gpu_blocks=\"{blocks}\""
    );
    vec![
        series("vllm:num_requests_running", "", counters.running_requests),
        series("vllm:num_requests_waiting", "", counters.waiting_requests),
        ("vllm:kv_cache_usage_perc", labels.clone(), counters.usage(mock)),
        series("vllm:prefix_cache_queries_total", "", if blocks > 0 { counters.prompt_tokens } else { 0 }),
        series("vllm:prefix_cache_hits_total", "", counters.cached_tokens),
        series("vllm:prompt_tokens_total", "", counters.prompt_tokens),
        series("vllm:generation_tokens_total", "", counters.generated_tokens),
        series("vllm:request_success_total", r#",finished_reason="stop""#, counters.stopped),
        series("vllm:request_success_total", r#",finished_reason="length""#, counters.cut_off),
        ("vllm:cache_config_info", config, 1.0),
    ]
}

/// Returns SGLang's series. Each rank's scheduler has its own, and the front end's cover all ranks.
fn sglang(mock: &MockEngine, ranks: &[RankCounters]) -> Vec<MetricSeries> {
    let labels = format!("engine_type=\"unified\",model_name={:?}", mock.options.first_model());
    let scheduler = |(rank, counters): (usize, &RankCounters)| {
        let rank = if ranks.len() > 1 { format!("dp_rank=\"{rank}\",") } else { String::new() };
        let series = |name, extra_labels: &str, value: usize| {
            (name, format!("{rank}{labels}{extra_labels}"), value as f64)
        };
        [
            series("sglang:num_running_reqs", "", counters.running_requests),
            series("sglang:num_queue_reqs", "", counters.waiting_requests),
            ("sglang:token_usage", format!("{rank}{labels}"), counters.usage(mock)),
            ("sglang:gen_throughput", format!("{rank}{labels}"), counters.throughput),
            series("sglang:num_used_tokens", "", counters.held_tokens),
            series("sglang:max_total_num_tokens", "", mock.options.capacity()),
            series("sglang:page_size", "", mock.options.block_size()),
            series(
                "sglang:prefill_effective_tokens_total",
                r#",mode="input""#,
                counters.prompt_tokens - counters.cached_tokens,
            ),
            series("sglang:prefill_effective_tokens_total", r#",mode="device_hit""#, counters.cached_tokens),
        ]
    };
    let total = |name, extra_labels: &str, counter: fn(&RankCounters) -> usize| {
        (name, format!("{labels}{extra_labels}"), ranks.iter().map(counter).sum::<usize>() as f64)
    };
    let front_end = [
        total("sglang:prompt_tokens_total", "", |rank| rank.prompt_tokens),
        total("sglang:generation_tokens_total", "", |rank| rank.generated_tokens),
        total("sglang:num_requests_total", "", |rank| rank.stopped + rank.cut_off),
    ];
    // SGLang 1.0 has no such series until the first hit.
    let hits =
        Some(total("sglang:cached_tokens_total", r#",cache_source="device""#, |rank| rank.cached_tokens))
            .filter(|(.., hits)| *hits > 0.0);
    ranks.iter().enumerate().flat_map(scheduler).chain(front_end).chain(hits).collect()
}
