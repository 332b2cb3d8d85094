//! Generations that were aborted, that go on after the reply, or that have several answers.

use serde_json::{Value, json};

use super::super::usage::MAX_ANSWERS;
use super::observe;

fn stream(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn warnings(record: &Value) -> Vec<&str> {
    record["warnings"].as_array().unwrap().iter().map(|warning| warning["code"].as_str().unwrap()).collect()
}

/// Returns the prompt's, the cached and the output tokens.
fn usage(record: &Value) -> [Option<u64>; 3] {
    ["prompt_tokens", "cached_tokens", "completion_tokens"].map(|name| record["usage"][name].as_u64())
}

fn sglang_answer(index: usize, prompt: u64, output: u64, finish: Option<&str>) -> Value {
    let finish = finish.map(|reason| json!({"type": reason}));
    let meta = json!({"finish_reason": finish, "prompt_tokens": prompt, "cached_tokens": 1, "completion_tokens": output});
    json!({"text": "a", "meta_info": meta, "index": index})
}

#[test]
fn an_abort_is_an_engine_error_in_each_apis_words() {
    let choice = |index, reason| json!({"choices": [{"index": index, "finish_reason": reason}]});
    let response = json!({"object": "response", "status": "cancelled"});
    let message = json!({"type": "message", "content": [{"type": "text", "text": "a"}]});
    let answers = [sglang_answer(0, 3, 1, Some("stop")), sglang_answer(1, 3, 1, Some("abort"))];
    for (engine, path, reply) in [
        ("sglang", "/v1/chat/completions", choice(0, "server_interrupted").to_string()),
        ("sglang", "/v1/chat/completions", stream(&[choice(1, "server_interrupted"), choice(0, "stop")])),
        ("vllm", "/inference/v1/generate", stream(&[choice(0, "length"), choice(1, "abort")])),
        ("vllm", "/v1/responses", response.to_string()),
        ("vllm", "/v1/responses", stream(&[json!({"type": "response.completed", "response": response})])),
        ("vllm", "/v1/messages", message.to_string()),
        ("vllm", "/v1/messages", stream(&[json!({"type": "message_delta", "delta": {"stop_reason": null}})])),
        ("sglang", "/generate", json!(answers).to_string()),
        ("sglang", "/generate", stream(&[answers[1].clone(), answers[0].clone()])),
    ] {
        assert_eq!(observe(engine, path, "{}", &reply, None).0["outcome"], "engine_error", "{reply}");
    }
    // A stream's opening message has no reason yet.
    let start = stream(&[json!({"type": "message_start", "message": message})]);
    assert_eq!(observe("vllm", "/v1/messages", "{}", &start, None).0["outcome"], "ok");
}

#[test]
fn a_response_that_still_runs_in_the_background_says_so() {
    let counts = json!({"input_tokens": 3, "output_tokens": 1});
    let queued = json!({"object": "response", "status": "queued", "usage": null});
    let running = json!({"response": {"object": "response", "status": "in_progress", "background": true}});
    let done = json!({"response": {"object": "response", "status": "completed", "usage": counts}});
    for (reply, expected) in [
        (queued.to_string(), &["background"][..]),
        (stream(std::slice::from_ref(&running)), &["background"]),
        (stream(&[running, done]), &[]),
    ] {
        assert_eq!(warnings(&observe("vllm", "/v1/responses", "{}", &reply, None).0), expected, "{reply}");
    }
}

#[test]
fn the_answers_of_sglang_add_up_and_each_prompt_counts_once() {
    let last = [(3, 4), (3, 5), (7, 6), (7, 2)].into_iter().enumerate();
    let last: Vec<_> =
        last.map(|(index, (prompt, output))| sglang_answer(index, prompt, output, Some("length"))).collect();
    let first = [sglang_answer(3, 7, 1, None), sglang_answer(0, 3, 1, None)];
    let events: Vec<_> = first.into_iter().chain(last.iter().rev().cloned()).collect();
    for (request, prompt, cached) in [
        (r#"{"text":["a","b","c","d"]}"#, 20, 4),
        (r#"{"text":["a","b"],"sampling_params":{"n":2}}"#, 10, 2),
        (r#"{"text":["a","b"],"sampling_params":[{"n":2},{"n":2}]}"#, 10, 2),
        (r#"{"text":"a","sampling_params":{"n":4}}"#, 3, 1),
    ] {
        for reply in [json!(last).to_string(), stream(&events)] {
            let (record, observer) = observe("sglang", "/generate", request, &reply, None);
            assert_eq!(usage(&record), [prompt, cached, 17].map(Some), "{request} {reply}");
            assert_eq!((&record["finish_reason"], observer.answer_hash()), (&json!("length"), None));
        }
    }
}

#[test]
fn llama_cpp_reports_each_choice_where_the_others_report_the_sum() {
    let counts = |prompt, output| json!({"prompt_tokens": prompt, "completion_tokens": output});
    let finish = |index| json!({"choices": [{"index": index, "finish_reason": "length"}]});
    let alone = |usage| json!({"choices": [], "usage": usage});
    let with_usage = |index, usage| json!({"choices": finish(index)["choices"], "usage": usage});
    let merged = |usage| {
        let choices = [0, 1].map(|index| finish(index)["choices"][0].clone());
        json!({"choices": choices, "usage": usage, "timings": {"predicted_n": 4}}).to_string()
    };
    let native = |index, prompt| json!({"index": index, "stop": true, "tokens_evaluated": prompt, "tokens_predicted": 4});
    let (chat, completions) = ("/v1/chat/completions", "/v1/completions");
    let (batch, samples) = (r#"{"prompt":["a","b"]}"#, r#"{"n":2}"#);
    let each = stream(&[with_usage(1, counts(5, 2)), with_usage(0, counts(3, 4))]);
    let apart = stream(&[finish(1), alone(counts(3, 2)), finish(0), alone(counts(3, 4))]);
    for (engine, path, request, reply, prompt, output) in [
        ("llama_cpp", completions, batch, each.clone(), Some(8), Some(6)),
        ("llama_cpp", chat, samples, apart, Some(3), Some(6)),
        (
            "llama_cpp",
            "/completion",
            batch,
            json!([native(0, 3), native(1, 5)]).to_string(),
            Some(8),
            Some(8),
        ),
        ("llama_cpp", "/completion", batch, stream(&[native(1, 5), native(0, 3)]), Some(8), Some(8)),
        ("llama_cpp", chat, samples, merged(counts(3, 4)), Some(3), None),
        ("llama_cpp", chat, samples, merged(counts(3, 6)), Some(3), Some(6)),
        ("llama_cpp", completions, batch, merged(counts(3, 6)), None, Some(6)),
        ("vllm", completions, batch, merged(counts(8, 6)), Some(8), Some(6)),
        ("vllm", completions, batch, each + &stream(&[alone(counts(8, 6))]), Some(8), Some(6)),
    ] {
        let (record, _) = observe(engine, path, request, &reply, None);
        assert_eq!(usage(&record), [prompt, None, output], "{engine} {reply}");
        assert_eq!(warnings(&record).contains(&"usage_unknown"), prompt.and(output).is_none(), "{reply}");
    }
}

#[test]
fn a_sum_that_would_lack_an_answer_is_a_warning_and_no_number() {
    let answer = |index| sglang_answer(index, 3, 4, Some("stop"));
    for reply in [
        json!([answer(0), {"text": "a"}]).to_string(),
        json!([answer(0), null]).to_string(),
        stream(&[answer(0), answer(2)]),
        stream(&[answer(0), answer(MAX_ANSWERS)]),
        stream(&[answer(0), answer(usize::MAX)]),
    ] {
        let (record, _) = observe("sglang", "/generate", r#"{"text":["a","b","c"]}"#, &reply, None);
        assert_eq!((usage(&record), warnings(&record)), ([None; 3], vec!["usage_unknown"]), "{reply}");
    }
}

#[test]
fn an_answer_has_one_hash_whether_events_repeat_it_or_add_to_it() {
    let hash = |events: &[(Option<&str>, &[u32], u64)]| {
        let event = |&(text, ids, count): &(Option<&str>, &[u32], u64)| {
            let ids = (!ids.is_empty()).then_some(ids);
            json!({"text": text, "output_ids": ids, "meta_info": {"prompt_tokens": 1, "completion_tokens": count}})
        };
        let reply = stream(&events.iter().map(event).collect::<Vec<_>>());
        observe("sglang", "/generate", "{}", &reply, None).1.answer_hash().unwrap()
    };
    let whole = hash(&[(Some("aa."), &[1, 1, 2], 3)]);
    for events in [
        &[(Some("a"), &[1][..], 1), (Some("aa"), &[1, 1], 2), (Some("aa."), &[1, 1, 2], 3)][..],
        &[(Some("a"), &[1], 1), (Some("a"), &[1], 2), (Some("."), &[2], 3)],
        &[(Some("a"), &[1], 1), (Some("a."), &[1, 2], 3), (Some(""), &[0], 4)],
        &[(Some(""), &[7], 1), (Some("aa"), &[8], 2), (Some("."), &[2], 3)],
        &[(Some("aa"), &[], 2), (Some("."), &[], 3)],
        &[(Some("aa"), &[], 2), (Some("aa."), &[], 3)],
    ] {
        assert_eq!(hash(events), whole, "{events:?}");
    }
    assert_ne!(hash(&[(Some("no"), &[3], 1), (Some("."), &[2], 2)]), whole);
    assert_eq!(hash(&[(None, &[1], 1), (None, &[1, 2], 3)]), hash(&[(None, &[1, 1, 2], 3)]));
}
