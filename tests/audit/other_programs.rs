//! What logrotate, an operator or a log shipper may do to the log's files and to its standard output.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::rig::{Rig, Server, chat, parse, post, wait_until};

fn rotate_and_compress(path: &Path) {
    let rotated = path.with_added_extension("1");
    fs::rename(path, &rotated).unwrap();
    fs::File::options().create(true).append(true).open(path).unwrap();
    fs::remove_file(rotated).unwrap();
}

fn delete(path: &Path) {
    fs::remove_file(path).unwrap();
}

fn replace(path: &Path) {
    let other = path.with_added_extension("new");
    fs::write(&other, fs::read_to_string(path).unwrap().replace("\"status\":200", "\"status\":201")).unwrap();
    fs::rename(other, path).unwrap();
}

fn extend(path: &Path) {
    fs::File::options().append(true).open(path).unwrap().write_all(b"a note\n").unwrap();
}

#[test]
fn a_segment_that_is_rotated_deleted_replaced_or_extended_keeps_every_record() {
    for required in [true, false] {
        for alter in [rotate_and_compress, delete, replace, extend] {
            let rig = Rig::new(&format!("required = {required}"));
            let gateway = rig.serve();
            gateway.serves(3);
            alter(&rig.segments()[0]);
            gateway.serves(3);
            gateway.await_finding("audit_segment_altered", "another program");
            gateway.stop();
            rig.record(1);
            let verified = rig.intact();
            assert_eq!([&verified["requests"], &verified["lost"]], [7, 0]);
        }
    }
}

#[test]
fn an_idle_gateway_puts_its_segment_back_and_holds_its_lock() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    gateway.reload();
    let open = rig.segments().remove(0);
    delete(&open);
    wait_until(|| open.exists());
    rig.record(1);
    gateway.serves(1);
    gateway.stop();
    let verified = rig.intact();
    assert_eq!([&verified["requests"], &verified["unclean_stops"]], [2, 0]);
}

#[test]
fn after_copytruncate_no_later_record_is_lost_and_the_gap_counts_the_earlier_lines() {
    let rig = Rig::new("required = true\nstdout = true");
    let gateway = rig.serve();
    gateway.serves(3);
    fs::File::create(&rig.segments()[0]).unwrap();
    gateway.serves(4);
    gateway.await_finding("audit_segment_altered", "truncated");
    gateway.stop();
    assert_eq!(rig.lines("request").len(), 4);
    assert!(rig.audit("verify").out.contains("is missing"));

    // Standard output has each line that was synced, so it serves as a copy that was taken at the last moment.
    let printed = fs::read_to_string(rig.path("stdout")).unwrap();
    let taken = printed.strip_suffix(&rig.text()).unwrap();
    assert_eq!(rig.lines("gap")[0]["lost"], taken.lines().count());
    fs::write(rig.path("copy.1"), taken).unwrap();
    let output = rig.audit("verify --json --dir audit copy.1");
    assert_eq!((output.code, &parse(&output.out)[0]["requests"]), (0, &json!(7)), "{}", output.out);
}

#[test]
fn a_key_that_is_removed_while_in_use_is_written_again() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    delete(&rig.path("audit/audit.key"));
    gateway.await_finding("audit_key_changed", "written again");
    gateway.stop();
    rig.record(1);
    rig.intact();
    assert_eq!(rig.lines("segment")[0]["key_id"], rig.lines("segment")[1]["key_id"]);
}

#[test]
fn a_key_that_a_second_one_replaces_is_kept_beside_it_and_both_verify() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    gateway.serves(1);
    fs::write(rig.path("audit/audit.key"), "ab".repeat(32)).unwrap();
    gateway.await_finding("audit_key_changed", "saved beside it");
    gateway.stop();
    let gateway = rig.serve();
    gateway.await_finding("audit_key_changed", "another key than the last run");
    gateway.serves(1);
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 2);
}

#[test]
fn a_start_without_the_key_of_the_old_segments_says_so_and_takes_it_back() {
    let rig = Rig::new("");
    rig.record(1);
    fs::rename(rig.path("audit/audit.key"), rig.path("old.key")).unwrap();
    let gateway = rig.serve();
    gateway.await_finding("audit_key_changed", rig.lines("segment")[0]["key_id"].as_str().unwrap());
    fs::rename(rig.path("old.key"), rig.path("audit/audit-old.key")).unwrap();
    wait_until(|| gateway.finding("audit_key_changed").is_none());
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 1);
}

#[test]
fn every_line_that_a_closed_standard_output_misses_is_counted() {
    let rig = Rig::new("required = true\nstdout = true");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let gateway = Server::start(rig.command("serve --config t.toml").stdout(writer));
    gateway.serves(3);
    gateway.await_finding("audit_stdout_failing", "Broken pipe");
    wait_until(|| gateway.metric("audit_unexported_total") == rig.text().lines().count() as u64);
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 3);
}

#[test]
fn a_stalled_standard_output_is_a_finding_until_its_reader_has_caught_up() {
    let rig = Rig::new("stdout = true");
    let mut gateway = Server::start(rig.command("serve --config t.toml").stdout(Stdio::piped()));
    let mut pipe = gateway.child.stdout.take().unwrap();
    wait_until(|| {
        post(&gateway.url, &chat(json!({})), &"x".repeat(200)).unwrap();
        gateway.finding("audit_stdout_failing").is_some()
    });
    let reader = std::thread::spawn(move || {
        let mut printed = String::new();
        pipe.read_to_string(&mut printed).unwrap();
        printed
    });
    wait_until(|| gateway.finding("audit_stdout_failing").is_none());
    gateway.stop();
    assert_eq!(reader.join().unwrap(), rig.text());
}
