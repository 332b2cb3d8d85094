//! Batches in which each prompt has parameters of its own.

use super::*;
use crate::core::sampling::batch::MAX_ENTRIES;

const RULES: &str = "force.temperature = 0.2\nclamp.max_tokens = { max = 10 }\nforbid = ['logit_bias']";

fn batch(rules: &str, entries: Tree) -> Planned {
    under(rules)
        .on("sglang", "/generate")
        .send(&json!({"text": ["a", "b"], "sampling_params": entries}).to_string())
}

#[test]
fn every_entry_gets_the_rules_and_only_common_values_are_stated() {
    let planned = batch(RULES, json!([{"max_new_tokens": 5}, {"max_new_tokens": 900, "temperature": 2}]));
    assert_eq!(
        planned.sent()["sampling_params"],
        json!([{"max_new_tokens": 5, "temperature": 0.2}, {"max_new_tokens": 10, "temperature": 0.2}])
    );
    assert_eq!(planned.number("temperature"), 0.2);
    assert_eq!(
        planned.param("max_tokens"),
        &json!({"source": "model", "action": "clamped", "evidence": "unknown"})
    );
}

#[test]
fn a_batch_that_needs_no_edit_is_sent_as_it_came() {
    let body = r#"{"sampling_params": [ {"top_k": 5} , {"top_k":5} ]}"#;
    let planned = under("").on("sglang", "/generate").send(body);
    assert_eq!((planned.body.as_str(), planned.number("top_k"), planned.warnings()), (body, 5.0, vec![]));
}

#[test]
fn one_entry_against_a_rule_refuses_the_batch_and_is_named() {
    let refusal = batch(RULES, json!([{}, {"logit_bias": {"5": 1}}])).refusal();
    assert!(refusal.starts_with("against_rule logit_bias: in sampling_params[1], "), "{refusal}");
}

#[test]
fn a_list_that_cannot_be_planned_is_refused_under_a_rule_and_unknown_without() {
    for entries in [json!([{}, 7]), Tree::from_iter(vec![json!({}); MAX_ENTRIES + 1])] {
        assert!(batch(RULES, entries.clone()).refusal().contains("or a list of at most 2048 objects"));
        assert_eq!(batch("", entries).effective("temperature"), None);
    }
}
