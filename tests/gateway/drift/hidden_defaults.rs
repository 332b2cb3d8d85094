//! The defaults that SGLang shows only in its logprobs.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{OFTEN, Puppet};
use crate::harness::*;

const MEASURED: &str = "measure = true\n";

fn sglang_at(address: &str, defaults: [&str; 2], faults: &[&str]) -> Mock {
    let temperature = format!("temperature={}", defaults[0]);
    let penalty = format!("repetition_penalty={}", defaults[1]);
    let flags = ["--engine", "sglang", "--default", &temperature, "--default", &penalty];
    Mock::at(address, &[&flags, faults].concat())
}

fn sglang(defaults: [&str; 2], faults: &[&str]) -> Mock {
    sglang_at("127.0.0.1:0", defaults, faults)
}

/// Returns the default temperature and repetition penalty of a route, each null if it is not known.
fn known(gateway: &Gateway, path: &str) -> Value {
    let defaults = &gateway.get("/api/state").json()["backends"][0]["defaults"][path];
    json!([defaults["temperature"]["value"], defaults["repetition_penalty"]["value"]])
}

/// Counts the requests with the one control value that nothing else sends.
fn recoveries(engine: &Mock) -> usize {
    let log = std::fs::read_to_string(engine.process.dir.path().join("log.jsonl")).unwrap();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line["params"]["repetition_penalty"] == 1.5).count()
}

#[test]
fn they_reach_records_and_clamps_and_are_asked_for_once_in_each_start() {
    let engine = sglang(["0.6", "1.05"], &[]);
    let rules = "[models.mock]\nclamp = { repetition_penalty = { max = 1.02 } }";
    let gateway = Gateway::before(&[&engine.url], &format!("{OFTEN}{MEASURED}{rules}"));
    eventually(|| (known(&gateway, CHAT) == json!([0.6, 1.05])).then_some(()));
    let params = &gateway.record(&gateway.chat(json!({})))["params"];
    assert_eq!(params["temperature"], json!({"effective": 0.6, "source": "engine", "evidence": "probed"}));
    assert_eq!(engine.log()[0]["params"]["repetition_penalty"], 1.02);

    let asked = recoveries(&engine);
    let file = gateway.process.dir.path().join("gateway.toml");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("100ms", "90ms")).unwrap();
    assert_eq!(send("POST", &format!("{}/api/reload", gateway.admin), &[], "").status, 200);
    assert_eq!((known(&gateway, CHAT), recoveries(&engine)), (json!([0.6, 1.05]), asked));
    assert!(asked > 0);

    let address = engine.url.clone();
    drop(engine);
    let _engine = sglang_at(&address, ["0.9", "1.05"], &[]);
    let finding = eventually(|| gateway.finding("changed_at_restart"));
    assert!(finding["message"].as_str().unwrap().contains("temperature was 0.6 and now runs as 0.9"));
    assert_eq!(gateway.finding("bypass"), None);
}

#[test]
fn a_neutral_default_contradicts_a_declared_one_and_says_nothing_of_responses() {
    let engine = sglang(["1", "1"], &[]);
    let dir = TempDir::new().unwrap();
    let pool = format!("[pools.p]\nbackends = ['{}']\ngeneration_config = 'model.json'\n", engine.url);
    std::fs::write(dir.path().join("gateway.toml"), pool + OFTEN + MEASURED).unwrap();
    std::fs::write(dir.path().join("model.json"), r#"{"temperature": 0.6}"#).unwrap();
    let gateway = Gateway::start(&["--config", "gateway.toml"], dir);
    let finding = eventually(|| gateway.finding("defaults_differ"));
    assert!(finding["message"].as_str().unwrap().contains("temperature 0.6, and the engine runs with 1"));
    assert_eq!(known(&gateway, CHAT), json!([1.0, 1.0]));
    assert_eq!(known(&gateway, "/v1/responses"), json!([null, 1.0]));
}

#[test]
fn an_embedding_model_is_not_asked_to_generate() {
    let backend = Puppet::new("sglang");
    backend.set("/server_info", 200, json!({"version": "1.0.1", "startup_time": 1}));
    backend.set("/model_info", 200, json!({"is_generation": false}));
    let gateway = Gateway::before(&[&backend.url], &format!("{OFTEN}{MEASURED}"));
    backend.show("/ready", 200, "{}");
    assert_eq!(gateway.get("/api/state").json()["backends"][0]["engine"], "sglang@1.0.1");
    assert_eq!(backend.chats.load(Ordering::SeqCst), 0);
}

#[test]
fn a_sampler_that_ignores_a_value_and_a_pool_that_does_not_measure_leave_it_unknown() {
    let faulty = sglang(["0.6", "1.05"], &["--ignore", "temperature"]);
    let gateway = Gateway::before(&[&faulty.url], &format!("{OFTEN}{MEASURED}"));
    eventually(|| (known(&gateway, CHAT) == json!([null, 1.05])).then_some(()));

    let engine = sglang(["0.6", "1.05"], &[]);
    let gateway = Gateway::before(&[&engine.url], "measure = false");
    assert_eq!(gateway.chat(json!({})).status, 200);
    assert_eq!((known(&gateway, CHAT), recoveries(&engine)), (json!([null, null]), 0));
}
