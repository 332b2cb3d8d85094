//! `tokenweir usage`, on logs that the tests write and on the one that release 0.1.0 wrote.

use serde_json::{Value, json};

use crate::commands::run;
use crate::harness::{ran, tokenweir};

const FIRST: &str = "01MB5M7MF19NTBR35BAS0PXJ96";
const SECOND: &str = "01MB5M7WDAFG436YQRZ76SZA1A";

/// Returns an instance's lines. Each is a finished chat of the key `a`, but for its own fields.
fn log(instance: &str, lines: &[Value]) -> String {
    let line = |(fields, seq): (&Value, u64)| {
        let mut line = json!({
            "v": 1, "instance": instance, "seq": seq, "type": "request", "time": "2026-12-01T23:59:59.999Z", "id": "x",
            "surface": "chat", "key": "a", "model": "m", "backend": "b", "outcome": "ok", "usage": usage(100, 40, 10),
        });
        let members = line.as_object_mut().unwrap();
        members.extend(fields.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        format!("{line}\n")
    };
    lines.iter().zip(1..).map(line).collect()
}

fn usage(prompt: u64, cached: u64, output: u64) -> Value {
    json!({"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": output})
}

/// Returns the exit status, and what was printed without the warnings, and then those.
fn bill(flags: &str, files: &[(&str, &str)]) -> (i32, Vec<String>, String) {
    let files = Vec::from_iter(files.iter().map(|(name, text)| (*name, text.as_bytes())));
    let (status, said) = run(format!("usage --dir . {flags}").trim(), &files);
    let (warnings, lines): (Vec<_>, Vec<_>) = said.lines().partition(|line| line.starts_with("warning: "));
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    (status, lines.into_iter().map(words).collect(), warnings.join("\n"))
}

#[test]
fn replicas_add_up_by_key_model_and_day_and_a_copy_counts_once() {
    let estimate = json!({"prompt_tokens": 50, "completion_tokens": 5, "estimated": ["completion_tokens"]});
    let first = log(
        FIRST,
        &[
            json!({}),
            json!({"usage": estimate}),
            json!({"usage": null}),
            json!({"surface": "stored_response"}),
            json!({"backend": null, "usage": null, "model": "made-up"}),
            json!({"key": "b", "usage": null, "warnings": [{"code": "background"}]}),
            json!({"key": "b", "type": "usage", "arrived": "2026-12-01T23:59:59.999Z", "time": "2026-12-02T00:01:00.000Z"}),
        ],
    );
    let second = log(SECOND, &[json!({}), json!({"time": "2026-12-02T00:00:00.000Z"})]);
    let files = [("1.jsonl", &*first), ("2.jsonl", &second), ("copy.jsonl", &first)];
    let (status, rows, warnings) = bill("--by key,model,day --price input=2,cached=0.1,output=8", &files);
    assert_eq!(
        rows,
        [
            "key model day requests input cached output estimated input estimated output without usage cost",
            "a m 2026-12-01 4 250 80 25 0 5 1 0.000548",
            "a m 2026-12-02 1 100 40 10 0 0 0 0.000204",
            "b m 2026-12-01 1 100 40 10 0 0 0 0.000204",
            "total 6 450 160 45 0 5 1 0.000956",
        ]
    );
    assert!(
        status == 0 && warnings.contains("count once: 7") && warnings.contains("no cost: 1"),
        "{warnings}"
    );
    let requests = |flags: &str| {
        let result: Value = serde_json::from_str(&bill(&format!("--json {flags}"), &files).1[0]).unwrap();
        result["total"]["requests"].as_u64().unwrap()
    };
    assert_eq!(
        ["--since 2026-12-02", "--until 2026-12-02", "--key b", "--model n"].map(requests),
        [1, 5, 1, 0]
    );
}

#[test]
fn a_model_has_its_own_prices_and_one_without_any_has_no_cost() {
    let lines =
        [json!({"model": "base:adapter"}), json!({"key": "b", "served_model": "org/m"}), json!({"key": "c"})];
    let text = log(FIRST, &lines);
    let costs = |more: &str| {
        let flags =
            format!("--json --price base:adapter:input=1,output=0 --price org/m:input=0,output=3 {more}");
        let (status, printed, warnings) = bill(&flags, &[("1.jsonl", &text)]);
        let result: Value = serde_json::from_str(&printed[0]).unwrap();
        let rows = result["rows"].as_array().unwrap().iter().chain([&result["total"]]);
        (status, json!(Vec::from_iter(rows.map(|row| &row["cost"]))), warnings)
    };
    let (status, amounts, warnings) = costs("--price typo:input=1,output=1");
    assert_eq!((status, amounts), (1, json!(["0.0001", "0.00003", null, null])));
    assert!(
        warnings.contains("the model m has no price") && warnings.contains("the model typo"),
        "{warnings}"
    );
    assert_eq!(
        costs("--price input=0,output=0"),
        (0, json!(["0.0001", "0.00003", "0.00", "0.00013"]), String::new())
    );
}

#[test]
fn names_stay_text_in_a_spreadsheet_and_on_a_terminal() {
    let text = log(FIRST, &[json!({"key": "007", "model": "=1+1,\"\u{1b}[2J"})]);
    let (_, rows, _) = bill("--csv --by key,model,month", &[("1.jsonl", &text)]);
    assert_eq!(rows[1..], ["'007,\"'=1+1,\"\" [2J\",2026-12,1,100,40,10,0,0,0,0,0"]);
    assert!(!bill("--by model", &[("1.jsonl", &text)]).1.concat().contains('\u{1b}'));
}

#[test]
fn made_up_names_of_one_key_take_no_row_from_another() {
    let mut lines = Vec::from_iter((0..1030).map(|number| json!({"model": format!("m{number}")})));
    lines.push(json!({"key": "b"}));
    let (_, rows, warnings) = bill("--by key,model", &[("1.jsonl", &log(FIRST, &lines))]);
    assert!(rows[1].starts_with("a (other) 6 ") && rows[1026].starts_with("b m 1 "), "{}", rows[1]);
    assert!(warnings.contains("over 1024 models"), "{warnings}");
}

#[test]
fn damage_and_holes_are_told_and_the_rest_still_counts() {
    let whole = log(FIRST, &[json!({}), json!({}), json!({})]);
    let lines = Vec::from_iter(whole.lines());
    let gap = json!({"type": "gap", "since": "2026-12-01T23:00:00.000Z", "lost": 9});
    for (text, told) in [
        (format!("{}\n{}\n{}\n", lines[0], &lines[1][..90], lines[2]), "1.jsonl:2: not an audit line"),
        (format!("{}\n{}\n", lines[0], lines[2]), "missing from this log"),
        (log(FIRST, &[json!({}), gap, json!({})]), "open segment: 9"),
        (log(FIRST, &[json!({}), json!({"usage": usage(u64::MAX, 0, 1)}), json!({})]), "so many tokens"),
    ] {
        let (status, rows, warnings) = bill("", &[("1.jsonl", &text)]);
        assert!(
            status == 1 && rows[1].starts_with("a 2 200 ") && warnings.contains(told),
            "{rows:?} {warnings}"
        );
    }
    let (status, _, warnings) = bill("", &[("1.jsonl", &whole), ("2.jsonl.zst", "not zstd")]);
    assert!(status == 1 && warnings.contains("2.jsonl.zst:1: the rest of this file"), "{warnings}");
}

#[test]
fn a_period_that_retention_has_cut_into_is_not_complete() {
    let retention = json!({"type": "retention", "before": "2026-11-10T00:00:00.000Z", "deleted": ["x"]});
    let text = log(FIRST, &[retention, json!({})]);
    let told = |flags| {
        let (status, _, warnings) = bill(flags, &[("1.jsonl", &text)]);
        (status, warnings.contains("deleted lines from before 2026-11-10T00:00:00Z"))
    };
    assert_eq!(
        ["--since 2026-11-01", "--since 2026-11-10", ""].map(told),
        [(1, true), (0, false), (0, true)]
    );
}

#[test]
fn bad_flags_name_their_cause() {
    let text = log(FIRST, &[json!({})]);
    for (flags, cause) in [
        ("--by key,team", "`team` is nothing to group by; there are key, model,"),
        ("--by day,day", "day is named twice"),
        ("--price 3", "`3` is not KIND=PRICE"),
        ("--price input=1,prompt=2", "`prompt` is not a kind of token"),
        ("--price input=-1,output=2", "`-1` is not a price"),
        ("--price input=1", "output has no price"),
        ("--price m:input=1,output=1 --price m:input=2,output=2", "m is given a price twice"),
        ("--since 2026-12-02 --until 2026-12-01", "must be before --until"),
        ("--dir absent", "cannot read absent"),
    ] {
        let (status, said, _) = bill(flags, &[("1.jsonl", &text)]);
        assert!(status == 2 && said.concat().contains(cause), "{flags}: {said:?}");
    }
    assert!(bill("", &[]).1.concat().contains("holds no audit log"));
}

#[test]
fn the_released_log_is_billed_and_its_requests_without_usage_are_shown_apart() {
    let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1.0/audit");
    let (_, said) = ran(tokenweir(&["usage", "--csv", "--dir", dir, dir]).output().unwrap());
    assert_eq!(
        Vec::from_iter(said.lines().skip(1).take(2)),
        ["evals,1,8,0,2,0,0,0,0,0", "team,42,297,0,153,0,0,0,0,4"]
    );
}

#[test]
fn an_export_has_only_the_engines_own_counts() {
    let estimate =
        json!({"prompt_tokens": 123, "completion_tokens": 456, "estimated": ["completion_tokens"]});
    let text = log(FIRST, &[json!({"usage": estimate})]);
    let (_, said) = run("audit export --dir .", &[("1.jsonl", text.as_bytes())]);
    assert!(said.contains(",123,") && !said.contains("456"), "{said}");
}
