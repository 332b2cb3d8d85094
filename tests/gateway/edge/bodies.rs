//! The ways in which a body may come.

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const GZIP: &str = "content-encoding: gzip\r\n";

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn post_in_chunks(socket: &mut TcpStream, headers: &str, body: &[u8], size: usize) {
    socket.write_all(head(&format!("{headers}transfer-encoding: chunked\r\n")).as_bytes()).unwrap();
    body.chunks(size).chain([&[][..]]).for_each(|piece| chunk(socket, piece));
}

#[test]
fn chunked_and_gzip_bodies_reach_the_engine_plain_and_under_the_rules() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[models.mock]\nforce = { top_k = 7 }", &engine.url), &[]);
    let (body, mut socket) = (padded(100_000), connect(&gateway.url));
    let ways: [&dyn Fn(&mut TcpStream); 6] = [
        &|socket| post(socket, "", &body),
        &|socket| post(socket, "content-encoding: identity\r\n", &body),
        &|socket| post_in_chunks(socket, "", body.as_bytes(), 999),
        &|socket| post(socket, "Content-Encoding: GZIP\r\n", gzip(&body)),
        &|socket| post(socket, GZIP, [gzip(&body[..50]), gzip(&body[50..])].concat()),
        &|socket| post_in_chunks(socket, GZIP, &gzip(&body), 1),
    ];
    for (index, way) in ways.iter().enumerate() {
        way(&mut socket);
        assert_eq!(hear(&mut socket), (200, WHOLE.into()), "{index}");
        let received = engine.received();
        assert!(
            received[index].body == received[0].body && !received[index].head.contains("content-encoding")
        );
        assert!(!received[index].head.contains("transfer-encoding"));
    }
    let sent: Value = serde_json::from_slice(&engine.received()[0].body).unwrap();
    assert!(
        sent["top_k"] == 7 && sent["padding"] == serde_json::from_str::<Value>(&body).unwrap()["padding"]
    );
}

#[test]
fn a_body_that_we_cannot_decode_is_refused_with_the_cause() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("", &engine.url), &[]);
    let whole = gzip(&padded(5000));
    let mut damaged = whole.clone();
    damaged[whole.len() - 6] ^= 1;
    let not_gzip = "400 malformed_body: the body is not whole and valid gzip";
    for (headers, body, says) in [
        (GZIP, padded(200).into_bytes(), not_gzip),
        (GZIP, whole[..whole.len() - 4].to_vec(), not_gzip),
        (GZIP, damaged, not_gzip),
        (GZIP, [&whole[..], b"more"].concat(), not_gzip),
        ("content-encoding: br\r\n", whole.clone(), "415 unknown_encoding: send the body as it is"),
        ("content-encoding: gzip, gzip\r\n", whole.clone(), "415 unknown_encoding"),
    ] {
        let mut socket = connect(&gateway.url);
        post(&mut socket, headers, body);
        let told = refusal(hear(&mut socket));
        assert!(told.starts_with(says), "{told}");
    }
    assert_eq!((gateway.records(6).len(), engine.received().len()), (6, 0));
}

#[test]
fn the_limit_holds_to_the_byte_however_the_body_comes() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[limits]\nbody = '64 KiB'", &engine.url), &[]);
    let ways: [fn(&mut TcpStream, &str); 3] = [
        |socket, body| post(socket, "", body),
        |socket, body| post_in_chunks(socket, "", body.as_bytes(), 4000),
        |socket, body| post(socket, GZIP, gzip(body)),
    ];
    for way in ways {
        // The last is still being sent when it is refused.
        let [at, over, far_over] = [65_536, 65_537, 8 << 20].map(|size| {
            let mut socket = connect(&gateway.url);
            way(&mut socket, &padded(size));
            hear(&mut socket)
        });
        assert_eq!(at.0, 200);
        assert_eq!([over, far_over].map(refusal), ["413 body_too_large: the body is over 64 KiB"; 2]);
    }
    assert_eq!((gateway.records(9).len(), engine.received().len()), (9, 3));
}

#[test]
fn a_client_that_asks_first_is_told_to_go_on_or_refused_unsent() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("[limits]\nbody = '1 KiB'", &engine.url), &[]);
    let mut socket = connect(&gateway.url);
    let asking = |length| head(&format!("expect: 100-continue\r\ncontent-length: {length}\r\n"));
    socket.write_all(asking(1000).as_bytes()).unwrap();
    assert_eq!(hear(&mut socket).0, 100);
    socket.write_all(padded(1000).as_bytes()).unwrap();
    assert_eq!(hear(&mut socket).0, 200);
    socket.write_all(asking(2000).as_bytes()).unwrap();
    assert_eq!(hear(&mut socket).0, 413);
}

/// With one worker, a stream that waited for the large body would pass an event or two at most.
#[test]
fn a_stream_flows_while_a_large_body_is_planned() {
    let (engine, more) = engine();
    let dir = folder(&pooled("", &engine.url), &[]);
    let gateway = Gateway::start_under(&[("TOKIO_WORKER_THREADS", "1")], &["--config", "gateway.toml"], dir);
    let mut stream = streaming(&gateway, "");
    let mut pass_event = || {
        more.send(()).unwrap();
        read_until(&mut stream, TOKEN);
    };
    let mut twenty_pass = |messages: usize| {
        // Only a whole plan finds its top_p out of range, and the refusal marks the plan's end.
        let messages = r#"{"role":"user","content":"\u00e9"},"#.repeat(messages);
        let body = format!(r#"{{"model":"mock","messages":[{messages}{{}}],"top_p":7"#);
        let mut large = connect(&gateway.url);
        write!(large, "{}{body}", head(&format!("content-length: {}\r\n", body.len() + 1))).unwrap();
        // Each gives the gateway a turn to read what is still in the socket.
        (0..200).for_each(|_| pass_event());
        large.write_all(b"}").unwrap();
        large.set_nonblocking(true).unwrap();
        let passed = (0..20).take_while(|_| large.peek(&mut [0]).is_err()).map(|_| pass_event()).count();
        large.set_nonblocking(false).unwrap();
        assert!(refusal(hear(&mut large)).starts_with("400 invalid_value: top_p"));
        passed == 20
    };
    // A fast build needs a larger body to be busy for that long.
    assert!([40_000, 200_000, 1_600_000].into_iter().any(&mut twenty_pass));
}
