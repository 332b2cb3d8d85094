//! Each gets a 4xx that names the cause, and a record; none reaches an engine.

use std::io::Write;

use serde_json::json;

use crate::harness::*;
use crate::scripted::*;

const RULES: &str = "[models.mock]\nallow = { temperature = { max = 1.2 } }\nforbid = ['logit_bias']";

#[test]
fn a_bad_body_is_refused_in_the_apis_own_shape() {
    let backend = Scripted::vllm(|_, socket| answer(socket, 200, "{}"));
    let gateway = Gateway::before(&[&backend.url], RULES);
    let deep = format!(r#"{{"tools":{}{}}}"#, "[".repeat(256), "]".repeat(256));
    let cases = [
        (&*deep, 400, None, "the body is nested more than 256 levels deep at line 1 column 265"),
        (r#"{"model":"mock","#, 400, None, "not valid JSON: EOF while parsing an object at line 1 column 16"),
        ("\u{feff}{}", 400, None, "without a byte-order mark"),
        (r#"{"top_p":NaN}"#, 400, None, "line 1 column 10"),
        ("[1]", 400, None, "must be a JSON object"),
        (r#"{"model":7}"#, 400, Some("model"), "must be a string (got 7)"),
        (r#"{"model":"mok"}"#, 404, Some("model"), "use mock (got mok)"),
        (
            r#"{"top_p":7}"#,
            400,
            Some("top_p"),
            "top_p 7.0 is out of range: on vLLM it must be above 0 and at most 1",
        ),
        (
            r#"{"temperature":1.5}"#,
            400,
            Some("temperature"),
            "1.5 is not allowed for this model; it must be at most 1.2",
        ),
        (r#"{"temperature":true}"#, 400, Some("temperature"), "must be a number (got true)"),
        (r#"{"temperature":1e999}"#, 400, Some("temperature"), "must be a number (got 1e999)"),
        (r#"{"temperature":1,"temperature":2}"#, 400, Some("temperature"), "send it once"),
        (r#"{"logit_bias":{"1":1},"max_tokens":1}"#, 400, Some("logit_bias"), "leave it out"),
    ];
    for ((body, status, param, says), path) in
        cases.into_iter().flat_map(|case| [(case, CHAT), (case, "/v1/completions"), (case, "/v1/messages")])
    {
        let reply = gateway.send("POST", path, &[], body);
        let (error, record) = (reply.json(), gateway.record(&reply));
        assert_eq!((reply.status, error["error"]["param"].as_str()), (status, param), "{body}: {error}");
        assert!(error["error"]["message"].as_str().unwrap().contains(says), "{error}");
        assert_eq!(error["type"] == "error", path == "/v1/messages");
        assert_eq!((&record["outcome"], &record["status"]), (&json!("refused"), &json!(status)));
        assert!(
            record["params"]
                .as_object()
                .unwrap()
                .values()
                .all(|param| param.get("sent").or(param.get("effective")).is_none()),
            "{record}"
        );
    }
    assert_eq!((gateway.records(36).len(), backend.received().len()), (39, 0));
    let refused = gateway.record(&gateway.chat(json!({"temperature": 1.5})));
    assert_eq!(
        refused["params"]["temperature"],
        json!({"requested": 1.5, "source": "client", "action": "refused", "evidence": "unknown"})
    );
}

#[test]
fn side_doors_and_admin_routes_are_closed() {
    let backend = Scripted::vllm(|_, socket| answer(socket, 200, "{}"));
    let gateway = Gateway::before(&[&backend.url], RULES);
    let closed = "/invocations /api/chat /api/generate /v1/chat/completions/batch /v1/chat/completions/ /v1/chat/%63ompletions \
        //v1/chat/completions /v1/./completions /V1/completions /chat/completions /completions /infill /vertex_generate \
        /v1/chat/completions/render /v1/responses/render /v1/responses/resp_1/../../../invocations /flush_cache /server_info \
        /get_server_info /reset_prefix_cache /update_weights_from_disk /metrics /slots /generate";
    for path in closed.split_whitespace() {
        let reply = gateway.post(path, &chat(json!({})));
        assert!(
            [400, 404].contains(&reply.status) && gateway.record(&reply)["outcome"] == "refused",
            "{path}"
        );
    }
    assert!(
        gateway.post("/v1/chat/completion", &json!({})).text.contains("the nearest is /v1/chat/completions")
    );
    assert_eq!(gateway.send("PUT", "/v1/completions", &[], "{}").status, 405);
    assert_eq!(backend.received().len(), 0);
}

#[test]
fn a_body_over_the_limit_is_refused_before_it_is_sent() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], "");
    let mut socket = std::net::TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
    write!(socket, "POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: 99999999\r\n\r\n").unwrap();
    assert!(read_until(&mut socket, "over 64 MiB").starts_with("HTTP/1.1 413"));
}

#[test]
fn with_keys_every_request_needs_one_and_gets_its_rules() {
    let mock = Mock::start(&["--model", "mock", "--model", "other"]);
    let keys = "[keys.a]\nsecrets = ['env:KEY_A']\nmodels = ['mock']\nclamp = { n = { max = 2 } }\n[keys.b]\nsecrets = ['env:KEY_B']";
    for anonymous in [false, true] {
        let gateway = Gateway::with(&format!(
            "anonymous = {anonymous}\n{keys}\n[pools.p]\nbackends = ['{}']",
            mock.url
        ));
        let ask = |headers: &[_], model| {
            gateway.send("POST", CHAT, headers, &chat(json!({"model": model, "n": 3})).to_string())
        };
        assert_eq!(
            [ask(&[], "mock").status, ask(&[("x-api-key", "secret-")], "mock").status],
            [if anonymous { 200 } else { 401 }, 401]
        );
        assert_eq!(ask(&[("authorization", "secret-a")], "mock").status, 401);
        let a = [("authorization", "bearer secret-a")];
        let n = |reply| gateway.record(&reply)["params"]["n"]["effective"].clone();
        assert_eq!([n(ask(&a, "mock")), n(ask(&[("x-api-key", "secret-b")], "other"))], [2, 3]);
        assert_eq!(ask(&a, "other").status, 403);
        assert_eq!(gateway.send("GET", "/v1/models", &a, "").json()["data"].as_array().unwrap().len(), 1);
        assert!(!format!("{:?}{}", gateway.records(6), gateway.process.stderr()).contains("secret-"));
    }
}
