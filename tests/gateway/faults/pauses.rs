//! A paused engine, as operators and a waiting client see it.

use super::*;

#[test]
fn a_paused_engine_is_shown_as_such_and_a_stream_that_waits_for_it_is_kept_alive() {
    let is_paused = Arc::new(AtomicBool::new(true));
    let flag = is_paused.clone();
    let engine = Scripted::new(move |request, socket| match request.path() {
        "/health_generate" if flag.load(Ordering::SeqCst) => answer(socket, 503, r#"{"reason":"sleeping"}"#),
        "/health_generate" => answer(socket, 200, ""),
        _ if request.is_clients() => stream(socket, &[TOKEN, DONE, ""]),
        _ => look_like_vllm(request, socket),
    });
    let gateway = Gateway::before(&[&engine.url], "[queue]\nkeep_alive = '20ms'");
    let shown = || {
        let state = &gateway.get("/api/state").json()["backends"][0];
        let gauge = gateway.metric("findings", &["backend_paused"]);
        (state["up"] == true, state["paused"] == true, gauge == Some(1.0), gateway.get("/readyz").status)
    };
    assert_eq!((shown(), gateway.finding("backend_down")), ((true, true, true, 200), None));

    let [mut stays, mut leaves] = [0, 1].map(|n| gateway.open(&nth_chat(n, true)));
    assert!(read_until(&mut stays, ": keep-alive\n\n").starts_with("HTTP/1.1 200"));
    read_until(&mut leaves, ": keep-alive\n\n");
    drop(leaves);
    let record = &gateway.records(1)[0];
    assert_eq!((&record["status"], &record["outcome"]), (&json!(200), &json!("client_closed")));
    assert!(engine.received().is_empty());

    is_paused.store(false, Ordering::SeqCst);
    read_until(&mut stays, DONE);
    assert_eq!((shown(), engine.received().len()), ((true, false, false, 200), 1));
}
