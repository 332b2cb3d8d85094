//! `/v1/responses`, where vLLM echoes the values that it resolved and SGLang those it was sent.

use serde_json::{Value, json};

use super::{ReplyFormat, merged, with_nulls};
use crate::tools::mock::MockKind::{Sglang, Vllm};
use crate::tools::mock::generation::{Choice, FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::MockJob;

pub struct Responses;

impl ReplyFormat for Responses {
    fn whole(&self, job: &MockJob, output: &GenerationOutput) -> Value {
        let cut_off = output.answer().finish == Some(FinishReason::Length);
        let finished = json!({
            "status": if cut_off { "incomplete" } else { "completed" },
            "incomplete_details": cut_off.then(|| json!({"reason": "max_output_tokens"})),
            "output": [item(job, Some(output.answer()))], "usage": usage(job, output),
        });
        let extra = job.engine.pick(json!({"metrics": null}), json!({"text": {"format": {"type": "text"}}}));
        merged(merged(in_progress(job), finished), extra)
    }

    fn opening(&self, job: &MockJob, _: &GenerationOutput) -> Vec<Value> {
        let part = merged(part(""), json!({"logprobs": job.engine.pick(json!([]), Value::Null)}));
        let mut events = start_events(job);
        events
            .push(json!({"type": "response.output_item.added", "output_index": 0, "item": item(job, None)}));
        events.push(part_event(job, "response.content_part.added", json!({"part": part})));
        events
    }

    fn step(&self, job: &MockJob, step: &OutputDelta) -> Vec<Value> {
        let event =
            part_event(job, "response.output_text.delta", json!({"delta": step.text, "logprobs": []}));
        if step.text.is_empty() { Vec::new() } else { vec![event] }
    }

    fn closing(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value> {
        let answer = output.answer();
        let response = self.whole(job, output);
        let last =
            if response["status"] == "incomplete" { "response.incomplete" } else { "response.completed" };
        vec![
            part_event(job, "response.output_text.done", json!({"text": answer.text, "logprobs": []})),
            part_event(job, "response.content_part.done", json!({"part": part(&answer.text)})),
            json!({"type": "response.output_item.done", "output_index": 0, "item": item(job, Some(answer))}),
            json!({"type": last, "response": response}),
        ]
    }
}

pub fn failure(job: &MockJob, message: &str) -> Vec<Value> {
    let failed = json!({"status": "failed", "error": {"code": "server_error", "message": message}});
    let mut events = start_events(job);
    events.push(json!({"type": "response.failed", "response": merged(in_progress(job), failed)}));
    events
}

fn start_events(job: &MockJob) -> Vec<Value> {
    let event = |name| json!({"type": name, "response": in_progress(job)});
    vec![event("response.created"), event("response.in_progress")]
}

fn in_progress(job: &MockJob) -> Value {
    let MockJob { body, params, .. } = job;
    let response = json!({
        "id": job.id, "object": "response", "created_at": job.created, "model": job.model, "output": [],
        "status": "in_progress", "usage": null, "incomplete_details": null, "parallel_tool_calls": true,
        "tool_choice": job.engine.pick("none", "auto"), "tools": [], "text": null, "truncation": "disabled",
        "instructions": body["instructions"], "previous_response_id": body["previous_response_id"],
        "user": body["user"],
    });
    match job.engine {
        Vllm => {
            let resolved = json!({
                "temperature": params.temperature, "top_p": params.top_p, "background": false,
                "presence_penalty": params.presence_penalty, "frequency_penalty": params.frequency_penalty,
                "metadata": body["metadata"], "reasoning": body["reasoning"], "service_tier": "auto",
                "max_output_tokens": params.max_tokens,
            });
            let null_fields = "max_tool_calls prompt prompt_cache_options prompt_cache_key prompt_cache_retention \
                safety_identifier top_logprobs kv_transfer_params ec_transfer_params input_messages \
                output_messages";
            with_nulls(merged(response, resolved), null_fields)
        }
        Sglang => merged(
            response,
            json!({
                "temperature": body["temperature"].as_f64(), "top_p": body["top_p"].as_f64(),
                "max_output_tokens": body["max_output_tokens"], "store": body["store"] != false,
                "error": null, "metadata": merged(json!({}), body["metadata"].clone()),
                "reasoning": {"effort": body["reasoning"]["effort"], "summary": null},
            }),
        ),
    }
}

/// Returns the one message of a response. `answer` is `None` while it is being generated.
fn item(job: &MockJob, answer: Option<&Choice>) -> Value {
    let status = match answer.map(|answer| &answer.finish) {
        None => "in_progress",
        Some(Some(FinishReason::Length)) if job.engine == Vllm => "incomplete",
        Some(_) => "completed",
    };
    json!({
        "id": item_id(job), "type": "message", "role": "assistant", "status": status,
        "content": Vec::from_iter(answer.map(|answer| part(&answer.text))),
        "phase": job.engine.pick(None, Some("final_answer")),
    })
}

fn item_id(job: &MockJob) -> String {
    format!("msg_{}", job.id.trim_start_matches("resp_"))
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": null})
}

fn part_event(job: &MockJob, name: &str, fields: Value) -> Value {
    merged(json!({"type": name, "item_id": item_id(job), "output_index": 0, "content_index": 0}), fields)
}

/// Returns the usage. Both engines report cached tokens here whatever their flags say.
fn usage(job: &MockJob, output: &GenerationOutput) -> Value {
    let newly_cached = job.engine.pick(output.newly_cached, 0);
    let mut input_details = json!({"cached_tokens": output.cached, "cache_write_tokens": newly_cached});
    let mut output_details = json!({"reasoning_tokens": 0});
    if job.engine == Vllm {
        input_details =
            merged(input_details, json!({"input_tokens_per_turn": [], "cached_tokens_per_turn": []}));
        output_details = merged(
            output_details,
            json!({
                "tool_output_tokens": 0, "output_tokens_per_turn": [], "tool_output_tokens_per_turn": [],
            }),
        );
    }
    json!({
        "input_tokens": job.prompt.len(), "input_tokens_details": input_details, "output_tokens": output.generated,
        "output_tokens_details": output_details, "total_tokens": job.prompt.len() + output.generated,
    })
}
