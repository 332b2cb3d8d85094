//! Pausing and waking an engine through the gateway.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn the_request_that_wakes_an_engine_does_not_wait_for_it() {
    let sleeps = Arc::new(AtomicBool::new(true));
    let engine = Scripted::new(move |request, socket| match request.path() {
        "/health_generate" if sleeps.load(Ordering::SeqCst) => {
            answer(socket, 503, r#"{"reason":"sleeping"}"#)
        }
        "/health_generate" => answer(socket, 200, ""),
        "/wake_up" => {
            sleeps.store(false, Ordering::SeqCst);
            answer(socket, 200, "{}");
        }
        _ if request.is_clients() => answer(socket, 200, WHOLE),
        _ => look_like_vllm(request, socket),
    });
    let pool = format!("[pools.p]\nbackends = ['{}']", engine.url);
    let gateway = Gateway::with(&format!("pass_paths = ['/wake_up']\n{pool}\n[queue]\nmax_wait = '20s'"));
    eventually(|| gateway.finding("backend_paused"));
    assert_eq!(gateway.send("OPTIONS", "/v1/chat/completions", &[], "").status, 200);
    assert_eq!(gateway.post("/wake_up", &json!({})).status, 200);
    assert_eq!(gateway.chat(json!({})).status, 200);
}

#[test]
fn a_server_that_could_never_show_its_waking_is_not_taken_to_be_paused() {
    let refuses = AtomicBool::new(true);
    let engine = Scripted::vllm(move |_, socket| match refuses.swap(false, Ordering::SeqCst) {
        true => answer(socket, 503, r#"{"error":{"message":"Generation is paused.","code":503}}"#),
        false => answer(socket, 200, WHOLE),
    });
    let gateway = Gateway::before(&[&engine.url], "engine = 'openai'\n[queue]\nmax_wait = '5s'");
    let refused = gateway.chat(json!({}));
    assert_eq!(
        (refused.status, &gateway.record(&refused)["attempts"][0]["error"]),
        (503, &json!("declined"))
    );
    assert_eq!(gateway.chat(json!({})).status, 200);
}
