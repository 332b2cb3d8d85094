//! What is said of a query, against the catalogue.

use serde_json::json;

use super::folder::*;

#[test]
fn each_kind_of_trouble_has_its_verdict() {
    for (query, verdicts) in [
        ("sum by (vllm_pod) (rate(vllm:prompt_tokens_total{job=\"vllm:a_b\"}[$__rate_interval]))", ""),
        ("rate(vllm:iteration_tokens_total_bucket[5m] offset $shift) > ${limit}", ""),
        ("$aggregate by ($label) (max_over_time(sglang:token_usage{$filter}[[[window]]]))", ""),
        ("histogram_quantile($q, rate(tokenweir_request_duration_seconds_bucket[5m]))", ""),
        ("label_values(vllm:gpu_cache_usage_perc{a=\"b\",c=\"d\"}, model_name)", "error removed"),
        ("{__name__=~\"^vllm:gpu_cache_usage_perc$\"}", "error removed"),
        ("{\"vllm:gpu_cache_usage_perc\", a=\"b\"}", "error removed"),
        ("vllm_gpu_cache_usage_perc", "error removed"),
        ("sglang:kv_transfer_total_mb", "error removed"),
        ("rate(sglang:kv_transfer_total_mb_sum[1m])", "note conditional"),
        ("vllm:kv_offload_size_sum", "warning deprecated"),
        ("vllm:lora_requests_info", "note conditional"),
        ("vllm:made_up", "error unknown"),
        ("tokenweir_made_up", "error unknown"),
        ("tokenweir:nobody:rate5m", "error unknown"),
        ("rate(vllm:prompt_tokens[5m])", "error suffix"),
        ("rate(vllm:iteration_tokens_total[5m])", "error suffix"),
        ("vllm:num_requests_running_total", "error suffix"),
        ("sglang_num_queue_reqs", "error separator"),
        ("sglang:cache_hit_rate", "warning misleading_gauge"),
        (
            "100 * sum(vllm:prefix_cache_hits_total) / sum(vllm:prefix_cache_queries_total)",
            "warning raw_ratio",
        ),
        ("sglang:num_used_tokens / sglang:max_total_num_tokens", ""),
        ("sum(vllm:gpu_cache_usage_perc", "warning unparsed, error removed"),
        ("vllm:kv_cache_usage_perc or vllm:gpu_cache_usage_perc", "note removed"),
        ("{__name__=~\"vllm:kv_cache_usage_perc|vllm:gpu_cache_usage_perc\"}", "note removed"),
        ("SELECT a_b FROM c", "note unparsed"),
        ("vllm:gpu_cache_usage_perc or vector(0)", "error removed"),
        ("vllm:gpu_cache_usage_perc or sglang:token_usage", "error removed"),
    ] {
        assert_eq!(Folder::with_queries(&[query]).verdicts(""), verdicts, "{query}");
    }
}

#[test]
fn a_release_says_what_an_upgrade_breaks() {
    let folder = Folder::with_queries(&[OLD]);
    for (release, verdicts) in [("0.9.1", ""), ("0.10", "warning deprecated"), ("0.11.0", "error removed")] {
        assert_eq!(folder.verdicts(&format!("--against vllm@{release}")), verdicts, "{release}");
    }
    assert_eq!(Folder::with_queries(&[NEW]).verdicts("--against vllm@0.8.5"), "error absent");
    let folder = Folder::with_queries(&["sglang:time_per_output_token_seconds_sum"]);
    assert_eq!(folder.verdicts("--against sglang@0.4.4.post3"), "");
    assert_eq!(folder.verdicts("--against sglang@0.4.4.post4"), "error removed");
    assert!(folder.lint(". --against vllm@9.0").1.contains("where the catalogue ends"));
}

#[test]
fn the_replacement_is_the_successor_or_nothing_and_never_a_look_alike() {
    let names = [
        "vllm:time_per_output_token_seconds_sum",
        "vllm:num_requests_swapped",
        "vllm:prefix_cache_hit_total",
    ];
    let folder = Folder::with_queries(&names);
    assert_eq!(folder.findings("", "replacement"), ["vllm:inter_token_latency_seconds_sum", "null", "null"]);
    assert!(folder.findings("", "message")[1].contains("removed in 0.9.1; it has no replacement"));
}

#[test]
fn a_rule_in_the_tree_supplies_its_name_and_an_example_does_not() {
    let rule = format!("rules:\n- record: {OLD}\n  expr: {NEW}\n");
    let folder = Folder::with_queries(&[OLD]);
    folder.write("b.md", format!("```yaml\n{rule}```\n").as_bytes());
    assert_eq!(folder.verdicts(""), "error removed");
    folder.write("c.yml", rule.as_bytes());
    assert_eq!(folder.verdicts(""), "note supplied");
}

#[test]
fn what_went_unchecked_is_said() {
    let folder = Folder::with_queries(&["node_load1 + sglang:nonsense", "vllm:${metric}_total"]);
    let unchecked = &folder.report("--against vllm")["unchecked"];
    assert_eq!(unchecked["families"], json!({"node": ["node_load1"], "sglang": ["sglang:nonsense"]}));
    assert_eq!(unchecked["patterns"], json!(["vllm:${metric}_total"]));
    let (status, output) = folder.lint(". --against vllm");
    assert!(status == 0 && output.contains("of --against covers: node (1), sglang (1)"), "{output}");
}

#[test]
fn github_gets_annotations() {
    let (status, output) = Folder::with(&[("a,b.yml", &format!("expr: {OLD}"))]).lint(". --github");
    assert!(
        status == 1 && output.starts_with("::error file=a%2Cb.yml,line=1,col=7,title=removed::`vllm"),
        "{output}"
    );
}

#[test]
fn only_a_successor_or_another_spelling_is_a_fallback() {
    for (query, verdicts) in [
        ("vllm:gpu_cache_usage_perc > 0.9 or vllm:num_requests_waiting > 10", "warning removed"),
        ("{__name__=~\"vllm:num_requests_running|vllm:num_requests_swapped\"}", "warning removed"),
        ("vllm:made_up or vllm:num_requests_waiting", "warning unknown"),
        ("vllm:prompt_tokens or vllm:prompt_tokens_total", "note suffix"),
        ("sglang_token_usage or sglang:token_usage", "note separator"),
        ("rate(vllm:prefix_cache_hits_total[5m]) or vllm:gpu_prefix_cache_hit_rate", "note removed"),
    ] {
        assert_eq!(Folder::with_queries(&[query]).verdicts(""), verdicts, "{query}");
    }
    assert_eq!(
        Folder::with_queries(&[&format!("{NEW} or {OLD}")]).verdicts("--against vllm@0.8.5"),
        "note absent"
    );
}

#[test]
fn names_with_capitals_and_those_of_sglangs_rust_front_end_are_known() {
    let folder =
        Folder::with_queries(&["sglang:max_running_requests_under_SLO", "sglang:frontend_queue_depth"]);
    assert_eq!(folder.verdicts(""), "note conditional");
}

#[test]
fn advice_keeps_the_suffix_and_names_what_the_release_has() {
    let ratio = "sum(rate(vllm:gpu_prefix_cache_hits_total[5m])) / sum(rate(vllm:gpu_prefix_cache_queries_total[5m]))";
    for (query, release, advice) in [
        (
            "vllm:kv_offload_size_count",
            "vllm",
            "vllm:kv_offload_load_size_count or vllm:kv_offload_store_size_count",
        ),
        ("vllm:model_forward_time_milliseconds_sum", "vllm", "vllm:request_inference_time_seconds_sum"),
        ("vllm:gpu_prefix_cache_hit_rate", "vllm@0.9.1", ratio),
        ("vllm:gpu_prefix_cache_hit_rate", "vllm@0.6.0", "null"),
    ] {
        let found = Folder::with_queries(&[query]).findings(&format!("--against {release}"), "replacement");
        assert_eq!(found, [advice], "{query} in {release}");
    }
}

#[test]
fn vllms_names_are_judged_under_rays_prefix() {
    for (query, findings) in [
        ("ray_vllm_gpu_cache_usage_perc > 0.9", "error removed ray_vllm_kv_cache_usage_perc"),
        ("ray_vllm:gpu_cache_usage_perc", "error removed ray_vllm:kv_cache_usage_perc"),
        ("{__name__=\"ray_vllm_num_requests_swapped\"}", "error removed null"),
        ("ray_vllm_request_prompt_tokens", "error suffix ray_vllm_request_prompt_tokens_bucket"),
        (
            "ray_vllm_kv_cache_usage_perc or ray_vllm_gpu_cache_usage_perc",
            "note removed ray_vllm_kv_cache_usage_perc",
        ),
        (
            "ray_vllm_num_requests_running + ray_vllm_prompt_tokens + ray_vllm_our_own + ray_node_cpu_count",
            "",
        ),
    ] {
        let found = Folder::with_queries(&[query]).findings("", "level verdict replacement");
        assert_eq!(found.join(", "), findings, "{query}");
    }
    let folder = Folder::with_queries(&["ray_vllm_gpu_cache_usage_perc"]);
    folder.write("scrape.txt", b"ray_vllm_kv_cache_usage_perc 0.5\n");
    for flags in ["", "--against scrape.txt"] {
        assert_eq!(
            folder.findings(flags, "verdict fix"),
            ["removed ray_vllm_kv_cache_usage_perc"],
            "{flags}"
        );
    }
}
