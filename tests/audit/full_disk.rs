//! A limit of 0 on the size of files stands for a full disk: files can be made and deleted, and no byte written.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rlimit::Resource;

use crate::rig::{Rig, Server, wait_until};

/// Returns the command for a gateway that may write this many blocks to a file.
fn limited(rig: &Rig, blocks: &str) -> Command {
    let script = format!("trap '' XFSZ; ulimit -S -f {blocks}; exec \"$0\" serve --config t.toml");
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_tokenweir")]).current_dir(&rig.home);
    command
}

fn set_room(gateway: &Server, bytes: u64) {
    let hard = Resource::FSIZE.get_hard().unwrap();
    rlimit::prlimit(gateway.child.id() as i32, Resource::FSIZE, Some((bytes.min(hard), hard)), None).unwrap();
}

fn make_room(gateway: &Server) {
    set_room(gateway, u64::MAX);
    wait_until(|| gateway.finding("audit_failing").is_none());
}

fn files(rig: &Rig, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(rig.path("audit")).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn expire(paths: &[PathBuf]) {
    for path in paths {
        fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(7200)).unwrap();
    }
}

#[test]
fn a_first_start_serves_on_a_full_disk_and_writes_its_key_and_the_gap_once_there_is_room() {
    let rig = Rig::new("content = { dir = 'content' }");
    let gateway = Server::start(&mut limited(&rig, "0"));
    gateway.serves(3);
    gateway.reload();
    gateway.await_finding("audit_failing", "too large");
    gateway.await_finding("audit_content_failing", "too large");
    wait_until(|| gateway.metric("audit_uncaptured_total") == 3);
    make_room(&gateway);
    gateway.serves(2);
    let lost = gateway.metric("audit_lost_total");
    assert_eq!(gateway.finding("audit_key_changed"), None);
    gateway.stop();
    rig.record(0);
    let verified = rig.intact();
    assert!(lost > 3);
    assert_eq!([&verified["requests"], &verified["content_files"], &verified["lost"]], [2, 2, lost]);
    assert_eq!(rig.lines("start").len(), 2);
    assert!(rig.lines("gap")[0]["since"].as_str() > Some("2000"));

    let stated = rig.audit("statement --config t.toml");
    let warning = format!("INCOMPLETE: the gateway could not write {lost} lines");
    assert!(stated.code == 1 && stated.out.starts_with(&warning), "{}", stated.out);
    assert!(!rig.audit("statement --config t.toml --until 2001-01-01").out.contains("INCOMPLETE"));
}

#[test]
fn a_start_on_a_full_disk_deletes_nothing_unasked_and_still_follows_the_crash_before_it() {
    let rig = Rig::new("");
    drop(rig.serve());
    expire(&rig.segments());
    let gateway = Server::start(&mut limited(&rig, "0"));
    gateway.await_finding("audit_failing", "");
    make_room(&gateway);
    gateway.stop();
    let verified = rig.intact();
    assert_eq!([&verified["unclean_stops"], &verified["deleted_segments"]], [1, 0]);
}

#[test]
fn retention_deletes_while_nothing_can_be_written_and_says_so_afterwards() {
    let rig = Rig::new("required = true\nrotate_size = '4KiB'\nretain = '1h'");
    let gateway = Server::start(&mut limited(&rig, "unlimited"));
    gateway.serves(12);
    wait_until(|| files(&rig, "jsonl").len() == 1);
    set_room(&gateway, 0);
    assert_eq!(gateway.chat(serde_json::json!({})).unwrap().status, 503);
    gateway.await_finding("audit_failing", "");
    let old = files(&rig, "zst");
    expire(&old);
    wait_until(|| files(&rig, "zst").is_empty());
    make_room(&gateway);
    gateway.serves(1);
    wait_until(|| files(&rig, "deleted").is_empty());
    gateway.stop();
    assert!(!old.is_empty());
    assert_eq!(rig.intact()["deleted_segments"], old.len());
}

#[test]
fn a_required_log_applies_retention_before_it_refuses_to_start_and_the_next_start_says_so() {
    let rig = Rig::new("required = true\nrotate_size = '4KiB'\nretain = '1h'");
    rig.record(8);
    let old = rig.segments().len();
    expire(&[files(&rig, "jsonl"), files(&rig, "zst")].concat());
    let refused = limited(&rig, "0").output().unwrap();
    assert_eq!(refused.status.code(), Some(2), "{refused:?}");
    assert_eq!((rig.segments().len(), files(&rig, "deleted").len()), (0, old));
    let gateway = rig.serve();
    wait_until(|| files(&rig, "deleted").is_empty());
    gateway.stop();
    assert_eq!(rig.intact()["deleted_segments"], old);
}

#[test]
fn an_open_segment_that_was_deleted_to_make_room_is_given_up_and_counted() {
    let rig = Rig::new("required = true");
    let gateway = Server::start(&mut limited(&rig, "unlimited"));
    gateway.serves(10);
    set_room(&gateway, 8 << 10);
    fs::remove_file(&rig.segments()[0]).unwrap();
    gateway.await_finding("audit_segment_altered", "lines with it");
    wait_until(|| gateway.chat(serde_json::json!({})).unwrap().status == 200);
    gateway.stop();
    assert!(rig.lines("gap")[0]["lost"].as_u64() >= Some(12));
}
