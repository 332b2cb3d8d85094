//! `--fix` changes what is safe, and no other byte.

use super::folder::*;

fn fixed(query: &str, flags: &str) -> (i32, String) {
    let folder = Folder::with_queries(&[query]);
    let status = folder.lint(&format!(". --fix {flags}")).0;
    assert_eq!(folder.lint(&format!(". {flags}")).0, status, "{query}");
    (status, String::from_utf8(folder.read("a.json")).unwrap())
}

#[test]
fn renames_and_missing_suffixes_are_mended() {
    for (before, after) in [
        ("1 -\nvllm:gpu_cache_usage_perc{a=\"é\"}", "1 -\nvllm:kv_cache_usage_perc{a=\"é\"}"),
        ("vllm:time_per_output_token_seconds_count", "vllm:inter_token_latency_seconds_count"),
        ("rate(vllm:gpu_prefix_cache_hits[1m])", "rate(vllm:prefix_cache_hits_total[1m])"),
        ("rate(vllm:prompt_tokens[1m])", "rate(vllm:prompt_tokens_total[1m])"),
        (
            "histogram_quantile(0.9, rate(vllm:time_per_output_token_seconds[1m]))",
            "histogram_quantile(0.9, rate(vllm:inter_token_latency_seconds_bucket[1m]))",
        ),
    ] {
        assert_eq!(fixed(before, ""), (0, dashboard(&[after])));
    }
}

#[test]
fn the_hit_rate_gauge_becomes_a_ratio_of_rates_with_its_matchers() {
    let ratio = r#"(rate(vllm:prefix_cache_hits_total{m=~"$m",a="}"}[5m]) / rate(vllm:prefix_cache_queries_total{m=~"$m",a="}"}[5m]))"#;
    let gauge = r#"vllm:gpu_prefix_cache_hit_rate{m=~"$m",a="}"}"#;
    assert_eq!(fixed(&format!("1 / {gauge}"), ""), (0, dashboard(&[&format!("1 / {ratio}")])));
    let windowed = dashboard(&[&format!("avg_over_time({ratio}[1h:])")]);
    assert_eq!(fixed(&format!("avg_over_time({gauge}[1h])"), ""), (0, windowed));
    let older = dashboard(&[&ratio.replace("vllm:", "vllm:gpu_")]);
    assert_eq!(fixed(gauge, "--against vllm@0.9.1"), (0, older));
}

#[test]
fn what_needs_a_person_is_left() {
    for query in [
        "vllm:num_requests_swapped",
        "vllm:model_forward_time_milliseconds_sum",
        "rate(vllm:e2e_request_latency_seconds[5m])",
        "rate(vllm:time_per_output_token_seconds[5m])",
        "vllm:gpu_prefix_cache_hits_total + vllm:prefix_cache_hits_total",
        "vllm:prompt_tokens + vllm:prompt_tokens_total",
        "vllm:gpu_prefix_cache_hit_rate offset 1h",
        "vllm:gpu_prefix_cache_hit_rate${filter}",
        "label_values(vllm:gpu_prefix_cache_hit_rate, pod)",
        "sglang_num_queue_reqs",
    ] {
        assert_eq!(fixed(query, ""), (1, dashboard(&[query])));
    }
}

#[test]
fn prose_stays_and_no_rule_comes_to_read_itself() {
    let files =
        [("a.md", &*format!("`{OLD}` is gone.")), ("b.yml", &*format!("record: {NEW}\nexpr: {OLD}\n"))];
    for (name, text) in files {
        let folder = Folder::with(&[(name, text)]);
        assert_eq!(folder.findings("--fix", "verdict"), ["removed"]);
        assert_eq!(folder.read(name), text.as_bytes());
    }
}

#[test]
fn what_only_shows_a_name_stays() {
    for (name, text) in [
        ("a.md", format!("`{OLD}{{pod=\"a\"}}` became `{NEW}{{pod=\"a\"}}`.")),
        ("a.md", "```\n# A scrape\nvllm:gpu_prefix_cache_hit_rate{pod=\"a\"} -1.0\n```\n".into()),
        ("a.md", format!("```sh\n# {OLD} is gone\n```\n")),
        ("a.yaml", format!("note: we no longer read {OLD}\n")),
    ] {
        let folder = Folder::with(&[(name, &text)]);
        assert_eq!(folder.verdicts("--fix"), "warning removed", "{text}");
        assert_eq!(folder.read(name), text.as_bytes());
    }
}

#[test]
fn a_series_that_a_transformation_names_does_not_become_an_expression() {
    let text = r#"{"include": {"names": ["vllm:gpu_prefix_cache_hit_rate{pod=\"a\"}"]}}"#;
    let folder = Folder::with(&[("a.json", text)]);
    assert_eq!(folder.findings("--fix", "verdict"), ["removed"]);
    assert_eq!(folder.read("a.json"), text.as_bytes());
}
