//! Callers without a valid key get a few records, and are counted beyond those.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::rig::{Rig, Server, wait_until};

const PREFLIGHT: &str = "origin: http://a\r\naccess-control-request-method: POST\r\n";
/// The start of a request, its headers, and its status.
const KINDS: [(&str, &str, u16); 6] = [
    ("POST /v1/chat/completions", "authorization: Bearer wrong\r\n", 401),
    ("GET /nowhere", "", 401),
    ("BREW /v1/models", "", 401),
    ("POST /tokenweir/feedback", "x-api-key: wrong\r\n", 401),
    ("GET /v1/responses", "upgrade: websocket\r\n", 401),
    ("OPTIONS /v1/chat/completions", PREFLIGHT, 204),
];

fn keyed(audit: &str) -> Rig {
    let rig = Rig::new(audit);
    fs::write(rig.path("a"), "zebrafinch-key").unwrap();
    fs::write(rig.path("b"), "second-key").unwrap();
    rig.configure("[keys.a]\nsecrets = ['file:a']");
    rig
}

fn status(gateway: &Server, start: &str, headers: &str) -> u16 {
    let mut socket = TcpStream::connect(gateway.url.strip_prefix("http://").unwrap()).unwrap();
    let request = format!("{start} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}\r\n");
    socket.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    reply[9..12].parse().unwrap()
}

/// Sends `rounds` of each kind.
fn flood(gateway: &Server, rounds: usize) {
    for (start, headers, expected) in KINDS.iter().cycle().take(rounds * KINDS.len()) {
        assert_eq!(status(gateway, start, headers), *expected, "{start}");
    }
}

fn sum(lines: &[Value], pointer: &str) -> usize {
    lines.iter().filter_map(|line| line.pointer(pointer)?.as_u64()).sum::<u64>() as usize
}

#[test]
fn a_flood_is_counted_exactly_and_costs_no_key_its_record() {
    let rig = keyed("required = true\nstdout = true");
    let gateway = rig.serve();
    flood(&gateway, 50);
    rig.configure("[keys.b]\nsecrets = ['file:b']");
    gateway.reload();
    std::thread::scope(|scope| {
        scope.spawn(|| flood(&gateway, 50));
        gateway.serves(20);
        assert_eq!(status(&gateway, "GET /v1/models", "x-api-key: second-key\r\n"), 200);
    });
    assert_eq!(gateway.metric("requests_total"), 621);
    gateway.stop();

    let (keyed, recorded): (Vec<_>, Vec<_>) =
        rig.lines("request").into_iter().partition(|line| line.get("key").is_some());
    let summaries = rig.lines("keyless");
    let counted = sum(&summaries, "/requests");
    assert_eq!((keyed.len(), recorded.len() + counted), (21, 600));
    // A reload must not have brought a second burst.
    assert!((100..150).contains(&recorded.len()), "{}", recorded.len());
    for (status, sent) in [(401, 500), (204, 100)] {
        let with_record = recorded.iter().filter(|line| line["status"] == status).count();
        assert_eq!(with_record + sum(&summaries, &format!("/statuses/{status}")), sent);
    }
    assert_eq!(fs::read_to_string(rig.path("stdout")).unwrap(), rig.text());

    rig.record(1);
    let verified = rig.intact();
    assert_eq!([&verified["keyless"], &verified["lost"]], [counted, 0]);
    for command in ["list", "export"] {
        let output = rig.audit(command);
        assert!(
            output.code == 0 && output.err.contains(&format!("only counts: {counted}")),
            "{}",
            output.err
        );
    }
}

#[test]
fn counts_outlast_a_failing_disk_and_reach_it_without_a_stop_and_the_report_notes_them() {
    let rig = keyed("");
    rig.configure(
        "[experiments.e]\nunit = ['header:x-request-id']\narms.a.force.top_k = 5\narms.b.force.top_k = 9",
    );
    let gateway = rig.serve();
    gateway.serves(1);
    flood(&gateway, 30);
    wait_until(|| rig.lines("request").len() > 100);
    fs::rename(rig.path("audit"), rig.path("away")).unwrap();
    gateway.await_finding("audit_failing", "");
    flood(&gateway, 30);
    fs::rename(rig.path("away"), rig.path("audit")).unwrap();
    // The few that the rate lets through meanwhile are records, and so part of the gap.
    wait_until(|| sum(&rig.lines("keyless"), "/requests") > 240);
    drop(gateway);
    let report = rig.command("report e --dir audit").output().unwrap();
    assert!(String::from_utf8_lossy(&report.stdout).contains("without a valid key"), "{report:?}");
}
