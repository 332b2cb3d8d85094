//! A request is open until its client has the reply.

use bytes::Bytes;
use h2::client::SendRequest;

use super::http2::{call, drain, tcp};
use super::shared_bounds::{AS_A, KEY_B, KEYS, limited, wait_for_held};
use super::*;

/// No socket's buffers hold this much.
const LARGE: usize = 20 << 20;
const USAGE: &str = r#"{"usage":{"prompt_tokens":3,"completion_tokens":5},"#;

/// Answers with as many bytes of text as the request's `user` says. A stream has them in its last event but one.
fn wordy_engine() -> Scripted {
    Scripted::vllm(|request, socket| {
        let request = request.json();
        let length = request["user"].as_str().map_or(1, |length| length.parse().unwrap());
        let text = format!("\"{}\"", "a".repeat(length));
        if request["stream"] != true {
            return answer(socket, 200, &WHOLE.replacen('{', USAGE, 1).replace("\"a\"", &text));
        }
        begin_stream(socket);
        chunk(socket, TOKEN.replacen('{', USAGE, 1).replace("\"a\"", &text) + END);
        chunk(socket, "");
    })
}

fn asking_for(length: usize, streams: bool) -> String {
    chat(json!({"user": length.to_string(), "stream": streams})).to_string()
}

fn with_one_seat(config: &str, engine: &Scripted) -> Gateway {
    start(&pooled(&format!("{KEYS}\nconcurrency = 1\n{config}"), &engine.url), &[])
}

/// A request of key a whose client has read only the reply's head.
fn unread(gateway: &Gateway, streams: bool) -> TcpStream {
    let mut socket = connect(&gateway.url);
    post(&mut socket, AS_A, asking_for(LARGE, streams));
    assert!(read_until(&mut socket, "\r\n\r\n").starts_with("HTTP/1.1 200"));
    socket
}

/// A client that takes 8 bytes of each reply.
async fn narrow_client(gateway: &Gateway) -> SendRequest<Bytes> {
    let mut narrow = h2::client::Builder::new();
    let (client, connection) = narrow.initial_window_size(8).handshake(tcp(gateway).await).await.unwrap();
    tokio::spawn(connection);
    client
}

async fn take_all(mut body: h2::RecvStream) -> Vec<u8> {
    let mut text = Vec::new();
    while let Some(piece) = body.data().await {
        let piece = piece.unwrap();
        body.flow_control().release_capacity(piece.len()).unwrap();
        text.extend(piece);
    }
    text
}

fn record_of_200(gateway: &Gateway, key: &str) -> Value {
    let is_wanted = |record: &Value| record["status"] == 200 && record["key"] == key;
    eventually(|| gateway.entries("request").into_iter().find(is_wanted))
}

#[test]
fn an_unread_reply_keeps_its_seat_but_not_its_backend_and_is_not_ok() {
    for streams in [false, true] {
        let engine = wordy_engine();
        let gateway = with_one_seat("", &engine);
        let socket = unread(&gateway, streams);
        assert_eq!([KEY_A, KEY_B].map(|key| ask(&gateway, &[key]).status), [429, 200]);
        wait_for_held(&gateway, "held_bytes", "a", |held| held >= LARGE);
        assert!(streams || gateway.metric("requests_in_flight", &[]) == Some(0.0));
        drop(socket);
        let record = record_of_200(&gateway, "a");
        assert_eq!((&record["outcome"], &record["answer_digest"]), (&json!("client_closed"), &Value::Null));
        assert_eq!(record["usage"]["completion_tokens"], 5);
        assert_eq!(gateway.metric("requests_total", &["outcome=\"ok\""]), Some(1.0));
        assert_eq!(gateway.metric("backend_failures_total", &[]), None);
        assert_eq!(ask(&gateway, &[KEY_A]).status, 200);
    }
}

#[test]
fn a_client_that_has_its_whole_reply_finds_its_seat_free_and_its_record_ok() {
    let engine = wordy_engine();
    for config in ["", "[audit]\nrequired = true"] {
        let gateway = with_one_seat(config, &engine);
        for (length, streams) in [1, 17_000, 3 << 20].into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let reply = gateway.send("POST", CHAT, &[KEY_A], &asking_for(length, streams));
            assert!(reply.status == 200 && !reply.cut && reply.text.len() > length);
            assert!(reply.text.ends_with(if streams { END } else { r#""stop"}]}"# }));
        }
        assert!(gateway.records(6).iter().all(|record| record["outcome"] == "ok"));
    }
}

#[test]
fn unread_replies_of_the_largest_holder_are_cut_off_for_another_keys_request() {
    let engine = wordy_engine();
    let gateway = limited("body = '32 MiB'\nbodies = '70 MiB'", &engine);
    let _unread = [(); 3].map(|()| unread(&gateway, false));
    assert_eq!(gateway.send("POST", CHAT, &[KEY_B], &padded(12 << 20)).status, 200);
    let record = record_of_200(&gateway, "a");
    assert_eq!([&record["outcome"], &record["error"]["code"]], ["shed", "overloaded"]);
    assert_eq!(record["usage"]["completion_tokens"], 5);
    wait_for_held(&gateway, "held_bytes", "a", |held| held / LARGE == 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn over_http2_even_a_short_reply_keeps_its_seat_while_the_window_is_shut() {
    let engine = wordy_engine();
    for body in [Some(asking_for(1, false)), Some(asking_for(1, true)), None] {
        let gateway = with_one_seat("", &engine);
        let mut client = narrow_client(&gateway).await;
        let reply = match body {
            Some(body) => call(&client, &[KEY_A], body).await,
            None => {
                let models = http::Request::get("http://a/v1/models").header(KEY_A.0, KEY_A.1);
                client.send_request(models.body(()).unwrap(), true).unwrap().0.await.unwrap()
            }
        };
        assert_eq!((reply.status().as_u16(), ask(&gateway, &[KEY_A]).status), (200, 429));
        drop(reply);
        assert_eq!(record_of_200(&gateway, "a")["outcome"], "client_closed");
        assert_eq!(ask(&gateway, &[KEY_A]).status, 200);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn over_http2_a_reply_that_is_taken_is_ok_and_one_that_is_not_ends_at_the_idle_deadline() {
    let engine = wordy_engine();
    let gateway = with_one_seat("[deadlines]\nidle = '2s'", &engine);
    let client = narrow_client(&gateway).await;
    let taken = call(&client, &[KEY_B], asking_for(1, false)).await.into_body();
    assert_eq!(take_all(taken).await, WHOLE.replacen('{', USAGE, 1).as_bytes());
    assert_eq!(record_of_200(&gateway, "b")["outcome"], "ok");

    let left = call(&client, &[KEY_A], asking_for(1 << 20, false)).await.into_body();
    assert_eq!(record_of_200(&gateway, "a")["outcome"], "client_closed");
    assert!(!drain(left).await.1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_unread_stream_gives_up_its_backend_with_the_engines_end_and_is_billed_whole() {
    let last = TOKEN.replacen('{', USAGE, 1);
    let events = [vec![TOKEN; 20], vec![last.as_str(), END]].concat();
    let sent = Vec::from_iter(events.iter().map(|event| event.to_string()));
    let engine = Scripted::vllm(move |_, socket| {
        begin_stream(socket);
        for event in &sent {
            chunk(socket, event.as_str());
        }
        chunk(socket, "");
    });
    for is_taken in [true, false] {
        let gateway = with_one_seat("", &engine);
        let client = narrow_client(&gateway).await;
        let body = chat(json!({"stream": true, "stream_options": {"include_usage": true}})).to_string();
        let reply = call(&client, &[KEY_A], body).await.into_body();
        eventually(|| (gateway.metric("requests_in_flight", &[]) == Some(0.0)).then_some(()));
        assert_eq!(ask(&gateway, &[KEY_A]).status, 429);
        if is_taken {
            assert_eq!(take_all(reply).await, events.concat().as_bytes());
        } else {
            drop(reply);
        }
        let record = record_of_200(&gateway, "a");
        assert_eq!(record["outcome"], if is_taken { "ok" } else { "client_closed" });
        assert_eq!(record["usage"]["completion_tokens"], 5);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_unread_stream_that_outgrows_its_keys_memory_is_cut_off() {
    let engine = Scripted::vllm(|_, socket| {
        begin_stream(socket);
        let event = TOKEN.replace("\"a\"", &format!("\"{}\"", "a".repeat(10_000)));
        for _ in 0..300 {
            chunk(socket, event.as_str());
        }
    });
    let gateway = limited("body = '1 MiB'\nbodies = '2 MiB'", &engine);
    let client = narrow_client(&gateway).await;
    let _unread = call(&client, &[KEY_A], asking_for(1, true)).await;
    let record = record_of_200(&gateway, "a");
    assert_eq!([&record["outcome"], &record["error"]["code"]], ["shed", "overloaded"]);
    wait_for_held(&gateway, "held_bytes", "a", |held| held == 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_own_reply_that_waits_for_its_client_states_the_keys_limits() {
    let engine = wordy_engine();
    let gateway = with_one_seat("rate = '60/min'", &engine);
    let mut client = narrow_client(&gateway).await;
    let models = http::Request::get("http://a/v1/models").header(KEY_A.0, KEY_A.1);
    let reply = client.send_request(models.body(()).unwrap(), true).unwrap().0.await.unwrap();
    assert!(reply.headers().contains_key("x-ratelimit-remaining-requests"), "{reply:?}");
}
