//! Retention by size.

use std::fs;

use crate::rig::{Rig, wait_until};

const MAX_TOTAL: u64 = 32 << 10;

fn total(rig: &Rig) -> u64 {
    rig.segments().iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum()
}

#[test]
fn max_total_deletes_the_oldest_of_all_replicas_and_the_rest_verifies() {
    let rig = Rig::new("max_total = '32KiB'");
    let idle = rig.serve();
    rig.record(60);
    let gateway = rig.serve();
    gateway.serves(150);
    let last = gateway.chat(serde_json::json!({})).unwrap().id;
    wait_until(|| rig.audit(&format!("show {last}")).code == 0 && total(&rig) <= MAX_TOTAL);
    // The idle replica's segment was the oldest of all, but it is open.
    idle.serves(1);
    assert_eq!(idle.finding("audit_segment_altered"), None);
    idle.stop();
    gateway.stop();
    assert!(total(&rig) > MAX_TOTAL / 2);
    let verified = rig.intact();
    assert!(verified["deleted_segments"].as_u64() > Some(0) && verified["requests"].as_u64() < Some(100));

    // Retention excuses only what it deleted.
    let segments = rig.segments();
    let recent = &segments[segments.len() - 3];
    fs::remove_file(recent.with_extension("")).ok();
    fs::remove_file(recent).unwrap();
    let output = rig.audit("verify");
    assert!(output.code == 1 && output.out.contains("is missing"), "{}", output.out);
}

#[test]
fn a_log_without_retention_does_not_vouch_for_a_deletion() {
    let rig = Rig::new("rotate_size = '4KiB'");
    rig.record(8);
    let first = rig.segments().remove(0).display().to_string();
    let name = &first[..first.find(".jsonl").unwrap()];
    for suffix in [".jsonl", ".jsonl.zst"] {
        fs::remove_file(format!("{name}{suffix}")).ok();
    }
    fs::write(format!("{name}.deleted"), "").unwrap();
    rig.record(8);
    assert_eq!((rig.lines("retention").len(), rig.audit("verify").code), (0, 1));
}
