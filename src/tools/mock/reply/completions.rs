//! `/v1/chat/completions` and `/v1/completions`, which differ in little but their choices.

use serde_json::{Value, json};

use super::{Shape, merged, nulls};
use crate::tools::mock::Engine::{Sglang, Vllm};
use crate::tools::mock::generation::{Choice, Finish, Output, Step};
use crate::tools::mock::job::{Job, Route};
use crate::tools::mock::tokens;

pub struct Completions;

impl Shape for Completions {
    fn whole(&self, job: &Job, output: &Output) -> Value {
        let choices = output.choices.iter().enumerate().map(|(index, each)| whole_choice(job, index, each));
        let reply = merged(envelope(job, choices.collect()), json!({"usage": usage(job, output)}));
        if job.engine == Sglang {
            let versions = json!([{"version": "default", "start": 0, "end": output.generated}]);
            return merged(
                reply,
                json!({"metadata": {"weight_version": "default", "weight_versions": versions}}),
            );
        }
        let reply = nulls(signed(job, reply), "service_tier kv_transfer_params ec_transfer_params metrics");
        nulls(reply, if is_chat(job) { "prompt_logprobs prompt_token_ids prompt_text" } else { "" })
    }

    fn opening(&self, job: &Job, _: &Output) -> Vec<Value> {
        let greeting = |index| {
            let first = choice(job, index, delta(job, json!({"role": "assistant", "content": ""})), None);
            nulls(envelope(job, vec![first]), job.engine.pick("prompt_token_ids prompt_text", ""))
        };
        if is_chat(job) { (0..job.params.n as usize).map(greeting).collect() } else { Vec::new() }
    }

    fn step(&self, job: &Job, step: &Step) -> Vec<Value> {
        let field = if step.is_reasoning { reasoning_field(job) } else { "content" };
        let said =
            if is_chat(job) { delta(job, json!({field: step.text})) } else { json!({"text": step.text}) };
        let finish = step.finish.as_ref();
        let chunk =
            |said, finish, unused| envelope(job, vec![nulls(choice(job, step.index, said, finish), unused)]);
        match (job.engine, is_chat(job)) {
            (Vllm, _) => {
                let unused = match (is_chat(job), finish) {
                    (true, None) => "token_ids",
                    (true, Some(_)) => "token_ids weight_versions",
                    (false, _) => "stop_reason prompt_token_ids token_ids weight_versions",
                };
                let chunk = nulls(chunk(said, finish, unused), "kv_transfer_params");
                vec![if finish.is_some() && !includes_usage(job) { signed(job, chunk) } else { chunk }]
            }
            // SGLang 1.0 ends a chat choice with a chunk of its own.
            (Sglang, true) => {
                let text = (!step.text.is_empty()).then(|| chunk(said, None, ""));
                text.into_iter().chain(finish.map(|_| chunk(delta(job, json!({})), finish, ""))).collect()
            }
            (Sglang, false) => vec![nulls(chunk(said, finish, ""), "usage")],
        }
    }

    fn closing(&self, job: &Job, output: &Output) -> Vec<Value> {
        let last = || signed(job, merged(envelope(job, Vec::new()), json!({"usage": usage(job, output)})));
        includes_usage(job).then(last).into_iter().chain([json!("[DONE]")]).collect()
    }
}

fn envelope(job: &Job, choices: Vec<Value>) -> Value {
    let object = match (is_chat(job), job.stream) {
        (true, true) => "chat.completion.chunk",
        (true, false) => "chat.completion",
        (false, _) => "text_completion",
    };
    json!({"id": job.id, "object": object, "created": job.created, "model": job.model, "choices": choices})
}

fn whole_choice(job: &Job, index: usize, Choice { reasoning, text, finish }: &Choice) -> Value {
    let (said, unused) = if is_chat(job) {
        let content = (reasoning.is_none() || !text.is_empty()).then_some(text);
        let message = json!({"role": "assistant", "content": content, reasoning_field(job): reasoning});
        (json!({"message": nulls(message, job.engine.pick("refusal audio function_call", ""))}), "")
    } else {
        (json!({"text": text}), job.engine.pick("prompt_logprobs prompt_token_ids", ""))
    };
    let choice = nulls(choice(job, index, said, finish.as_ref()), unused);
    nulls(choice, job.engine.pick("token_ids routed_experts weight_versions", ""))
}

fn choice(job: &Job, index: usize, said: Value, finish: Option<&Finish>) -> Value {
    let (reason, matched) = match finish {
        None => (None, Value::Null),
        Some(Finish::Length) => (Some("length"), Value::Null),
        Some(Finish::EndToken) => (Some("stop"), job.engine.pick(Value::Null, json!(tokens::END))),
        Some(Finish::StopString(stop)) => (Some("stop"), json!(stop)),
    };
    let mut choice =
        merged(merged(json!({"index": index}), said), json!({"logprobs": null, "finish_reason": reason}));
    if job.engine == Sglang || finish.is_some() {
        choice[job.engine.pick("stop_reason", "matched_stop")] = matched;
    }
    choice
}

fn delta(job: &Job, fields: Value) -> Value {
    json!({"delta": nulls(fields, job.engine.pick("", "reasoning_content"))})
}

fn usage(job: &Job, output: &Output) -> Value {
    let (prompt, &Output { cached, generated, reasoned, .. }) = (job.prompt.len(), output);
    let mut usage =
        json!({"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated});
    let mut details = json!({"cached_tokens": cached});
    if job.engine == Sglang {
        return merged(
            usage,
            json!({
                "prompt_tokens_details": job.reports_cache.then_some(details), "reasoning_tokens": reasoned,
                "completion_tokens_details": {"reasoning_tokens": reasoned},
            }),
        );
    }
    if is_chat(job) {
        details["created_cache_tokens"] = output.newly_cached.into();
    }
    // vLLM 0.35 leaves unset fields out of a stream, and writes them as null otherwise.
    let unset = |names| if job.stream { "" } else { names };
    if job.reports_cache {
        usage["prompt_tokens_details"] = nulls(details, unset("created_cache_tokens multimodal_tokens"));
    }
    nulls(usage, unset("completion_tokens_details"))
}

fn signed(job: &Job, reply: Value) -> Value {
    let fingerprint = json!({"system_fingerprint": format!("vllm-{}-mock", Vllm.version())});
    merged(reply, job.engine.pick(fingerprint, Value::Null))
}

fn is_chat(job: &Job) -> bool {
    job.route == Route::Chat
}

fn includes_usage(job: &Job) -> bool {
    job.body["stream_options"]["include_usage"] == true
}

fn reasoning_field(job: &Job) -> &'static str {
    job.engine.pick("reasoning", "reasoning_content")
}
