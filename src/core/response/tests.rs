use http::HeaderValue;

use super::*;
use crate::core::config::tests::parse;
use crate::core::engine::Dialect;
use crate::core::health::Liveness;
use crate::core::outlier::FailureKind;

const CHAT: &str = "/v1/chat/completions";
const OUTPUT: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"a\"}}]}\n\n";
const LAST_OUTPUT: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":1}}\n\n";
const ERROR: &str = "data: {\"error\":{\"message\":\"busy\",\"code\":503}}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const MAX_EVENT: usize = 200;

fn tracker(surface: Surface, status: StatusCode, content_type: &'static str) -> ResponseTracker {
    let endpoint = Endpoint::generating().find(|endpoint| endpoint.surface == surface).unwrap();
    tracker_on(endpoint, None, 1, status, content_type)
}

fn tracker_on(
    endpoint: &'static Endpoint,
    route: Option<&Route>,
    prompts: usize,
    status: StatusCode,
    content_type: &'static str,
) -> ResponseTracker {
    let options =
        ResponseOptions { hides_usage: true, max_event: MAX_EVENT, has_one_answer: prompts == 1, prompts };
    let deadlines = parse("[deadlines]\nfirst_token = '16s'\nsilence = '8s'").unwrap().deadlines;
    let mut tracker = ResponseTracker::new(endpoint, route, options, ResponseTimeouts::new(&deadlines, true));
    let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    tracker.on_head(status, &headers);
    tracker
}

fn stream(surface: Surface) -> ResponseTracker {
    tracker(surface, StatusCode::OK, "text/event-stream")
}

fn stream_from(engine: &str, path: &str, prompts: usize) -> ResponseTracker {
    let (dialect, endpoint) = (Dialect::of(engine.parse().unwrap()), Endpoint::find(path).unwrap());
    tracker_on(endpoint, dialect.route(endpoint), prompts, StatusCode::OK, "text/event-stream")
}

/// Returns `event` with one more member.
fn with(event: &str, member: &str) -> String {
    format!("{},{member}}}\n\n", event.strip_suffix("}\n\n").unwrap())
}

fn feed(tracker: &mut ResponseTracker, text: &str) -> Progress {
    tracker.on_bytes(Duration::ZERO, Bytes::copy_from_slice(text.as_bytes()))
}

fn passed_on(tracker: &mut ResponseTracker) -> String {
    String::from_utf8(tracker.ready.make_contiguous().concat()).unwrap()
}

#[test]
fn a_stream_passes_unchanged_but_for_the_usage_however_it_is_split() {
    let whole = [OUTPUT, LAST_OUTPUT, USAGE, DONE].concat();
    for split in 0..whole.len() {
        let mut tracker = stream(Surface::Chat);
        let (first, second) = whole.split_at(split);
        let prefills = [first, second].map(|piece| feed(&mut tracker, piece).prefill_ended);
        assert_ne!(prefills[0], prefills[1], "the prefill ends once");
        assert_eq!(passed_on(&mut tracker), [OUTPUT, LAST_OUTPUT, DONE].concat());
        assert_eq!(tracker.outcome(), Some(Outcome::Ok));
    }
}

#[test]
fn a_stream_is_whole_only_if_it_says_so() {
    let large = format!("data: {}", "x".repeat(MAX_EVENT));
    for (events, end) in [
        (&[OUTPUT, DONE][..], ResponseEnd::Whole),
        (&[OUTPUT, "data: [DONE]"], ResponseEnd::Whole),
        (&[OUTPUT, LAST_OUTPUT], ResponseEnd::Whole),
        (&[ERROR], ResponseEnd::Whole),
        (&[], ResponseEnd::Broken),
        (&[OUTPUT], ResponseEnd::Broken),
        (&[OUTPUT, &LAST_OUTPUT[..30]], ResponseEnd::Broken),
        (&[OUTPUT, &large], ResponseEnd::EventTooLarge),
    ] {
        let mut tracker = stream(Surface::Chat);
        feed(&mut tracker, &events.concat());
        if tracker.end().is_none() {
            tracker.on_end(Duration::ZERO);
        }
        assert_eq!(tracker.end(), Some(end), "{events:?}");
    }
}

#[test]
fn a_refusal_inside_a_stream_is_no_finished_prefill() {
    let start = |tokens| {
        let message =
            format!(r#"{{"type":"message_start","message":{{"usage":{{"input_tokens":{tokens}}}}}}}"#);
        format!("event: message_start\ndata: {message}\n\n")
    };
    let error = "event: error\ndata: {\"type\":\"error\",\"error\":{\"message\":\"too long\"}}\n\n";
    for (surface, events, has_prefilled) in [
        (Surface::Chat, OUTPUT.to_owned(), true),
        (Surface::Chat, ERROR.to_owned(), false),
        (Surface::Chat, ": ping\n\n".to_owned(), false),
        (Surface::Messages, start(9), true),
        (Surface::Messages, start(0) + error, false),
    ] {
        let mut tracker = stream(surface);
        assert_eq!(feed(&mut tracker, &events).prefill_ended, has_prefilled, "{events}");
        assert_eq!(tracker.has_read_prompt(), has_prefilled, "{events}");
    }
}

#[test]
fn an_error_stands_for_the_status_only_before_any_output() {
    for (events, status) in [(ERROR.to_owned(), 503), ([OUTPUT, ERROR].concat(), 200)] {
        let mut tracker = stream(Surface::Chat);
        feed(&mut tracker, &events);
        assert_eq!(tracker.meant_status(), status);
    }
}

#[test]
fn a_reply_that_is_not_a_stream_is_held_until_it_is_whole_or_too_large() {
    let large = "x".repeat(MAX_EVENT + 1);
    for (status, body, is_held, outcome) in [
        (StatusCode::OK, r#"{"choices":[]}"#, true, Outcome::Ok),
        (StatusCode::OK, r#"{"choices":["#, true, Outcome::Truncated),
        (StatusCode::OK, &large, false, Outcome::Ok),
        (StatusCode::BAD_REQUEST, "no", true, Outcome::EngineError),
    ] {
        let mut tracker = tracker(Surface::Chat, status, "application/json");
        feed(&mut tracker, body);
        assert_eq!(tracker.is_ready_to_relay(), !is_held, "{body}");
        tracker.on_end(Duration::ZERO);
        assert_eq!(tracker.outcome(), Some(outcome), "{body}");
    }
}

#[test]
fn pings_hold_off_the_deadline_for_silence_and_not_that_for_the_first_token() {
    let first_expiry = |opening: &str, at_each_tick: &str| {
        let mut tracker = stream(Surface::Chat);
        feed(&mut tracker, opening);
        (0..100).find_map(|_| {
            if !at_each_tick.is_empty() {
                feed(&mut tracker, at_each_tick);
            }
            tracker.timeouts.on_tick();
            tracker.timeouts.expired(Liveness::Responsive, || false)
        })
    };
    assert_eq!(first_expiry("", ": ping\n\n"), Some(TimeoutKind::FirstToken(Duration::from_secs(16))));
    assert_eq!(first_expiry(OUTPUT, ""), Some(TimeoutKind::Silence(Duration::from_secs(8))));
    assert_eq!(first_expiry(OUTPUT, ": ping\n\n"), None);
}

#[test]
fn what_the_engine_moved_to_the_usage_event_is_put_back() {
    let (fingerprint, timings) = (r#""system_fingerprint":"v""#, r#""timings":{"predicted_n":1}"#);
    let usage = with(&with(USAGE, fingerprint), timings);
    let (usage, stamped, timed) = (&*usage, &*with(LAST_OUTPUT, fingerprint), &*with(LAST_OUTPUT, timings));
    let forced = &*with(LAST_OUTPUT, r#""usage":{"prompt_tokens":3}"#);
    for (engine, sent, seen) in [
        ("vllm", &[OUTPUT, LAST_OUTPUT, usage, DONE][..], &[OUTPUT, stamped, DONE][..]),
        ("vllm", &[LAST_OUTPUT, LAST_OUTPUT, usage, DONE], &[stamped, stamped, DONE]),
        ("vllm", &[LAST_OUTPUT, OUTPUT, LAST_OUTPUT, usage, DONE], &[LAST_OUTPUT, OUTPUT, stamped, DONE]),
        ("vllm", &[stamped, usage, DONE], &[stamped, DONE]),
        ("vllm", &[LAST_OUTPUT, USAGE, DONE], &[LAST_OUTPUT, DONE]),
        ("vllm", &[LAST_OUTPUT, ERROR, DONE], &[LAST_OUTPUT, ERROR, DONE]),
        ("vllm", &[forced, usage, DONE], &[forced, usage, DONE]),
        ("llama_cpp", &[LAST_OUTPUT, usage, OUTPUT, LAST_OUTPUT, usage, DONE], &[timed, OUTPUT, timed, DONE]),
        ("sglang", &[forced, usage, DONE], &[forced, DONE]),
    ] {
        let sent = sent.concat();
        for split in 0..sent.len() {
            let mut tracker = stream_from(engine, CHAT, 1);
            feed(&mut tracker, &sent[..split]);
            feed(&mut tracker, &sent[split..]);
            assert_eq!(passed_on(&mut tracker), seen.concat(), "{engine}, split at {split}");
        }
    }
}

#[test]
fn an_event_that_waits_for_the_usage_goes_on_if_that_does_not_come() {
    let endings: [fn(&mut ResponseTracker); 6] = [
        |tracker| _ = tracker.on_end(Duration::ZERO),
        |tracker| tracker.on_break(String::new()),
        |tracker| tracker.on_timeout(TimeoutKind::ShuttingDown),
        |tracker| _ = feed(tracker, &"x".repeat(MAX_EVENT + 1)),
        |tracker| {
            feed(tracker, &USAGE[..20]);
            tracker.on_end(Duration::ZERO);
        },
        |tracker| {
            for is_overdue in [false, true] {
                tracker.timeouts.on_tick();
                assert_eq!(tracker.release_overdue(), is_overdue);
            }
        },
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let mut tracker = stream_from("vllm", CHAT, 1);
        feed(&mut tracker, &[OUTPUT, LAST_OUTPUT].concat());
        assert_eq!(passed_on(&mut tracker), OUTPUT);
        end(&mut tracker);
        assert_eq!(passed_on(&mut tracker), [OUTPUT, LAST_OUTPUT].concat(), "{index}");
    }
}

#[test]
fn a_batch_on_llama_cpp_is_whole_only_when_each_answer_has_stopped() {
    let event =
        |index, stop| format!("data: {{\"index\":{index},\"stop\":{stop},\"tokens_predicted\":1}}\n\n");
    for (events, outcome) in [
        ([event(0, true), event(1, true)], Outcome::Ok),
        ([event(0, true), event(1, false)], Outcome::Truncated),
        ([event(1, false), event(1, true)], Outcome::Truncated),
    ] {
        let mut tracker = stream_from("llama_cpp", "/completion", 2);
        feed(&mut tracker, &events.concat());
        assert_eq!(tracker.outcome(), None);
        tracker.on_end(Duration::ZERO);
        assert_eq!(tracker.outcome(), Some(outcome), "{events:?}");
    }
}

#[test]
fn a_whole_reply_with_empty_choices_is_invalid_whatever_its_usage() {
    let invalid = Some(FailureKind::InvalidReply);
    let empty_answer = r#"[{"message":{"content":""},"finish_reason":"stop"}]"#;
    for (choices, kind) in [("[]", invalid), ("[ ]", invalid), (empty_answer, None)] {
        let mut tracker = tracker(Surface::Chat, StatusCode::OK, "application/json");
        feed(&mut tracker, &format!(r#"{{"choices":{choices},"usage":{{"prompt_tokens":3}}}}"#));
        tracker.on_end(Duration::ZERO);
        assert_eq!(FailureKind::of_reply(&tracker, Surface::Chat), kind, "{choices}");
        tracker.ready.clear();
        assert_eq!(FailureKind::of_reply(&tracker, Surface::Chat), kind, "{choices}, passed on");
    }
}

#[test]
fn a_stream_with_an_event_that_is_not_json_is_invalid() {
    let large = format!("data: {}\n\n", "x".repeat(MAX_EVENT));
    for (event, kind) in [
        ("data: {\"id\":garb\n\n", Some(FailureKind::InvalidReply)),
        ("data: {\"logprobs\":[-Infinity,NaN]}\n\n", None),
        ("event: ping\ndata: alive\n\n", None),
        ("data: [DONE]\n\ndata: bye\n\n", None),
        ("data:\n\n", None),
        (&large, None),
    ] {
        let mut tracker = stream(Surface::Chat);
        feed(&mut tracker, &[OUTPUT, event, LAST_OUTPUT, USAGE, DONE].concat());
        assert_eq!(FailureKind::of_reply(&tracker, Surface::Chat), kind, "{event}");
    }
}
