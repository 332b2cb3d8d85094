//! `init`, and `check --live` on what it wrote.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::scripted::{Scripted, answer, look_like_vllm};

const QWEN: &str = "Qwen/Qwen3-32B";

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn run(&self, args: &[&str]) -> (i32, String) {
        ran(tokenweir(args).current_dir(&self.0).output().unwrap())
    }

    fn init(&self, backends: &[&str], flags: &[&str]) -> (i32, String) {
        self.run(&[&["init"], flags, &["--backend"], backends].concat())
    }

    fn check(&self) -> (i32, String) {
        self.run(&["check", "--config", "gateway.toml", "--live"])
    }

    fn text(&self) -> Option<String> {
        fs::read_to_string(self.0.path().join("gateway.toml")).ok()
    }

    /// What was written, which must pass.
    fn checked(&self) -> Value {
        let ((status, said), text) = (self.check(), self.text().unwrap());
        assert_eq!(status, 0, "{said}\n{text}");
        toml::from_str(&text).unwrap()
    }
}

/// vLLM with these models, and `metrics`.
fn listing(models: Value, metrics: &'static str) -> Scripted {
    Scripted::new(move |request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, &json!({"data": models}).to_string()),
        "/metrics" => answer(socket, 200, metrics),
        _ => look_like_vllm(request, socket),
    })
}

fn names(table: &Value) -> Vec<&str> {
    table.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn what_vllm_reports_is_expected_and_a_later_change_is_found() {
    let (folder, [a, b]) = (Folder::new(), [(); 2].map(|()| Mock::start(&["--model", QWEN])));
    let (status, said) = folder.init(&[&a.url, &b.url, &format!("{}/v1", a.url)], &[]);
    assert!(status == 0 && said.contains("could not learn scheduling_policy"), "{said}");
    let config = folder.checked();
    let pool = &config["pools"]["qwen3-32b"];
    assert_eq!((&pool["backends"], &pool["engine"]), (&json!([a.url, b.url]), &json!("vllm@0.35.0")));
    let expect = json!({
        "engine": "vllm", "version": "0.35", "model": QWEN, "context_length": 32768, "prefix_caching": true,
        "block_size": 16,
        "defaults": {
            "temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.0, "presence_penalty": 0.0,
            "frequency_penalty": 0.0, "repetition_penalty": 1.0,
        },
    });
    assert_eq!(pool["expect"], expect);
    assert_eq!(config["models"], json!({QWEN: {"pool": ["qwen3-32b"], "preset": "qwen3"}}));
    let url = b.url.clone();
    drop(b);
    let _changed = Mock::at(&url, &["--model", QWEN, "--default", "temperature=0.9"]);
    let (status, said) = folder.check();
    assert!(status == 1 && said.contains("temperature is meant to be 0.6 and runs as 0.9"), "{said}");
}

#[test]
fn the_lines_that_it_offers_in_comments_are_valid() {
    let (folder, mock) = (Folder::new(), Mock::start(&["--engine", "sglang"]));
    assert_eq!(folder.init(&[&mock.url], &[]).0, 0);
    let is_setting = |line: &&str| line.starts_with("[models") || line.split(' ').nth(1) == Some("=");
    let text = folder.text().unwrap();
    let lines = text.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    fs::write(folder.0.path().join("gateway.toml"), Vec::from_iter(lines).join("\n")).unwrap();
    fs::write(folder.0.path().join("generation_config.json"), "{}").unwrap();
    let config = folder.checked();
    assert_eq!(names(&config["models"]), ["*", "mock"]);
    assert_eq!(config["models"]["mock"]["force"]["top_k"], 20);
    assert_eq!(config["pools"]["mock"]["exclude_drifted"], true);
}

#[test]
fn defaults_that_an_engine_hides_are_named_and_never_guessed() {
    for (flags, hidden) in [
        (&["--engine", "sglang"][..], "could not learn defaults.temperature, defaults.top_p"),
        (
            &["--no-render"],
            "defaults.top_k, defaults.min_p, defaults.repetition_penalty (vLLM shows more with --enable-scale-out)",
        ),
    ] {
        let (folder, mock) = (Folder::new(), Mock::start(flags));
        let (status, said) = folder.init(&[&mock.url], &[]);
        assert!(status == 0 && said.contains(hidden), "{said}");
        let config = folder.checked();
        assert_eq!(config["pools"]["mock"]["expect"]["defaults"]["top_k"], Value::Null);
        assert_eq!(config["models"], json!({"mock": {"pool": ["mock"]}}));
    }
}

#[test]
fn backends_that_differ_get_pools_of_their_own_and_the_difference_is_told() {
    let flags: [&[&str]; 4] = [&[], &["--engine", "sglang"], &["--block-size", "64"], &["--model", "other"]];
    let (folder, mocks) = (Folder::new(), flags.map(Mock::start));
    let (status, said) = folder.init(&mocks.each_ref().map(|mock| mock.url.as_str()), &[]);
    assert!(
        status == 0 && said.contains("it runs SGLang") && said.contains("block_size is 64, not 16"),
        "{said}"
    );
    let models = json!({"mock": {"pool": ["mock", "mock-2", "mock-3"]}, "other": {"pool": ["other"]}});
    assert_eq!(folder.checked()["models"], models);
}

#[test]
fn a_finding_that_no_configuration_can_mend_is_told_at_once() {
    let (folder, mock) = (Folder::new(), Mock::start(&["--engine", "sglang", "--no-cache-report"]));
    for (status, said) in [folder.init(&[&mock.url], &[]), folder.check()] {
        assert!(status == 1 && said.contains("--enable-cache-report"), "{said}");
    }
}

#[test]
fn a_backend_that_cannot_be_read_is_left_out_and_with_none_nothing_is_written() {
    // Bound and not listening, so that connections are refused and nobody else gets the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (folder, down) = (Folder::new(), socket.local_addr().unwrap().to_string());
    let (status, said) = folder.init(&[&down], &[]);
    assert!(status == 2 && said.contains("cannot connect") && folder.text().is_none(), "{said}");
    let (mock, empty) = (Mock::start(&[]), listing(json!([]), ""));
    let website = Scripted::new(|_, socket| answer(socket, 404, "<html>"));
    let (status, said) = folder.init(&[&down, &mock.url, &empty.url, &website.url], &[]);
    assert!(status == 1 && said.contains("lists no model") && said.contains("answers 404"), "{said}");
    assert_eq!(folder.checked()["pools"]["mock"]["backends"], json!([mock.url]));
    assert!(folder.text().unwrap().contains(&format!("# http://{down} is left out")));
}

#[test]
fn a_key_is_asked_for_and_used_and_never_written() {
    let engine = Scripted::new(|request, socket| match request.head.contains("Bearer secret-a") {
        true => look_like_vllm(request, socket),
        false => answer(socket, 401, r#"{"error":"Unauthorized"}"#),
    });
    let folder = Folder::new();
    for (flags, why) in [
        (&[][..], "give --api-key-env NAME"),
        (&["--api-key-env", "KEY_B"], "does not take the key"),
        (&["--api-key-env", "KEY_C"], "KEY_C is not set"),
        (&["--api-key-env", "sk-secret-a1b2c3d4e5f6"], "not its value"),
        (&["--backend", "http://user:secret-a@127.0.0.1"], "a password"),
    ] {
        let (status, said) = folder.init(&[&engine.url], flags);
        assert!(status == 2 && said.contains(why) && !said.contains("secret-"), "{said}");
    }
    assert_eq!(folder.init(&[&engine.url], &["--api-key-env", "KEY_A"]).0, 0);
    assert_eq!(folder.checked()["pools"]["mock"]["api_key"], "env:KEY_A");
    assert!(!folder.text().unwrap().contains("secret-a"));
}

#[test]
fn a_file_is_replaced_only_when_asked() {
    let (folder, mock) = (Folder::new(), Mock::start(&[]));
    fs::write(folder.0.path().join("gateway.toml"), "# mine").unwrap();
    let (status, said) = folder.init(&[&mock.url], &[]);
    assert!(status == 2 && said.contains("--force"), "{said}");
    let (status, said) = folder.init(&[&mock.url], &["--output", "absent/gateway.toml"]);
    assert!(status == 2 && said.contains("cannot write absent/gateway.toml"), "{said}");
    let printed =
        tokenweir(&["init", "--output", "-", "--backend", &mock.url]).current_dir(&folder.0).output();
    assert_eq!(folder.text().unwrap(), "# mine");
    assert_eq!(folder.init(&[&mock.url], &["--force"]).0, 0);
    assert_eq!(folder.text().unwrap().as_bytes(), printed.unwrap().stdout);
}

#[test]
fn a_preset_goes_by_the_checkpoint_and_not_by_its_served_name() {
    for (served, root, preset) in
        [("chat", QWEN, json!("qwen3")), (QWEN, "/models/our-fine-tune", Value::Null)]
    {
        let base = json!({"id": served, "root": root, "owned_by": "vllm"});
        let adapter = json!({"id": "sql", "root": "/adapters/sql", "parent": served});
        let (folder, engine) = (Folder::new(), listing(json!([base, adapter]), ""));
        assert_eq!(folder.init(&[&engine.url], &[]).0, 0);
        let config = folder.checked();
        assert_eq!(
            [&config["models"][served]["preset"], &config["models"]["sql"]["preset"]],
            [&preset, &Value::Null]
        );
        assert_eq!(config["pools"][names(&config["pools"])[0]]["expect"]["model"], root);
    }
}

#[test]
fn an_engines_text_stays_text() {
    let mut hostile = [
        "a\"]\n[keys.evil]\nsecrets = [\"env:KEY_A\"]\n#",
        "\u{1b}[2J\u{202e}\u{7f}\r\0",
        "'''\\\"\"\" # \\u0041",
        "one, two",
        "",
        "模型 🙂",
    ];
    let cards =
        |names: &[&str]| Value::from_iter(names.iter().map(|id| json!({"id": id, "owned_by": "vllm"})));
    let metrics = "vllm:cache_config_info{block_size=\"1 # x\",enable_prefix_caching=\"\u{1b}[31m\"} 1\n";
    // Two that share a model and differ, so that their names get into a comment too.
    let engines =
        [listing(cards(&[&hostile[..], &["*"]].concat()), metrics), listing(cards(&hostile[..2]), "")];
    let folder = Folder::new();
    let (status, said) = folder.init(&[&engines[0].url, &engines[1].url], &[]);
    assert!(status == 0 && said.contains("keys.evil") && said.contains("block_size"), "{said}");
    for text in [said, folder.text().unwrap()] {
        assert!(!text.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'), "{text:?}");
    }
    let config = folder.checked();
    assert_eq!(names(&config), ["models", "pools"]);
    hostile.sort_unstable();
    assert_eq!(Vec::from_iter(names(&config["models"]).into_iter().filter(|name| *name != "*")), hostile);
}

#[test]
fn a_long_list_of_models_ends_in_the_entry_for_any_other() {
    let cards = (0..500).map(|number| json!({"id": format!("m{number}"), "owned_by": "vllm"}));
    let (folder, engine) = (Folder::new(), listing(cards.collect(), ""));
    let (status, said) = folder.init(&[&engine.url], &[]);
    assert!(status == 0 && said.contains("fall under \"*\""), "{said}");
    let config = folder.checked();
    assert_eq!((names(&config["models"]).len(), &config["models"]["*"]), (65, &json!({})));
}

#[test]
fn of_an_unknown_engine_only_the_model_is_expected() {
    let engine = Scripted::new(|request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, r#"{"data":[{"id":"m","owned_by":"someone"}]}"#),
        _ => answer(socket, 404, "{}"),
    });
    let folder = Folder::new();
    let (status, said) = folder.init(&[&engine.url], &[]);
    assert!(status == 0 && said.contains("its engine was not recognised"), "{said}");
    assert_eq!(folder.checked()["pools"]["m"], json!({"backends": [engine.url], "expect": {"model": "m"}}));
}

#[test]
fn an_adapter_is_left_under_the_rules_of_its_base_and_a_checkpoint_is_not() {
    let cards = json!([{"id": "q", "owned_by": "vllm"}, {"id": "q:lora", "parent": "q"}, {"id": "q:8b"}]);
    let (folder, engine) = (Folder::new(), listing(cards, ""));
    assert_eq!(folder.init(&[&engine.url], &[]).0, 0);
    assert_eq!(names(&folder.checked()["models"]), ["q", "q:8b"]);
}
