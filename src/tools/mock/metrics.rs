//! `/metrics`: the series that tell of the cache and the load, under each engine's names.

use std::fmt::Write;

use super::{Engine, Mock};

/// Of one rank.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// Requests.
    pub running: usize,
    pub waiting: usize,
    /// Tokens.
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// In the memory of running requests, and yet to be prefilled.
    pub held: usize,
    pub pending: usize,
    /// Generated in a second of the model's time, lately.
    pub throughput: f64,
    /// Choices that ended by themselves, and at their limit.
    pub stopped: usize,
    pub cut_off: usize,
}

impl Counters {
    /// The share of the memory that running requests hold.
    pub fn usage(&self, mock: &Mock) -> f64 {
        (self.held as f64 / mock.options.capacity().max(1) as f64).min(1.0)
    }
}

/// A series' name, its labels and its value.
type Series = (&'static str, String, f64);

pub fn page(mock: &Mock) -> String {
    let ranks = Vec::from_iter(mock.ranks.iter().map(|rank| rank.counters()));
    let mut series = match mock.options.engine {
        Engine::Vllm => ranks.iter().enumerate().flat_map(|(rank, each)| vllm(mock, rank, each)).collect(),
        Engine::Sglang => sglang(mock, &ranks),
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

fn vllm(mock: &Mock, rank: usize, counters: &Counters) -> Vec<Series> {
    let (block_size, blocks) = (mock.options.block_size(), mock.options.cache_blocks());
    let (capacity, caching) = (mock.options.capacity(), if blocks > 0 { "True" } else { "False" });
    let labels = format!("engine=\"{rank}\",model_name={:?}", mock.options.first_model());
    let series = |name, more: &str, value: usize| (name, format!("{labels}{more}"), value as f64);
    let config = format!(
        "block_size=\"{block_size}\",enable_prefix_caching=\"{caching}\",engine=\"{rank}\",\
         kv_cache_size_tokens=\"{capacity}\",num_gpu_blocks=\"{blocks}\""
    );
    vec![
        series("vllm:num_requests_running", "", counters.running),
        series("vllm:num_requests_waiting", "", counters.waiting),
        ("vllm:kv_cache_usage_perc", labels.clone(), counters.usage(mock)),
        series("vllm:prefix_cache_queries_total", "", if blocks > 0 { counters.prompt } else { 0 }),
        series("vllm:prefix_cache_hits_total", "", counters.cached),
        series("vllm:prompt_tokens_total", "", counters.prompt),
        series("vllm:generation_tokens_total", "", counters.generated),
        series("vllm:request_success_total", r#",finished_reason="stop""#, counters.stopped),
        series("vllm:request_success_total", r#",finished_reason="length""#, counters.cut_off),
        ("vllm:cache_config_info", config, 1.0),
    ]
}

/// Each rank's scheduler has series of its own. The front end's cover all ranks.
fn sglang(mock: &Mock, ranks: &[Counters]) -> Vec<Series> {
    let labels = format!("engine_type=\"unified\",model_name={:?}", mock.options.first_model());
    let scheduler = |(rank, counters): (usize, &Counters)| {
        let rank = if ranks.len() > 1 { format!("dp_rank=\"{rank}\",") } else { String::new() };
        let series = |name, more: &str, value: usize| (name, format!("{rank}{labels}{more}"), value as f64);
        [
            series("sglang:num_running_reqs", "", counters.running),
            series("sglang:num_queue_reqs", "", counters.waiting),
            ("sglang:token_usage", format!("{rank}{labels}"), counters.usage(mock)),
            ("sglang:gen_throughput", format!("{rank}{labels}"), counters.throughput),
            series("sglang:num_used_tokens", "", counters.held),
            series("sglang:max_total_num_tokens", "", mock.options.capacity()),
            series("sglang:page_size", "", mock.options.block_size()),
            series(
                "sglang:prefill_effective_tokens_total",
                r#",mode="input""#,
                counters.prompt - counters.cached,
            ),
            series("sglang:prefill_effective_tokens_total", r#",mode="device_hit""#, counters.cached),
        ]
    };
    let total = |name, more: &str, of: fn(&Counters) -> usize| {
        (name, format!("{labels}{more}"), ranks.iter().map(of).sum::<usize>() as f64)
    };
    let front_end = [
        total("sglang:prompt_tokens_total", "", |rank| rank.prompt),
        total("sglang:generation_tokens_total", "", |rank| rank.generated),
        total("sglang:num_requests_total", "", |rank| rank.stopped + rank.cut_off),
    ];
    // SGLang 1.0 has no such series until the first hit.
    let hits = Some(total("sglang:cached_tokens_total", r#",cache_source="device""#, |rank| rank.cached))
        .filter(|(.., hits)| *hits > 0.0);
    ranks.iter().enumerate().flat_map(scheduler).chain(front_end).chain(hits).collect()
}
