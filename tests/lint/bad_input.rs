//! Files in other encodings, files that are cut off, and files that are not text.

use serde_json::json;

use super::folder::*;

type Save = fn(&str) -> Vec<u8>;

#[test]
fn every_way_to_save_a_dashboard_gives_the_same_findings_and_fixes() {
    let ways: [(&str, Save); 10] = [
        ("a.json", |text| format!("\u{feff}{text}").into()),
        ("a.JSON", |text| text.replace('\n', "\r\n").into()),
        ("a.json", |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.json", |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("a.json", |text| text.chars().map(|c| c as u8).collect()),
        ("a.json", |text| format!("{{\"meta\":{{}},\"dashboard\":{}}}", text.replace('\n', "")).into()),
        ("a.json", |text| json!({"data": {"a.json": text}}).to_string().into()),
        ("a.yaml", |text| format!("data:\r\n  a.json: |-\r\n    {}", text.replace('\n', "\r\n    ")).into()),
        ("a.yaml", |text| format!("data:\n  a.json: '{}'", text.replace('\'', "''")).into()),
        ("a.md", |text| {
            format!("1. Import:\n\n   ```json\n   {}\n   ```", text.replace('\n', "\n   ")).into()
        }),
    ];
    let before = dashboard(&[&format!("1 -\n{OLD}"), r#"vllm:gpu_prefix_cache_hit_rate{a="b",c='d'}"#]);
    let ratio = r#"(rate(vllm:prefix_cache_hits_total{a="b",c='d'}[5m]) / rate(vllm:prefix_cache_queries_total{a="b",c='d'}[5m]))"#;
    let after = dashboard(&[&format!("1 -\n{NEW}"), ratio]);
    for (way, (name, save)) in ways.into_iter().enumerate() {
        let folder = Folder::with(&[]);
        folder.write(name, &save(&before));
        assert_eq!(folder.verdicts(""), "error removed, error removed", "{way}");
        assert_eq!(folder.verdicts("--fix"), "", "{way}");
        assert_eq!(folder.read(name), save(&after), "{way}");
    }
}

#[test]
fn a_file_that_cannot_be_fixed_safely_is_refused_with_the_cause_and_left_alone() {
    let text = dashboard(&[r#"vllm:gpu_prefix_cache_hit_rate{team="café"}"#]);
    let unmarked: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cut_off = [b"\xFF\xFE", &unmarked[..unmarked.len() - 1]].concat();
    let latin1 = text.chars().map(|c| c as u8).collect();
    for (bytes, cause) in [
        (unmarked, "UTF-16 without a byte-order mark"),
        (cut_off, "not valid UTF-16"),
        (latin1, "text that is not UTF-8"),
    ] {
        let folder = Folder::with(&[]);
        folder.write("a.json", &bytes);
        let (status, output) = folder.lint("a.json --fix");
        assert!(status == 2 && output.contains(cause), "{output}");
        assert_eq!(folder.read("a.json"), bytes);
    }
}

#[test]
fn a_file_cut_off_anywhere_is_still_read() {
    let yaml = format!(
        "é:\n- expr: \"{OLD}{{a=\\\"\\u00e9\\\"}}[$é]\"\n  b: [{{query: '{OLD} é'}}, |é]\n  c: |\n    {{{{ é }}}}\n"
    );
    let page = format!("é `a({OLD})`\n> ```yaml\n> {yaml}```\n~~~promql\né({OLD}\n~~~");
    let folder = Folder::with(&[]);
    for (extension, text) in [("yaml", &yaml), ("md", &page), ("json", &dashboard(&[OLD]))] {
        for end in 0..=text.len() {
            folder.write(&format!("{end}.{extension}"), &text.as_bytes()[..end]);
        }
    }
    let report = folder.report("");
    assert_eq!(report["checked"]["files"], yaml.len() + page.len() + dashboard(&[OLD]).len() + 3);
    let flaws = report["unchecked"]["files"].to_string();
    assert!(flaws.contains("not valid JSON") && flaws.contains("it is empty"));
}

#[test]
fn a_query_too_deep_or_too_long_is_still_scanned() {
    let nested = |depth| format!("{}{OLD}{}", "(".repeat(depth), ")".repeat(depth));
    assert_eq!(Folder::with_queries(&[&nested(1000)]).verdicts(""), "error removed");
    assert_eq!(Folder::with_queries(&[&nested(10_000)]).verdicts(""), "warning unparsed, error removed");
}

#[test]
fn nothing_to_read_is_no_pass() {
    let folder = Folder::with(&[("a.json", "\0\0\0")]);
    for args in [".", "a.json", "absent"] {
        assert_eq!(folder.lint(args).0, 2, "{args}");
    }
    folder.write("b.yml", b"a: b");
    for source in ["vlm@0.35.0", "vllm@new", "vllm@0.1", "b.yml"] {
        assert_eq!(folder.lint(&format!("b.yml --against {source}")).0, 2, "{source}");
    }
    assert_eq!(folder.report("")["unchecked"]["files"][0]["file"], "a.json");
}
