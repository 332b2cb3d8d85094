//! What goes through, and what it leaves behind.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;

use crate::harness::*;
use crate::scripted::*;

const TOKEN: &str =
    "data: {\"choices\":[{\"delta\":{\"content\":\"é\"},\"finish_reason\":\"stop\"}],\"usage\":null}\n\n";
const USAGE: &str = "data: {\"choices\": [], \"usage\": {\"prompt_tokens\":9,\"prompt_tokens_details\":{\"cached_tokens\":4}}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

#[test]
fn only_the_gateways_own_requests_have_ids_that_start_with_its_name_and_no_two_are_alike() {
    let heads = Arc::<Mutex<Vec<String>>>::default();
    let seen = heads.clone();
    let backend = Scripted::new(move |request, socket| {
        seen.lock().unwrap().push(request.head.clone());
        if request.path() == CHAT { answer(socket, 200, "{}") } else { look_like_vllm(request, socket) }
    });
    let gateway = Gateway::before(&[&backend.url], "");
    let posing = [("x-request-id", "tokenweir-mine")];
    let reply = gateway.send("POST", CHAT, &posing, &chat(json!({})).to_string());
    assert_eq!(reply.header("x-request-id"), "tokenweir-mine");

    let heads = heads.lock().unwrap().clone();
    let ids = heads.iter().map(|head| head.lines().find_map(|line| line.strip_prefix("x-request-id: ")));
    let ids: BTreeSet<_> = ids.map(Option::unwrap).collect();
    assert!(ids.len() == heads.len() && ids.len() > 4, "{heads:?}");
    let others: Vec<_> = ids.into_iter().filter(|id| !id.starts_with("tokenweir-")).collect();
    assert_eq!(others, [reply.header("x-tokenweir-id")]);
}

#[test]
fn with_no_rules_a_request_and_its_reply_pass_byte_for_byte() {
    let answered = " {\"z\":1.50,\"choices\":[{\"message\":{\"content\":\"\\ud800\\u00e9\"}}],\"big\":123456789012345678901234567890}\n";
    let backend = Scripted::vllm(move |_, socket| answer(socket, 200, answered));
    let gateway = Gateway::before(&[&backend.url], "");
    for padding in [0, 3 << 20] {
        let sent = format!(
            "\t{{ \"seed\":9223372036854775807,\"top_p\":0.123456789012,\"temper\\u0061ture\":7E-1, \"top_k\":-1,\"min_p\":null,\r\n\
             \"future\":{{\"b\":1e999,\"a\":[]}},\"model\":\"mock\",\"messages\":[{{\"content\":\"\\udc00\\/é{}\"}}] }}\n",
            "x".repeat(padding)
        );
        let reply = gateway.send("POST", "/v1/chat/completions?beta=true", &[], &sent);
        let received = backend.received().pop().unwrap();
        assert!(received.body == sent.as_bytes() && received.path().ends_with("?beta=true"));
        assert_eq!((reply.status, &*reply.text, reply.header("x-engine")), (200, answered, "kept"));
    }
}

#[test]
fn usage_is_asked_for_and_taken_out_again_wherever_the_stream_is_split() {
    let backend = Scripted::vllm(|_, socket| {
        begin_stream(socket);
        [TOKEN, ": ping\n\n", USAGE, DONE]
            .concat()
            .as_bytes()
            .chunks(7)
            .for_each(|piece| chunk(socket, piece));
        chunk(socket, "");
    });
    let gateway = Gateway::before(&[&backend.url], "");
    for (options, gets_usage) in [
        (json!(null), false),
        (json!({"include_usage": false}), false),
        (json!({"include_usage": true}), true),
    ] {
        let reply = gateway.chat(json!({"stream": true, "stream_options": options}));
        assert_eq!(reply.text, [TOKEN, ": ping\n\n", if gets_usage { USAGE } else { "" }, DONE].concat());
        assert!(
            backend.received().pop().unwrap().body.ends_with(br#""stream_options":{"include_usage":true}}"#)
        );
        let record = gateway.record(&reply);
        let usage = json!({"prompt_tokens": 9, "cached_tokens": 4, "completion_tokens": 1, "estimated": ["completion_tokens"]});
        assert_eq!((&record["usage"], &record["outcome"]), (&usage, &json!("ok")));
        assert_eq!(record["edits"] == json!([]), gets_usage);
    }
}

#[test]
fn each_event_arrives_before_the_next_is_sent() {
    let (seen, wait) = mpsc::channel();
    let wait = Mutex::new(wait);
    let backend = Scripted::vllm(move |_, socket| {
        begin_stream(socket);
        for event in [TOKEN, DONE] {
            chunk(socket, event);
            wait.lock().unwrap().recv().ok();
        }
    });
    let gateway = Gateway::before(&[&backend.url], "");
    let mut socket = gateway.open(&chat(json!({"stream": true})));
    for event in [TOKEN, DONE] {
        read_until(&mut socket, event);
        seen.send(()).unwrap();
    }
}

#[test]
fn a_forced_value_reaches_the_sampler_on_every_route_and_the_client_is_told() {
    for engine in ["vllm", "sglang"] {
        let mock = Mock::start(&["--engine", engine, "--model", "real"]);
        let gateway =
            Gateway::before(&[&mock.url], "[models.mock]\nserved_as = 'real'\nforce = { temperature = 0.2 }");
        let prompts = [
            (CHAT, json!({})),
            ("/v1/messages", json!({})),
            ("/v1/completions", json!({"prompt": "Hi"})),
            ("/v1/responses", json!({"input": "Hi"})),
        ];
        for ((path, prompt), stream) in prompts.iter().flat_map(|prompt| [(prompt, false), (prompt, true)]) {
            let mut body = chat(prompt.clone());
            (body["temperature"], body["stream"]) = (json!(0.9), json!(stream));
            let reply = gateway.post(path, &body);
            let (record, ran) = (gateway.record(&reply), mock.log().pop().unwrap());
            assert_eq!(
                [&ran["params"]["temperature"], &record["params"]["temperature"]["effective"]],
                [0.2, 0.2],
                "{engine} {path}"
            );
            assert_eq!(
                [&record["outcome"], &record["served_model"], &ran["request_id"]],
                ["ok", "real", reply.header("x-request-id")]
            );
            assert!(reply.header("x-tokenweir-params").starts_with("temperature=0.2;source=model, "));
            assert!(
                record["usage"]["cached_tokens"].is_u64() && record["ttft_ms"].is_number() == stream,
                "{record}"
            );
        }
        assert_eq!(gateway.metric("param_actions_total", &["temperature", "forced"]), Some(8.0));
    }
}

#[test]
fn cache_counters_start_at_zero_and_grow_by_what_replies_report() {
    let (mock, silent) = (Mock::start(&[]), Mock::start(&["--no-cache-report", "--model", "silent"]));
    let gateway = Gateway::before(&[&mock.url, &silent.url], "");
    let counters = |backend: &str| {
        ["queries", "hits", "unreported"]
            .map(|name| gateway.metric(&format!("prefix_cache_{name}_total"), &[backend]).unwrap())
    };
    assert_eq!(counters(&mock.url), [0.0; 3]);
    for (model, last) in
        ["mock", "silent"].into_iter().flat_map(|model| (0..5).map(move |last| (model, last)))
    {
        let prompt: Vec<_> = (1000..1160).chain([last]).collect();
        gateway.post("/v1/completions", &json!({"model": model, "prompt": prompt, "stream": last % 2 == 0}));
    }
    assert_eq!([counters(&mock.url), counters(&silent.url)], [[805.0, 640.0, 0.0], [0.0, 0.0, 805.0]]);
}

#[test]
fn a_clients_words_make_no_series() {
    let mock = Mock::start(&["--engine", "sglang"]);
    let gateway = Gateway::before(&[&mock.url], "");
    assert_eq!(gateway.chat(json!({"model": "canary", "canary": 1})).status, 200);
    assert_eq!(gateway.send("GET", "/canary", &[], "").status, 404);
    assert!(!gateway.get("/metrics").text.contains("canary"));
    assert_eq!(gateway.metric("requests_total", &["model=\"mock\""]), Some(1.0));
}

#[test]
fn headers_pass_but_for_controls_and_keys() {
    let backend = Scripted::vllm(|_, socket| answer(socket, 200, "{}"));
    let sent = [
        ("authorization", "Bearer secret-a"),
        ("x-request-id", "mine"),
        ("x-custom", "1"),
        ("x-vllm-priority", "-9"),
        ("x-override-rid", "1"),
        ("accept-encoding", "gzip"),
    ];
    let passed = |config: &str| {
        let gateway = Gateway::with(&format!("{config}\nbackends = ['{}']", backend.url));
        let reply = gateway.send("POST", CHAT, &sent, &chat(json!({})).to_string());
        assert_eq!(
            [reply.header("x-request-id"), gateway.record(&reply)["request_id"].as_str().unwrap()],
            ["mine"; 2]
        );
        let head = backend.received().pop().unwrap().head;
        head.lines()
            .filter(|line| sent.iter().any(|(name, _)| line.starts_with(name)))
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert!(passed("[pools.p]").iter().eq([
        "accept-encoding: identity",
        "authorization: Bearer secret-a",
        "x-custom: 1",
        "x-request-id: mine"
    ]));
    let keyed = "pass_headers = ['X-vLLM-Priority']\n[keys.a]\nsecrets = ['env:KEY_A']\n[pools.p]";
    assert!(passed(keyed).iter().eq([
        "accept-encoding: identity",
        "x-custom: 1",
        "x-request-id: mine",
        "x-vllm-priority: 0"
    ]));
    assert!(passed(&format!("{keyed}\napi_key = 'env:KEY_B'")).contains("authorization: Bearer secret-b"));
}

#[test]
fn routes_that_do_not_generate_pass_balanced_and_recorded() {
    let backends =
        [(); 2].map(|()| Scripted::vllm(|_, socket| answer(socket, 200, r#"{"usage":{"prompt_tokens":3}}"#)));
    let pool = format!("[pools.p]\nbackends = ['{}', '{}']", backends[0].url, backends[1].url);
    let gateway = Gateway::with(&format!(
        "pass_paths = ['/v1/audio/transcriptions']\n{pool}\n[models.mock]\nforce = {{ top_k = 1 }}"
    ));
    let paths = [
        ("/v1/embeddings", "embeddings"),
        ("/v1/rerank", "rerank"),
        ("/tokenize", "tokenize"),
        ("/v1/messages/count_tokens", "count_tokens"),
    ];
    for (path, surface) in paths.into_iter().cycle().take(200) {
        let record = gateway.record(&gateway.post(path, &json!({"model": "mock"})));
        assert_eq!([&record["surface"], &record["outcome"]], [surface, "ok"]);
    }
    assert!(backends.iter().all(
        |backend| backend.received().len() >= 50 && backend.received()[0].body == br#"{"model":"mock"}"#
    ));
    let record = gateway.record(&gateway.send("POST", "/v1/audio/transcriptions", &[], "not JSON"));
    assert_eq!((&record["governed"], &record["status"]), (&json!(false), &json!(200)));
    assert_eq!(gateway.metric("prefix_cache_unreported_total", &[]), Some(0.0));
}

#[test]
fn a_limit_of_ours_that_does_not_fit_is_sent_again_smaller() {
    let mock = Mock::start(&["--engine", "sglang", "--context-length", "64"]);
    let gateway = Gateway::before(&[&mock.url], "[models.mock]\ndefault = { max_tokens = 9000 }");
    for (path, stream) in [(CHAT, false), (CHAT, true), ("/v1/messages", true), ("/v1/responses", true)] {
        let reply = gateway.post(path, &chat(json!({"input": "Hi", "max_tokens": null, "stream": stream})));
        let record = gateway.record(&reply);
        assert_eq!(
            (&record["outcome"], &record["route"]["attempts"]),
            (&json!("ok"), &json!(2)),
            "{path}: {record}"
        );
        assert_eq!(
            record["params"]["max_tokens"]["effective"],
            mock.log().pop().unwrap()["params"]["max_tokens"]
        );
        assert!(
            reply.header("x-tokenweir-warnings").contains("limit_lowered") && !reply.text.contains("exceeds")
        );
    }
    let own = gateway.record(&gateway.chat(json!({"max_tokens": 9000})));
    assert_eq!(
        (&own["status"], &own["outcome"], &own["route"]["attempts"]),
        (&json!(400), &json!("engine_error"), &json!(1))
    );
    assert_eq!(own["params"]["max_tokens"].get("effective"), None);
}

#[test]
fn spans_reach_a_collector_and_their_context_reaches_the_engine() {
    let (exported, exports) = mpsc::channel();
    let collector = Scripted::new(move |request, socket| {
        exported.send(request.clone()).ok();
        answer(socket, 200, "");
    });
    let address = &collector.url;
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(
        &[&mock.url],
        &format!("[traces]\nendpoint = '{address}'\n[models.mock]\nforce = {{ temperature = 0.2 }}"),
    );
    let trace = "0af7651916cd43dd8448eb211c80319c";
    gateway.send(
        "POST",
        CHAT,
        &[("traceparent", &format!("00-{trace}-b7ad6b7169203331-01"))],
        &chat(json!({})).to_string(),
    );
    let parent = mock.log()[0]["headers"]["traceparent"].to_string();
    assert!(parent.contains(trace) && !parent.contains("b7ad6b7169203331"), "{parent}");
    gateway.process.signal("TERM");
    let export = exports.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    // In protobuf: the key, then a value whose field 4 is a double.
    let sent = [b"gen_ai.request.temperature\x12\x09\x21".as_slice(), &0.2_f64.to_le_bytes()].concat();
    assert!(export.path() == "/v1/traces" && export.body.windows(sent.len()).any(|window| window == sent));
}
