//! A backend that fails requests while its health checks pass.

use super::*;

#[test]
fn a_failing_backend_is_shown_as_such_keeps_its_stored_responses_and_returns_once_mended() {
    const STORED: &str = r#"{"id":"resp_1","object":"response","status":"completed"}"#;
    let is_broken = Arc::new(AtomicBool::new(false));
    let flag = is_broken.clone();
    let sick = Scripted::vllm(move |request, socket| match request.path() {
        path if path.starts_with("/v1/responses") => answer(socket, 200, STORED),
        _ if flag.load(Ordering::SeqCst) => answer(socket, 401, "{}"),
        _ => serve(request, socket),
    });
    let rig = Rig::before(vec![sick, Scripted::vllm(serve)], "[routing]\npolicy = 'round_robin'");
    let (gateway, sick) = (&rig.gateway, &rig.backends[0]);
    let store = json!({"model": "mock", "input": "a"});
    eventually(|| (gateway.post("/v1/responses", &store).text == STORED).then_some(()));

    is_broken.store(true, Ordering::SeqCst);
    let mut failed = 0;
    let finding = eventually(|| {
        failed += usize::from(gateway.chat(json!({})).status != 200);
        gateway.finding("backend_failing")
    });
    assert_eq!((failed, &finding["backend"]), (1, &json!(sick.url)));
    assert!(finding["message"].as_str().unwrap().contains("401 or 403"), "{finding}");
    assert_eq!(gateway.get("/api/state").json()["backends"][0]["failing"], true);
    assert!(gateway.metric("backend_failures_total", &[&sick.url, "unauthorized"]) >= Some(3.0));
    assert!(
        gateway.entries("request").iter().any(|record| record["attempts"][0]["error"] == "suspect_reply")
    );
    assert_eq!(gateway.send("GET", "/v1/responses/resp_1", &[], "").text, STORED);

    is_broken.store(false, Ordering::SeqCst);
    eventually(|| {
        assert_eq!(gateway.chat(json!({})).status, 200);
        gateway.finding("backend_failing").is_none().then_some(())
    });
}

#[test]
fn a_429_goes_to_another_backend_and_with_no_other_to_the_client() {
    let refuse = |socket: &mut TcpStream| {
        write!(
            socket,
            "HTTP/1.1 429 \r\nconnection: close\r\nretry-after: 7\r\ncontent-length: 2\r\n\r\n{{}}"
        )
        .unwrap()
    };
    let script = move |before, request: &Received, socket: &mut TcpStream| match before {
        0 => refuse(socket),
        _ => serve(request, socket),
    };
    let rig = Rig::of(2, "", script);
    assert_eq!((rig.gateway.chat(json!({})).status, rig.attempts()), (200, vec![1, 1]));
    let reply = Rig::of(1, "", script).gateway.chat(json!({}));
    assert_eq!((reply.status, reply.header("retry-after")), (429, "7"));
}
