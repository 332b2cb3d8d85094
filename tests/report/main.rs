//! `tokenweir report`, run on logs that are written here.

#![cfg(test)]

mod measurements;
mod phases;
mod records;
mod validity;

use std::fs;
use std::process::Command;

use records::{design, feedback, id, request};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Logs(Vec<TempDir>);

struct CommandOutput {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Logs {
    fn of(lines: &[Value]) -> Self {
        Self(Vec::new()).and("a.jsonl", text(lines))
    }

    /// Adds another replica's folder.
    fn and(mut self, file: &str, bytes: impl AsRef<[u8]>) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join(file), bytes).unwrap();
        self.0.push(dir);
        self
    }

    fn run(&self, flags: &[&str]) -> CommandOutput {
        self.report("cooler", flags)
    }

    fn report(&self, experiment: &str, flags: &[&str]) -> CommandOutput {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokenweir"));
        command.args(["report", experiment, "--dir"]).args(self.0.iter().map(TempDir::path)).args(flags);
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        CommandOutput { status: output.status.code().unwrap(), stdout, stderr }
    }
}

impl CommandOutput {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }

    /// Returns a metric's estimates, by arm.
    fn metric(&self, name: &str) -> Value {
        let report = self.json();
        report["metrics"].as_array().unwrap().iter().find(|metric| metric["name"] == name).unwrap()["arms"]
            .clone()
    }
}

fn text(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn arm_of(number: u64) -> &'static str {
    ["warm", "cool"][number as usize % 2]
}

/// Returns the design, then one request of each unit.
fn experiment(units: u64, change: impl Fn(u64, &mut Value)) -> Vec<Value> {
    let requests = (0..units).map(|number| {
        let mut record = request(number, arm_of(number), number);
        change(number, &mut record);
        record
    });
    [design([1, 1])].into_iter().chain(requests).collect()
}

fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-9, "{value} for {expected}");
}

#[test]
fn failures_cut_offs_and_empty_answers_count_in_their_arm() {
    let output = Logs::of(&experiment(100, |number, record| match number {
        1 | 3 | 5 | 7 => {
            let reason = ["length", "max_tokens", "max_output_tokens", "limit"][number as usize / 2];
            record["finish_reason"] = json!(reason);
            if number == 1 {
                record["warnings"] = json!([{"code": "empty_answer", "message": "nothing but thinking"}]);
            }
        }
        81.. if number % 2 == 1 => {
            record["outcome"] = json!(["refused", "client_closed"][number as usize / 97])
        }
        _ => {}
    }))
    .run(&["--json"]);
    for (name, cool) in [("cut_off", 0.1), ("empty_answer", 0.025), ("error", 0.16), ("client_closed", 0.04)]
    {
        assert_near(&output.metric(name)[0]["mean"], 0.0);
        assert_near(&output.metric(name)[1]["mean"], cool);
    }
    assert_near(&output.metric("hit_ratio")[1]["pooled"], 0.8);
}

#[test]
fn a_heavy_unit_counts_once() {
    let mut lines = experiment(40, |_, _| {});
    lines.extend((100..180).map(|number| request(number, "cool", 1)));
    for line in &mut lines {
        if line["seq"] == 1 || line["seq"].as_u64() > Some(99) {
            line["ttft_ms"] = json!(240.0);
        }
    }
    let cool = &Logs::of(&lines).run(&["--json"]).metric("ttft_ms")[1];
    assert_near(&cool["mean"], 50.0);
    assert_near(&cool["pooled"], 202.0);
    assert!((cool["quantiles"]["p50"].as_f64().unwrap() / 240.0 - 1.0).abs() < 0.011);
}

#[test]
fn a_cold_arm_is_shown_to_repeat_itself() {
    let logs = Logs::of(&experiment(60, |number, record| {
        record["prompt_digest"] = json!(format!("prompt {}", number % 3));
        if arm_of(number) == "cool" {
            record["answer_digest"] = record["prompt_digest"].clone();
        }
    }));
    let arms = logs.run(&["--json"]).metric("same_answer");
    assert_eq!([&arms[0]["mean"], &arms[1]["mean"]], [0.0, 1.0]);
    assert_eq!(arms[1]["difference"]["finding"], "higher");
    let swapped = logs.run(&["--json", "--baseline", "cool"]).metric("same_answer");
    assert_eq!(swapped[0]["difference"]["finding"], "lower");
}

#[test]
fn no_difference_comes_with_what_could_have_been_shown() {
    let varied = |number: u64, record: &mut Value| record["ttft_ms"] = json!(40 + number / 2 % 10);
    let logs = Logs::of(&experiment(200, varied));
    let output = logs.run(&["--json"]);
    let difference = &output.metric("ttft_ms")[1]["difference"];
    assert_eq!(difference["finding"], "none_shown");
    assert!(difference["detectable"].as_f64() > difference["interval"]["high"].as_f64());
    assert!(logs.run(&[]).stdout.contains("would likely have shown"));
    assert_eq!(output.metric("duration_ms")[1]["difference"]["finding"], "no_variation");
    let few = Logs::of(&experiment(6, varied)).run(&["--json"]).metric("ttft_ms");
    assert_eq!([&few[1]["no_interval"], &few[1]["difference"]["finding"]], ["too_few_units"; 2]);
}

#[test]
fn foreign_feedback_neither_replaces_nor_crowds_out_a_requests_own() {
    let from_b = |metric: &str| {
        let mut line = feedback(0, metric, 9.0);
        line["key"] = json!("b");
        line["time"] = json!("2026-12-25T09:00:00.000Z");
        line
    };
    let mut lines = experiment(40, |_, _| {});
    lines.extend((0..100).map(|number| from_b(&format!("junk {number}"))));
    lines.extend([feedback(0, "stars", 2.0), from_b("stars")]);
    let output = Logs::of(&lines).run(&["--json"]);
    assert_eq!(output.metric("stars")[0]["mean"], 2.0);
    assert_eq!(
        [&output.json()["log"]["feedback_joined"], &output.json()["log"]["feedback_foreign"]],
        [1, 101]
    );
}

#[test]
fn the_latest_feedback_counts_from_any_folder_in_any_order() {
    let mut latest = feedback(1, "stars", 5.0);
    latest["time"] = json!("2026-12-25T09:00:00.000Z");
    latest["id"] = json!(id(1).to_lowercase());
    let after = [feedback(1, "stars", 1.0), feedback(3, "stars", 4.0), feedback(777, "stray", 1.0)];
    let output = Logs::of(&[latest, feedback(0, "stars", 2.0)])
        .and("b.jsonl.zst", zstd::encode_all(text(&experiment(40, |_, _| {})).as_bytes(), 1).unwrap())
        .and("c.jsonl", text(&after))
        .run(&["--json"]);
    assert_eq!([&output.metric("stars")[0]["mean"], &output.metric("stars")[1]["mean"]], [2.0, 4.5]);
    assert_eq!([&output.json()["log"]["feedback_lines"], &output.json()["log"]["feedback_joined"]], [5, 3]);
    assert!(!output.stdout.contains("stray"));
    assert_eq!(output.json()["log"]["feedback_unmatched"], 1);
    assert!(output.json()["notes"].to_string().contains("that of an enrolled request: 1."));
}

#[test]
fn a_flood_of_metric_names_crowds_out_no_metric_in_use() {
    let mut lines = experiment(40, |_, _| {});
    lines.extend((0..2000).map(|number| feedback(1000 + number, &format!("unknown {number}"), 1.0)));
    lines.extend((0..100).map(|number| feedback(0, &format!("a {number}"), 1.0)));
    lines.extend((1..40).map(|number| feedback(number, "thumbs", 1.0)));
    let report = Logs::of(&lines).run(&["--json"]).json();
    assert_eq!(report["metrics"][0]["name"], "thumbs");
    assert_eq!(report["log"]["over_limits"], 36);
}

#[test]
fn phases_are_counted_apart_and_other_reasons_stay_out() {
    let mut lines = experiment(64, |number, record| {
        let enrolment = &mut record["experiments"]["cooler"];
        match number {
            ..20 => {
                enrolment["phase"] = json!("0ld0");
                record["time"] = json!("2026-12-24T08:00:00.000Z");
            }
            60 => enrolment["reason"] = json!("pinned"),
            61.. => *enrolment = json!({"phase": "51ac", "reason": "no_unit"}),
            _ => {}
        }
    });
    lines.push(design([1, 1]));
    lines[0]["phase"] = json!("0ld0");
    let logs = Logs::of(&lines);
    let report = logs.run(&["--json"]).json();
    assert_eq!([&report["phase"]["units"], &report["other_phases"][0]["units"]], [40, 20]);
    assert_eq!(report["excluded"], json!({"no_unit": 3, "pinned": 1}));
    assert_eq!(logs.run(&["--json", "--phase", "0l"]).json()["phase"]["id"], "0ld0");
}

#[test]
fn what_is_not_there_is_an_error_that_says_what_is() {
    let logs = Logs::of(&experiment(4, |_, _| {}));
    let no_units = experiment(4, |_, record| record["experiments"]["cooler"]["reason"] = json!("no_unit"));
    for (output, expected) in [
        (logs.report("coller", &[]), "no experiment or mirror named coller; it has cooler"),
        (logs.run(&["--phase", "ff"]), "it has 51ac"),
        (logs.run(&["--baseline", "hot"]), "it has warm, cool"),
        (Logs::of(&[]).run(&[]), "it has none"),
        (Logs::of(&no_units).run(&[]), "left out: 4 no_unit"),
    ] {
        assert!(
            output.status == 2 && output.stdout.is_empty() && output.stderr.contains(expected),
            "{}",
            output.stderr
        );
    }
}

#[test]
fn damaged_lines_are_named_and_the_rest_is_read() {
    let whole = request(50, "cool", 50).to_string();
    let damaged = [
        &whole[..700],
        &whole.replace(r#""source":"arm""#, r#""source":arm"#),
        "[1]",
        r#"{"level":"info"}"#,
        &feedback(1, "m", 7.5).to_string().replace("7.5", "1e999"),
        &feedback(1, "m", 1e300).to_string(),
        &feedback(1, &"m".repeat(9000), 1.0).to_string(),
        r#"{"v":1,"type":"novel","time":5,"params":{"a":{}}}"#,
        r#"{"v":1,"type":"gap","lost":7}"#,
        r#"{"type":"access","path":"/"}"#,
        &whole.replace(r#""v":1"#, r#""v":2"#),
        &whole.replace(r#""request""#, r#""reQuest""#),
        &"x".repeat(2 << 20),
    ];
    let windows = format!("\u{feff}{}", text(&experiment(40, |_, _| {})).replace('\n', "\r\n"));
    let damaged = [damaged.join("\n").as_bytes(), b"\n\xff\n{\"v\":1,"].concat();
    let logs = Logs(Vec::new()).and("a.jsonl", damaged).and("b.jsonl", windows).and("c.jsonl.zst", "no zstd");
    let output = logs.run(&["--json"]);
    let report = output.json();
    for said in [&output.stderr, &report["log"]["damaged"].to_string()] {
        let named: Vec<_> = (1..=15).filter(|line| said.contains(&format!("a.jsonl:{line}"))).collect();
        assert_eq!(named, [1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14], "{said}");
        assert!(said.contains("c.jsonl.zst:1"), "{said}");
    }
    let log = &report["log"];
    assert_eq!(
        [
            &report["phase"]["units"],
            &log["damaged_lines"],
            &log["unfinished_lines"],
            &log["gaps"],
            &log["lost"]
        ],
        [40, 13, 1, 1, 7]
    );
    assert!(logs.run(&[]).stdout.contains("were removed from its open segment: 7."));
    assert_eq!(output.status, 0);
}

#[test]
fn a_folder_named_twice_is_read_once() {
    let logs = Logs::of(&experiment(40, |_, _| {}));
    let again = logs.0[0].path().join(".");
    assert_eq!(logs.run(&["--json", "--dir", again.to_str().unwrap()]).json()["phase"]["requests"], 40);
}

#[test]
fn a_renamed_copy_and_replicas_with_different_keys_are_pointed_out() {
    let lines = experiment(40, |_, _| {});
    let segment =
        |key: &str, lines| format!("{}\n{}", json!({"v": 1, "type": "segment", "key_id": key}), text(lines));
    let notes = |key, second| {
        let logs =
            Logs(Vec::new()).and("a.jsonl", segment("k", &lines[..20])).and("b.jsonl", segment(key, second));
        let notes = logs.run(&["--json"]).json()["notes"].to_string();
        ["several_keys", "counted_twice"].map(|code| notes.contains(code))
    };
    assert_eq!(notes("k", &lines[20..]), [false, false]);
    assert_eq!(notes("other", &lines[20..]), [true, false]);
    assert_eq!(notes("other", &lines[..1]), [false, false]);
    assert_eq!(notes("k", &lines[19..]), [false, true]);
}

#[test]
fn text_from_the_log_stays_text_on_the_page_and_in_the_terminal() {
    let mut lines = experiment(40, |_, _| {});
    lines.push(feedback(1, "<script>\u{1b}[2J", 1.0));
    let odd = text(&lines).replace(r#""cool""#, r#""<img src=x>\u001b""#).replace("51ac", r"</p><b>\u001b");
    let logs = Logs(Vec::new()).and("a.jsonl", odd);
    let file = logs.0[0].path().join("report.html");
    let output = logs.run(&["--html", file.to_str().unwrap()]);
    assert!(output.stdout.contains("<script>") && !output.stdout.contains('\u{1b}'));
    let page = fs::read_to_string(file).unwrap();
    assert!(page.contains("&lt;script&gt;") && page.contains("&lt;img") && page.contains("<svg"));
    for markup in ["<script", "<img", "<b>", "href", "url(", "NaN"] {
        assert!(!page.contains(markup), "{markup}");
    }
}
