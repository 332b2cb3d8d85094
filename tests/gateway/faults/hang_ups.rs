//! Clients that leave. Nothing here has a deadline that could close the engine's connection in their stead.

use std::net::Shutdown;
use std::sync::mpsc;

use super::*;

const NO_DEADLINES: &str = "[deadlines]\nfirst_token = 'off'\nsilence = 'off'";

#[test]
fn a_hang_up_at_any_stage_reaches_a_silent_engine_and_leaves_one_record() {
    // Whether the request streams, what the engine does, and what the client has seen of that.
    type Stage = (bool, fn(&mut TcpStream), &'static [&'static str]);
    let stages: [Stage; 6] = [
        (false, |_| {}, &[]),
        (false, |socket| write!(socket, "HTTP/1.1 200 \r\ncontent-length: 9\r\n\r\n{{").unwrap(), &[]),
        (true, |_| {}, &[]),
        (true, begin_stream, &[]),
        (true, |socket| stream(socket, &[ROLE]), &[ROLE]),
        (true, |socket| stream(socket, &[TOKEN; 3]), &[TOKEN; 3]),
    ];
    let (tell, told) = mpsc::channel();
    let rig = Rig::of(2, NO_DEADLINES, move |before, _, socket| {
        stages[before / 2].1(socket);
        tell.send("waiting").unwrap();
        stay_silent(socket);
        tell.send("closed").unwrap();
    });
    let cases = stages.into_iter().flat_map(|stage| [(stage, Shutdown::Both), (stage, Shutdown::Write)]);
    for (before, ((streams, _, seen), how)) in cases.enumerate() {
        let mut socket = rig.gateway.open(&chat(json!({"stream": streams})));
        assert_eq!(eventually(|| told.try_recv().ok()), "waiting");
        seen.iter().for_each(|event| drop(read_until(&mut socket, event)));
        assert_eq!(rig.gateway.metric("requests_in_flight", &[]), Some(1.0));
        socket.shutdown(how).unwrap();
        assert_eq!(eventually(|| told.try_recv().ok()), "closed");
        let records = rig.gateway.records(before + 1);
        assert_eq!((records.len(), &records[before]["outcome"]), (before + 1, &json!("client_closed")));
        eventually(|| (rig.gateway.metric("requests_in_flight", &[]) == Some(0.0)).then_some(()));
    }
    assert_eq!((rig.attempts().iter().sum::<usize>(), rig.gateway.finding("backend_down")), (12, None));
}

#[test]
fn a_hang_up_reaches_the_engine_while_the_clients_socket_is_full() {
    for resets in [true, false] {
        let (flood, rig) = Flood::rig(NO_DEADLINES);
        let socket = rig.gateway.open(&chat(json!({"stream": true})));
        flood.blocked();
        if resets {
            drop(socket);
        } else {
            socket.shutdown(Shutdown::Write).unwrap();
        }
        eventually(|| flood.is_closed.load(Ordering::SeqCst).then_some(()));
        assert_eq!(rig.gateway.records(1)[0]["outcome"], "client_closed");
    }
}

#[test]
fn a_client_that_has_left_before_we_read_its_request_leaves_a_record() {
    let rig = Rig::one(NO_DEADLINES, |_, socket| stay_silent(socket));
    rig.gateway.process.signal("STOP");
    (0..20).for_each(|n| drop(rig.gateway.open(&nth_chat(n, n % 2 == 0))));
    rig.gateway.process.signal("CONT");
    assert!(rig.gateway.records(20).iter().all(|record| record["outcome"] == "client_closed"));
}

#[test]
fn a_hang_up_in_the_middle_of_the_body_reaches_no_engine() {
    let rig = Rig::one("", serve);
    let mut socket = TcpStream::connect(rig.gateway.url.trim_start_matches("http://")).unwrap();
    write!(socket, "POST {CHAT} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 99\r\n\r\n")
        .unwrap();
    read_until(&mut socket, "100 Continue");
    write!(socket, "{{}}").unwrap();
    drop(socket);
    assert_eq!((&rig.gateway.records(1)[0]["outcome"], rig.attempts()), (&json!("client_closed"), vec![0]));
}
