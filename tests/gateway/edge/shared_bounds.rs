//! One key's flood takes nothing that another key needs: neither memory nor connections.

use flate2::Compression;
use flate2::write::GzEncoder;

use super::http2::{call, drain, handshake, tcp};
use super::*;

pub const KEYS: &str = "[keys.b]\nsecrets = ['env:KEY_B']\n[keys.a]\nsecrets = ['env:KEY_A']";
pub const KEY_B: (&str, &str) = ("authorization", "Bearer secret-b");
pub const AS_A: &str = "authorization: Bearer secret-a\r\n";
const AS_B: &str = "authorization: Bearer secret-b\r\n";
const GZIP: &str = "content-encoding: gzip\r\n";
const MIB: usize = 1 << 20;

pub fn limited(limits: &str, engine: &Scripted) -> Gateway {
    start(&pooled(&format!("{KEYS}\n[limits]\n{limits}"), &engine.url), &[])
}

pub fn wait_for_held(gateway: &Gateway, gauge: &str, key: &str, is_expected: impl Fn(usize) -> bool) {
    let label = format!("key=\"{key}\"");
    eventually(|| is_expected(gateway.metric(gauge, &[&label]).unwrap_or(0.0) as usize).then_some(()));
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Sends all of a body but its last byte.
fn stall(gateway: &Gateway, headers: &str, body: &[u8]) -> TcpStream {
    let mut socket = connect(&gateway.url);
    let head = head(&format!("{headers}content-length: {}\r\n", body.len()));
    socket.write_all(&[head.as_bytes(), &body[..body.len() - 1]].concat()).unwrap();
    socket
}

/// Opens streams of key a until one is refused. Returns them, and the refusal.
fn flood_with_streams(gateway: &Gateway) -> (Vec<TcpStream>, String) {
    let mut streams = Vec::new();
    while streams.len() < 100 {
        let mut socket = connect(&gateway.url);
        post(&mut socket, AS_A, chat(json!({"stream": true})).to_string());
        let reply = hear(&mut socket);
        if reply.0 != 200 {
            return (streams, refusal(reply));
        }
        streams.push(socket);
    }
    panic!("no stream was refused");
}

#[test]
fn stalled_gzip_uploads_of_one_key_leave_room_for_another_and_a_finding_names_it() {
    let (engine, _more) = engine();
    let gateway = limited("body = '1 MiB'\nbodies = '8 MiB'", &engine);
    let sizes = [MIB; 12].into_iter().chain((8..20).rev().map(|power| 1 << power));
    let _stalled =
        Vec::from_iter(sizes.map(|size| stall(&gateway, &[AS_A, GZIP].concat(), &gzip(&padded(size)))));
    let refused = &gateway.records(5)[0];
    assert_eq!([&refused["key"], &refused["error"]["code"]], ["a", "overloaded"]);
    let message = refused["error"]["message"].as_str().unwrap();
    assert!(message.contains("(limits.bodies), and this key is among those that use the most"), "{message}");
    for size in [200, 100_000, MIB] {
        assert_eq!(gateway.send("POST", CHAT, &[KEY_B], &padded(size)).status, 200);
    }
    let finding = eventually(|| gateway.finding("bodies_full"));
    assert!(
        finding["message"].as_str().unwrap().contains("the callers that use the most: key a with"),
        "{finding}"
    );
}

#[test]
fn at_the_limit_the_largest_holder_loses_an_upload_and_is_told_why() {
    let (engine, _more) = engine();
    let gateway = limited("body = '2 MiB'\nbodies = '8 MiB'", &engine);
    let _stalled = [(); 7].map(|()| stall(&gateway, AS_A, padded(MIB).as_bytes()));
    wait_for_held(&gateway, "held_bytes", "a", |held| held == 7 * (MIB - 1));
    assert_eq!(gateway.send("POST", CHAT, &[KEY_A], &padded(200)).status, 503);
    assert_eq!(gateway.send("POST", CHAT, &[KEY_B], &padded(5 * MIB / 4)).status, 200);
    let gave_way = |record: &Value| {
        record["error"]["message"]
            .as_str()
            .is_some_and(|it| it.starts_with("the gateway ran out of limits.bodies"))
    };
    let record = eventually(|| gateway.entries("request").into_iter().find(gave_way));
    assert_eq!((&record["key"], &record["status"]), (&json!("a"), &json!(503)));
}

#[test]
fn a_key_can_send_a_body_of_the_largest_size_under_the_smallest_budget() {
    let (engine, _more) = engine();
    let gateway = limited("body = '2 MiB'\nbodies = '2 MiB'", &engine);
    let bare = chat(json!({"stop": [""]})).to_string();
    let body = chat(json!({"stop": ["x".repeat(2 * MIB - bare.len())]})).to_string();
    assert_eq!(gateway.send("POST", CHAT, &[KEY_A], &body).status, 200);
}

#[test]
fn the_copy_of_a_large_parameter_counts_for_as_long_as_it_is_kept() {
    let (engine, more) = engine();
    let gateway = limited("", &engine);
    let schema =
        json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "x".repeat(MIB)}}});
    let mut socket = connect(&gateway.url);
    post(&mut socket, AS_A, chat(json!({"stream": true, "response_format": schema})).to_string());
    read_until(&mut socket, TOKEN);
    wait_for_held(&gateway, "held_bytes", "a", |held| (MIB..MIB + 1000).contains(&held));
    drop(more);
    finish(&mut socket);
    wait_for_held(&gateway, "held_bytes", "a", |held| held == 0);
}

#[test]
fn a_large_parameter_is_refused_where_only_its_body_would_fit() {
    let (engine, _more) = engine();
    let gateway = limited("body = '1 MiB'\nbodies = '2 MiB'", &engine);
    let _stalled = stall(&gateway, AS_B, padded(1000).as_bytes());
    wait_for_held(&gateway, "held_bytes", "b", |held| held > 0);
    let stop = chat(json!({"stop": ["x".repeat(MIB / 2)]})).to_string();
    let statuses = [padded(MIB / 2), stop].map(|body| gateway.send("POST", CHAT, &[KEY_A], &body).status);
    assert_eq!(statuses, [200, 503]);
}

#[test]
fn an_event_that_has_no_room_ends_its_stream_and_blames_no_backend() {
    let engine = Scripted::vllm(|_, socket| {
        begin_stream(socket);
        chunk(socket, TOKEN);
        chunk(socket, TOKEN.replace("\"a\"", &format!("\"{}\"", "a".repeat(8 * MIB))));
    });
    let gateway = limited("body = '1 MiB'\nbodies = '2 MiB'", &engine);
    let mut socket = connect(&gateway.url);
    post(&mut socket, AS_A, chat(json!({"stream": true})).to_string());
    let record = &gateway.records(1)[0];
    assert_eq!([&record["outcome"], &record["error"]["code"]], ["shed", "overloaded"]);
    assert_eq!(gateway.metric("backend_failures_total", &[]), None);
}

#[test]
fn connections_without_a_key_keep_no_key_out() {
    let (engine, _more) = engine();
    let gateway = limited("connections = 16", &engine);
    // More than the lobby holds stay silent, and others have had their 401.
    let _silent = [(); 200].map(|()| connect(&gateway.url));
    let _refused = [(); 20].map(|()| {
        let mut socket = connect(&gateway.url);
        post(&mut socket, "", padded(200));
        assert_eq!(hear(&mut socket).0, 401);
        socket
    });
    assert!((0..10).all(|_| ask(&gateway, &[KEY_B]).status == 200));
}

#[test]
fn a_key_loses_its_oldest_idle_connections_and_another_keeps_its_own() {
    let (engine, _more) = engine();
    let gateway = limited("connections = 16", &engine);
    let served = |socket: &mut TcpStream, key| {
        post(socket, key, padded(200));
        assert_eq!(hear(socket).0, 200);
    };
    let idle = |key| {
        let mut socket = connect(&gateway.url);
        served(&mut socket, key);
        socket
    };
    let mut of_b = idle(AS_B);
    let mut of_a = [AS_A; 40].map(idle);
    assert_eq!(rest(&mut of_a[0]), "");
    served(&mut of_a[39], AS_A);
    served(&mut of_b, AS_B);
    let _more_of_b = [AS_B; 4].map(idle);
}

#[test]
fn a_key_with_all_the_streams_that_it_can_get_loses_its_newest_to_another() {
    let (engine, more) = engine();
    let gateway = limited("connections = 16", &engine);
    let (mut of_a, refused) = flood_with_streams(&gateway);
    assert_eq!(of_a.len(), 14);
    assert!(
        refused.contains("(limits.connections), and this key is among those that use the most"),
        "{refused}"
    );
    wait_for_held(&gateway, "held_connections", "a", |held| held == 14);
    wait_for_held(&gateway, "held_connections", "", |held| held == 0);
    let mut of_b = [(); 4].map(|()| streaming(&gateway, AS_B));
    for cut in &gateway.records(3)[1..] {
        assert_eq!([&cut["key"], &cut["outcome"], &cut["error"]["code"]], ["a", "shed", "overloaded"]);
    }
    eventually(|| gateway.finding("connections_full"));
    drop(more);
    of_a[..12].iter_mut().chain(&mut of_b).for_each(finish);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn on_one_http2_connection_each_stream_is_its_own_keys_and_only_the_largest_loses_one() {
    let (engine, more) = engine();
    let gateway = limited("connections = 16", &engine);
    let client = handshake(tcp(&gateway).await).await;
    let mut replies = Vec::new();
    for key in [KEY_A; 15].into_iter().chain([KEY_B; 3]) {
        let reply = call(&client, &[key], chat(json!({"stream": true})).to_string()).await;
        replies.push(reply);
    }
    drop(more);
    let mut endings = Vec::new();
    for reply in replies {
        endings.push((reply.status().as_u16(), drain(reply.into_body()).await.1));
    }
    let expected = [vec![(200, true); 13], vec![(200, false), (503, true)], vec![(200, true); 3]];
    assert_eq!(endings, expected.concat());
}
