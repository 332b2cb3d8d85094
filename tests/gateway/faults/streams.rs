//! Streams that break, carry an error, or find no reader.

use std::sync::{Mutex, mpsc};

use super::*;

#[test]
fn a_streams_bytes_pass_unchanged_wherever_it_is_split() {
    const SENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"é\\u00e9🙂\"}}]}\r\n\r\n: ping\n\n\
                        id: 7\ndata:{\"choices\":\ndata: [{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
    let rig = Rig::of(1, "", |before, _, socket| {
        begin_stream(socket);
        let (start, rest) = SENT.as_bytes().split_at(before + 1);
        // What follows the first split comes in pieces of that size.
        [start]
            .into_iter()
            .chain(rest.chunks(start.len()))
            .chain([&[][..]])
            .for_each(|piece| chunk(socket, piece));
    });
    for at in 1..=SENT.len() {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_eq!((&*reply.text, reply.cut), (SENT, false), "split at {at}");
    }
    assert!(rig.gateway.records(SENT.len()).iter().all(|record| record["outcome"] == "ok"));
}

#[test]
fn a_backend_killed_mid_stream_gives_an_error_event_and_a_cut() {
    let mock = Mock::start(&["--token-ms", "50"]);
    let gateway = Gateway::before(&[&mock.url], "");
    let mut socket = gateway.open(&chat(json!({"stream": true, "max_tokens": 9000, "ignore_eos": true})));
    read_until(&mut socket, "data: ");
    drop(mock);
    let mut rest = String::new();
    socket.read_to_string(&mut rest).unwrap();
    assert!(rest.ends_with("\"code\":\"broken_reply\"}}\n\n\r\n") && !rest.contains("DONE"), "{rest}");
    assert_eq!(gateway.records(1)[0]["outcome"], "truncated");
}

#[test]
fn half_a_tool_call_is_not_sent_again_and_the_client_can_tell() {
    const CALL: &str =
        "data: {\"choices\":[{\"delta\":{\"tool_calls\":[{\"function\":{\"arguments\":\"{\\\"pa\"}}]}}]}\n\n";
    const HALF: &str = "data: {\"choices\":[{\"del";
    let endings: [&[&str]; 4] = [&[CALL], &[CALL, HALF], &[CALL, ""], &[CALL, HALF, ""]];
    let rig = Rig::of(2, "", move |before, _, socket| stream(socket, endings[before]));
    for sent in 1..=endings.len() {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_cut_after(&reply, CALL, "broken_reply");
        assert_eq!(ending(&rig.gateway, &reply), "truncated broken_reply");
        assert_eq!(rig.attempts().iter().sum::<usize>(), sent);
    }
}

#[test]
fn our_error_is_an_event_of_its_own_after_one_that_lacks_its_end() {
    let rig = Rig::one("", |_, socket| stream(socket, &[TOKEN, TOKEN.trim_end(), ""]));
    assert_cut_after(&rig.gateway.chat(json!({"stream": true})), &TOKEN.repeat(2), "broken_reply");
}

#[test]
fn a_finish_reason_ends_a_stream_only_if_it_has_one_answer() {
    const STOP: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
    let rig = Rig::one("", |_, socket| stream(socket, &[TOKEN, STOP, ""]));
    let endings = [1, 2].map(|n| ending(&rig.gateway, &rig.gateway.chat(json!({"stream": true, "n": n}))));
    assert_eq!(endings, ["ok", "truncated broken_reply"]);
}

#[test]
fn an_event_that_is_no_json_passes_and_the_record_says_so() {
    const SENT: [&str; 4] = [TOKEN, "data: {\"logprob\":-Infinity}\n\n", DONE, ""];
    let rig = Rig::one("", |_, socket| stream(socket, &SENT));
    let reply = rig.gateway.chat(json!({"stream": true}));
    let record = rig.gateway.record(&reply);
    assert_eq!((reply.text, &record["answer_digest"]), (SENT.concat(), &Value::Null));
    assert_eq!(record["warnings"][0]["code"], "unread_reply");
}

#[test]
fn a_reply_counts_against_the_memory_for_bodies_until_its_client_has_it() {
    let large = WHOLE.replace("\"a\"", &format!("\"{}\"", "a".repeat(20 << 20)));
    let sent = large.clone();
    let rig =
        Rig::one("[limits]\nbody = '1 MiB'\nbodies = '30 MiB'", move |_, socket| answer(socket, 200, &sent));
    let is_read = || {
        let reply = rig.gateway.chat(json!({}));
        assert!(reply.text == large);
        rig.gateway.record(&reply)["finish_reason"] == "stop"
    };
    let mut stalled = rig.gateway.open(&chat(json!({})));
    read_until(&mut stalled, "\r\n\r\n");
    assert!(!is_read());
    drop(stalled);
    eventually(|| is_read().then_some(()));
}

#[test]
fn each_api_gets_the_break_in_its_own_shape() {
    let rig = Rig::one("", |_, socket| stream(socket, &["event: start\ndata: {}\n\n"]));
    for (path, is_named) in [("/v1/completions", false), ("/v1/responses", true), ("/v1/messages", true)] {
        let reply = rig.gateway.post(path, &chat(json!({"stream": true, "prompt": "Hi", "input": "Hi"})));
        assert_cut_after(&reply, "event: start\ndata: {}\n\n", "broken_reply");
        assert_eq!(reply.text.contains("event: error\n"), is_named, "{path}");
        assert_eq!(reply.text.contains("\"sequence_number\":1"), path == "/v1/responses");
    }
}

#[test]
fn an_error_inside_a_stream_passes_unchanged_and_is_never_ok() {
    const ERROR: &str = "data: {\"error\":{\"message\":\"the engine died\",\"code\":503}}\n\n";
    const ABORT: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"abort\"}]}\n\n";
    const STOP: &str = "data: {\"choices\":[{\"index\":1,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
    let streams: [&[&str]; 8] = [
        &[TOKEN, ERROR, DONE, ""],
        &[TOKEN, ERROR, ""],
        &[TOKEN, ABORT, DONE, ""],
        &[TOKEN, ABORT, STOP, DONE, ""],
        &[TOKEN, "event: error\ndata: out of memory\n\n", DONE, ""],
        &[TOKEN, "id: 2\ndata: out of memory\nevent: error\n\n", DONE, ""],
        &[TOKEN, "data: {\"error\":{},\"usage\":{\"prompt_tokens\":5}}\n\n", DONE, ""],
        &[TOKEN, "error: {\"code\":500}\n\n", DONE, ""],
    ];
    let rig = Rig::of(1, "", move |before, _, socket| stream(socket, streams[before]));
    for sent in streams.map(<[&str]>::concat) {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_eq!((&reply.text, reply.cut, &*ending(&rig.gateway, &reply)), (&sent, false, "engine_error"));
    }
}

#[test]
fn what_follows_the_closing_event_does_not_spoil_a_stream() {
    let streams: [&[&str]; 3] = [&[TOKEN, DONE], &[TOKEN, "data: [DONE]", ""], &[TOKEN, DONE, "data: {", ""]];
    let rig = Rig::of(1, "", move |before, _, socket| stream(socket, streams[before]));
    for sent in streams {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_eq!(
            (&reply.text, reply.cut, &*ending(&rig.gateway, &reply)),
            (&sent[..2].concat(), false, "ok")
        );
    }
}

#[test]
fn an_event_over_the_limit_ends_its_stream_however_it_is_split() {
    let large = format!("data: \"{}\"\n\n", "x".repeat(3000));
    let rig = Rig::of(1, "[limits]\nevent = '2 KiB'", move |before, _, socket| match before {
        0 => stream(socket, &[&[TOKEN, &large, DONE].concat(), ""]),
        1 => stream(socket, &[TOKEN, &large[..2500], &large[2500..], DONE, ""]),
        _ => stream(socket, &[&large, DONE, ""]),
    });
    for _ in 0..2 {
        let reply = rig.gateway.chat(json!({"stream": true}));
        assert_cut_after(&reply, TOKEN, "event_too_large");
        assert_eq!(ending(&rig.gateway, &reply), "truncated event_too_large");
    }
    let first = rig.gateway.chat(json!({"stream": true}));
    assert!(first.status == 502 && first.text.contains("over 2 KiB (limits.event)"), "{}", first.text);
}

#[test]
fn a_reply_over_that_limit_passes_unread_and_is_cut_if_it_breaks() {
    let large = format!("{{\"data\":\"{}\"}}", "x".repeat(1 << 20));
    let sent = large.clone();
    let rig = Rig::of(2, "[limits]\nevent = '2 KiB'", move |before, _, socket| match before {
        0 => answer(socket, 200, &sent),
        _ => write!(socket, "HTTP/1.1 200 \r\ncontent-length: {}\r\n\r\n{sent}", sent.len() + 1).unwrap(),
    });
    let whole = rig.gateway.chat(json!({}));
    assert!(whole.text == large && !whole.cut);
    assert_eq!(ending(&rig.gateway, &whole), "ok");
    let broken = rig.gateway.chat(json!({}));
    assert_eq!((broken.cut, &*ending(&rig.gateway, &broken)), (true, "truncated broken_reply"));
}

#[test]
fn a_client_that_takes_gzip_still_gets_each_event_before_the_next_is_sent() {
    let (seen, wait) = mpsc::channel();
    let wait = Mutex::new(wait);
    let events = [ROLE, PING, TOKEN, DONE];
    let rig = Rig::one("", move |_, socket| {
        begin_stream(socket);
        for event in events {
            chunk(socket, event);
            wait.lock().unwrap().recv().ok();
        }
    });
    let body = chat(json!({"stream": true})).to_string();
    let mut socket = TcpStream::connect(rig.gateway.url.trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let head =
        format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\naccept-encoding: gzip\r\ncontent-length: {}", body.len());
    write!(socket, "{head}\r\n\r\n{body}").unwrap();
    for event in events {
        assert!(!read_until(&mut socket, event).contains("content-encoding"));
        seen.send(()).unwrap();
    }
    assert!(!rig.backends[0].received()[0].head.contains("gzip"));
}

#[test]
fn a_client_that_stops_reading_a_210_mb_stream_stops_the_engine() {
    let (flood, rig) = Flood::rig("");
    let mut socket = rig.gateway.open(&chat(json!({"stream": true})));
    // The kernel's buffers for two connections hold most of it.
    let stalled = flood.blocked();
    assert!(stalled < 100_000_000, "the engine wrote {stalled} bytes");
    let more = std::io::copy(&mut (&mut socket).take(stalled as u64 + 1_000_000), &mut std::io::sink());
    assert_eq!(more.unwrap(), stalled as u64 + 1_000_000);
}

#[test]
fn the_gaps_between_outputs_are_counted_however_the_stream_is_split() {
    let rig = Rig::of(1, "", |before, _, socket| match before {
        0 => stream(socket, &[&[TOKEN.repeat(5), DONE.into()].concat(), ""]),
        _ => stream(socket, &[TOKEN, &TOKEN.repeat(3), TOKEN, DONE, ""]),
    });
    for gaps in [4.0, 8.0] {
        rig.gateway.record(&rig.gateway.chat(json!({"stream": true})));
        assert_eq!(rig.gateway.metric("inter_token_latency_seconds_count", &[]), Some(gaps));
    }
}
