use std::collections::BTreeSet;
use std::io::Write;
use std::sync::mpsc;
use std::{fs, thread};

use serde_json::json;

use crate::rig::{Rig, Server, chat, parse, post, text, wait_until};

#[test]
fn fifty_kills_under_load_lose_no_request_that_a_client_saw_finish() {
    let rig = Rig::new("required = true\nrotate_size = '32KiB'");
    let mut finished = BTreeSet::new();
    for round in 0..50 {
        let gateway = rig.serve();
        let (seen, ids) = mpsc::channel();
        let bodies =
            [chat(json!({})), chat(json!({"stream": true})), chat(json!({"stream": true})), "{".into()];
        for body in bodies {
            let url = gateway.url.clone();
            let seen = seen.clone();
            let replies = (0..1000).map_while(move |_| post(&url, &body, "theirs"));
            thread::spawn(move || replies.for_each(|reply| seen.send(reply.id).unwrap()));
        }
        drop(seen);
        finished.extend(ids.iter().take(5 + round % 20));
        drop(gateway);
        finished.extend(ids);
    }
    rig.record(0);
    let recorded: Vec<_> =
        rig.lines("request").iter().map(|line| line["id"].as_str().unwrap().to_owned()).collect();
    let distinct = BTreeSet::from_iter(recorded.iter().cloned());
    assert!(finished.len() >= 500 && finished.is_subset(&distinct) && distinct.len() == recorded.len());
    assert_eq!(rig.intact()["unclean_stops"], 50);
    println!("{} requests finished, {} were recorded", finished.len(), recorded.len());
}

#[test]
fn the_next_start_mends_a_torn_line_and_records_the_unclean_stop() {
    let rig = Rig::new("required = true");
    rig.serve().chat(json!({})).unwrap();
    let mut file = fs::File::options().append(true).open(&rig.segments()[0]).unwrap();
    file.write_all(b"{\"v\":1,\"inst").unwrap();
    rig.record(1);
    assert_eq!(rig.lines("unclean_stop")[0]["torn_bytes"], 12);
    assert_eq!(rig.intact()["requests"], 2);
}

#[test]
fn a_crash_that_two_starts_note_counts_once() {
    let rig = Rig::new("");
    drop(rig.serve());
    let file = rig.segments().remove(0);
    let left = rig.text();
    let gateway = rig.serve();
    wait_until(|| !file.exists());
    gateway.stop();
    // As if that start had ended before it compressed the segment.
    fs::remove_file(file.with_added_extension("zst")).unwrap();
    fs::write(&file, left).unwrap();
    rig.record(0);
    assert_eq!((rig.lines("unclean_stop").len(), &rig.intact()["unclean_stops"]), (2, &json!(1)));
}

#[test]
fn replicas_share_a_folder_and_a_start_leaves_a_living_one_alone() {
    let rig = Rig::new("rotate_size = '8KiB'");
    let first = rig.serve();
    for _ in 0..3 {
        for _ in 0..4 {
            first.chat(json!({}));
        }
        rig.record(2);
    }
    first.stop();
    let verdict = rig.intact();
    assert_eq!([&verdict["requests"], &verdict["unclean_stops"], &verdict["lost"]], [18, 0, 0]);
}

#[test]
fn a_failing_disk_gives_a_counted_gap_and_a_finding_that_clears() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    fs::rename(rig.path("audit"), rig.path("away")).unwrap();
    for _ in 0..5 {
        assert_eq!(gateway.chat(json!({})).unwrap().status, 200);
    }
    wait_until(|| gateway.admin("/api/findings").contains("audit_failing"));
    fs::rename(rig.path("away"), rig.path("audit")).unwrap();
    wait_until(|| !gateway.admin("/api/findings").contains("audit_failing"));
    let metrics = gateway.admin("/metrics");
    gateway.stop();
    let lost = rig.intact()["lost"].as_u64().unwrap();
    assert!(lost > 0 && lost + rig.lines("request").len() as u64 >= 5);
    assert!(metrics.contains(&format!("tokenweir_audit_lost_total {lost}\n")), "{metrics}");
}

#[test]
fn a_required_log_that_fails_lets_no_reply_end_well_and_then_recovers() {
    let rig = Rig::new("required = true");
    let gateway = rig.serve();
    for first in [json!({}), json!({"stream": true}), json!({"model": "unknown"})] {
        fs::rename(rig.path("audit"), rig.path("away")).unwrap();
        assert!(gateway.chat(first).is_none_or(|reply| reply.status == 503));
        let reply = gateway.chat(json!({})).unwrap();
        assert!(reply.status == 503 && reply.body.contains("audit_failing"));
        assert!(gateway.admin("/readyz").contains("audit log"));
        fs::rename(rig.path("away"), rig.path("audit")).unwrap();
        wait_until(|| gateway.chat(json!({})).unwrap().status == 200);
    }
    gateway.stop();
    assert!(rig.intact()["lost"].as_u64() >= Some(6));
}

#[test]
fn a_disk_that_hangs_counts_as_failing_until_it_answers() {
    let rig = Rig::new("required = true");
    let gateway = rig.serve();
    let key = rig.path("audit/audit.key");
    fs::copy(&key, rig.path("saved")).unwrap();
    // The writer reads the key each second, and reading a FIFO blocks as a hung disk does.
    assert!(std::process::Command::new("mkfifo").arg(rig.path("fifo")).status().unwrap().success());
    fs::rename(rig.path("fifo"), &key).unwrap();
    let mut fifo = fs::File::options().read(true).write(true).open(&key).unwrap();
    gateway.await_finding("audit_failing", "has not answered");
    assert!(gateway.admin("/readyz").contains("audit log"));
    fs::rename(rig.path("saved"), &key).unwrap();
    std::io::Write::write_all(&mut fifo, &fs::read(&key).unwrap()).unwrap();
    drop(fifo);
    wait_until(|| gateway.finding("audit_failing").is_none());
    gateway.serves(1);
    gateway.stop();
    let verified = rig.intact();
    assert_eq!([&verified["requests"], &verified["lost"]], [1, 0]);
}

#[test]
fn a_write_that_stops_half_way_leaves_no_torn_line() {
    let rig = Rig::new("required = true");
    let mut limited = std::process::Command::new("sh");
    let script = "trap '' XFSZ; ulimit -f 16; exec \"$0\" serve --config t.toml";
    let gateway =
        Server::start(limited.args(["-c", script, env!("CARGO_BIN_EXE_tokenweir")]).current_dir(&rig.home));
    wait_until(|| gateway.chat(json!({})).unwrap().status == 503);
    wait_until(|| gateway.chat(json!({})).unwrap().status == 200);
    gateway.stop();
    assert!(rig.intact()["lost"].as_u64() > Some(0));
}

#[test]
fn follow_lists_each_request_once_across_rotation() {
    let rig = Rig::new("rotate_size = '4KiB'");
    let gateway = rig.serve();
    let out = fs::File::create(rig.path("followed")).unwrap();
    let mut follower = rig.command("audit list --follow --json").stdout(out).spawn().unwrap();
    let caught_up = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let step = |_| {
            let id = gateway.chat(json!({})).unwrap().id;
            wait_until(|| text(&rig.path("followed")).contains(&id));
            id
        };
        (0..6).map(step).collect::<Vec<_>>()
    }));
    follower.kill().and_then(|()| follower.wait()).unwrap();
    let listed = parse(&text(&rig.path("followed")));
    assert_eq!(
        listed.iter().map(|line| line["id"].as_str().unwrap()).collect::<Vec<_>>(),
        caught_up.unwrap()
    );
}

#[test]
fn a_rotation_that_fails_is_a_finding_and_loses_nothing() {
    let rig = Rig::new("rotate_size = '32KiB'");
    let gateway = rig.serve();
    let first = rig.segments().remove(0).display().to_string();
    let blocked = first.replace("1.jsonl", "2.jsonl.part");
    fs::create_dir(&blocked).unwrap();
    for _ in 0..60 {
        gateway.chat(json!({})).unwrap();
    }
    wait_until(|| gateway.admin("/api/findings").contains("audit_rotation_failing"));
    fs::remove_dir(&blocked).unwrap();
    wait_until(|| !gateway.admin("/api/findings").contains("audit_rotation_failing"));
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 60);
}

#[test]
fn a_segment_that_cannot_be_compressed_is_a_finding() {
    let rig = Rig::new("rotate_size = '4KiB'");
    let gateway = rig.serve();
    let open = rig.segments().pop().unwrap();
    std::fs::create_dir(open.with_added_extension("zst")).unwrap();
    wait_until(|| {
        gateway.chat(json!({})).is_some() && gateway.admin("/api/findings").contains("audit_upkeep_failing")
    });
    assert!(open.exists());
}
