//! `check` and `explain`.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

/// Runs in a folder that holds `files`.
pub fn run(args: &str, files: &[(&str, &[u8])]) -> (i32, String) {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(dir.path().join(name), bytes).unwrap());
    ran(tokenweir(&args.split(' ').collect::<Vec<_>>()).current_dir(&dir).output().unwrap())
}

pub fn check(flags: &str, config: &str) -> (i32, String) {
    run(format!("check --config a.toml {flags}").trim(), &[("a.toml", config.as_bytes())])
}

#[test]
fn exit_status_tells_fine_from_findings_from_could_not_run() {
    assert_eq!(check("", "[models.a]").0, 0);
    let (status, said) = check("", "\n[pools.a]\nbackend = 'a:1'");
    assert!(
        status == 1 && said.contains("a.toml:3:1") && said.contains("did you mean `backends`?"),
        "{said}"
    );
    let error: Value = serde_json::from_str(&check("--json", "strict = 1").1).unwrap();
    assert_eq!((&error["valid"], &error["error"]["line"]), (&json!(false), &json!(1)));
    assert_eq!(run("check --config absent.toml", &[]).0, 2);
    assert_eq!(run("serve --config a.toml", &[("a.toml", b"strikt = true")]).0, 1);
}

#[test]
fn check_lists_the_routes_that_cannot_deliver_a_force_and_asks_for_a_default() {
    let pool = "[pools.p]\nbackends = ['a:1']\nengine = 'sglang'\n[models.m]\n";
    let (status, said) = check("", &format!("{pool}force = {{ seed = 1 }}"));
    let refused: Vec<_> = said.lines().filter(|line| line.contains("requests are refused")).collect();
    assert!(
        status == 0
            && matches!(refused[..], [a, b] if a.contains("on /v1/messages") && b.contains("on /v1/responses")),
        "{said}"
    );
    let clamp = format!("{pool}clamp = {{ temperature = {{ max = 1 }} }}");
    let (status, said) = check("", &clamp);
    assert!(status == 1 && said.contains("give it a default"), "{said}");
    assert_eq!(check("", &format!("{clamp}\ndefault = {{ temperature = 0.7 }}")).0, 0);
}

#[test]
fn check_live_compares_the_running_backends() {
    let mock = Mock::start(&[]);
    let pool = format!("[pools.p]\nbackends = ['{}']\n", mock.url);
    assert_eq!(check("--live", &format!("{pool}engine = 'vllm@0.35'")).0, 0);
    let config = format!("{pool}engine = 'sglang'\ngeneration_config = 'g.json'");
    let (status, said) =
        run("check --live --config a.toml", &[("a.toml", config.as_bytes()), ("g.json", br#"{"top_k":5}"#)]);
    assert!(
        status == 1
            && said.contains("it runs vllm@0.35.0")
            && said.contains("has top_k 5, and the engine runs with 20"),
        "{said}"
    );
    drop(mock);
    assert_eq!(check("--live", &pool).0, 1);
}

#[test]
fn files_are_read_as_people_save_them() {
    let text = "[models.'org/qwen2.5']\r\nforce = { top_k = 7 }\r\n";
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let saved: [fn(&str) -> Vec<u8>; 2] = [|text| format!("\u{feff}{text}").into_bytes(), utf16];
    for save in saved {
        let files =
            [("a.toml", save(text)), ("g.json", save(r#"{"temperature": 0.3}"#)), ("b.json", save("{}"))];
        let (_, said) = run(
            "explain --json --config a.toml --generation-config g.json b.json",
            &files.each_ref().map(|(name, bytes)| (*name, &bytes[..])),
        );
        let params = &serde_json::from_str::<Value>(&said).unwrap()["params"];
        assert_eq!([&params["top_k"]["effective"], &params["temperature"]["effective"]], [7.0, 0.3]);
    }
}

#[test]
fn explain_gives_the_record_and_the_body_that_the_gateway_would() {
    let rules = "[models.mock]\npreset = 'qwen3'\nforce = { top_k = 0 }\n[keys.a]\nsecrets = ['env:KEY_A']\ndefault = { seed = 1 }";
    let body = chat(json!({"temperature": "0.3", "topP": 1, "stream": true, "max_tokens": 9})).to_string();
    let files = [("a.toml", rules.as_bytes()), ("b.json", body.as_bytes())];
    let explain =
        |more: &str| run(&format!("explain --config a.toml --engine sglang@1.0.1 {more}b.json"), &files);
    let explained: Value = serde_json::from_str(&explain("--json -H x-api-key:secret-a ").1).unwrap();
    let mock = Mock::start(&["--engine", "sglang"]);
    let gateway = Gateway::before(&[&mock.url], rules);
    let record = gateway.record(&gateway.send("POST", CHAT, &[("x-api-key", "secret-a")], &body));
    for key in ["type", "params", "warnings", "edits", "mode", "sampling", "key", "engine"] {
        assert_eq!(explained[key], record[key], "{key}");
    }
    assert_eq!(explained["body"], mock.log()[0]["body"]);
    let (status, table) = explain("-H x-api-key:secret-a ");
    assert!(
        status == 0
            && table
                .lines()
                .any(|row| row.split_whitespace().eq("top_k - -1 0 forced by the model".split(' '))),
        "{table}"
    );
    assert_eq!(explain("").0, 1);
}

#[test]
fn explain_refuses_a_body_that_the_gateway_would_not_read() {
    let body = chat(json!({"user": "u".repeat(2000)})).to_string();
    let files = [("a.toml", &b"limits.body = '1 KiB'"[..]), ("b.json", body.as_bytes())];
    let (status, said) = run("explain --config a.toml b.json", &files);
    assert!(status == 1 && said.contains("refused with 413"), "{said}");
}
