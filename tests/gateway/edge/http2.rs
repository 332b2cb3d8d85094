//! HTTP/2 from clients, by prior knowledge or by ALPN.

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use tokio::io::{AsyncRead, AsyncWrite};

use super::tls::{Identity, TLS};
use super::*;

pub async fn handshake(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> SendRequest<Bytes> {
    let (client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    client
}

pub async fn tcp(gateway: &Gateway) -> tokio::net::TcpStream {
    tokio::net::TcpStream::connect(address(&gateway.url)).await.unwrap()
}

pub async fn call(
    client: &SendRequest<Bytes>,
    headers: &[(&str, &str)],
    body: String,
) -> http::Response<RecvStream> {
    let request = http::Request::post(format!("http://a{CHAT}")).header("content-type", "application/json");
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let mut client = client.clone().ready().await.unwrap();
    let (reply, mut upload) = client.send_request(request.body(()).unwrap(), false).unwrap();
    // A refusal may come first.
    upload.send_data(body.into(), true).ok();
    reply.await.unwrap()
}

/// A stream that has had its first token.
async fn stream(client: &SendRequest<Bytes>) -> RecvStream {
    let mut body = call(client, &[], chat(json!({"stream": true})).to_string()).await.into_body();
    assert_eq!(body.data().await.unwrap().unwrap(), TOKEN);
    body
}

/// The rest of a body, and whether it ended properly.
pub async fn drain(mut body: RecvStream) -> (String, bool) {
    let mut text = String::new();
    while let Some(piece) = body.data().await {
        let Ok(piece) = piece else { return (text, false) };
        text += std::str::from_utf8(&piece).unwrap();
    }
    (text, true)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn requests_share_a_connection_with_or_without_tls() {
    let identity = Identity::of("127.0.0.1");
    for config in ["", TLS] {
        let (engine, more) = engine();
        let gateway = start(&pooled(config, &engine.url), &identity.files());
        let (socket, tls) = (tcp(&gateway).await, tokio_rustls::TlsConnector::from(identity.trusted("h2")));
        let client = match config {
            TLS => handshake(tls.connect("127.0.0.1".try_into().unwrap(), socket).await.unwrap()).await,
            _ => handshake(socket).await,
        };
        let (kept, left) = (stream(&client).await, stream(&client).await);
        drop(left);
        assert_eq!(gateway.records(1)[0]["outcome"], "client_closed");

        // It is larger than the window.
        let body = padded(3 << 20);
        let reply = call(&client, &[("cookie", "a=1"), ("cookie", "b=2")], body.clone()).await;
        assert!(reply.headers().contains_key("x-tokenweir-id"));
        assert_eq!(drain(reply.into_body()).await, (WHOLE.into(), true));
        let received = engine.received().pop().unwrap();
        assert!(received.body == body.as_bytes() && received.head.contains("cookie: a=1; b=2\r\n"));
        drop(more);
        assert_eq!(drain(kept).await, (END.into(), true));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn limits_refuse_one_request_and_keep_the_connection() {
    let (engine, more) = engine();
    let limits = "[limits]\nbody = '1 KiB'\nheaders = '8 KiB'\nconnections = 2\nstreams = 5";
    let gateway = start(&pooled(limits, &engine.url), &[]);
    let client = handshake(tcp(&gateway).await).await;
    let first = stream(&client).await;
    assert_eq!(client.current_max_send_streams(), 5);
    assert_eq!(call(&client, &[("cookie", &"x".repeat(9000))], padded(200)).await.status(), 431);
    let large = call(&client, &[], padded(4 << 20)).await;
    assert_eq!(large.status(), 413);
    assert!(drain(large.into_body()).await.0.contains("body_too_large"));
    // Each open request takes a connection to a backend, and so counts as one.
    let _second = stream(&client).await;
    assert_eq!(call(&client, &[], padded(200)).await.status(), 503);
    drop(more);
    assert_eq!(drain(first).await, (END.into(), true));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_broken_stream_gets_its_error_event_and_then_a_reset() {
    let engine = Scripted::vllm(|_, socket| {
        begin_stream(socket);
        chunk(socket, TOKEN);
    });
    let gateway = start(&pooled("", &engine.url), &[]);
    let client = handshake(tcp(&gateway).await).await;
    let reply = call(&client, &[], chat(json!({"stream": true})).to_string()).await;
    let (text, is_whole) = drain(reply.into_body()).await;
    assert!(text.starts_with(TOKEN) && text.contains("broken_reply") && !is_whole, "{text}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn sigterm_lets_its_streams_finish() {
    let (engine, more) = engine();
    let mut gateway = start(&pooled("[shutdown]\ndrain = '1h'", &engine.url), &[]);
    let client = handshake(tcp(&gateway).await).await;
    let open = stream(&client).await;
    gateway.process.signal("TERM");
    eventually(|| TcpStream::connect(address(&gateway.url)).err());
    drop(more);
    assert_eq!(drain(open).await, (END.into(), true));
    assert!(eventually(|| gateway.process.child.try_wait().unwrap()).success());
    assert_eq!(gateway.records(1)[0]["outcome"], "ok");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stream_whose_window_stays_shut_is_dropped_and_its_connection_is_not() {
    let (engine, more) = engine();
    let gateway = start(&pooled("[deadlines]\nidle = '1s'", &engine.url), &[]);
    let mut narrow = h2::client::Builder::new();
    let (client, connection) = narrow.initial_window_size(256).handshake(tcp(&gateway).await).await.unwrap();
    tokio::spawn(connection);
    let _unread = stream(&client).await;
    let record = eventually(|| {
        more.send(()).unwrap();
        gateway.entries("request").pop()
    });
    assert_eq!(record["outcome"], "client_closed");
    assert_eq!(call(&client, &[], padded(200)).await.status(), 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_client_that_ignores_the_goaway_does_not_hold_up_a_stop() {
    let (engine, _more) = engine();
    let mut gateway = start(&pooled("[shutdown]\ndrain = '1h'", &engine.url), &[]);
    let (client, mut connection) = h2::client::handshake(tcp(&gateway).await).await.unwrap();
    tokio::select! {
        reply = call(&client, &[], padded(200)) => assert_eq!(reply.status(), 200),
        _ = &mut connection => panic!("the connection ended"),
    }
    gateway.process.signal("TERM");
    assert!(eventually(|| gateway.process.child.try_wait().unwrap()).success());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_client_that_is_refused_can_finish_sending() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[limits]\nbody = '1 KiB'", &engine.url), &[]);
    let mut client = handshake(tcp(&gateway).await).await.ready().await.unwrap();
    let request = http::Request::post(format!("http://a{CHAT}")).header("content-length", 4 << 20);
    let (reply, mut upload) = client.send_request(request.body(()).unwrap(), false).unwrap();
    let (reply, mut left) = (reply.await.unwrap(), 4 << 20);
    upload.reserve_capacity(left);
    while left > 0 {
        let room = std::future::poll_fn(|cx| upload.poll_capacity(cx)).await.unwrap().unwrap();
        left -= room;
        upload.send_data(vec![b' '; room].into(), left == 0).unwrap();
    }
    assert!(reply.status() == 413 && drain(reply.into_body()).await.0.contains("body_too_large"));
}
