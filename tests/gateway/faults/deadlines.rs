//! Each wait has its own deadline, and a healthy reply has none.

use std::sync::mpsc;
use std::thread::sleep;

use super::*;

const SHORT: &str =
    "[deadlines]\nfirst_token = '1s'\nsilence = '1s'\nread = '1s'\nidle = '1s'\nconnect = '1s'";

#[test]
fn no_first_token_gives_504_and_is_not_tried_elsewhere() {
    let (closed, closings) = mpsc::channel();
    let rig = Rig::of(2, "[deadlines]\nfirst_token = '500ms'", move |before, _, socket| {
        if before == 1 {
            begin_stream(socket);
        }
        stay_silent(socket);
        closed.send(()).unwrap();
    });
    for _ in 0..2 {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_eq!((reply.status, &*ending(&rig.gateway, &reply)), (504, "timeout first_token_timeout"));
        assert!(reply.text.contains("within 500ms (deadlines.first_token)"), "{}", reply.text);
        eventually(|| closings.try_recv().ok());
    }
    assert_eq!((rig.attempts().iter().sum::<usize>(), rig.gateway.finding("backend_down")), (2, None));
}

#[test]
fn opening_events_and_pings_are_no_first_token() {
    const NAMED: &str = "event: ping\ndata: {}\n\n";
    let rig = Rig::one("[deadlines]\nfirst_token = '1s'", |_, socket| {
        stream(socket, &[ROLE]);
        while write!(socket, "{:x}\r\n{PING}{NAMED}\r\n", PING.len() + NAMED.len()).is_ok() {
            sleep(Duration::from_millis(50));
        }
    });
    let mut reply = rig.gateway.chat(json!({"stream": true}));
    reply.text = reply.text.replace(NAMED, "").replace(PING, "");
    assert_cut_after(&reply, ROLE, "first_token_timeout");
    assert_eq!(ending(&rig.gateway, &reply), "timeout first_token_timeout");
}

#[test]
fn silence_ends_a_stream_with_an_error_event_and_a_reply_with_504() {
    let rig = Rig::of(1, "[deadlines]\nsilence = '500ms'", |before, _, socket| {
        match before {
            0 => stream(socket, &[TOKEN]),
            _ => write!(socket, "HTTP/1.1 200 \r\ncontent-length: 9\r\n\r\n{{").unwrap(),
        }
        stay_silent(socket);
    });
    let replies = [true, false].map(|streams| rig.gateway.chat(json!({"stream": streams})));
    assert_cut_after(&replies[0], TOKEN, "silence_timeout");
    assert_eq!(replies[1].status, 504);
    assert_eq!(replies.map(|reply| ending(&rig.gateway, &reply)), ["timeout silence_timeout"; 2]);
}

#[test]
fn a_long_prefill_is_no_silence() {
    let rig = Rig::one("[deadlines]\nsilence = '1s'", |_, socket| {
        stream(socket, &[ROLE]);
        sleep(Duration::from_secs(2));
        chunk(socket, [TOKEN, DONE].concat());
    });
    assert_eq!(rig.gateway.chat(json!({"stream": true})).text, [ROLE, TOKEN, DONE].concat());
}

#[test]
fn a_healthy_long_reply_outlives_every_deadline() {
    const UNKNOWN: &str = "data: {\"choices\":[{\"delta\":{\"audio\":\"a\"}}]}\n\n";
    let rig = Rig::one(SHORT, |request, socket| {
        let body = request.json();
        let Some(events) = body["events"].as_array() else {
            // Some servers send the head at once.
            let head =
                format!("HTTP/1.1 200 \r\nconnection: close\r\ncontent-length: {}\r\n\r\n", WHOLE.len());
            let (early, late) = head.split_at(if body["head_first"] == true { head.len() } else { 0 });
            write!(socket, "{early}").unwrap();
            sleep(Duration::from_secs(3));
            return write!(socket, "{late}{WHOLE}").unwrap();
        };
        stream(socket, &[events[0].as_str().unwrap()]);
        for _ in 0..60 {
            sleep(Duration::from_millis(50));
            chunk(socket, events[1].as_str().unwrap());
        }
        chunk(socket, DONE);
    });
    let streams = [[TOKEN, TOKEN], [TOKEN, PING], [UNKNOWN, UNKNOWN]]
        .map(|events| json!({"stream": true, "events": events}));
    let others = [true, false].map(|head_first| json!({"head_first": head_first}));
    for reply in chat_at_once(&rig.gateway, streams.into_iter().chain(others).map(chat)) {
        assert_eq!((reply.cut, &*ending(&rig.gateway, &reply)), (false, "ok"), "{}", reply.text);
    }
}

#[test]
fn a_slow_reader_is_not_the_engines_silence() {
    let (flood, rig) = Flood::rig("[deadlines]\nsilence = '1s'");
    let socket = rig.gateway.open(&chat(json!({"stream": true})));
    let wanted = flood.blocked() as u64 + 1_000_000;
    assert_eq!(std::io::copy(&mut socket.take(wanted), &mut std::io::sink()).unwrap(), wanted);
    assert_eq!(rig.gateway.records(1)[0]["outcome"], "client_closed");
}

#[test]
fn a_connection_that_is_not_accepted_gives_504() {
    let rig = Rig::one("[deadlines]\nconnect = '300ms'", serve);
    let address = rig.backends[0].url.trim_start_matches("http://").parse().unwrap();
    let door = rig.backends[0].door.lock().unwrap();
    // The second try keeps a stall of this thread from passing for a full backlog.
    let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(200));
    let backlog: Vec<_> = (0..5000).map_while(|_| connect().or_else(|_| connect()).ok()).collect();
    let reply = rig.gateway.chat(json!({}));
    assert_eq!((reply.status, &*ending(&rig.gateway, &reply)), (504, "timeout connect_timeout"));
    drop((backlog, door));
    eventually(|| (rig.gateway.chat(json!({})).status == 200).then_some(()));
}
