//! Where names are found, and how they are placed.

use super::folder::*;

fn places(name: &str, text: &str) -> Vec<String> {
    Folder::with(&[(name, &text.replace("OLD", OLD))]).findings("", "line column level context")
}

#[test]
fn an_old_name_is_found_in_a_query_an_autoscaler_and_a_flag() {
    let manifest = "\
metrics:
- pods:
    metric:
      name: OLD # was OLD
image: vllm:nightly_build
args: [--port, --kv-metric=OLD]
command:
  - \"--usage=OLD\"
query: >-
  max(
    OLD)
sidecar: someone/sglang:dev_build
regex: OLD|up
";
    let expected = [
        "4 13 error setting",
        "4 45 warning prose",
        "6 28 error setting",
        "8 14 error setting",
        "11 5 error query",
        "13 8 warning prose",
    ];
    assert_eq!(places("a.yaml", manifest), expected);
}

#[test]
fn a_helm_template_is_read_as_it_stands() {
    let template = "\
{{- if .Values.rules }}
{{/* OLD */}}
- alert: Full
  expr: |
    max(OLD{ns=\"{{ .Release.Namespace }}\"})
{{- if .Values.limit }}
      > {{ .Values.limit | default 0.9 }}
{{- end }}
  annotations:
    summary: it's {{ $value }}
- expr: {{ .Values.scale }} *
    OLD
{{- end }}
";
    assert_eq!(places("a.yaml", template), ["2 6 warning prose", "5 9 error query", "12 5 error query"]);
}

#[test]
fn a_page_fails_for_its_queries_and_not_for_its_prose() {
    let page = "\
Né `OLD`, like `vllm:prompt_tokens`, `vllm:spec_*` and `vllm_xargs`. Try `max(OLD)`.

```promql
# two queries
OLD
sum(vllm:num_requests_running)
  / sum(OLD)
```
";
    assert_eq!(
        places("a.md", page),
        ["1 5 warning prose", "1 101 error query", "5 1 error query", "7 9 error query"]
    );
}

#[test]
fn cloud_monitoring_names_a_histogram_without_a_suffix() {
    let filter =
        |name| format!(r#"{{"filter": "metric.type=\"prometheus.googleapis.com/{name}/histogram\""}}"#);
    let folder = Folder::with(&[
        ("a.json", &filter("vllm:time_to_first_token_seconds")),
        ("b.json", &filter("vllm:time_per_output_token_seconds")),
    ]);
    assert_eq!(folder.findings("", "file fix"), ["b.json vllm:inter_token_latency_seconds"]);
}

#[test]
fn comments_and_a_flag_switch_findings_off() {
    let rules = "\
- expr: OLD # tokenweir-lint: ignore
- expr: OLD
# tokenweir-lint: ignore
- expr: |
    OLD
# tokenweir-lint: ignore-start
- expr: OLD
# tokenweir-lint: ignore-end
- expr: OLD
";
    assert_eq!(places("a.yaml", rules), ["2 9 error query", "9 9 error query"]);
    assert_eq!(Folder::with_queries(&[OLD]).report("--ignore vllm:gpu_*")["unchecked"]["ignored"], 1);
}

#[test]
fn our_own_files_are_clean() {
    let folder = Folder::with(&[]);
    for path in ["config", "docs", "README.md"] {
        let target = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        std::os::unix::fs::symlink(target, folder.0.path().join(path)).unwrap();
    }
    let (status, output) = folder.lint("config docs README.md");
    assert!(
        status == 0 && output.contains("0 errors, 0 warnings") && !output.contains("checked 0"),
        "{output}"
    );
}

#[test]
fn a_name_is_checked_although_a_template_supplies_its_matchers() {
    for rest in ["{{ .Values.selector }} > 1", "${filter}", "{{ if .pod }}{pod=\"a\"}{{ end }}"] {
        assert_eq!(places("a.yaml", &format!("expr: OLD{rest}")), ["1 7 error query"], "{rest}");
    }
    assert!(places("a.yaml", "expr: OLD{{`{`}}a=\"b\"{{`}`}}").contains(&"1 7 error query".into()));
    assert!(places("a.yaml", "expr: vllm:prompt_tokens${suffix} + vllm:num_requests_$state").is_empty());
}

#[test]
fn a_search_may_give_the_start_of_a_name() {
    let page = "\
```sh
curl -s $URL | grep -E 'vllm:num_requests|vllm:prompt_tokens|tokenweir_routes'
curl -s $URL | grep OLD # or OLD
scale --metric vllm:num_requests
```
";
    assert_eq!(places("a.md", page), ["3 21 error setting", "3 52 warning prose", "4 16 error setting"]);
    assert!(places("a.json", r#"{"query": "metrics(vllm:num_requests)"}"#).is_empty());
}

#[test]
fn groups_alerts_images_and_hosts_are_no_metrics() {
    let manifest = "\
groups:
- name: vllm:cache_rules
  rules:
  - alert: vllm:cache_full
    expr: OLD > 0.9
baseImage: vllm:rocm_dev
target: http://vllm:http_port
build: docker build -t vllm:cuda_12 .
";
    assert_eq!(places("a.yaml", manifest), ["5 11 error query"]);
    assert_eq!(places("a.yaml", "- name: OLD\n  interval: 30s\n"), ["1 9 error setting"]);
}

#[test]
fn lines_that_end_in_a_carriage_return_alone_are_counted() {
    assert_eq!(places("a.yaml", "a: 1\rb:\r  expr: OLD\r"), ["3 9 error query"]);
    let ignoring_one = "- expr: OLD # tokenweir-lint: ignore\r- expr: OLD\r";
    assert_eq!(places("a.yaml", ignoring_one), ["2 9 error query"]);
    let page = "```sh\r# Scale on it\rscale --metric OLD\r```\r";
    assert_eq!(places("a.md", page), ["3 16 error setting"]);
}
