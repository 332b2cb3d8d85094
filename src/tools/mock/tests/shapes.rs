//! Replays requests captured from the real engines, and compares everything but the values.

use std::collections::BTreeMap;
use std::path::Path;

use super::*;

#[test]
fn vllm_replies_have_the_captured_shapes() {
    assert_eq!(replay_captures_of(MockKind::Vllm), 29);
}

#[test]
fn sglang_replies_have_the_captured_shapes() {
    assert_eq!(replay_captures_of(MockKind::Sglang), 25);
}

/// Replays every capture of `engine`, and returns how many there were.
fn replay_captures_of(engine: MockKind) -> usize {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures").join(engine.pick("vllm", "sglang"));
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "http"));
    for path in &paths {
        let name = path.file_name().unwrap().to_str().unwrap();
        let mock = RunningMock::with_options(MockOptions {
            engine,
            models: vec!["m".into(), "HuggingFaceTB/SmolLM2-135M-Instruct".into()],
            no_cache_report: name.contains("default-flags") || name.contains("without_cache_report"),
            no_render: name.contains("render-disabled"),
            ..MockOptions::default()
        });
        replay(&mock, name, &fs::read_to_string(path).unwrap());
    }
    paths.len()
}

/// A capture is the request in lines that start with `>`, the reply's head, a blank line and its body.
fn replay(mock: &RunningMock, name: &str, capture: &str) {
    let (head, real) = capture.split_once("\n\n").unwrap();
    let sent = Vec::from_iter(head.lines().filter_map(|line| line.strip_prefix("> ")));
    let real_status = head.lines().nth(sent.len()).unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    let (method, path) = sent[0].split_once(' ').unwrap();
    let mut body = sent[sent.len() - 1].to_owned();
    // The real model ended this answer by itself, for which the toy model needs more room.
    if real.contains("The capital of France is Paris.") {
        body = body.replace(r#"tokens": 8"#, r#"tokens": 200"#);
    }
    let (status, reply) = mock.exchange(path, (method == "POST").then_some(&body));
    assert_eq!((status, outline(&reply)), (real_status, outline(real)), "{name}");
}

/// Returns the shape of each event of a reply. A run of events with the same shape counts as one.
fn outline(reply: &str) -> Vec<String> {
    let line = |line: &str| match serde_json::from_str(line.trim_start_matches("data: ")) {
        Ok(value) => shape(&value),
        Err(_) => line.to_owned(),
    };
    let mut events =
        Vec::from_iter(reply.trim().split("\n\n").map(|event| event.lines().map(line).collect()));
    events.dedup();
    events
}

fn shape(value: &Value) -> String {
    let field = |(name, value): (&String, &Value)| match name.as_str() {
        "type" | "object" | "role" | "status" | "code" => Some((name.clone(), value.to_string())),
        // Timings, which vLLM adds only with a flag.
        "metrics" => None,
        _ => Some((name.clone(), shape(value))),
    };
    match value {
        Value::Object(fields) => {
            let fields = BTreeMap::from_iter(fields.iter().filter_map(field));
            format!(
                "{{{}}}",
                String::from_iter(fields.iter().map(|(name, shape)| format!("{name}: {shape}, ")))
            )
        }
        Value::Array(items) => {
            let mut items = Vec::from_iter(items.iter().map(shape));
            items.dedup();
            format!("[{}]", items.join(", "))
        }
        Value::String(_) => "string".into(),
        Value::Number(number) => if number.is_f64() { "float" } else { "integer" }.into(),
        Value::Bool(_) => "bool".into(),
        Value::Null => "null".into(),
    }
}
