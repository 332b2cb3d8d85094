use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::rig::{Rig, parse, text, wait_until};

#[test]
fn verify_names_the_first_line_that_was_changed_removed_or_reordered() {
    let rig = Rig::new("");
    rig.record(8);
    rig.intact();
    let file = rig.segments().remove(0);
    let whole = rig.text();
    type Edit = fn(&mut Vec<String>);
    let edits: [(Edit, &str, u64); 8] = [
        (|lines| lines[4] = lines[4].replacen("\"time\":\"2", "\"time\":\"1", 1), "changed", 5),
        (|lines| lines[4].truncate(40), "changed", 5),
        (|lines| lines[0] = lines[0].replace("[]", "[ ]"), "changed", 1),
        (|lines| drop(lines.remove(4)), "removed", 5),
        (|lines| drop(lines.remove(0)), "removed", 1),
        (|lines| lines.swap(4, 5), "reordered", 5),
        (|lines| lines[3..8].rotate_left(1), "reordered", 4),
        (|lines| lines.insert(6, lines[3].clone()), "reordered", 7),
    ];
    for (edit, kind, line) in edits {
        let mut lines = whole.lines().map(str::to_owned).collect();
        edit(&mut lines);
        fs::write(&file, lines.join("\n") + "\n").unwrap();
        let output = rig.audit("verify --json");
        let verdict = &parse(&output.out)[0];
        let found = (output.code, &verdict["problems"][0]["kind"], &verdict["problems"][0]["line"]);
        assert_eq!(found, (1, &json!(kind), &json!(line)), "{verdict}");
        assert_eq!(verdict["problem_count"], 1, "{verdict}");
    }
}

#[test]
fn a_missing_segment_shows_within_a_process_and_across_restarts() {
    let rig = Rig::new("rotate_size = '4KiB'");
    for _ in 0..2 {
        rig.record(6);
    }
    assert_eq!(rig.intact()["requests"], 12);
    let segments = rig.segments();
    assert!(segments.len() > 4 && segments[0].extension().unwrap() == "zst");
    for segment in &segments[..segments.len() - 1] {
        fs::remove_file(segment.with_extension("")).ok();
        fs::rename(segment, rig.path("aside")).unwrap();
        let output = rig.audit("verify");
        assert!(output.code == 1 && output.out.contains("is missing"), "{}", output.out);
        fs::rename(rig.path("aside"), segment).unwrap();
    }
}

#[test]
fn an_idle_segment_is_closed_by_age() {
    let rig = Rig::new("rotate_every = '1s'");
    let gateway = rig.serve();
    wait_until(|| rig.segments().len() == 2);
    gateway.stop();
    rig.intact();
}

#[test]
fn a_checkpoint_or_the_copy_on_standard_output_shows_a_cut_off_end() {
    let rig = Rig::new("stdout = true");
    rig.record(3);
    let whole = rig.text();
    // A confirmation may still come after the stop line.
    let copy = text(&rig.path("stdout"));
    assert!(whole.starts_with(&copy) && copy.contains("\"type\":\"stop\""));
    fs::write(rig.path("kept"), format!("# Monday\n{}", rig.audit("checkpoint").out)).unwrap();
    assert_eq!(rig.audit("verify --checkpoint kept").code, 0);
    fs::write(&rig.segments()[0], whole.split_inclusive('\n').take(3).collect::<String>()).unwrap();
    assert_eq!(rig.intact()["open_ends"][0]["line"], 3);
    for file in ["kept", "stdout"] {
        let output = rig.audit(&format!("verify --checkpoint {file}"));
        assert!(output.code == 1 && output.out.contains(":4: removed: the end is cut off"), "{}", output.out);
    }
}

#[test]
fn a_secret_is_needed_to_verify_and_a_wrong_one_is_not_taken_for_tampering() {
    let rig = Rig::new("secret = 'file:secret'");
    fs::write(rig.path("secret"), "right\n").unwrap();
    fs::write(rig.path("other"), "wrong\n").unwrap();
    rig.record(1);
    let codes = ["", " --secret file:other", " --secret file:secret", " --config t.toml"];
    assert_eq!(codes.map(|flags| rig.audit(&format!("verify{flags}")).code), [2, 2, 0, 0]);
    assert!(rig.audit("verify --secret file:other").err.contains("written with another key"));
    fs::write(rig.path("secret"), "new").unwrap();
    rig.record(1);
    let output = rig.audit("verify --config t.toml");
    assert!(output.code == 1 && output.out.contains("not checked in 1 of 2 segments"), "{}", output.out);
}

#[test]
fn retention_deletes_only_when_asked_and_the_rest_verifies() {
    let rig = Rig::new("rotate_size = '4KiB'\n");
    let age = || {
        // One whose plain form outlived the stop is compressed again, and is then new.
        let is_closed = |path: &std::path::PathBuf| {
            path.extension().unwrap() == "zst" && !path.with_extension("").exists()
        };
        let closed: Vec<_> = rig.segments().into_iter().filter(is_closed).collect();
        let then = SystemTime::now() - Duration::from_secs(3 * 86_400);
        for path in &closed {
            fs::File::open(path).unwrap().set_modified(then).unwrap();
        }
        closed
    };
    rig.record(8);
    let old = age();
    rig.record(1);
    assert!(!old.is_empty() && old.iter().all(|path| path.exists()));
    fs::write(rig.path("t.toml"), text(&rig.path("t.toml")) + "retain = '2d'").unwrap();
    let gateway = rig.serve();
    wait_until(|| old.iter().all(|path| !path.exists()));
    gateway.stop();
    assert_eq!(rig.intact()["deleted_segments"], old.len());
}

#[test]
fn records_added_without_a_line_end_do_not_pass_for_a_torn_line() {
    let rig = Rig::new("");
    rig.record(1);
    let forged = rig.lines("request")[0].to_string();
    fs::write(&rig.segments()[0], rig.text() + &forged + &forged).unwrap();
    assert_eq!(rig.audit("verify").code, 1);
}

#[test]
fn a_sound_copy_of_a_segment_does_not_hide_a_changed_one() {
    let rig = Rig::new("");
    rig.record(2);
    let file = rig.segments().remove(0);
    let whole = rig.text();
    fs::write(file.with_added_extension("zst"), zstd::encode_all(whole.as_bytes(), 1).unwrap()).unwrap();
    assert_eq!(rig.intact()["requests"], 2);
    fs::write(&file, whole.replacen("\"status\":200", "\"status\":201", 1)).unwrap();
    let output = rig.audit("verify");
    assert!(
        output.code == 1 && output.out.contains(".jsonl:") && output.out.contains("changed"),
        "{}",
        output.out
    );
}

#[test]
fn a_later_checkpoint_does_not_overrule_an_earlier_one() {
    let rig = Rig::new("");
    rig.record(2);
    let now = parse(&rig.audit("checkpoint").out).remove(0);
    // As they would be if the key's holder had rewritten the log between the two.
    for seq in [json!(3), now["seq"].clone()] {
        let mut before = now.clone();
        before["seq"] = seq;
        before["chain"] = json!("0".repeat(32));
        for kept in [format!("{before}\n{now}\n"), format!("{now}\n{before}\n")] {
            fs::write(rig.path("kept"), kept).unwrap();
            let output = rig.audit("verify --checkpoint kept");
            assert!(output.code == 1 && output.out.contains("has another hash"), "{}", output.out);
        }
    }
}

#[test]
fn one_replicas_retention_excuses_nothing_in_anothers_folder() {
    let keeps = Rig::new("rotate_size = '4KiB'");
    let deletes = Rig::new("retain = '1s'");
    keeps.record(6);
    let first = keeps.segments().remove(0);
    fs::remove_file(first.with_extension("")).ok();
    fs::remove_file(first).unwrap();
    let lost = std::time::Instant::now();
    deletes.record(0);
    wait_until(|| lost.elapsed() > Duration::from_secs(1));
    wait_until(|| {
        deletes.record(0);
        deletes.text().contains("\"type\":\"retention\"")
    });
    let output = keeps.audit(&format!("verify --dir audit --dir {}", deletes.path("audit").display()));
    assert!(output.code == 1 && output.out.contains("is missing"), "{}", output.out);
}
