//! `audit statement`, and the rules in the log that it rests on.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::Scripted;

fn config(mock: &Mock, temperature: f64, audit: &str) -> String {
    format!(
        "pools.p.backends = ['{}']\nmodels.mock.clamp.max_tokens.max = 3\n{audit}\n\
         keys.search = {{ secrets = ['env:KEY_A'], force.temperature = {temperature} }}\n\
         keys.other = {{ secrets = ['env:KEY_B'], force.top_p = 0.25 }}\n\
         [experiments.k]\nunit = ['key']\nkeys = ['search']\narms.a.force.top_k = 5\narms.b.force.top_k = 6",
        mock.url
    )
}

fn ask(gateway: &Gateway, secret: &str) -> Value {
    let body = chat(json!({"temperature": 0.9})).to_string();
    let headers = [("authorization", &*format!("Bearer {secret}")), ("content-type", "application/json")];
    gateway.record(&gateway.send("POST", CHAT, &headers, &body))
}

#[test]
fn it_states_one_keys_rules_and_values_across_a_reload_and_a_restart() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, 0.25, ""));
    let first = ask(&gateway, "secret-a");
    ask(&gateway, "secret-b");
    fs::write(gateway.process.dir.path().join("gateway.toml"), config(&mock, 0.5, "")).unwrap();
    gateway.process.signal("HUP");
    eventually(|| gateway.entries("reload").pop());
    let second = ask(&gateway, "secret-a");
    let gateway = gateway.restarted();
    ask(&gateway, "secret-a");

    let stated = gateway.json_of("audit statement --key search --json");
    assert_eq!((&stated["requests"], &stated["chain"]["intact"]), (&json!(3), &json!(true)));
    for (record, temperature, requests) in [(&first, 0.25, 1), (&second, 0.5, 2)] {
        let mut listed = stated["configurations"]["listed"].as_array().unwrap().iter();
        let used = listed.find(|it| it["config"] == record["config"]).unwrap();
        let rules =
            json!({"keys.search.force.temperature": temperature, "models.mock.clamp.max_tokens.max": 3});
        assert_eq!((&used["rules"], &used["requests"]), (&rules, &json!(requests)));
    }
    let (status, text) = gateway.run("audit statement --key search");
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    let ran = mock.log().into_iter().find(|line| line["request_id"] == first["id"]).unwrap();
    for wanted in [
        "Key search: 3 requests",
        "Kinds: chat 3",
        &format!("temperature {} 1 key", ran["params"]["temperature"]),
        "temperature 0.5 2 key",
        &format!("sets {{\"top_k\":{}}}", ran["params"]["top_k"]),
        &format!("{} 3 vllm", mock.url),
        "the chain is intact",
    ] {
        assert!(status == 0 && words.contains(wanted), "{wanted} is not in\n{text}");
    }
    let since = format!("audit statement --key search --json --since {}", second["time"].as_str().unwrap());
    assert_eq!(gateway.json_of(&since)["requests"], 2);
    assert!(!json!(gateway.entries("rules")).to_string().contains("KEY_A"));
}

#[test]
fn it_fails_for_a_key_without_requests_and_for_a_changed_log() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, 0.25, ""));
    ask(&gateway, "secret-a");
    let (status, text) = gateway.run("audit statement --key serach");
    assert!(status == 1 && text.contains("Key serach: the log has no request"), "{text}");

    let copy = tempfile::TempDir::new().unwrap();
    for file in fs::read_dir(gateway.process.dir.path().join("audit")).unwrap().map(Result::unwrap) {
        if let Ok(text) = fs::read_to_string(file.path()) {
            let forged = text.replace(r#""temperature":0.25"#, r#""temperature":0.75"#);
            fs::write(copy.path().join(file.file_name()), forged).unwrap();
        }
    }
    let (status, text) =
        gateway.run(&format!("audit statement --key search --key-dir audit --dir {}", copy.path().display()));
    assert!(
        status == 1 && text.starts_with("NOT EVIDENCE") && text.contains("the chain is broken"),
        "{text}"
    );
}

#[test]
fn a_later_segment_has_the_rules_by_itself() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, 0.25, "audit.rotate_size = '4KiB'"));
    let body = chat(json!({})).to_string();
    let last_segment = eventually(|| {
        gateway.send(
            "POST",
            CHAT,
            &[("authorization", "Bearer secret-a"), ("content-type", "application/json")],
            &body,
        );
        let files = fs::read_dir(gateway.process.dir.path().join("audit")).unwrap().map(Result::unwrap);
        files.map(|file| file.path()).find(|path| path.to_string_lossy().ends_with("03.jsonl.zst"))
    });
    let (_, text) = gateway.run(&format!("audit statement --key search --dir {}", last_segment.display()));
    assert!(text.contains("keys.search.force.temperature = 0.25"), "{text}");
}

#[test]
fn it_names_the_findings_of_the_backends_that_the_key_used() {
    let [used, unused] = [["--model", "mock"], ["--model", "other"]].map(|args| Mock::start(&args));
    let pool = |name, mock: &Mock| {
        format!("pools.{name} = {{ backends = ['{}'], expect.version = '0.1' }}\n", mock.url)
    };
    let gateway = Gateway::with(&(pool("a", &used) + &pool("b", &unused)));
    gateway.record(&gateway.chat(json!({})));
    let (_, text) = gateway.run("audit statement");
    assert!(text.contains(&format!("drift {}, from 20", used.url)) && !text.contains(&unused.url), "{text}");
}

#[test]
fn it_names_prefill_workers_mirrors_and_the_rule_that_refused_a_request() {
    let [prefill, decode] = ["prefill", "decode"].map(|role| Mock::start(&["--role", role]));
    let gateway = Gateway::with(&format!(
        "pools.p.backends = ['{}']\npools.d = {{ backends = ['{}'], prefill = 'p', prefill_min_tokens = 1 }}\n\
         models.mock.pool = 'd'\nmodels.strict = {{ pool = 'd', served_as = 'mock', forbid = ['seed'] }}\n\
         mirrors.m = {{ models = ['strict'], force.top_k = 1 }}",
        prefill.url, decode.url
    ));
    let messages = json!([{"role": "user", "content": "word ".repeat(400)}]);
    assert_eq!(
        gateway.record(&gateway.chat(json!({"messages": messages})))["prefill"]["backend"],
        prefill.url
    );
    assert_eq!(gateway.record(&gateway.chat(json!({"model": "strict", "seed": 1})))["outcome"], "refused");
    let (_, text) = gateway.run("audit statement");
    for wanted in [
        &*format!("{} (prefill)", prefill.url),
        r#"models.strict.forbid = ["seed"]"#,
        "mirrors.m.force.top_k = 1",
    ] {
        assert!(text.contains(wanted), "{wanted} is not in\n{text}");
    }
}

#[test]
fn it_counts_what_the_engine_confirmed_and_contradicted_for_that_key_alone() {
    let mock = Mock::start(&[]);
    let drops_top_p = Scripted::dropping("top_p", &mock);
    let config = config(&mock, 0.25, "pools.p.confirm = 1").replace(&mock.url, &drops_top_p.url);
    let gateway = Gateway::with(&config);
    for (number, secret) in ["secret-a", "secret-a", "secret-b"].into_iter().enumerate() {
        ask(&gateway, secret);
        eventually(|| gateway.entries("confirmation").get(number).cloned());
    }
    for (key, counts) in [("search", "confirmed 2, contradicted 0"), ("other", "confirmed 0, contradicted 1")]
    {
        let (_, text) = gateway.run(&format!("audit statement --key {key}"));
        assert!(text.contains(counts), "{text}");
    }
}
