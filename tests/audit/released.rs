//! What release 0.1.0 wrote still opens whole. `tests/released/README.md` says how those files were made.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::rig::{Rig, Server, chat, parse, post};

/// Returns a rig whose folder is a copy of the released one.
fn released() -> Rig {
    let rig = Rig::empty();
    copy_folder(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1.0")), rig.home.path());
    fs::copy(rig.path("gateway.toml"), rig.path("t.toml")).unwrap();
    rig
}

/// The copies are written anew, so that retention takes none of them for old.
fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap() {
        let source = entry.unwrap().path();
        let target = to.join(source.file_name().unwrap());
        if source.is_dir() {
            copy_folder(&source, &target);
        } else {
            fs::write(target, fs::read(source).unwrap()).unwrap();
        }
    }
}

fn read_json(rig: &Rig, name: &str) -> Value {
    serde_json::from_slice(&fs::read(rig.path(name)).unwrap()).unwrap()
}

fn distinct(lines: &[Value], key: &str) -> BTreeSet<String> {
    lines.iter().map(|line| line[key].as_str().unwrap().to_owned()).collect()
}

/// Returns the digest and the exit status that `check --json` gives for a valid configuration.
fn check(rig: &Rig, name: &str) -> Value {
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(rig.path("certificate.pem"), certified.cert.pem()).unwrap();
    fs::write(rig.path("key.pem"), certified.signing_key.serialize_pem()).unwrap();
    let output = rig.command(&format!("check --json --config {name}")).output().unwrap();
    let said: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    assert_eq!(said["valid"], true, "{name}: {output:?}");
    json!({"config": said["config"], "status": output.status.code()})
}

/// The release's words, and those that stand in their place. All else must be printed as it was.
const REWORDED: [(&str, &str); 9] = [
    (
        "VALID: the arms differed in temperature.",
        "VALID COMPARISON: the arms differed in temperature. This does not say that any arm is safe to ship.",
    ),
    (
        "hold however often you look.",
        "stay valid however often you run this report. The intervals of differences are corrected for 10 comparisons.",
    ),
    ("  finding\n", "  result\n"),
    ("and so queue and cache", "and so share a queue and cache"),
    (
        "[-9.49, +8.27]  none shown; ±10.1 ms would show",
        "[-10.3, +9.06]  no clear difference; one of 10.9 ms would likely have shown",
    ),
    ("is not the x-tokenweir-id of an enrolled", "is not that of an enrolled"),
    (
        "entries that a failing disk lost:",
        "lines that the gateway could not write, or that were removed from its open segment:",
    ),
    (
        "Records that a failing disk lost, of any type or experiment:",
        "Lines of any kind that the gateway could not write, or that were removed from its open segment:",
    ),
    ("segments that retention deleted:", "segments that retention deleted, at least:"),
];

/// Adds the columns that an export has gained since the release.
fn with_later_columns(export: &str) -> String {
    let later = |nth| if nth == 0 { ["subject", "reply_id", "mirror", "original"] } else { [""; 4] };
    let mut writer = csv::Writer::from_writer(Vec::new());
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(export.as_bytes());
    for (nth, row) in reader.records().enumerate() {
        writer.write_record(row.unwrap().iter().chain(later(nth))).unwrap();
    }
    String::from_utf8(writer.into_inner().unwrap()).unwrap()
}

/// Asserts that today's report has all that the release's had. Only the intervals of differences may be wider.
fn assert_has_all(today: &Value, released: &Value, path: &str) {
    match released {
        Value::Object(keys) => {
            keys.iter().for_each(|(key, value)| assert_has_all(&today[key], value, &format!("{path}.{key}")));
        }
        Value::Array(items) => {
            assert_eq!(today.as_array().unwrap().len(), items.len(), "{path}");
            items.iter().enumerate().for_each(|(nth, item)| assert_has_all(&today[nth], item, path));
        }
        _ if path.ends_with("difference.interval.low") => assert!(today.as_f64() <= released.as_f64()),
        _ if path.ends_with("difference.interval.high") || path.ends_with("difference.detectable") => {
            assert!(today.as_f64() >= released.as_f64());
        }
        _ => assert_eq!(today, released, "{path}"),
    }
}

#[test]
fn commands_print_what_the_release_printed() {
    let rig = released();
    let commands = read_json(&rig, "commands.json");
    assert_eq!(commands.as_array().unwrap().len(), 10);
    for command in commands.as_array().unwrap() {
        let args = command["args"].as_str().unwrap();
        let output = rig.command(args).output().unwrap();
        let printed = fs::read_to_string(rig.path("printed").join(command["printed"].as_str().unwrap()));
        let printed = REWORDED.iter().fold(printed.unwrap(), |text, (old, new)| text.replace(old, new));
        let printed = if args.starts_with("audit export") { with_later_columns(&printed) } else { printed };
        assert_eq!(String::from_utf8(output.stderr).unwrap(), "", "{args}");
        if command["printed"] == "report.json" {
            let today = serde_json::from_slice(&output.stdout).unwrap();
            assert_has_all(&today, &serde_json::from_str(&printed).unwrap(), "");
        } else {
            assert_eq!(String::from_utf8(output.stdout).unwrap(), printed, "{args}");
        }
        assert_eq!(json!(output.status.code()), command["status"], "{args}");
    }
}

#[test]
fn every_released_line_fits_the_schema() {
    let rig = released();
    rig.intact();
    assert_eq!(distinct(&parse(&rig.text()), "type").len(), 13);
    assert_eq!(distinct(&rig.lines("request"), "outcome").len(), 8);
}

#[test]
fn released_configurations_are_accepted_and_keep_their_digests() {
    let rig = released();
    let digests = read_json(&rig, "digests.json");
    for name in ["gateway.toml", "init.toml", "other-keys.toml", "declared.toml"] {
        assert_eq!(check(&rig, name), digests[name], "{name}");
    }
}

#[test]
fn a_gateway_continues_the_released_log_and_gives_each_unit_its_old_arm() {
    let rig = released();
    let fast = Server::start(&mut rig.command("mock-engine --listen 127.0.0.1:0"));
    let slow =
        Server::start(&mut rig.command("mock-engine --listen 127.0.0.1:0 --engine sglang --model slow"));
    let mut config: toml::Table = fs::read_to_string(rig.path("gateway.toml")).unwrap().parse().unwrap();
    config["pools"]["fast"]["backends"][0] = fast.url.clone().into();
    config["pools"]["slow"]["backends"][0] = slow.url.clone().into();
    fs::write(rig.path("t.toml"), config.to_string()).unwrap();

    let old_text = rig.text();
    let old_requests = rig.lines("request");
    let is_of_a_user = |line: &&Value| line["request_id"].as_str().is_some_and(|id| id.starts_with("user-"));
    let old_units: Vec<_> = old_requests.iter().filter(is_of_a_user).collect();
    let arms: BTreeSet<_> =
        old_units.iter().map(|line| line["experiments"]["cooler"]["arm"].as_str()).collect();
    assert_eq!(arms, [None, Some("control"), Some("cool")].into());

    let gateway = rig.serve();
    let mut new_ids = Vec::new();
    for old in &old_units {
        let user = old["request_id"].as_str().unwrap();
        let reply = post(&gateway.url, &chat(json!({"user": user})), user).unwrap();
        assert_eq!(reply.status, 200, "{}", reply.body);
        new_ids.push(reply.id);
    }
    gateway.stop();

    let verified = rig.intact();
    assert_eq!(verified["requests"], old_requests.len() + old_units.len());
    let text = rig.text();
    let new_lines = parse(text.strip_prefix(&old_text).expect("the old lines are unchanged"));
    assert_eq!(new_lines[0]["previous"][0]["chain"], parse(&old_text).last().unwrap()["chain"]);
    assert_eq!(rig.audit("verify --checkpoint printed/checkpoint.jsonl").code, 0);

    for (old, id) in old_units.iter().zip(new_ids) {
        let new = new_lines.iter().find(|line| line["type"] == "request" && line["id"] == id).unwrap();
        // This compares the arm, the phase and the unit's digest.
        assert_eq!(new["experiments"], old["experiments"], "{}", old["request_id"]);
        assert_eq!(new["prompt_digest"], old["prompt_digest"]);
    }
}
