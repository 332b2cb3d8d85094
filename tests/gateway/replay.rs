//! Random seeds, captured content, and `replay`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::commands::check;
use crate::experiments::reload;
use crate::harness::*;
use crate::scripted::{Scripted, answer};

const SEEDED: &str = "[models.mock]\ndefault.seed = 'random'\n";
const CAPTURE: &str = "[audit.content]\n";

fn story(fields: Value) -> Value {
    let mut body = chat(json!({"temperature": 1.5, "max_tokens": 24}));
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// Returns the request's id, once its content is on disk.
fn captured(gateway: &Gateway, reply: &Reply) -> String {
    let id = reply.header("x-tokenweir-id");
    eventually(|| gateway.entries("content").into_iter().find(|line| line["id"] == id));
    gateway.record(reply);
    id.to_owned()
}

fn content_files(gateway: &Gateway) -> Vec<PathBuf> {
    let days = std::fs::read_dir(gateway.process.dir.path().join("content")).unwrap();
    let files = days.flat_map(|day| std::fs::read_dir(day.unwrap().path()).into_iter().flatten());
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn each_request_runs_with_a_fresh_seed_that_its_record_names() {
    for (verb, with_own_seed) in [("default", true), ("force", false)] {
        let mock = Mock::start(&[]);
        let gateway = Gateway::before(&[&mock.url], &SEEDED.replace("default", verb));
        let seed_of = |fields: Value| {
            let reply = gateway.post(CHAT, &story(fields));
            let seed = gateway.record(&reply)["params"]["seed"]["effective"].as_u64().unwrap();
            assert_eq!(mock.log().pop().unwrap()["params"]["seed"], seed);
            assert!(reply.header("x-tokenweir-params").contains(&format!("seed={seed};")));
            seed
        };
        assert_eq!(BTreeSet::from_iter((0..10).map(|_| seed_of(json!({})))).len(), 10);
        assert_eq!(seed_of(json!({"seed": 7})) == 7, with_own_seed);
    }
}

#[test]
fn one_seed_never_makes_two_answers_of_a_request_equal() {
    let mock = Mock::start(&[]);
    let twice = json!({"model": "mock", "prompt": ["Hi", "Hi"]});
    let gateway = Gateway::before(&[&mock.url], SEEDED);
    let record = gateway.record(&gateway.post("/v1/completions", &twice));
    assert_eq!(
        (&record["params"]["seed"]["sent"], &record["warnings"][0]["code"]),
        (&Value::Null, &json!("left_out"))
    );
    reload(&gateway, |text| text.replace("default", "force"));
    assert_eq!(gateway.post("/v1/completions", &twice).json()["error"]["code"], "undeliverable");
}

#[test]
fn only_a_seed_can_be_random_and_two_random_seeds_are_no_experiment() {
    let arms = "[experiments.e]\nunit = ['key']\narms.a.force.seed = 'random'\narms.b.force.seed = 'random'";
    for (config, refusal) in [
        ("[models.m]\nforce.top_k = 'random'", "top_k"),
        ("[models.m]\nforce.seed = 'random'\nclamp.seed = { max = 9 }", "clamp"),
        (&format!("pools.p.backends = ['a:1']\n{arms}"), "alike"),
    ] {
        let (status, said) = check("", config);
        assert!(status == 1 && said.contains(refusal), "{said}");
    }
}

#[test]
fn a_request_replays_with_the_values_that_ran_though_rules_and_defaults_have_changed() {
    let mock = Mock::start(&["--model", "real"]);
    let gateway =
        Gateway::before(&[&mock.url], &format!("{SEEDED}served_as = 'real'\nforce.top_p = 0.99\n{CAPTURE}"));
    let requests = [
        (CHAT, story(json!({"top_p": 0.1}))),
        (CHAT, story(json!({"stream": true, "n": 2}))),
        ("/v1/completions", json!({"model": "mock", "prompt": "Hi", "temperature": 1.5})),
        ("/v1/responses", json!({"model": "mock", "input": "Hi", "max_output_tokens": 24, "stream": true})),
    ];
    let ids = requests.map(|(path, body)| captured(&gateway, &gateway.post(path, &body)));
    reload(&gateway, |text| text.replace("0.99", "0.2"));
    for id in &ids {
        assert_eq!(gateway.run(&format!("replay {id} --config gateway.toml")), (0, format!("{id} same\n")));
    }

    let redeployed = Mock::start(&["--model", "real", "--default", "top_k=2"]);
    let (status, said) = gateway.run(&format!("replay --dir audit --against {}", redeployed.url));
    assert!(status == 0 && said.contains("[4/4]") && said.ends_with("replayed: 4 same\n"), "{said}");
    let retrained = Mock::start(&["--weights", "1"]);
    let flags = format!("--dir audit --against {} --served-as mock", retrained.url);
    let (status, said) = gateway.run(&format!("replay {flags} --surface chat"));
    assert!(status == 1 && said.ends_with("replayed: 2 different\n"), "{said}");
    let said = gateway.run(&format!("replay {} {flags}", ids[0])).1;
    assert!(said.contains("then: ") && said.contains("now : "), "{said}");
}

#[test]
fn a_cut_or_missing_capture_is_refused_and_nothing_is_sent() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{CAPTURE}max_body = '1KiB'"));
    let long = gateway.chat(json!({"messages": [{"role": "user", "content": "word ".repeat(300)}]}));
    let command = format!("replay {} --dir audit", captured(&gateway, &long));
    let (status, said) = gateway.run(&command);
    assert!(status == 2 && said.contains("its capture was cut"), "{said}");
    std::fs::remove_file(&content_files(&gateway)[0]).unwrap();
    let (status, said) = gateway.run(&command);
    assert!(status == 2 && said.contains("has been erased"), "{said}");
    assert_eq!(mock.log().len(), 1);
}

#[test]
fn an_unseeded_request_is_said_to_be_so() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], CAPTURE);
    let id = captured(&gateway, &gateway.post(CHAT, &story(json!({}))));
    let (status, said) = gateway.run(&format!("replay {id} --dir audit"));
    assert!(status == 1 && said.contains("different: it ran without a seed"), "{said}");
}

#[test]
fn capture_is_chosen_by_key_and_by_share_and_a_reload_changes_both() {
    let mock = Mock::start(&[]);
    let keys = "[keys]\na.secrets = ['env:KEY_A']\nb.secrets = ['env:KEY_B']\n";
    let gateway = Gateway::before(&[&mock.url], &format!("{keys}{CAPTURE}keys = ['a']\nshare = 0.25"));
    let ask =
        |key| gateway.send("POST", CHAT, &[("x-api-key", key)], &chat(json!({"user": key})).to_string());
    (0..200).for_each(|_| drop(["secret-a", "secret-b"].map(ask)));
    assert_eq!(reload(&gateway, |text| text.replace("['a']\nshare = 0.25", "['b']")).status, 200);
    ask("secret-a");
    captured(&gateway, &ask("secret-b"));
    let texts =
        Vec::from_iter(content_files(&gateway).iter().map(|path| std::fs::read_to_string(path).unwrap()));
    let of = |key| texts.iter().filter(|text| text.contains(key)).count();
    assert!((20..85).contains(&of("secret-a")) && of("secret-b") == 1, "{}", texts.len());
    assert!(texts.iter().all(|text| !text.contains("cache_salt")));
}

#[test]
fn retain_deletes_old_content_unless_that_has_a_time_of_its_own() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("[audit]\nretain = '1s'\n{CAPTURE}retain = '1d'"));
    captured(&gateway, &gateway.chat(json!({})));
    std::thread::sleep(std::time::Duration::from_millis(1100));
    let gateway = gateway.restarted();
    captured(&gateway, &gateway.chat(json!({})));
    let [older, _] = &BTreeSet::from_iter(content_files(&gateway)).into_iter().collect::<Vec<_>>()[..] else {
        panic!()
    };
    reload(&gateway, |text| text.replace("retain = '1d'", ""));
    let _gateway = gateway.restarted();
    eventually(|| (!older.exists()).then_some(()));
}

#[test]
fn a_keys_prompt_is_replayed_into_a_cache_that_nobody_shares() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("[keys.a]\nsecrets = ['env:KEY_A']\n{CAPTURE}"));
    let body = chat(json!({"cache_salt": "known", "priority": -9})).to_string();
    let id = captured(&gateway, &gateway.send("POST", CHAT, &[("x-api-key", "secret-a")], &body));
    let (bodies, received) = std::sync::mpsc::channel();
    let engine = Scripted::new(move |request, socket| {
        bodies.send(request.body.clone()).unwrap();
        answer(socket, 200, "{}");
    });
    gateway.run(&format!("replay {id} --dir audit --against {}", engine.url));
    let replayed: Value = serde_json::from_slice(&received.try_iter().last().unwrap()).unwrap();
    assert!(
        replayed["cache_salt"].as_str().unwrap().len() > 20 && replayed["priority"].is_null(),
        "{replayed}"
    );
}
