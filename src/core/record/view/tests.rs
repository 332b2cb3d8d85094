use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::core::record::{RequestRecord, Time};

const ENVELOPE: &str = r#"{"v":1,"type":"request","time":"t","id":"i","outcome":"ok""#;

/// Returns a request's line as the writer makes it.
fn written() -> Value {
    let mut record = RequestRecord::new("id".into(), Time(Timestamp::UNIX_EPOCH), "c", Surface::Chat, "/");
    record.outcome = Outcome::EngineError;
    record.mode = Some(Mode::NonThinking);
    record.usage.cached_tokens = Some(3);
    record.warnings.push(WarningCode::EmptyAnswer, "f", "a \"quoted\" word");
    let mut line = json!(record);
    line["v"] = FORMAT.into();
    line
}

#[test]
fn what_the_writer_wrote_reads_back_as_its_own_enums() {
    let line = written().to_string();
    let mut splitter = ParamsSplitter::default();
    let (request, params) = splitter.split(&line).unwrap();
    assert!(request.surface.is(Surface::Chat) && request.outcome.is(Outcome::EngineError));
    assert_eq!(request.mode.unwrap().known(), Some(Mode::NonThinking));
    assert_eq!(request.usage.cached_tokens, Some(3));
    assert!(request.warnings[0].code.is(WarningCode::EmptyAnswer));
    assert_eq!(request.warnings[0].message().unwrap(), "a \"quoted\" word");
    let params: ParamsView = serde_json::from_str(params).unwrap();
    assert!(params.get("top_k").unwrap().evidence.is(Evidence::Unknown));
}

#[test]
fn keys_values_and_types_of_a_later_release_are_read() {
    let mut line = written();
    line["tenant"] = json!({"name": "a"});
    line["usage"]["reasoning_tokens"] = json!(1);
    line["outcome"] = json!("preempted");
    line["surface"] = json!("speech");
    line["warnings"][0]["code"] = json!("novel");
    line["params"]["novel"] = json!({"source": "tenant", "evidence": "attested"});
    let line = line.to_string();
    let request = RequestView::parse(&line).unwrap().unwrap();
    assert_eq!((request.outcome.known(), request.outcome.as_str()), (None, "preempted"));
    assert_eq!((request.surface.known(), request.warnings[0].code.known()), (None, None));
    let params: ParamsView = serde_json::from_str(request.params()).unwrap();
    assert_eq!(params.get("novel").unwrap().source.as_str(), "tenant");

    let novel = r#"{"v":1,"type":"novel","time":5}"#;
    assert!(matches!(LineView::parse(novel), Ok(LineView::Other)));
    assert!(matches!(RequestView::parse(novel), Ok(None)));
}

#[test]
fn a_filter_is_claimed_as_it_was_sent_only_beside_an_unknown_temperature() {
    let claim = |temperature: Value| {
        let params =
            json!({"temperature": temperature, "top_p": {"sent": 0.8}, "top_k": {"sent": -1}}).to_string();
        let claim = serde_json::from_str::<ParamsView>(&params).unwrap().claim();
        [claim.temperature, claim.top_p, claim.top_k]
    };
    assert_eq!(claim(json!({})), [None, Some(0.8), Some(0.0)]);
    assert_eq!(claim(json!({"effective": 1})), [Some(1.0), None, None]);
}

#[test]
fn the_splitter_takes_the_records_own_params_and_no_others() {
    let params = r#"{"n":{"effective":1}}"#;
    let own = format!(r#"{ENVELOPE},"params":{params},"edits":[],"pool":"b"}}"#);
    let mut splitter = ParamsSplitter::default();
    let (request, text) = splitter.split(&own).unwrap();
    assert_eq!((request.pool.as_deref(), text), (Some("b"), params));

    let nested = format!(r#"{ENVELOPE},"new":{{"a":1,"params":{params},"edits":[]}},"params":{{}}}}"#);
    assert!(splitter.split(&nested).is_none());
    assert!(matches!(LineView::parse(&nested), Ok(LineView::Request(_))));
}

#[test]
fn a_null_value_is_known_and_an_absent_one_is_not() {
    let effective = |text| serde_json::from_str::<DecisionView>(text).unwrap().effective.map(RawValue::get);
    assert_eq!((effective(r#"{"effective":null}"#), effective("{}")), (Some("null"), None));
}
