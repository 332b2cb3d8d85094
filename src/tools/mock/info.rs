//! What an engine tells about itself, or about a request, without generating.

use serde_json::{Value, json};

use super::job::{self, MockJob, MockRoute};
use super::metrics::RankCounters;
use super::options::MockRole;
use super::rank::Rank;
use super::refusal::MockRefusal;
use super::reply::merged;
use super::{MockEngine, MockKind};

pub fn models(mock: &MockEngine) -> Value {
    let engine = mock.options.engine;
    let created = mock.started.as_second();
    let permission = json!({"permission": [{
        "id": "modelperm-0", "object": "model_permission", "created": created, "allow_create_engine": false,
        "allow_sampling": true, "allow_logprobs": true, "allow_search_indices": false, "allow_view": true,
        "allow_fine_tuning": false, "organization": "*", "group": null, "is_blocking": false,
    }]});
    let card = |name| {
        let card = json!({
            "id": name, "object": "model", "created": created, "owned_by": engine.pick("vllm", "sglang"),
            "root": name, "parent": null, "max_model_len": mock.options.context_length,
        });
        merged(card, engine.pick(permission.clone(), Value::Null))
    };
    json!({"object": "list", "data": Vec::from_iter(mock.options.models.iter().map(card))})
}

pub fn server_info(mock: &MockEngine) -> Value {
    let options = &mock.options;
    json!({
        "version": options.engine.version(), "frontend": "python", "launch_command": "tokenweir mock-engine",
        "served_model_name": options.first_model(), "sampling_defaults": "model",
        "preferred_sampling_params": null, "page_size": options.block_size(), "dp_size": options.ranks,
        "schedule_policy": "fcfs", "enable_cache_report": !options.no_cache_report,
        "enable_deterministic_inference": false, "kv_events": null, "context_length": options.context_length,
        "max_req_len": options.context_length, "speculative_algorithm": null,
        "disable_radix_cache": options.cache_blocks() == 0, "random_seed": mock.started.subsec_nanosecond(),
        "max_total_num_tokens": options.capacity(), "max_running_requests": options.max_num_seqs,
        "disaggregation_mode": options.role.map_or("null", |role| if role == MockRole::Prefill { "prefill" } else { "decode" }),
        "disaggregation_transfer_backend": "mooncake", "disaggregation_bootstrap_port": mock.port,
    })
}

/// Returns the fields of SGLang's `/v1/loads` that routers use.
pub fn loads(mock: &MockEngine) -> Value {
    let load = |(rank, counters): (usize, RankCounters)| {
        json!({
            "dp_rank": rank, "num_running_reqs": counters.running_requests, "num_waiting_reqs": counters.waiting_requests,
            "num_waiting_uncached_tokens": counters.pending_tokens, "num_used_tokens": counters.held_tokens,
            "num_total_tokens": counters.held_tokens + counters.pending_tokens, "token_usage": counters.usage(mock),
            "max_total_num_tokens": mock.options.capacity(), "gen_throughput": counters.throughput,
            "max_running_requests": mock.options.max_num_seqs(), "utilization": 0.0,
            "cache_hit_rate": counters.cached_tokens as f64 / counters.prompt_tokens.max(1) as f64,
        })
    };
    let loads = Vec::from_iter(mock.ranks.iter().map(Rank::counters).enumerate().map(load));
    json!({"timestamp": jiff::Timestamp::now(), "version": mock.options.engine.version(), "loads": loads})
}

pub fn tokenize(mock: &MockEngine, body: &Value) -> Result<Value, MockRefusal> {
    let route = if body["messages"].is_null() { MockRoute::Completions } else { MockRoute::Chat };
    let tokens = job::prompt(mock, route, body)?;
    let mut reply =
        json!({"count": tokens.len(), "max_model_len": mock.options.context_length, "tokens": tokens});
    if mock.options.engine == MockKind::Vllm {
        reply["token_strs"] = Value::Null;
    }
    Ok(reply)
}

/// Returns the reply of vLLM's dry run: the prompt's tokens and the resolved parameters.
pub fn render(job: &MockJob) -> Value {
    let params = &job.params;
    let mut sampling = merged(
        json!(params),
        json!({
            "min_tokens": params.min_tokens, "ignore_eos": params.ignore_eos, "stop": params.stop,
            "stop_token_ids": [], "output_kind": 2, "skip_clone": true, "bad_words": [],
            "skip_reading_prefix_cache": false,
        }),
    );
    // vLLM 0.35 leaves these out at their built-in value, and the filters of a greedy request too.
    let built_in = json!({"n": 1, "top_k": 0, "seed": null, "min_tokens": 0, "ignore_eos": false});
    let was_reset = |name: &str| params.temperature == 0.0 && matches!(name, "top_p" | "min_p");
    if let Value::Object(sampling) = &mut sampling {
        sampling.retain(|name, value| built_in.get(name) != Some(value) && !was_reset(name));
    }
    let mut rendered = json!({
        "request_id": job.id, "token_ids": job.prompt, "token_offsets": null, "features": null,
        "content_parts": null, "sampling_params": sampling, "model": job.model, "reasoning_ended": null,
        "reasoning_parser_kwargs": null, "return_token_ids": null, "output_mode": "tokens",
        "parse_context": null, "stream": job.stream, "stream_options": job.body["stream_options"],
        "cache_salt": job.body["cache_salt"], "priority": 0, "kv_transfer_params": null,
        "ec_transfer_params": null,
    });
    if job.route == MockRoute::Completions {
        return json!([rendered]);
    }
    let template = json!({"add_generation_prompt": true, "continue_final_message": false});
    rendered["parse_context"] = json!({
        "tools": null, "tool_choice": "none", "parallel_tool_calls": true, "include_reasoning": true,
        "chat_template_kwargs": merged(template, job.body["chat_template_kwargs"].clone()),
        "history_tool_call_cnt": 0,
    });
    rendered
}
