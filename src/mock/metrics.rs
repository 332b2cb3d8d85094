//! `/metrics`: the series that tell of the cache and the load, under each engine's names.

use super::{Engine, Mock};

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub running: usize,
    /// Tokens.
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// Choices that ended by themselves, and at their limit.
    pub stopped: usize,
    pub cut_off: usize,
}

pub fn page(mock: &Mock) -> String {
    let Counters { running, prompt, cached, generated, stopped, cut_off } = mock.state().counters;
    let (options, model) = (&mock.options, mock.options.first_model());
    let (block_size, blocks) = (options.block_size(), options.cache_blocks());
    let (capacity, caching) = (block_size * blocks, if blocks > 0 { "True" } else { "False" });
    let started = mock.started.as_duration().as_secs_f64();
    let mut page =
        format!("# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {started:.3}\n");
    let mut series = |name: &str, labels: &str, value: usize| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let declaration = format!("# TYPE {name} {kind}\n");
        if !page.contains(&declaration) {
            page += &declaration;
        }
        page += &format!("{name}{{{labels}}} {value}.0\n");
    };
    let labels = options.engine.pick(r#"engine="0""#, r#"engine_type="unified""#);
    let labels = &format!("{labels},model_name={model:?}");
    let with = |name: &str, value: &str| format!("{labels},{name}={value:?}");
    match options.engine {
        Engine::Vllm => {
            series("vllm:num_requests_running", labels, running);
            series("vllm:num_requests_waiting", labels, 0);
            series("vllm:prefix_cache_queries_total", labels, if blocks > 0 { prompt } else { 0 });
            series("vllm:prefix_cache_hits_total", labels, cached);
            series("vllm:prompt_tokens_total", labels, prompt);
            series("vllm:generation_tokens_total", labels, generated);
            series("vllm:request_success_total", &with("finished_reason", "stop"), stopped);
            series("vllm:request_success_total", &with("finished_reason", "length"), cut_off);
            let config = format!(
                "block_size=\"{block_size}\",enable_prefix_caching=\"{caching}\",engine=\"0\",\
                 kv_cache_size_tokens=\"{capacity}\",num_gpu_blocks=\"{blocks}\""
            );
            series("vllm:cache_config_info", &config, 1);
        }
        Engine::Sglang => {
            series("sglang:num_running_reqs", labels, running);
            series("sglang:num_queue_reqs", labels, 0);
            series("sglang:max_total_num_tokens", labels, capacity);
            series("sglang:page_size", labels, block_size);
            series("sglang:prefill_effective_tokens_total", &with("mode", "input"), prompt - cached);
            series("sglang:prefill_effective_tokens_total", &with("mode", "device_hit"), cached);
            series("sglang:prompt_tokens_total", labels, prompt);
            series("sglang:generation_tokens_total", labels, generated);
            series("sglang:num_requests_total", labels, stopped + cut_off);
            // SGLang 1.0 has no such series until the first hit.
            if cached > 0 {
                series("sglang:cached_tokens_total", &with("cache_source", "device"), cached);
            }
        }
    }
    page
}
