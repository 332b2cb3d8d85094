use std::collections::HashMap;
use std::fs;

use serde_json::json;

use crate::rig::{Rig, chat, parse, post, schema, text, wait_until};

const COOLER: &str = "[models.mock]\n[experiments.cooler]\nmodels = ['mock']\nunit = ['body:user']\n\
    arms.warm = { weight = 1, force = { temperature = 0.7 } }\n\
    arms.cool = { weight = 1, force = { temperature = 0.2 } }";

#[test]
fn list_filters_and_export_flattens() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    gateway.chat(json!({"temperature": 0.2, "seed": 9_007_199_254_740_993_u64})).unwrap();
    gateway.chat(json!({"temperature": 0.9, "topP": 1})).unwrap();
    post(&gateway.url, &chat(json!({"temperature": -1})), "=1+1").unwrap();
    gateway.stop();
    let arms =
        r#""new":[1],"experiments":{"cooler":{"arm":"cool","phase":"51e3","reason":"new","algorithm":1}}"#;
    let text = rig.text().replacen("\"sampling\":", &format!("\"key\":\"team\",{arms},\"sampling\":"), 1);
    fs::write(&rig.segments()[0], text + "{\"v\":1,\"type\":\"novel\",\"id\":7}\n").unwrap();
    let backend = format!("--backend {}/v1/", rig.lines("request")[0]["backend"].as_str().unwrap());
    for (flags, count) in [
        ("--model mock --since 1h", 3),
        ("--model other", 0),
        ("--until 2020-01-01", 0),
        ("--outcome ok --outcome refused", 3),
        ("--param temperature=0.20", 1),
        ("--param temperature>0.1 --param temperature<=0.9", 2),
        ("--param temperature=unknown", 1),
        ("--param seed=9007199254740992", 0),
        ("--param seed=9007199254740993", 1),
        ("--param seed=null", 1),
        ("--warning ignored", 1),
        ("--surface chat", 3),
        ("--surface feedback", 0),
        ("--dir audit ./audit/", 3),
        ("--arm cooler=cool --key team", 1),
        ("--arm other=cool", 0),
        ("--dir audit --dir ./audit/", 3),
        (&backend, 2),
    ] {
        let output = rig.audit(&format!("list --json {flags}"));
        assert_eq!(
            (output.code, parse(&output.out).len(), output.err.contains("warning")),
            (0, count, false),
            "{flags}"
        );
    }
    assert!(rig.audit("list --arm cool").out.contains("cooler=cool"));
    assert!(rig.audit("list --outcome OK").err.contains("outcome OK; the log has ok, refused"));
    assert!(rig.audit("export --warning ignore").err.contains("warning ignore; the log has ignored"));
    assert_eq!(rig.audit("list --param temperature=0,2").code, 2);
    let csv = rig.audit("export").out;
    let rows: Vec<HashMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
    let first = ["temperature_effective", "seed_sent", "experiment_arm", "experiment_phase"]
        .map(|name| &rows[0][name]);
    assert_eq!(first, ["0.2", "'9007199254740993", "cool", "'51e3"]);
    assert_eq!([&rows[2]["request_id"], &rows[2]["temperature_requested"]], ["'=1+1", "-1.0"]);
}

#[test]
fn show_finds_a_request_by_either_id_with_its_later_lines() {
    let rig = Rig::new("");
    let gateway = rig.serve();
    let id = gateway.chat(json!({"temperature": 0.25})).unwrap().id;
    wait_until(|| rig.text().contains("\"type\":\"confirmation\""));
    gateway.stop();
    let feedback = json!({"v": 1, "type": "feedback", "id": id, "metric": "liked", "value": 1});
    fs::write(rig.path("audit/0.jsonl"), feedback.to_string()).unwrap();
    for id in [&id, &id.to_lowercase(), &format!("chatcmpl-{id}"), "theirs"] {
        let lines = parse(&rig.audit(&format!("show {id} --json")).out);
        assert!(lines.len() == 3 && lines[0]["type"] == "request");
        let shown = rig.audit(&format!("show --dir audit {id}")).out;
        assert!(["0.25", "confirmed", "liked"].iter().all(|word| shown.contains(word)), "{shown}");
    }
    assert_eq!(rig.audit("show nobody").code, 1);
    fs::write(rig.path("audit/0.jsonl"), format!("{feedback}\n").repeat(1005)).unwrap();
    let flooded = rig.audit(&format!("show {id}"));
    assert!(flooded.out.contains("confirmation") && flooded.err.contains("5 more lines"), "{}", flooded.err);
}

#[test]
fn damage_is_reported_with_file_and_line_and_the_rest_is_read() {
    let rig = Rig::new("");
    rig.record(2);
    let file = rig.segments().remove(0);
    let text = rig.text();
    let compressed = zstd::encode_all(text.as_bytes(), 1).unwrap();
    fs::write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(rig.audit("verify").code, 0);
    fs::write(rig.path("audit/0.jsonl.zst"), &compressed[..40]).unwrap();
    let odd = format!(
        "hello\n{{\"a\":1}}\n{}\n{}{{\"v\":1,",
        "x".repeat(3 << 20),
        text.replacen("\"n\":{", "\"n\":{{", 1)
    );
    fs::write(rig.path("audit/odd.jsonl"), odd).unwrap();
    let output = rig.audit("list --json");
    assert_eq!(
        (output.code, parse(&output.out).len(), output.err.lines().count()),
        (1, 3, 7),
        "{}",
        output.err
    );
    for place in ["0.jsonl.zst:1:", "odd.jsonl:1:", "odd.jsonl:2:", "odd.jsonl:3:", "unfinished"] {
        assert!(output.err.contains(place), "{}", output.err);
    }
    let export = rig.audit("export");
    assert_eq!((export.code, export.out.lines().count(), &export.err), (1, 4, &output.err));
    // By the client's id, which takes two passes.
    let show = rig.audit("show theirs");
    assert_eq!((show.code, show.err.lines().count()), (0, 6), "{}", show.err);
    fs::write(file.with_added_extension("zst"), compressed).unwrap();
    assert_eq!(rig.audit("list --json").out, output.out);
}

#[test]
fn a_line_that_is_still_being_written_is_no_damage() {
    let rig = Rig::new("");
    rig.record(1);
    fs::write(&rig.segments()[0], rig.text() + "{\"v\":1,\"ttft_ms\":4.").unwrap();
    assert_eq!(["list", "export", "verify"].map(|command| rig.audit(command).code), [0; 3]);
}

#[test]
fn missing_and_repeated_lines_show_without_a_key() {
    let rig = Rig::new(COOLER);
    let runs = [(); 3].map(|()| {
        let gateway = rig.serve();
        for user in 0..4 {
            gateway.chat(json!({"user": format!("user {user}")}));
        }
        gateway.stop();
        text(&rig.segments().pop().unwrap())
    });
    let [first, second, third] = runs.each_ref().map(|run| run.lines().collect::<Vec<_>>());
    let request = *third.iter().find(|line| line.contains("\"type\":\"request\"")).unwrap();
    let retention = request.replace("\"type\":\"request\"", "\"type\":\"retention\"");
    let cases: [(&[&[&str]], [usize; 3]); 7] = [
        (&[&third, &first[4..], &second, &first[..4]], [0, 0, 0]),
        (&[&first[..4], &first[6..], &second, &third], [2, 0, 0]),
        (&[&first[..4], &second, &third], [first.len() - 4, 0, 0]),
        (&[&first[4..], &second, &third], [4, 0, 0]),
        (&[&first, &third], [second.len(), 0, 0]),
        (&[&first[4..], &second, &third, &[&retention]], [0, 4, 0]),
        (&[&first, &second, &third, &[request]], [0, 0, 1]),
    ];
    for (parts, expected @ [missing, _, repeated]) in cases {
        fs::write(rig.path("cut.jsonl"), parts.concat().join("\n")).unwrap();
        let report = rig.command("report cooler --json --dir cut.jsonl").output().unwrap().stdout;
        let log = &parse(str::from_utf8(&report).unwrap())[0]["log"];
        assert_eq!(
            json!([log["missing_lines"], log["expired_lines"], log["counted_twice"]]),
            json!(expected)
        );
        let said = rig.audit("list --dir cut.jsonl").err;
        assert_eq!(said.contains("missing from"), missing > 0, "{said}");
        assert!(repeated == 0 || said.contains("repeated in this log: 1;"), "{said}");
    }
}

#[test]
fn a_running_experiment_fits_the_schema_and_is_listed_by_arm() {
    let rig = Rig::new(COOLER);
    let gateway = rig.serve();
    for user in 0..12 {
        gateway.chat(json!({"user": format!("user {user}")}));
    }
    gateway.chat(json!({})).unwrap();
    gateway.stop();
    rig.intact();
    let design = rig.lines("experiment").remove(0);
    assert_eq!(design["name"], "cooler");
    // The writer holds a design as untyped JSON, so only a written line shows that the schema has all of its keys.
    let schema = schema();
    let described = &schema["$defs"]["experiment"]["properties"];
    for key in design.as_object().unwrap().keys() {
        assert!(described.get(key).or(schema["properties"].get(key)).is_some(), "{key}");
    }
    for key in design["arms"]["cool"].as_object().unwrap().keys() {
        assert!(described["arms"]["additionalProperties"]["properties"].get(key).is_some(), "{key}");
    }
    let [cool, warm] = ["cool", "warm"].map(|arm| rig.audit(&format!("list --arm cooler={arm}")).out);
    assert_eq!(cool.matches("cooler=cool").count() + warm.matches("cooler=warm").count(), 12);
    assert_eq!(cool, rig.audit("list --param temperature=0.2").out);
}

#[test]
fn a_long_model_name_leaves_each_value_under_its_heading() {
    let rig = Rig::new("");
    rig.record(2);
    fs::write(&rig.segments()[0], rig.text().replace("\"mock\"", "\"HuggingFaceTB/SmolLM2-135M-Instruct\""))
        .unwrap();
    let listed = rig.audit("list").out;
    let lines: Vec<_> = listed.lines().collect();
    let at = lines[0].find("outcome").unwrap();
    assert_eq!([&lines[1][at..at + 3], &lines[2][at..at + 3]], ["ok "; 2], "{listed}");
}
