//! Signals, and bodies that are large or odd.

use std::sync::{Mutex, mpsc};

use super::*;

/// Eight open streams, each of which ends when it is told to.
fn eight_streams() -> (Rig, Vec<TcpStream>, mpsc::Sender<()>) {
    let (go_on, wait) = mpsc::channel();
    let wait = Mutex::new(wait);
    let rig = Rig::one("", move |_, socket| {
        stream(socket, &[TOKEN]);
        wait.lock().unwrap().recv().ok();
        [DONE, ""].into_iter().for_each(|piece| chunk(socket, piece));
    });
    let mut sockets: Vec<_> = (0..8).map(|n| rig.gateway.open(&nth_chat(n, true))).collect();
    sockets.iter_mut().for_each(|socket| drop(read_until(socket, TOKEN)));
    (rig, sockets, go_on)
}

fn assert_all_finish(gateway: &Gateway, mut sockets: Vec<TcpStream>, go_on: mpsc::Sender<()>) {
    drop(go_on);
    sockets.iter_mut().for_each(|socket| drop(read_until(socket, "[DONE]\n\n\r\n0\r\n\r\n")));
    assert!(gateway.records(8).iter().all(|record| record["outcome"] == "ok"));
}

#[test]
fn sigterm_fails_readiness_lets_eight_streams_finish_and_closes_the_log() {
    let (Rig { mut gateway, .. }, sockets, go_on) = eight_streams();
    gateway.process.signal("TERM");
    eventually(|| (gateway.get("/readyz").status == 503).then_some(()));
    assert_all_finish(&gateway, sockets, go_on);
    assert!(gateway.process.child.wait().unwrap().success());
    assert_eq!(gateway.entries("stop").len(), 1);
}

#[test]
fn sighup_reloads_under_eight_streams() {
    let (Rig { gateway, .. }, sockets, go_on) = eight_streams();
    gateway.process.signal("HUP");
    eventually(|| gateway.entries("reload").pop());
    assert_eq!(gateway.metric("requests_in_flight", &[]), Some(8.0));
    assert_all_finish(&gateway, sockets, go_on);
}

#[test]
fn a_key_that_is_sent_twice_passes_with_a_warning_where_there_are_no_rules() {
    let rig = Rig::one("", serve);
    for (before, key) in ["top_p", "unheard_of"].into_iter().enumerate() {
        let body = chat(json!({key: 0.25})).to_string().replace("0.25", &format!("0.25,\"{key}\":0.5"));
        let reply = rig.gateway.send("POST", CHAT, &[], &body);
        let warnings = reply.header("x-tokenweir-warnings");
        assert!(warnings.contains(&format!("duplicate;field=\"{key}\"")), "{warnings}");
        assert_eq!((reply.status, &rig.backends[0].received()[before].body), (200, &body.into_bytes()));
    }
}

#[test]
fn a_body_of_100_mb_passes_once_the_limit_is_raised() {
    let rig = Rig::one("[limits]\nbody = '128 MiB'", |_, socket| answer(socket, 200, WHOLE));
    let body = chat(json!({"padding": "PAD"})).to_string().replace("PAD", &"x".repeat(100_000_000));
    assert_eq!(rig.gateway.send("POST", CHAT, &[], &body).status, 200);
    assert!(rig.backends[0].received()[0].body == body.as_bytes());
}

#[test]
fn an_open_stream_does_not_hold_its_requests_body() {
    let rig = Rig::one("[limits]\nbody = '64 KiB'\nbodies = '64 KiB'", |_, socket| {
        stream(socket, &[TOKEN]);
        stay_silent(socket);
    });
    let open = |_| {
        let mut socket = rig.gateway.open(&chat(json!({"stream": true, "padding": "x".repeat(40_000)})));
        read_until(&mut socket, TOKEN);
        socket
    };
    let _sockets = [(); 3].map(open);
    assert_eq!(rig.gateway.metric("requests_in_flight", &[]), Some(3.0));
}
