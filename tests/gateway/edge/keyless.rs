//! What callers without a valid key can hold and leave behind, beyond the audit log.

use std::sync::Arc;

use super::http2::{call, drain, handshake, tcp};
use super::*;

const KEYED: &str = "[keys.a]\nsecrets = ['file:a']";
const FILES: &[(&str, &str)] = &[("a", "secret-a")];
const WITH_KEY: &str = "authorization: Bearer secret-a\r\n";
const PREFLIGHT: &str = "OPTIONS /v1/models HTTP/1.1\r\nhost: a\r\norigin: http://a\r\naccess-control-request-method: GET\r\n\r\n";

fn use_up_the_rate(gateway: &Gateway) {
    for _ in 0..110 {
        assert_eq!(ask(gateway, &[]).status, 401);
    }
}

/// Sends `request` until a reply says that the connection closes, and checks that it does.
fn repeat_until_closed(socket: &mut TcpStream, request: &str) {
    // The rate lets one more through now and then.
    let closes = (0..3).any(|_| {
        socket.write_all(request.as_bytes()).unwrap();
        let head = read_until(socket, "\r\n\r\n");
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        socket.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
        head.contains("connection: close")
    });
    assert!(closes, "{request}");
    assert_eq!(rest(socket), "");
}

#[test]
fn a_connection_stays_only_after_a_preflight_or_a_valid_key_and_only_within_the_rate() {
    let (engine, _more) = engine();
    let gateway = start(&pooled(KEYED, &engine.url), FILES);
    for request in [&*head(""), "GET /health HTTP/1.1\r\nhost: a\r\n\r\n"] {
        repeat_until_closed(&mut connect(&gateway.url), request);
    }
    let mut kept = connect(&gateway.url);
    kept.write_all(PREFLIGHT.as_bytes()).unwrap();
    assert_eq!(hear(&mut kept).0, 204);
    for (headers, status) in [(WITH_KEY, 200), ("", 401), (WITH_KEY, 200)] {
        post(&mut kept, headers, padded(200));
        assert_eq!(hear(&mut kept).0, status);
    }
    use_up_the_rate(&gateway);
    repeat_until_closed(&mut kept, &head(""));
    repeat_until_closed(&mut connect(&gateway.url), PREFLIGHT);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_http2_connection_goes_away_and_its_stream_with_a_valid_key_still_ends() {
    let (engine, more) = engine();
    let gateway = start(&pooled(KEYED, &engine.url), FILES);
    let client = handshake(tcp(&gateway).await).await;
    let stream = call(&client, &[KEY_A], chat(json!({"stream": true})).to_string()).await.into_body();
    use_up_the_rate(&gateway);
    let mut refusals = 0;
    while let Ok(mut ready) = client.clone().ready().await
        && let Ok((reply, _)) = ready.send_request(http::Request::get("http://a/").body(()).unwrap(), true)
        && let Ok(reply) = reply.await
    {
        refusals += 1;
        assert!(reply.status() == 401 && refusals < 1000);
    }
    drop(more);
    assert!(refusals > 0);
    assert_eq!(drain(stream).await, (format!("{TOKEN}{END}"), true));
}

#[test]
fn an_http2_client_that_ignores_the_goaway_and_takes_no_reply_is_closed() {
    let (engine, _more) = engine();
    let gateway = start(&pooled(KEYED, &engine.url), FILES);
    let mut socket = connect(&gateway.url);
    let settings_with_no_window = b"\0\0\x06\x04\0\0\0\0\0\0\x04\0\0\0\0";
    let headers_of_get_root = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a";
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    socket.write_all(&[&preface[..], settings_with_no_window, headers_of_get_root].concat()).unwrap();
    // This would fail at the socket's timeout, which is far below `deadlines.idle`.
    socket.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(gateway.records(1)[0]["status"], 401);
}

#[test]
fn an_http2_flood_that_ignores_the_goaway_is_closed() {
    let (engine, _more) = engine();
    let gateway = start(&pooled(KEYED, &engine.url), FILES);
    let mut socket = connect(&gateway.url);
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let head_of_root =
        |id: u32| [&b"\0\0\x0b\x01\x05"[..], &id.to_be_bytes(), b"\x02\x04HEAD\x86\x84\x01\x01a"].concat();
    let mut requests = (1..).step_by(2).map(head_of_root);
    eventually(|| {
        socket.write_all(&requests.by_ref().take(20).flatten().collect::<Vec<_>>()).unwrap();
        (socket.read(&mut [0; 1 << 16]).unwrap() == 0).then_some(())
    });
    assert_eq!(gateway.records(20)[19]["status"], 401);
}

#[test]
fn a_request_that_is_only_counted_has_no_span_and_no_log_line() {
    let exported = Arc::<Mutex<Vec<u8>>>::default();
    let kept = exported.clone();
    let collector = Scripted::new(move |request, socket| {
        kept.lock().unwrap().extend(&request.body);
        answer(socket, 200, "");
    });
    let (engine, _more) = engine();
    let config = pooled(&format!("{KEYED}\n[traces]\nendpoint = '{}'", collector.url), &engine.url);
    let variables = [("RUST_LOG", "tokenweir::proxy::gateway=debug")];
    let mut gateway = Gateway::start_under(&variables, &["--config", "gateway.toml"], folder(&config, FILES));
    use_up_the_rate(&gateway);
    use_up_the_rate(&gateway);
    assert_eq!(ask(&gateway, &[KEY_A]).status, 200);
    gateway.process.signal("TERM");
    assert!(eventually(|| gateway.process.child.try_wait().unwrap()).success());
    let records = gateway.entries("request").len();
    let spans = String::from_utf8_lossy(&exported.lock().unwrap()).matches("tokenweir.outcome").count();
    assert!(records < 150);
    assert_eq!([spans, gateway.process.stderr().matches("a request ended").count()], [records; 2]);
}
