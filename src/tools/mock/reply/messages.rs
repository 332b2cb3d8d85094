//! `/v1/messages`, the Anthropic API.

use serde_json::{Value, json};

use super::{Shape, merged, nulls};
use crate::tools::mock::Engine::Vllm;
use crate::tools::mock::generation::{Finish, Output, Step};
use crate::tools::mock::job::Job;

pub struct Messages;

impl Shape for Messages {
    fn whole(&self, job: &Job, output: &Output) -> Value {
        let content = json!([{"type": "text", "text": output.answer().text}]);
        merged(message(job, content, usage(job, output)), ending(output))
    }

    fn opening(&self, job: &Job, output: &Output) -> Vec<Value> {
        let block =
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}});
        vec![start(job, usage(job, output)), block]
    }

    fn step(&self, _: &Job, step: &Step) -> Vec<Value> {
        let delta = json!({"type": "text_delta", "text": step.text});
        let event = json!({"type": "content_block_delta", "index": 0, "delta": delta});
        if step.text.is_empty() { Vec::new() } else { vec![event] }
    }

    fn closing(&self, job: &Job, output: &Output) -> Vec<Value> {
        let delta = nulls(ending(output), job.engine.pick("stop_sequence", ""));
        let usage = job.engine.pick(usage(job, output), json!({"output_tokens": output.generated}));
        vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    }
}

pub fn failure(job: &Job, message: &str) -> Vec<Value> {
    vec![
        start(job, json!({"input_tokens": 0, "output_tokens": 0})),
        json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}}),
        json!({"type": "message_stop"}),
    ]
}

fn start(job: &Job, usage: Value) -> Value {
    let message = nulls(message(job, json!([]), usage), job.engine.pick("stop_reason stop_sequence", ""));
    json!({"type": "message_start", "message": message})
}

fn message(job: &Job, content: Value, usage: Value) -> Value {
    json!({
        "id": job.id, "type": "message", "role": "assistant", "content": content, "model": job.model,
        "usage": usage,
    })
}

fn ending(output: &Output) -> Value {
    match &output.answer().finish {
        Some(Finish::Length) => json!({"stop_reason": "max_tokens"}),
        Some(Finish::StopString(stop)) => json!({"stop_reason": "stop_sequence", "stop_sequence": stop}),
        _ => json!({"stop_reason": "end_turn"}),
    }
}

/// Unlike on the other routes, `input_tokens` leaves out whatever is reported under a cache field.
fn usage(job: &Job, output: &Output) -> Value {
    let (mut input, mut cache) = (job.prompt.len(), json!({}));
    if job.reports_cache && job.engine == Vllm {
        input -= output.newly_cached;
        cache["cache_creation_input_tokens"] = output.newly_cached.into();
    }
    if job.reports_cache {
        input -= output.cached;
        cache["cache_read_input_tokens"] = output.cached.into();
    }
    merged(json!({"input_tokens": input, "output_tokens": output.generated}), cache)
}
