//! SGLang's protocol, in which both legs run at once.

use std::io::Read;
use std::sync::mpsc;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{about, document, last_body, paired};
use crate::commands::{check, run};
use crate::harness::*;
use crate::scripted::{Received, Scripted, answer, begin_stream, chunk};

pub const ANSWER: &str = r#"{"choices": [{"message": {"content": "nonsense"}, "finish_reason": "stop"}]}"#;

pub fn worker(role: &str, flags: &[&str]) -> Mock {
    Mock::start(&[&["--engine", "sglang", "--role", role], flags].concat())
}

pub fn scripted(
    role: &'static str,
    script: impl Fn(&Received, &mut std::net::TcpStream) + Send + Sync + 'static,
) -> Scripted {
    Scripted::new(move |request, socket| match request.path() {
        _ if request.is_clients() => script(request, socket),
        "/v1/models" => answer(socket, 200, r#"{"data": [{"id": "mock", "owned_by": "sglang"}]}"#),
        "/server_info" => {
            answer(socket, 200, &json!({"version": "1.0.1", "disaggregation_mode": role}).to_string())
        }
        _ => answer(socket, 404, "{}"),
    })
}

/// Returns a worker that never answers, and what hears of each request that is cancelled there.
fn waiting_worker(role: &'static str) -> (Scripted, mpsc::Receiver<()>) {
    let (closed, was_closed) = mpsc::channel();
    let worker = scripted(role, move |_, socket| {
        socket.read_to_end(&mut Vec::new()).ok();
        closed.send(()).ok();
    });
    (worker, was_closed)
}

#[test]
fn each_route_meets_in_a_room_of_its_own_and_has_both_legs_on_the_record() {
    let (prefill, decode) = (worker("prefill", &[]), worker("decode", &[]));
    let gateway = paired(&[&prefill.url], &[&decode.url], "[models.mock]\nforce.temperature = 0");
    let mut rooms = std::collections::BTreeSet::new();
    for stream in [false, true] {
        for (path, mut body) in [
            (CHAT, about(0, json!({"min_tokens": 4}))),
            ("/v1/messages", about(1, json!({}))),
            ("/v1/completions", json!({"model": "mock", "prompt": document(2), "max_tokens": 4})),
            ("/v1/responses", json!({"model": "mock", "input": document(3), "max_output_tokens": 4})),
        ] {
            body["stream"] = stream.into();
            let record = gateway.record(&gateway.post(path, &body));
            assert_eq!(
                (&record["outcome"], &record["prefill"]["backend"]),
                (&json!("ok"), &json!(prefill.url)),
                "{record}"
            );
            assert_eq!(record["usage"]["completion_tokens"], 4, "{path}");
            assert_eq!(record["usage"]["cached_tokens"].as_u64() > Some(5), stream, "{path}");
            let [first, second] = [&prefill, &decode].map(last_body);
            assert!(first["stream"] == false && second["stream"] == stream && first["temperature"] == 0.0);
            assert!(
                first["bootstrap_room"] == second["bootstrap_room"]
                    && rooms.insert(first["bootstrap_room"].as_i64().unwrap())
            );
        }
    }
    assert_eq!(gateway.metric("prefix_cache_queries_total", &["pool=\"p\""]), Some(0.0));
    assert!(gateway.metric("prefix_cache_hits_total", &["pool=\"pre\""]) > Some(0.0));
    assert_eq!(gateway.restarted().chat(json!({})).status, 200);
}

#[test]
fn the_decode_workers_defaults_are_sent_to_both_and_what_cannot_be_sent_is_not_stated() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("generation_config.json");
    std::fs::write(&file, r#"{"temperature": 0.3, "top_k": 7, "min_p": 0.1}"#).unwrap();
    let prefill = worker("prefill", &["--default", "temperature=0.9", "--default", "top_p=0.5"]);
    let decode = worker("decode", &["--generation-config", file.to_str().unwrap()]);
    let config =
        format!("generation_config = {file:?}\nprefill = 'pre'\n[pools.pre]\nbackends = ['{}']", prefill.url);
    let gateway = Gateway::before(&[&decode.url], &config);
    let params = gateway.record(&gateway.chat(json!({})))["params"].take();
    for ran in [&prefill, &decode].map(|mock| mock.log().pop().unwrap()["params"].take()) {
        for (name, value) in [("temperature", 0.3), ("top_p", 1.0), ("top_k", 7.0), ("min_p", 0.1)] {
            assert_eq!(
                [&ran[name], &params[name]["effective"]].map(Value::as_f64),
                [Some(value); 2],
                "{name}"
            );
            assert_eq!(params[name]["evidence"], "sent");
        }
    }
    let params = gateway.record(&gateway.post("/v1/messages", &chat(json!({"min_p": 0.2}))))["params"].take();
    assert_eq!(
        (&params["temperature"]["effective"], &params["min_p"]["effective"]),
        (&json!(0.3), &Value::Null)
    );
    assert!(gateway.finding("pair_unfit").is_none());

    let undeclared = paired(&[&prefill.url], &[&decode.url], "");
    assert!(undeclared.record(&undeclared.chat(json!({})))["params"]["temperature"]["effective"].is_null());
    assert!(
        eventually(|| undeclared.finding("pair_unfit"))["message"]
            .as_str()
            .unwrap()
            .contains("generation_config")
    );
}

/// In other routers the samples shared a room, and hung.
#[test]
fn several_samples_are_refused_before_either_worker_hears_of_them() {
    let (prefill, decode) = (worker("prefill", &[]), worker("decode", &[]));
    let reply = paired(&[&prefill.url], &[&decode.url], "").chat(json!({"n": 2}));
    assert_eq!((reply.status, &reply.json()["error"]["param"]), (400, &json!("n")));
    assert!(prefill.log().is_empty() && decode.log().is_empty());
}

#[test]
fn a_room_is_on_the_rank_that_the_scheduler_chose() {
    let [prefill, decode] =
        [("prefill", "3"), ("decode", "2")].map(|(role, ranks)| worker(role, &["--ranks", ranks]));
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let ranks = (0..24).map(|number| {
        let record = gateway.record(&gateway.post(CHAT, &about(number, json!({}))));
        let rank = record["prefill"]["route"]["rank"].as_u64().unwrap();
        assert_eq!(last_body(&decode)["bootstrap_room"].as_u64().unwrap() % 3, rank);
        assert!(record["outcome"] == "ok" && prefill.log().pop().unwrap()["rank"] == rank);
        rank
    });
    assert!(std::collections::BTreeSet::from_iter(ranks).len() > 1);
}

/// A prefill worker once gave up on a long prompt, and the decode worker answered all the same.
#[test]
fn no_answer_is_passed_on_whose_prefill_leg_was_refused() {
    let prefill = worker("prefill", &["--context-length", "99"]);
    let (eager, (waiting, was_closed)) =
        (scripted("decode", |_, socket| answer(socket, 200, ANSWER)), waiting_worker("decode"));
    for decode in [&eager, &waiting] {
        let gateway = paired(&[&prefill.url], &[&decode.url], "");
        let reply = gateway.post(CHAT, &about(0, json!({})));
        assert!(
            reply.status == 400 && reply.text.contains("the prefill worker has refused"),
            "{}",
            reply.text
        );
        let record = gateway.record(&reply);
        assert_eq!(
            [&record["prefill"]["skipped"], &record["attempts"][0]["error"]],
            ["refused", "other_leg_failed"]
        );
    }
    eventually(|| was_closed.try_recv().ok());
}

#[test]
fn a_refusal_by_the_decode_worker_ends_the_prefill_leg_even_inside_a_stream() {
    let (prefill, was_closed) = waiting_worker("prefill");
    let decode = scripted("decode", |request, socket| {
        if request.json()["stream"] != true {
            return answer(socket, 400, r#"{"error": {"message": "its own words"}}"#);
        }
        begin_stream(socket);
        chunk(socket, "data: {\"choices\": [{\"delta\": {\"role\": \"assistant\"}}]}\n\n");
        std::thread::sleep(std::time::Duration::from_millis(50));
        chunk(
            socket,
            "data: {\"error\": {\"message\": \"its own words\", \"code\": 400}}\n\ndata: [DONE]\n\n",
        );
        chunk(socket, "");
    });
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    for stream in [false, true] {
        let reply = gateway.chat(json!({"stream": stream}));
        assert!(reply.text.contains("its own words"), "{}", reply.text);
        assert_eq!(gateway.record(&reply)["prefill"]["attempts"][0]["error"], "other_leg_failed");
        eventually(|| was_closed.try_recv().ok());
    }
}

#[test]
fn a_hang_up_ends_both_legs() {
    let [(prefill, one), (decode, other)] = ["prefill", "decode"].map(waiting_worker);
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let open = gateway.open(&chat(json!({})));
    eventually(|| prefill.received().pop().and(decode.received().pop()));
    drop(open);
    for was_closed in [one, other] {
        eventually(|| was_closed.try_recv().ok());
    }
    let record = &gateway.records(1)[0];
    assert_eq!(record["outcome"], "client_closed");
    assert!(record["usage"]["estimated"].is_array() && record["usage"]["completion_tokens"] == 0, "{record}");
}

#[test]
fn a_prefill_worker_that_breaks_is_replaced_and_without_any_the_client_is_told() {
    let (dying, prefill, decode) =
        (scripted("prefill", |_, _| {}), worker("prefill", &[]), worker("decode", &[]));
    let gateway = paired(&[&dying.url, &prefill.url], &[&decode.url], "");
    let records = (0..40).map(|number| gateway.record(&gateway.post(CHAT, &about(number, json!({})))));
    let mut records =
        records.inspect(|record| assert_eq!(record["prefill"]["backend"], prefill.url, "{record}"));
    let retried = records.find(|record| record["prefill"]["attempts"][0]["error"] == "no_reply").unwrap();
    assert_eq!(retried["usage"]["completion_tokens"], 4);

    let reply = paired(&[&dying.url], &[&decode.url], "").chat(json!({}));
    assert!(reply.status == 502 && reply.text.contains("the prefill leg failed"), "{}", reply.text);
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    drop(prefill);
    assert_eq!(gateway.chat(json!({})).status, 503);
    assert!(
        gateway.chat(json!({})).text.contains("no prefill worker") && gateway.get("/readyz").status == 503
    );
}

#[test]
fn a_pair_without_a_prefill_worker_leaves_its_model_to_another_pool() {
    let (gone, decode, whole) =
        (Mock::start(&[]).url, worker("decode", &[]), Mock::start(&["--engine", "sglang"]));
    let other = format!("[pools.q]\nbackends = ['{}']\n[models.mock]\npool = ['p', 'q']", whole.url);
    let gateway = paired(&[&gone], &[&decode.url], &other);
    assert!(
        (0..6).all(|number| gateway.record(&gateway.post(CHAT, &about(number, json!({}))))["pool"] == "q")
    );
}

#[test]
fn the_prompts_logprobs_come_from_the_prefill_worker() {
    let reply = |first: Value| json!({"text": "x", "meta_info": {"input_token_logprobs": first, "finish_reason": {"type": "length"}}});
    let long = Value::from_iter((0..40_000).map(|token| json!([-0.5, token, null])));
    let (own, without) = (reply(long).to_string(), reply(json!([])).to_string());
    let expected: Value = serde_json::from_str(&own).unwrap();
    let prefill = scripted("prefill", move |_, socket| answer(socket, 200, &own));
    let decode = scripted("decode", move |request, socket| {
        if request.json()["stream"] != true {
            return answer(socket, 200, &without);
        }
        begin_stream(socket);
        for data in [&*without, &without, "[DONE]"] {
            chunk(socket, format!("data: {data}\n\n"));
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        chunk(socket, "");
    });
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let ask =
        |stream| gateway.post("/generate", &json!({"text": "x", "return_logprob": true, "stream": stream}));
    assert!(ask(false).json() == expected);
    assert!(ask(true).text == format!("data: {expected}\n\n").repeat(2) + "data: [DONE]\n\n");
}

#[test]
fn init_pairs_the_roles_and_check_tries_the_pair() {
    let (prefill, decode) = (worker("prefill", &[]), worker("decode", &[]));
    let (_, written) = run(&format!("init --output - --backend {} {}", prefill.url, decode.url), &[]);
    assert!(
        written.contains("prefill = \"mock-prefill\"") && written.contains("pool = [\"mock-decode\"]"),
        "{written}"
    );

    let pair = |decode: &Mock, prefill: &Mock| {
        format!(
            "[pools.d]\nbackends = ['{}']\nprefill = 'p'\n[pools.p]\nbackends = ['{}']",
            decode.url, prefill.url
        )
    };
    let (other_weights, other_pages) =
        (worker("prefill", &["--weights", "1"]), worker("prefill", &["--block-size", "2"]));
    for (config, said) in [
        (pair(&decode, &prefill), "was answered"),
        (pair(&decode, &other_weights), "predict different next tokens"),
        (pair(&decode, &other_pages), "give both one --page-size"),
        (pair(&prefill, &decode), "is the decode side, and has prefill workers"),
        (format!("[pools.d]\nbackends = ['{}']", decode.url), "cannot answer alone"),
    ] {
        let (_, report) = check("--live", &config);
        assert!(report.contains(said), "{said}: {report}");
    }
}

#[test]
fn explain_names_the_prefill_leg() {
    for (engine, fields, said) in [
        ("sglang", json!({}), "prefill: on a worker of pool `p`"),
        ("sglang", json!({"n": 2}), "cannot run n above 1"),
        ("vllm", json!({}), "prefill: on the decode worker itself (short)"),
    ] {
        let config = format!(
            "[pools.d]\nbackends = ['d:1']\nengine = '{engine}'\nprefill = 'p'\n[pools.p]\nbackends = ['p:1']"
        );
        let body = chat(fields).to_string();
        let (_, text) =
            run("explain --config c body", &[("c", config.as_bytes()), ("body", body.as_bytes())]);
        assert!(text.contains(said), "{text}");
    }
}
