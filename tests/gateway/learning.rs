//! What the gateway finds out about its backends, and how it checks itself against them.

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::*;

const OFTEN: &str = "check_every = '100ms'\n";

fn defaults(gateway: &Gateway) -> Value {
    let record = gateway.record(&gateway.chat(json!({"max_tokens": null})));
    let known = ["temperature", "top_k", "max_tokens"].map(|name| &record["params"][name]);
    json!(known.map(|param| format!(
        "{} {}",
        param.get("effective").map_or("-".into(), Value::to_string),
        param["evidence"].as_str().unwrap()
    )))
}

#[test]
fn defaults_are_learnt_by_whatever_the_engine_offers_and_never_guessed() {
    let tuned = ["--default", "temperature=0.3", "--default", "top_k=7", "--default", "max_new_tokens=5"];
    for (args, learnt) in [
        (&[][..], ["0.3 probed", "7 probed", "5 probed"]),
        (&["--no-render"], ["0.3 probed", "- unknown", "5 probed"]),
        (&["--engine", "sglang"], ["- unknown", "- unknown", "null builtin"]),
    ] {
        let mock = Mock::start(&[&tuned, args].concat());
        let gateway = Gateway::before(&[&mock.url], "");
        assert_eq!(defaults(&gateway), json!(learnt), "{args:?}");
        // Our own probes are no traffic.
        assert_eq!((gateway.records(1).len(), gateway.metric("requests_total", &[])), (1, Some(1.0)));
    }
}

#[test]
fn a_greedy_default_does_not_hide_the_filters() {
    let mock = Mock::start(&["--default", "temperature=0", "--default", "top_k=7"]);
    let gateway = Gateway::before(&[&mock.url], "");
    assert_eq!(gateway.record(&gateway.chat(json!({"temperature": 1})))["params"]["top_k"]["effective"], 7);
}

#[test]
fn defaults_are_learnt_again_after_a_restart() {
    for args in [&[][..], &["--no-render"]] {
        let mock = Mock::start(args);
        let (gateway, url) = (Gateway::before(&[&mock.url], OFTEN), mock.url.clone());
        assert_eq!(defaults(&gateway)[0], "0.6 probed");
        drop(mock);
        let _again = Mock::at(&url, &[&["--default", "temperature=0.9"], args].concat());
        eventually(|| (defaults(&gateway)[0] == "0.9 probed").then_some(()));
    }
}

#[test]
fn a_share_of_requests_is_confirmed_through_render() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], "confirm = 1\n[models.mock]\nforce = { temperature = 0.2 }");
    for fields in [
        json!({}),
        json!({"max_tokens": 16, "n": 2, "seed": 3}),
        json!({"max_tokens": null, "stream": true, "top_k": -1}),
    ] {
        let reply = gateway.chat(fields);
        let confirmation = eventually(|| {
            gateway
                .entries("confirmation")
                .into_iter()
                .find(|line| line["id"] == reply.header("x-tokenweir-id"))
        });
        assert_eq!(confirmation["mismatches"], json!([]));
        assert!(
            confirmation["params"]
                .as_object()
                .unwrap()
                .values()
                .all(|param| param["evidence"] == "confirmed"),
            "{confirmation}"
        );
    }
    assert_eq!((gateway.finding("mismatch"), mock.log().len()), (None, 3));
}

#[test]
fn a_proxy_that_drops_a_value_is_a_finding_by_render_and_by_echo() {
    let mock = Mock::start(&[]);
    let proxy = Scripted::dropping("temperature", &mock);
    for (confirm, path) in [(1, CHAT), (0, "/v1/responses")] {
        let gateway = Gateway::before(
            &[&proxy.url],
            &format!("confirm = {confirm}\n[models.mock]\nforce = {{ temperature = 0.2 }}"),
        );
        gateway.post(path, &chat(json!({"input": "Hi"})));
        let finding = eventually(|| gateway.finding("mismatch"));
        assert!(
            finding["message"].as_str().unwrap().contains("reports temperature 0.6, where we expected 0.2"),
            "{finding}"
        );
        assert_eq!(gateway.metric("findings", &["mismatch", &proxy.url]), Some(1.0));
    }
}

#[test]
fn vllms_rust_front_end_is_told_by_its_behaviour_and_its_render_is_not_believed() {
    for (messages, engine) in
        [(501, "vllm@0.35.0+rust"), (401, "vllm@0.35.0+unknown_frontend"), (400, "vllm@0.35.0")]
    {
        let backend = Scripted::new(move |request, socket| match request.path() {
            "/v1/models" => answer(socket, 200, VLLM_MODELS),
            "/version" => answer(socket, 200, r#"{"version":"0.35.0"}"#),
            "/v1/messages" => answer(socket, messages, "{}"),
            "/v1/chat/completions/render" => {
                answer(socket, 200, r#"{"token_ids":[1],"sampling_params":{"ignore_eos":false}}"#)
            }
            _ => answer(socket, 200, "{}"),
        });
        let gateway = Gateway::before(&[&backend.url], "");
        assert_eq!(
            (&defaults(&gateway)[0], &gateway.records(1)[0]["engine"]),
            (&json!("- unknown"), &json!(engine))
        );
    }
}

#[test]
fn a_newer_version_is_a_finding_and_its_secrets_stay_with_it() {
    let backend = Scripted::new(|request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, r#"{"data":[{"id":"mock","owned_by":"sglang"}]}"#),
        "/server_info" => answer(socket, 200, r#"{"version":"9.1.0","api_key":"canary"}"#),
        _ => answer(socket, 200, "{}"),
    });
    let gateway = Gateway::before(&[&backend.url], "");
    assert!(
        gateway.finding("untested_version").unwrap()["message"].as_str().unwrap().contains("sglang@9.1.0")
    );
    assert_eq!(defaults(&gateway), json!(["- unknown", "- unknown", "- unknown"]));
    let all = [
        gateway.get("/api/state").text,
        gateway.get("/metrics").text,
        gateway.process.stderr(),
        format!("{:?}", gateway.entries("finding")),
    ];
    assert!(
        all.iter().all(|text| text.contains("9.1.0") || text.contains("untested"))
            && !all.concat().contains("canary")
    );
}

#[test]
fn an_engine_that_wants_a_key_still_works_with_the_clients() {
    let backend = Scripted::new(|request, socket| {
        answer(socket, if request.head.contains("Bearer own") { 200 } else { 401 }, r#"{"data":[]}"#)
    });
    let gateway = Gateway::before(&[&backend.url], "");
    assert!(gateway.finding("models_unreadable").is_some());
    let key = [("authorization", "Bearer own")];
    assert_eq!(
        [
            gateway.send("POST", CHAT, &key, r#"{"model":"any"}"#).status,
            gateway.send("GET", "/v1/models", &key, "").status
        ],
        [200; 2]
    );
}
