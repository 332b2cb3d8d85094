//! The readings are those that real engines gave for SmolLM2-135M-Instruct.

use std::collections::BTreeMap;

use super::*;

fn captured(name: &str) -> Reading {
    let text = include_str!("../../../../tests/captures/weights/smollm2.json");
    Reading(serde_json::from_str::<BTreeMap<&str, _>>(text).unwrap().remove(name).unwrap())
}

fn of(alone: &str, in_batch: &str) -> Fingerprint {
    Fingerprint::new(captured(alone), &captured(in_batch)).unwrap()
}

fn changed(reading: &Reading, change: impl Fn(usize, usize, f64) -> f64) -> Reading {
    let top = |(prompt, top): (usize, &TopTokens)| {
        let tokens = top.iter().enumerate().map(|(rank, it)| (it.0.to_owned(), change(prompt, rank, it.1)));
        Vec::from_iter(tokens).into()
    };
    Reading(reading.0.iter().enumerate().map(top).collect())
}

/// Returns a noiseless fingerprint that is `step` parts in 100 of the way along a fixed change.
pub fn moved(step: u32) -> Fingerprint {
    noisily_moved(step, 0.0)
}

pub fn noisily_moved(step: u32, noise: f64) -> Fingerprint {
    let shift = |rank: usize| f64::from(step) / 100.0 * if rank.is_multiple_of(2) { 1.0 } else { -1.0 };
    let reading = changed(&captured("vllm_bf16_alone"), |_, rank, logprob| logprob + shift(rank));
    Fingerprint::of(reading, noise)
}

#[test]
fn batches_load_and_another_engine_are_no_difference_and_four_bits_are() {
    let same = [
        of("llamacpp_q8_alone", "llamacpp_q8_batch"),
        of("llamacpp_q8_batch", "llamacpp_q8_load"),
        of("llamacpp_q8_load", "llamacpp_q8_alone"),
        of("llamacpp_q8_batch", "llamacpp_q8_batch"),
    ];
    let four_bits = of("llamacpp_q4_alone", "llamacpp_q4_batch");
    for one in &same {
        assert!(same.iter().all(|other| !one.differs_from(other)));
        assert!(one.distance(&four_bits) > 2.0 * one.limit(&four_bits));
        assert_eq!(one.distance(&four_bits), four_bits.distance(one));
    }
    assert!(same[0].noise() > 0.05 && !same[0].differs_from(&of("vllm_bf16_alone", "vllm_bf16_alone")));
}

#[test]
fn a_temperature_or_a_filter_is_not_other_weights() {
    let (plain, reading) = (moved(0), captured("vllm_bf16_alone"));
    for temperature in [0.5, 0.7, 1.4, 2.0] {
        // Each prompt is normalised anew, and a filter leaves only its first tokens possible.
        let processed = changed(&reading, |prompt, rank, logprob| {
            if rank < 4 + prompt { logprob / temperature + prompt as f64 / 10.0 } else { -9999.0 }
        });
        assert!(Fingerprint::new(processed.clone(), &processed).unwrap().distance(&plain) < 0.005);
    }
}

#[test]
fn flat_logprobs_are_far_from_a_models() {
    for slope in [0.0, 0.001] {
        let top = Vec::from_iter((0..10).map(|rank| (format!("t{rank}"), -10.8 - slope * f64::from(rank))));
        let flat = Reading(vec![top.into(); PROMPTS.len()]);
        assert!(Fingerprint::new(flat.clone(), &flat).unwrap().distance(&moved(0)) > 0.4);
    }
}

#[test]
fn a_few_noisy_prompts_raise_the_limit_and_not_the_distance() {
    let reading = captured("vllm_bf16_alone");
    let noisy =
        changed(&reading, |prompt, rank, logprob| logprob - if prompt < 3 && rank == 2 { 1.0 } else { 0.0 });
    let noisy = Fingerprint::new(noisy, &reading).unwrap();
    assert!(noisy.distance(&moved(0)) < noisy.noise() && noisy.limit(&moved(0)) > LEAST_LIMIT);
}

#[test]
fn readings_of_two_kinds_of_weights_are_too_noisy_and_too_few_prompts_make_no_fingerprint() {
    let mut reading = captured("llamacpp_q8_alone");
    let mixed = Fingerprint::new(reading.clone(), &captured("llamacpp_q4_batch"));
    assert!(mixed.unwrap().is_too_noisy());
    reading.0[..4].fill(TopTokens::default());
    assert!(Fingerprint::new(reading.clone(), &reading).is_some());
    reading.0[4] = TopTokens::default();
    assert_eq!(Fingerprint::new(reading.clone(), &reading), None);
}

#[test]
fn each_engines_form_of_logprobs_is_read() {
    let by_text = json!({"top_logprobs": [{"c": -3.0, "a": -1.0, "b": -2.0, "cut": -9999.0, "nan": null}]});
    let listed = [("a", -1.0), ("b", -2.0), ("b", -2.5), ("c", -3.0)];
    let top = listed.map(|(token, logprob)| json!({"token": token, "logprob": logprob}));
    let as_in_chat = json!({"content": [{"token": "a", "logprob": -1.0, "top_logprobs": top}]});
    let read = |logprobs: Value| {
        TopTokens::parse(json!({"choices": [{"logprobs": logprobs}]}).to_string().as_bytes())
    };
    for form in [by_text, as_in_chat] {
        assert_eq!(Vec::from_iter(read(form).iter()), [("a", -1.0), ("b", -2.0), ("c", -3.0)]);
    }
    assert!(
        [json!(null), json!({"top_logprobs": [{"a": 0.0}]}), json!(7)]
            .map(read)
            .iter()
            .all(TopTokens::is_empty)
    );
}

#[test]
fn a_reference_reads_back_as_it_was_and_a_damaged_one_is_refused() {
    let fingerprint = of("llamacpp_q8_alone", "llamacpp_q8_batch");
    let text = fingerprint.to_reference("a \"model\"");
    assert_eq!(Fingerprint::from_reference(&text).unwrap(), fingerprint);
    for (damaged, why) in [
        (text[..text.len() / 2].to_owned(), "not a fingerprint"),
        ("{}".into(), "not a fingerprint"),
        (text.replace("\"weights_format\": 1", "\"weights_format\": 2"), "its format is 2"),
        (text.replace("\"noise\": 0.", "\"noise\": 9."), "its noise is 9."),
        (text.replace("lighthouse", "inn"), "for the prompts"),
    ] {
        assert!(Fingerprint::from_reference(&damaged).unwrap_err().to_string().contains(why), "{why}");
    }
}
