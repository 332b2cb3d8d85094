//! `/v1/chat/completions` and `/v1/completions`, which differ in little but their choices.

use serde_json::{Value, json};

use super::{ReplyFormat, logprobs, merged, with_field, with_nulls};
use crate::tools::mock::MockKind::{Sglang, Vllm};
use crate::tools::mock::generation::{Choice, FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::{MockJob, MockRoute};
use crate::tools::mock::tokens;

pub struct Completions;

impl ReplyFormat for Completions {
    fn whole(&self, job: &MockJob, output: &GenerationOutput) -> Value {
        let choices =
            output.choices.iter().enumerate().map(|(index, choice)| whole_choice(job, index, choice));
        let reply = merged(envelope(job, choices.collect()), json!({"usage": usage(job, output)}));
        if job.engine == Sglang {
            let versions = json!([{"version": "default", "start": 0, "end": output.generated}]);
            return merged(
                reply,
                json!({"metadata": {"weight_version": "default", "weight_versions": versions}}),
            );
        }
        let reply = with_nulls(
            with_fingerprint(job, reply),
            "service_tier kv_transfer_params ec_transfer_params metrics",
        );
        with_nulls(reply, if is_chat(job) { "prompt_logprobs prompt_token_ids prompt_text" } else { "" })
    }

    fn opening(&self, job: &MockJob, _: &GenerationOutput) -> Vec<Value> {
        let role_chunk = |index| {
            let first = choice(job, index, delta(job, json!({"role": "assistant", "content": ""})), None);
            with_nulls(envelope(job, vec![first]), job.engine.pick("prompt_token_ids prompt_text", ""))
        };
        if is_chat(job) { (0..job.params.n as usize).map(role_chunk).collect() } else { Vec::new() }
    }

    fn step(&self, job: &MockJob, step: &OutputDelta) -> Vec<Value> {
        let field = if step.is_reasoning { reasoning_field(job) } else { "content" };
        let content_fields =
            if is_chat(job) { delta(job, json!({field: step.text})) } else { json!({"text": step.text}) };
        let content_fields =
            with_field(content_fields, "logprobs", logprobs::format(job, step.logprobs.as_slice()));
        let finish = step.finish.as_ref();
        let chunk = |content_fields, finish, null_fields| {
            envelope(job, vec![with_nulls(choice(job, step.index, content_fields, finish), null_fields)])
        };
        match (job.engine, is_chat(job)) {
            (Vllm, _) => {
                let null_fields = match (is_chat(job), finish) {
                    (true, None) => "token_ids",
                    (true, Some(_)) => "token_ids weight_versions",
                    (false, _) => "stop_reason prompt_token_ids token_ids weight_versions",
                };
                let chunk = with_nulls(chunk(content_fields, finish, null_fields), "kv_transfer_params");
                vec![if finish.is_some() && !includes_usage(job) {
                    with_fingerprint(job, chunk)
                } else {
                    chunk
                }]
            }
            // SGLang 1.0 ends a chat choice with a chunk of its own.
            (Sglang, true) => {
                let mut chunks = Vec::new();
                if !step.text.is_empty() {
                    chunks.push(chunk(content_fields, None, ""));
                }
                if finish.is_some() {
                    chunks.push(chunk(delta(job, json!({})), finish, ""));
                }
                chunks
            }
            (Sglang, false) => vec![with_nulls(chunk(content_fields, finish, ""), "usage")],
        }
    }

    fn closing(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value> {
        let mut events = Vec::new();
        if includes_usage(job) {
            events.push(with_fingerprint(
                job,
                merged(envelope(job, Vec::new()), json!({"usage": usage(job, output)})),
            ));
        }
        events.push(json!("[DONE]"));
        events
    }
}

fn envelope(job: &MockJob, choices: Vec<Value>) -> Value {
    let object = match (is_chat(job), job.stream) {
        (true, true) => "chat.completion.chunk",
        (true, false) => "chat.completion",
        (false, _) => "text_completion",
    };
    let head = json!({"id": job.id, "object": object, "created": job.created, "model": job.model});
    with_field(head, "choices", choices.into())
}

fn whole_choice(job: &MockJob, index: usize, Choice { reasoning, text, logprobs, finish }: &Choice) -> Value {
    let (content_fields, null_fields) = if is_chat(job) {
        let content = (reasoning.is_none() || !text.is_empty()).then_some(text);
        let message = json!({"role": "assistant", "content": content, reasoning_field(job): reasoning});
        (json!({"message": with_nulls(message, job.engine.pick("refusal audio function_call", ""))}), "")
    } else {
        (json!({"text": text}), job.engine.pick("prompt_logprobs prompt_token_ids", ""))
    };
    let content_fields = with_field(content_fields, "logprobs", logprobs::format(job, logprobs));
    let choice = with_nulls(choice(job, index, content_fields, finish.as_ref()), null_fields);
    with_nulls(choice, job.engine.pick("token_ids routed_experts weight_versions", ""))
}

fn choice(job: &MockJob, index: usize, content_fields: Value, finish: Option<&FinishReason>) -> Value {
    let (reason, matched) = match finish {
        None => (None, Value::Null),
        Some(FinishReason::Length) => (Some("length"), Value::Null),
        Some(FinishReason::EndToken) => (Some("stop"), job.engine.pick(Value::Null, json!(tokens::END))),
        Some(FinishReason::StopString(stop)) => (Some("stop"), json!(stop)),
    };
    let mut choice = merged(
        with_nulls(merged(json!({"index": index}), content_fields), "logprobs"),
        json!({"finish_reason": reason}),
    );
    if job.engine == Sglang || finish.is_some() {
        choice[job.engine.pick("stop_reason", "matched_stop")] = matched;
    }
    choice
}

fn delta(job: &MockJob, fields: Value) -> Value {
    json!({"delta": with_nulls(fields, job.engine.pick("", "reasoning_content"))})
}

fn usage(job: &MockJob, output: &GenerationOutput) -> Value {
    let prompt = job.prompts().map(<[_]>::len).sum::<usize>();
    let &GenerationOutput { cached, generated, reasoning_tokens, .. } = output;
    let mut usage =
        json!({"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated});
    let mut details = json!({"cached_tokens": cached});
    if job.engine == Sglang {
        return merged(
            usage,
            json!({
                "prompt_tokens_details": job.reports_cache.then_some(details), "reasoning_tokens": reasoning_tokens,
                "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
            }),
        );
    }
    if is_chat(job) {
        details["created_cache_tokens"] = output.newly_cached.into();
    }
    // vLLM 0.35 leaves unset fields out of a stream, and writes them as null otherwise.
    let unset = |names| if job.stream { "" } else { names };
    if job.reports_cache {
        usage["prompt_tokens_details"] = with_nulls(details, unset("created_cache_tokens multimodal_tokens"));
    }
    with_nulls(usage, unset("completion_tokens_details"))
}

fn with_fingerprint(job: &MockJob, reply: Value) -> Value {
    let fingerprint = json!({"system_fingerprint": format!("vllm-{}-{}", Vllm.version(), job.config_hash)});
    merged(reply, job.engine.pick(fingerprint, Value::Null))
}

fn is_chat(job: &MockJob) -> bool {
    job.route == MockRoute::Chat
}

fn includes_usage(job: &MockJob) -> bool {
    job.body["stream_options"]["include_usage"] == true
}

fn reasoning_field(job: &MockJob) -> &'static str {
    job.engine.pick("reasoning", "reasoning_content")
}
