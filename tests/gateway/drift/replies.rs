//! What replies show of a backend.

use super::*;

#[test]
fn unreported_cached_tokens_are_no_misses_and_the_flag_is_named() {
    for (engine, flag) in [("vllm", "--enable-prompt-tokens-details"), ("sglang", "--enable-cache-report")] {
        let mock = Mock::start(&["--engine", engine, "--no-cache-report"]);
        let gateway = watching(&[&mock.url], "");
        let usage = gateway.record(&gateway.chat(json!({})))["usage"].clone();
        raised(&gateway, "cached_tokens_unreported", flag);
        assert_eq!(usage.get("cached_tokens"), None);
        assert_eq!(
            ["queries", "unreported"].map(|name| gateway.metric(&format!("prefix_cache_{name}_total"), &[])),
            [Some(0.0), usage["prompt_tokens"].as_f64()]
        );
        let _mock = restart(mock, &["--engine", engine]);
        cleared(&gateway, "cached_tokens_unreported");
    }
}

#[test]
fn hits_that_are_predicted_and_never_reported_are_one_finding_and_the_index_stays() {
    let backend = Puppet::new("vllm");
    backend.reply_with(1000, Some(0));
    let (gateway, same) = (watching(&[&backend.url], ""), prompt(&"word".repeat(1000)));
    (0..200).for_each(|_| assert_eq!(gateway.chat(same.clone()).status, 200));
    raised(&gateway, "prediction_off", "it reported 0%");
    let predicts = |record: &&Value| record["route"]["predicted_cached_tokens"].as_u64() > Some(500);
    assert_eq!(gateway.records(200).iter().filter(predicts).count(), 199);

    backend.reply_with(1000, Some(990));
    (0..100).for_each(|_| assert_eq!(gateway.chat(same.clone()).status, 200));
    cleared(&gateway, "prediction_off");
    eventually(|| gateway.process.stderr().contains("cleared prediction_off").then_some(()));
    assert_eq!(gateway.process.stderr().matches("finding prediction_off").count(), 1);
}

#[test]
fn a_block_longer_than_the_prompts_is_a_finding_and_no_hit_is_predicted() {
    let mock = Mock::start(&["--block-size", "8320"]);
    let (gateway, same) = (watching(&[&mock.url], ""), prompt(&"word".repeat(2000)));
    (0..100).for_each(|_| assert_eq!(gateway.chat(same.clone()).status, 200));
    raised(&gateway, "block_too_large", "blocks of 8320 tokens and prompts average 20");
    assert_eq!(gateway.metric("prefix_cache_predicted_hits_total", &[]), Some(0.0));
    assert_eq!(gateway.finding("prediction_off"), None);
}

#[test]
fn a_request_on_the_other_modes_values_is_a_finding_until_a_preset_mends_it() {
    let mock = Mock::start(&[]);
    let gateway = watching(&[&mock.url], "");
    let thinks = |on: bool| json!({"chat_template_kwargs": {"enable_thinking": on}, "max_tokens": 6});
    let warns = |fields| gateway.chat(fields).header("x-tokenweir-warnings").contains("other_modes_profile");
    assert_eq!([json!({}), thinks(true), thinks(false)].map(warns), [false, false, true]);
    let words = "a non_thinking request runs on the thinking values of qwen3 (temperature 0.6 from the engine, not 0.7";
    raised(&gateway, "other_modes_profile", words);

    reload(&gateway, "[models.mock]\npreset = 'qwen3'");
    assert!((0..200).all(|_| !warns(thinks(false))));
    cleared(&gateway, "other_modes_profile");
}

#[test]
fn tokens_are_counted_by_usage_and_not_by_events() {
    let backend = Scripted::vllm(|_, socket| {
        begin_stream(socket);
        let choice = json!({"index": 0, "delta": {"content": "a b c d"}, "finish_reason": "length"});
        let usage = json!({"prompt_tokens": 9, "completion_tokens": 4});
        for event in [json!({"choices": [choice]}), json!({"choices": [], "usage": usage})] {
            chunk(socket, format!("data: {event}\n\n"));
        }
        chunk(socket, "data: [DONE]\n\n");
        chunk(socket, "");
    });
    let gateway = watching(&[&backend.url], "");
    assert_eq!(gateway.record(&gateway.chat(json!({"stream": true})))["usage"]["completion_tokens"], 4);
}
