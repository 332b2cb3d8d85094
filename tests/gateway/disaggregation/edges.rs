//! Where the two legs meet other features: stopped arms, drains, limits and retries.

use std::net::TcpStream;

use serde_json::{Value, json};

use super::rooms::{ANSWER, scripted, worker};
use super::{about, held_prefill, last_body, long, paired};
use crate::harness::*;
use crate::routing::queue::waiting;
use crate::scripted::{Received, Scripted, answer};

fn stop_cool(gateway: &Gateway) {
    let reply = send("POST", &format!("{}/api/experiments/e/arms/cool/stop", gateway.admin), &[], "");
    assert_eq!(reply.status, 200);
}

#[test]
fn a_request_that_waits_for_a_prefill_worker_while_its_arm_is_stopped_gets_the_baseline() {
    let experiment = "[experiments.e]\nunit = ['body:user']\n\
                      arms.control.force.temperature = 0.7\narms.cool.force.temperature = 0.2";
    for is_vllm in [true, false] {
        let (script, go) = held_prefill();
        let answers = |_: &Received, socket: &mut TcpStream| answer(socket, 200, ANSWER);
        let (prefill, decode) = match is_vllm {
            true => (Scripted::vllm(script), Scripted::vllm(answers)),
            false => (scripted("prefill", script), scripted("decode", answers)),
        };
        let gateway = paired(&[&prefill.url], &[&decode.url], experiment);
        let _first = gateway.open(&long("a"));
        eventually(|| prefill.received().pop());
        let _others = ["b", "c", "d", "e", "f", "g"].map(|user| gateway.open(&long(user)));
        waiting(&gateway, 6);
        stop_cool(&gateway);
        drop(go);

        let records = gateway.records(7);
        let moved = records.iter().find(|record| record["experiments"]["e"]["reason"] == "stopped").unwrap();
        assert!(moved["route"]["queue_ms"].as_f64() > Some(0.0), "{moved}");
        assert!(records.iter().all(|record| record["prefill"]["backend"] == prefill.url), "{records:?}");
        let sent = decode.received().into_iter().map(|request| request.json());
        let temperatures = sent.filter(|body| body["user"] != "a").map(|body| body["temperature"].clone());
        assert_eq!(Vec::from_iter(temperatures), [0.7; 6], "vLLM: {is_vllm}");
    }
}

#[test]
fn a_request_that_is_refused_after_its_arms_stop_does_not_blame_the_prefill_workers() {
    let (script, _go) = held_prefill();
    let (prefill, decode, baseline) =
        (Scripted::vllm(script), Mock::start(&["--role", "decode"]), Mock::start(&[]));
    let config = format!(
        "[pools.q]\nbackends = ['{}']\n[models.mock]\npool = 'q'\n\
         [experiments.e]\nunit = ['body:user']\narms.control = {{ weight = 1 }}\narms.cool = {{ pool = 'p', weight = 999 }}",
        baseline.url
    );
    let gateway = paired(&[&prefill.url], &[&decode.url], &config);
    let _first = gateway.open(&long("a"));
    eventually(|| prefill.received().pop());
    let _second = gateway.open(&long("b"));
    waiting(&gateway, 1);
    drop(baseline);
    eventually(|| gateway.finding("backend_down"));
    stop_cool(&gateway);
    let record = &gateway.records(1)[0];
    assert!(record["status"] == 503 && record["prefill"]["skipped"].is_null(), "{record}");
}

#[test]
fn a_decode_worker_that_begins_to_drain_during_the_prefill_leg_still_takes_the_handover() {
    let (script, go) = held_prefill();
    let (prefill, decode) = (Scripted::vllm(script), Mock::start(&["--role", "decode"]));
    let gateway = paired(&[&prefill.url], &[&decode.url], "");
    let _open = gateway.open(&about(0, json!({})));
    eventually(|| prefill.received().pop());
    let name = decode.url.replace('/', "%2F");
    assert_eq!(send("POST", &format!("{}/api/backends/{name}/drain", gateway.admin), &[], "").status, 200);
    drop(go);
    assert_eq!(gateway.records(1)[0]["outcome"], "ok");
    assert_eq!(last_body(&decode)["kv_transfer_params"]["do_remote_prefill"], true);
    assert_eq!(gateway.post(CHAT, &about(1, json!({}))).status, 503);
}

#[test]
fn a_default_limit_that_does_not_fit_the_context_is_lowered_on_a_pair_too() {
    // vLLM lowers the limit by itself, and SGLang refuses it first.
    for (engine, first_error) in [("vllm", None), ("sglang", Some("limit_too_large"))] {
        let [prefill, decode] = ["prefill", "decode"]
            .map(|role| Mock::start(&["--engine", engine, "--role", role, "--context-length", "2000"]));
        let gateway = paired(&[&prefill.url], &[&decode.url], "[models.mock]\ndefault.max_tokens = 1900");
        let record = gateway.record(&gateway.post(CHAT, &about(0, json!({"max_tokens": null}))));
        assert_eq!([&record["outcome"], &record["prefill"]["backend"]], ["ok", &prefill.url], "{record}");
        assert_eq!(record["attempts"][0]["error"].as_str(), first_error);
        let ran = decode.log().pop().unwrap()["params"]["max_tokens"].take();
        assert!(
            ran.as_u64().unwrap() < 1900 && ran == record["params"]["max_tokens"]["effective"],
            "{record}"
        );
    }
}

#[test]
fn a_prefill_worker_that_the_decode_worker_cannot_reach_is_replaced() {
    let reachable = worker("prefill", &[]);
    let cut_off = Scripted::new(|request, socket| match request.path() {
        _ if request.is_clients() => drop(std::io::copy(socket, &mut std::io::sink())),
        "/v1/models" => answer(socket, 200, r#"{"data": [{"id": "mock", "owned_by": "sglang"}]}"#),
        "/server_info" => {
            let info = json!({"version": "1.0.1", "disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 1});
            answer(socket, 200, &info.to_string());
        }
        _ => answer(socket, 404, "{}"),
    });
    let decode = worker("decode", &[]);
    let gateway = paired(&[&cut_off.url, &reachable.url], &[&decode.url], "");
    // A new prompt's worker depends on the ports, so it may take many to reach the one that is cut off.
    let records = (0..64).map(|number| gateway.record(&gateway.post(CHAT, &about(number, json!({})))));
    let mut records = records.inspect(|record| assert_eq!(record["outcome"], "ok", "{record}"));
    let retried: Value = records.find(|_| !cut_off.received().is_empty()).unwrap();
    assert_eq!(retried["prefill"]["backend"], reachable.url);
    assert_eq!(retried["prefill"]["attempts"][0]["detail"], "its KV cache did not reach the decode worker");
}

#[test]
fn an_sglang_decode_worker_without_a_prefill_pool_is_sent_nothing() {
    let decode = scripted("decode", |_, socket| answer(socket, 200, ANSWER));
    let reply = Gateway::before(&[&decode.url], "").chat(json!({}));
    assert!(reply.status == 503 && reply.text.contains("pair_unfit"), "{}", reply.text);
    assert!(decode.received().is_empty());
}
