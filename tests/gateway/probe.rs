//! `probe`'s measurement of the sampler. Its tests of single parameters are tested beside them.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::scripted::{Scripted, answer};

/// Returns the exit status and the JSON report of a run that only measures.
fn measure(url: &str, args: &str) -> (i32, Value) {
    let mut command = tokenweir(&["probe", url, "--only", "sampler", "--json"]);
    let output = command.args(args.split_whitespace()).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), report)
}

/// Starts a hosted endpoint that names no engine. `script` answers its chat requests.
fn hosted(script: impl Fn(Value, &mut TcpStream) + Send + Sync + 'static) -> Scripted {
    Scripted::new(move |request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, r#"{"data":[{"id":"mock","owned_by":"acme"}]}"#),
        _ => script(request.json(), socket),
    })
}

fn relay(url: &str, body: &Value) -> Reply {
    send("POST", &format!("{url}/v1/chat/completions"), &[], &body.to_string())
}

#[test]
fn an_honest_engine_is_consistent() {
    for (engine, logprobs) in [("vllm", "raw"), ("sglang", "after_temperature")] {
        let mock = Mock::start(&["--engine", engine]);
        for args in ["", "--temperature 1 --top-p 0.9 --top-k 10 --presence-penalty -0.5"] {
            let (status, report) = measure(&mock.url, args);
            let sampler = &report["sampler"];
            assert_eq!((status, &sampler["verdict"]), (0, &json!("consistent")), "{engine} {args}: {report}");
            assert_eq!(sampler["logprobs"], logprobs);
            assert!((500..2000).contains(&report["usage"]["output_tokens"].as_u64().unwrap()), "{report}");
        }
    }
}

#[test]
fn a_scaled_temperature_is_measured_and_an_ignored_filter_named() {
    for engine in ["vllm", "sglang"] {
        let hot = Mock::start(&["--engine", engine, "--scale-temperature", "1.4"]);
        let (status, report) = measure(&hot.url, "--temperature 0.5 --tokens 3000");
        let sampler = &report["sampler"];
        assert_eq!((status, &sampler["differing"]), (1, &json!(["temperature"])), "{report}");
        assert!((sampler["temperature"]["measured"].as_f64().unwrap() - 0.7).abs() < 0.08, "{report}");

        let loose = Mock::start(&["--engine", engine, "--ignore", "top_p"]);
        let (status, report) = measure(&loose.url, "--top-p 0.8");
        assert!(status == 1 && report["sampler"]["differing"].to_string().contains("top_p"), "{report}");
    }
}

#[test]
fn without_logprobs_the_sampler_is_not_observable() {
    let timed = Mock::start(&["--speed", "1000"]);
    let mock = Mock::start(&[]);
    let url = mock.url.clone();
    let refusing = hosted(move |body, socket| match body.get("logprobs") {
        Some(_) => answer(socket, 400, r#"{"error":{"message":"no logprobs here"}}"#),
        None => answer(socket, 200, &relay(&url, &body).text),
    });
    for (url, why) in [(&timed.url, "no top logprobs"), (&refusing.url, "no logprobs here")] {
        let (status, report) = measure(url, "");
        assert_eq!((status, &report["sampler"]["verdict"]), (0, &json!("not_observable")), "{report}");
        assert!(report["sampler"]["message"].as_str().unwrap().contains(why), "{report}");
    }
}

#[test]
fn a_hosted_endpoints_own_defaults_and_rate_limit_are_no_difference() {
    let mock = Mock::start(&["--default", "top_k=2", "--default", "repetition_penalty=2"]);
    let (url, requests) = (mock.url.clone(), AtomicUsize::new(0));
    let endpoint = hosted(move |body, socket| {
        if body.get("max_tokens").is_some() {
            answer(socket, 400, r#"{"error":{"message":"use max_completion_tokens"}}"#);
        } else if requests.fetch_add(1, Relaxed) == 15 {
            write!(
                socket,
                "HTTP/1.1 429 \r\nretry-after: 0\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            )
            .ok();
        } else {
            answer(socket, 200, &relay(&url, &body).text);
        }
    });
    let (status, said) = ran(tokenweir(&["probe", &endpoint.url, "--only", "sampler"]).output().unwrap());
    assert!(status == 0 && said.contains("The sampler: consistent."), "{said}");
    assert!(said.contains("answered 429; waiting") && said.contains("500 to 1500 output tokens"), "{said}");
}

#[test]
fn replies_from_a_cache_are_no_evidence() {
    let mock = Mock::start(&[]);
    for has_fresh_ids in [false, true] {
        let (url, cached) = (mock.url.clone(), Mutex::new(None));
        // This cache takes all long requests for the same.
        let endpoint = hosted(move |body, socket| {
            let mut reply = relay(&url, &body).json();
            if body["max_tokens"].as_u64() > Some(10) {
                let id = reply["id"].clone();
                reply = cached.lock().unwrap().get_or_insert(reply).clone();
                if has_fresh_ids {
                    reply["id"] = id;
                }
            }
            answer(socket, 200, &reply.to_string());
        });
        let (status, report) = measure(&endpoint.url, "");
        let sampler = &report["sampler"];
        assert_eq!((status, &sampler["verdict"]), (0, &json!("too_little_evidence")), "{report}");
        assert!(sampler["tokens"] == 0 && sampler["message"].to_string().contains("a cache"), "{report}");
    }
}

#[test]
fn the_page_has_three_plots_and_the_servers_text_stays_text() {
    let mock = Mock::start(&["--model", "<script>alert(1)</script>", "--scale-temperature", "2"]);
    let dir = TempDir::new().unwrap();
    let args = ["probe", &mock.url, "--only", "n,sampler", "--html", "probe.html"];
    let (status, said) = ran(tokenweir(&args).current_dir(&dir).output().unwrap());
    assert!(status == 1 && said.contains("1 honoured") && said.contains("made it certain"), "{said}");
    let page = std::fs::read_to_string(dir.path().join("probe.html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(page.contains("The sampler: differs") && page.contains("&lt;script&gt;"), "{page}");
    assert!(!page.contains("<script") && !page.contains("NaN"), "{page}");
}

#[test]
fn bad_flags_are_refused_before_any_request() {
    let mock = Mock::start(&[]);
    for (args, why) in [
        ("--temperature nan", "from 0 to 2"),
        ("--top-p 0", "to 1"),
        ("--engine tgi", "unknown engine"),
        ("--html missing/probe.html", "folder does not exist"),
        ("--only sampler --tokens 0", "nothing to do"),
    ] {
        let (status, said) = ran(tokenweir(&["probe", &mock.url]).args(args.split(' ')).output().unwrap());
        assert!(status == 2 && said.contains(why), "{args}: {said}");
    }
    assert_eq!(std::fs::read_to_string(mock.process.dir.path().join("log.jsonl")).unwrap(), "");
}
