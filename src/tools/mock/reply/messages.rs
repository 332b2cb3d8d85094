//! `/v1/messages`, the Anthropic API.

use serde_json::{Value, json};

use super::{ReplyFormat, merged, with_nulls};
use crate::tools::mock::MockKind::Vllm;
use crate::tools::mock::generation::{FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::MockJob;

pub struct Messages;

impl ReplyFormat for Messages {
    fn whole(&self, job: &MockJob, output: &GenerationOutput) -> Value {
        let content = json!([{"type": "text", "text": output.answer().text}]);
        merged(message(job, content, usage(job, output)), stop_fields(output))
    }

    fn opening(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value> {
        let block =
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}});
        vec![start_event(job, usage(job, output)), block]
    }

    fn step(&self, _: &MockJob, step: &OutputDelta) -> Vec<Value> {
        let delta = json!({"type": "text_delta", "text": step.text});
        let event = json!({"type": "content_block_delta", "index": 0, "delta": delta});
        if step.text.is_empty() { Vec::new() } else { vec![event] }
    }

    fn closing(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value> {
        let delta = with_nulls(stop_fields(output), job.engine.pick("stop_sequence", ""));
        let usage = job.engine.pick(usage(job, output), json!({"output_tokens": output.generated}));
        vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    }
}

pub fn failure(job: &MockJob, message: &str) -> Vec<Value> {
    vec![
        start_event(job, json!({"input_tokens": 0, "output_tokens": 0})),
        json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}}),
        json!({"type": "message_stop"}),
    ]
}

fn start_event(job: &MockJob, usage: Value) -> Value {
    let message =
        with_nulls(message(job, json!([]), usage), job.engine.pick("stop_reason stop_sequence", ""));
    json!({"type": "message_start", "message": message})
}

fn message(job: &MockJob, content: Value, usage: Value) -> Value {
    json!({
        "id": job.id, "type": "message", "role": "assistant", "content": content, "model": job.model,
        "usage": usage,
    })
}

fn stop_fields(output: &GenerationOutput) -> Value {
    match &output.answer().finish {
        Some(FinishReason::Length) => json!({"stop_reason": "max_tokens"}),
        Some(FinishReason::StopString(stop)) => {
            json!({"stop_reason": "stop_sequence", "stop_sequence": stop})
        }
        _ => json!({"stop_reason": "end_turn"}),
    }
}

/// Returns the usage. Unlike on other routes, `input_tokens` leaves out whatever is reported under a cache
/// field.
fn usage(job: &MockJob, output: &GenerationOutput) -> Value {
    let mut input = job.prompt.len();
    let mut cache = json!({});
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
