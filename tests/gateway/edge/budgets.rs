//! A key's budget of tokens, and its sequences under `concurrency`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::usage::BackgroundEngine;

/// No test runs into the end of this window.
const BUDGET: &str = "tokens = '1000/366d'";
const KEY_LINE: &str = "x-api-key: secret-a\r\n";

fn whole_with_usage(prompt: u64, output: u64) -> String {
    let choice = json!({"message": {"content": "a"}, "finish_reason": "stop"});
    json!({"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": output}}).to_string()
}

fn config(limits: &str, backend: &str) -> String {
    pooled(
        &format!("[keys.a]\nsecrets = ['env:KEY_A']\n{limits}\n[keys.b]\nsecrets = ['env:KEY_B']"),
        backend,
    )
}

fn ask_for(gateway: &Gateway, fields: Value) -> Reply {
    gateway.send("POST", CHAT, &[KEY_A], &chat(fields).to_string())
}

fn billed(gateway: &Gateway, reply: &Reply) -> u64 {
    let usage = &gateway.record(reply)["usage"];
    usage["prompt_tokens"].as_u64().unwrap() + usage["completion_tokens"].as_u64().unwrap()
}

fn budget(gateway: &Gateway) -> Value {
    gateway.get("/api/state").json()["keys"][0]["tokens"][0].take()
}

/// Starts another gateway on the audit folder of `other`.
fn beside(other: &Gateway) -> Gateway {
    let path = |name| other.process.dir.path().join(name).display().to_string();
    Gateway::start(
        &["--config", &path("gateway.toml"), "--audit-dir", &path("audit")],
        TempDir::new().unwrap(),
    )
}

fn saved_files(gateway: &Gateway) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(gateway.process.dir.path().join("audit/budgets")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() != "part").collect()
}

fn stop(gateway: &mut Gateway, signal: &str) {
    gateway.process.signal(signal);
    gateway.process.child.wait().unwrap();
}

#[test]
fn a_budget_is_charged_what_the_records_bill_until_it_refuses() {
    let mock = Mock::start(&[]);
    let gateway = start(&config(&format!("{BUDGET}\nrate = '500/366d'"), &mock.url), &[]);
    let (mut used, mut served) = (0, 0);
    let refused = loop {
        let reply = ask_for(
            &gateway,
            json!({"max_tokens": 50, "ignore_eos": true, "n": 2, "stream": served % 2 == 1}),
        );
        if reply.status != 200 {
            break reply;
        }
        (used, served) = (used + billed(&gateway, &reply), served + 1);
        assert_eq!(reply.header("x-ratelimit-limit-tokens"), "1000");
        assert_eq!(reply.header("x-ratelimit-remaining-requests"), (500 - served).to_string());
        assert_eq!(reload(&gateway).status, 200);
    };
    assert!((880..=1020).contains(&used), "{used}");
    assert_eq!([&budget(&gateway)["used"], &budget(&gateway)["reserved"]], [used, 0]);
    assert_eq!(refused.header("x-ratelimit-remaining-tokens"), 1000_u64.saturating_sub(used).to_string());
    assert_eq!(refused.header("x-ratelimit-remaining-requests"), (500 - served).to_string());
    assert!(refused.header("retry-after").parse::<u32>().unwrap() > 1);
    assert!(refusal((refused.status, refused.text)).starts_with("429 key_tokens: this request needs about"));

    let other = ask(&gateway, &[("x-api-key", "secret-b")]);
    assert_eq!((other.status, other.header("x-ratelimit-limit-tokens")), (200, ""));
    let unlimited = json!({
        "name": "b", "priority": 0, "weight": 1.0, "open": null, "waiting": 0, "concurrency": null, "rate": null, "tokens": [],
    });
    assert_eq!(gateway.get("/api/state").json()["keys"][1], unlimited);
}

#[test]
fn a_stream_that_outgrows_the_budget_is_not_cut() {
    let mock = Mock::start(&["--default", "max_new_tokens=1500"]);
    let gateway = start(&config(BUDGET, &mock.url), &[]);
    let reply = ask_for(&gateway, json!({"max_tokens": null, "ignore_eos": true, "stream": true}));
    assert!(!reply.cut && reply.text.ends_with("[DONE]\n\n") && billed(&gateway, &reply) > 1500);
    assert_eq!(ask(&gateway, &[KEY_A]).status, 429);
    let count = gateway.send("POST", "/tokenize", &[KEY_A], r#"{"model":"mock","prompt":"Hi"}"#);
    assert_eq!(count.status, 200, "what runs no model needs no tokens");
}

#[test]
fn a_huge_max_tokens_reserves_an_allowance_which_grows_with_the_keys_answers() {
    let (held, release) = mpsc::channel::<()>();
    let release = Mutex::new(release);
    let engine = Scripted::vllm(move |request, socket| {
        if request.json()["stream"] == true {
            begin_stream(socket);
            chunk(socket, TOKEN);
            release.lock().unwrap().recv().ok();
        } else {
            answer(socket, 200, &whole_with_usage(10, 24_000));
        }
    });
    let gateway = start(&config("tokens = '30k/366d'", &engine.url), &[]);
    assert_eq!(ask_for(&gateway, json!({"max_tokens": 32_000})).status, 200);
    let mut socket = connect(&gateway.url);
    post(&mut socket, KEY_LINE, chat(json!({"max_tokens": 32_000, "stream": true})).to_string());
    read_until(&mut socket, TOKEN);
    let reserved = budget(&gateway)["reserved"].as_u64().unwrap();
    assert!((6000..6100).contains(&reserved), "{reserved}");
    drop(held);
}

#[test]
fn a_request_that_reaches_no_engine_costs_nothing() {
    let mock = Mock::start(&[]);
    let gateway = start(&config(&format!("{BUDGET}\nconcurrency = 4"), &mock.url), &[]);
    let batch = json!({"model": "mock", "prompt": vec!["Hi"; 48], "max_tokens": 30}).to_string();
    for (reply, says) in [
        (ask_for(&gateway, json!({"max_tokens": 1000})), "whole budget of 1000/366 days"),
        (ask_for(&gateway, json!({"max_tokens": 4000, "n": 128})), "lower max_tokens or n"),
        (gateway.send("POST", "/v1/completions", &[KEY_A], &batch), "whole budget"),
    ] {
        let refusal = refusal((reply.status, reply.text));
        assert!(refusal.starts_with("400 over_key_limit") && refusal.contains(says), "{refusal}");
    }
    drop(mock);
    assert!(ask(&gateway, &[KEY_A]).status >= 500);
    assert_eq!([&budget(&gateway)["used"], &budget(&gateway)["reserved"]], [0, 0]);
}

#[test]
fn a_closed_stream_is_charged_its_estimate() {
    let (engine, _more) = engine();
    let gateway = start(&config(BUDGET, &engine.url), &[]);
    drop(streaming(&gateway, KEY_LINE));
    let record = gateway.records(1).remove(0);
    let usage = &record["usage"];
    assert_eq!((&record["outcome"], &usage["completion_tokens"]), (&json!("client_closed"), &json!(1)));
    let prompt = usage["prompt_tokens"].as_u64().unwrap();
    assert!(prompt > 0 && usage["estimated"].is_array(), "{usage}");
    assert_eq!([&budget(&gateway)["used"], &budget(&gateway)["reserved"]], [prompt + 1, 0]);
}

#[test]
fn a_background_response_holds_its_reservation_and_is_charged_once() {
    let usage = json!({"input_tokens": 30, "output_tokens": 7});
    let ended = json!({"object": "response", "id": "resp_1", "status": "completed", "usage": usage});
    let engine = BackgroundEngine::start(200, ended);
    let gateway = start(&config(BUDGET, &engine.backend.url), &[]);
    let path = format!("/v1/responses/{}", engine.begin(&gateway).json()["id"].as_str().unwrap());
    let running = budget(&gateway);
    assert!(running["used"] == 0 && running["reserved"].as_u64().unwrap() > 50, "{running}");
    engine.end(&gateway);
    let reading = gateway.send("GET", &path, &[KEY_A], "");
    assert_eq!(reading.json()["usage"]["output_tokens"], 7);
    gateway.record(&reading);
    assert_eq!([&budget(&gateway)["used"], &budget(&gateway)["reserved"]], [37, 0]);
}

#[test]
fn a_stop_charges_a_background_response_its_estimate_and_the_next_start_knows() {
    let engine = BackgroundEngine::start(200, json!({}));
    let mut first = start(&config(BUDGET, &engine.backend.url), &[]);
    engine.begin(&first);
    stop(&mut first, "TERM");
    let usage = first.entries("usage").remove(0)["usage"].take();
    let billed = usage["prompt_tokens"].as_u64().unwrap() + usage["completion_tokens"].as_u64().unwrap();
    let after = budget(&beside(&first));
    assert!(billed > 0 && after["used"] == billed && after["reserved"] == 0, "{usage} {after}");
}

#[test]
fn a_retried_request_is_charged_its_last_attempt_alone() {
    let has_failed = Arc::<AtomicBool>::default();
    let engines = [has_failed.clone(), has_failed].map(|has_failed| {
        Scripted::vllm(move |_, socket| {
            if has_failed.swap(true, Ordering::SeqCst) {
                answer(socket, 200, &whole_with_usage(30, 7));
            } else {
                answer(socket, 502, "<html>");
            }
        })
    });
    // The budget has no room for a second reservation.
    let key = format!("[keys.a]\nsecrets = ['env:KEY_A']\n{BUDGET}");
    let gateway = Gateway::before(&[&engines[0].url, &engines[1].url], &key);
    let reply = ask_for(&gateway, json!({"max_tokens": 900}));
    assert_eq!((reply.status, &gateway.record(&reply)["route"]["attempts"]), (200, &json!(2)));
    assert_eq!([&budget(&gateway)["used"], &budget(&gateway)["reserved"]], [37, 0]);
}

#[test]
fn a_folder_that_cannot_be_written_is_a_finding_and_loses_nothing_once_it_can() {
    let (mock, dir) = (Mock::start(&[]), TempDir::new().unwrap());
    // Unlike a folder's permissions, a file in its place stops root too.
    let obstacle = dir.path().join("audit/budgets");
    std::fs::create_dir(dir.path().join("audit")).unwrap();
    std::fs::write(&obstacle, "").unwrap();
    std::fs::write(dir.path().join("gateway.toml"), config(BUDGET, &mock.url)).unwrap();
    let mut first = Gateway::start(&["--config", "gateway.toml"], dir);
    let long = || ask_for(&first, json!({"max_tokens": 600, "ignore_eos": true}));
    let used = billed(&first, &long());
    assert_eq!(long().status, 429);
    let message = || first.finding("budget_state_failing").map(|finding| finding["message"].to_string());
    eventually(|| message().filter(|message| message.contains("cannot write")));

    std::fs::remove_file(obstacle).unwrap();
    eventually(|| message().is_none().then_some(()));
    stop(&mut first, "TERM");
    for command in [&["audit", "verify"][..], &["usage"]] {
        let (status, output) = ran(tokenweir(command).current_dir(&first.process.dir).output().unwrap());
        assert!(status == 0 && !output.contains("budgets"), "{output}");
    }
    assert_eq!(budget(&beside(&first))["used"], used);
}

#[test]
fn use_survives_a_crash_and_a_restart_that_overlaps_its_predecessor() {
    let mock = Mock::start(&[]);
    let mut first = start(&config(BUDGET, &mock.url), &[]);
    let each = billed(&first, &ask_for(&first, json!({"max_tokens": 9, "ignore_eos": true})));
    eventually(|| saved_files(&first).pop());
    stop(&mut first, "KILL");

    let mut second = beside(&first);
    assert_eq!(budget(&second)["used"], each);
    let third = beside(&first);
    assert_eq!(ask_for(&second, json!({"max_tokens": 9, "ignore_eos": true})).status, 200);
    stop(&mut second, "TERM");
    eventually(|| (budget(&third)["used"] == 2 * each && saved_files(&first).len() == 1).then_some(()));
}

#[test]
fn a_deleted_file_is_written_again_and_a_damaged_one_is_named_until_it_is_deleted() {
    let mock = Mock::start(&[]);
    let mut first = start(&config(BUDGET, &mock.url), &[]);
    assert_eq!(ask(&first, &[KEY_A]).status, 200);
    std::fs::remove_file(eventually(|| saved_files(&first).pop())).unwrap();
    let file = eventually(|| saved_files(&first).pop());
    stop(&mut first, "TERM");
    std::fs::write(&file, "{\"replicas\":0,\"ke").unwrap();

    let second = beside(&first);
    let damaged = format!("{}.damaged", file.display());
    assert!(second.finding("budget_state_failing").unwrap()["message"].as_str().unwrap().contains(&damaged));
    assert_eq!(ask(&second, &[KEY_A]).status, 200);
    std::fs::remove_file(damaged).unwrap();
    eventually(|| second.finding("budget_state_failing").is_none().then_some(()));
}

#[test]
fn a_valkey_that_never_answers_is_a_finding_and_the_budget_still_holds() {
    let (mock, silent) = (Mock::start(&[]), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let share = format!("share.url = '{}'\n", silent.local_addr().unwrap());
    let gateway = start(&(share + &config(BUDGET, &mock.url)), &[]);
    assert!(
        gateway.finding("limits_unshared").unwrap()["message"].as_str().unwrap().contains("1/1 of each rate")
    );
    let statuses = [(); 2].map(|()| ask_for(&gateway, json!({"max_tokens": 600, "ignore_eos": true})).status);
    assert_eq!(statuses, [200, 429]);
}

#[test]
fn requests_that_wait_do_not_run_once_a_reload_has_removed_their_key() {
    let mock = Mock::start(&["--token-ms", "1000"]);
    let gateway = Gateway::with(&config("concurrency = 1\nmax_wait = '60s'", &mock.url));
    let state = |name: &str| gateway.get("/api/state").json()["keys"][0][name].take();
    let url = format!("{}{CHAT}", gateway.url);
    let ask = |tokens| {
        send("POST", &url, &[KEY_A], &chat(json!({"max_tokens": tokens, "ignore_eos": true})).to_string())
            .status
    };
    std::thread::scope(|scope| {
        scope.spawn(|| ask(6));
        eventually(|| (state("open") == 1).then_some(()));
        let waiters = [1; 16].map(|tokens| scope.spawn(move || ask(tokens)));
        eventually(|| (state("waiting") == 16).then_some(()));
        let without_a = pooled("[keys.b]\nsecrets = ['env:KEY_B']", &mock.url);
        std::fs::write(gateway.process.dir.path().join("gateway.toml"), without_a).unwrap();
        gateway.process.signal("HUP");
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [401; 16]);
    });
}

#[test]
fn explain_refuses_what_is_larger_than_a_whole_limit() {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("c.toml"), config("concurrency = 2\ntokens = '100/min'", "a:1")).unwrap();
    for (n, max_tokens, status) in [(2, 5, 0), (30, 5, 1), (1, 500, 1)] {
        std::fs::write(dir.path().join("body"), chat(json!({"n": n, "max_tokens": max_tokens})).to_string())
            .unwrap();
        let mut explain = tokenweir(&["explain", "--config", "c.toml", "--key", "a", "--json", "body"]);
        let (code, text) = ran(explain.current_dir(dir.path()).output().unwrap());
        assert_eq!((code, text.contains("over_key_limit")), (status, status == 1), "{text}");
    }
}

#[test]
fn a_request_counts_once_against_concurrency_whatever_its_n() {
    let mock = Mock::start(&[]);
    let gateway = start(&config("concurrency = 1", &mock.url), &[]);
    assert_eq!(ask_for(&gateway, json!({"n": 8})).status, 200);
}
