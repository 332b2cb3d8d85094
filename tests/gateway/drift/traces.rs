//! What spans hold, and what a collector can cost.

use std::io::Read;

use super::*;

/// An attribute in protobuf. `value` is its encoded `AnyValue`.
fn attribute(key: &str, value: &[u8]) -> Vec<u8> {
    [key.as_bytes(), &[0x12, value.len() as u8], value].concat()
}

fn double(key: &str, value: f64) -> Vec<u8> {
    attribute(key, &[&[0x21][..], &value.to_le_bytes()].concat())
}

fn text(key: &str, value: &str) -> Vec<u8> {
    attribute(key, &[&[0x0a, value.len() as u8], value.as_bytes()].concat())
}

fn stop(gateway: &mut Gateway) {
    gateway.process.signal("TERM");
    assert!(eventually(|| gateway.process.child.try_wait().unwrap()).success());
}

#[test]
fn spans_hold_the_arm_and_what_was_sent_and_no_prompt() {
    let exported = Arc::<Mutex<Vec<u8>>>::default();
    let kept = exported.clone();
    let collector = Scripted::new(move |request, socket| {
        kept.lock().unwrap().extend(&request.body);
        answer(socket, 200, "");
    });
    let mock = Mock::start(&[]);
    let config = format!(
        "[traces]\nendpoint = '{}'\n[models.mock]\nclamp = {{ max_tokens = {{ max = 3 }} }}\n\
         [experiments.heat]\nmodels = ['mock']\nunit = ['body:user']\n\
         arms.cool = {{ weight = 1, force = {{ temperature = 0.2 }} }}\n\
         arms.warm = {{ weight = 1, force = {{ temperature = 0.8 }} }}",
        collector.url
    );
    let mut gateway = watching(&[&mock.url], &config);
    let messages = json!([{"role": "user", "content": "canary"}]);
    let fields =
        json!({"messages": messages, "user": "canary", "stop": "canary", "temperature": 1.5, "min_p": 0.1});
    let record = gateway.record(&gateway.chat(fields));
    stop(&mut gateway);

    let exported = exported.lock().unwrap();
    let count = |bytes: &[u8]| exported.windows(bytes.len()).filter(|window| *window == bytes).count();
    for wanted in [
        double("gen_ai.request.temperature", mock.log()[0]["params"]["temperature"].as_f64().unwrap()),
        double("tokenweir.request.min_p", 0.1),
        attribute("gen_ai.request.max_tokens", &[0x18, 3]),
        attribute("gen_ai.usage.output_tokens", &[0x18, 3]),
        text("gen_ai.operation.name", "chat"),
        text("http.request.method", "POST"),
        text("url.path", CHAT),
        text("url.scheme", "http"),
        text("feature_flag.key", "heat"),
        text("feature_flag.result.variant", record["experiments"]["heat"]["arm"].as_str().unwrap()),
        text("tokenweir.id", record["id"].as_str().unwrap()),
    ] {
        assert_eq!(count(&wanted), 1, "{}", String::from_utf8_lossy(&wanted));
    }
    // The engine's own top_p was not sent.
    assert_eq!([count(b"canary"), count(b"gen_ai.request.top_p")], [0, 0]);
}

#[test]
fn no_request_waits_for_a_collector_that_never_answers() {
    let exports = Arc::<AtomicUsize>::default();
    let counted = exports.clone();
    let collector = Scripted::new(move |_, socket| {
        counted.fetch_add(1, Ordering::SeqCst);
        socket.read_to_end(&mut Vec::new()).ok();
    });
    let mock = Mock::start(&[]);
    let mut gateway = watching(&[&mock.url], &format!("[traces]\nendpoint = '{}'", collector.url));
    let mut served_meanwhile = 0;
    eventually(|| {
        let before = exports.load(Ordering::SeqCst);
        assert_eq!(gateway.chat(json!({})).status, 200);
        // No export began or was given up while it ran.
        served_meanwhile += usize::from(before > 0 && before == exports.load(Ordering::SeqCst));
        (served_meanwhile == 50).then_some(())
    });
    stop(&mut gateway);
    assert_eq!(gateway.entries("stop").len(), 1);
}

#[test]
fn the_standard_variables_name_the_service_and_switch_spans_off_but_not_the_audit_copy() {
    for (disabled, has_spans) in [("false", true), ("TRUE", false)] {
        let exported = Arc::<Mutex<BTreeMap<String, Vec<u8>>>>::default();
        let kept = exported.clone();
        let collector = Scripted::new(move |request, socket| {
            kept.lock().unwrap().entry(request.path().into()).or_default().extend(&request.body);
            answer(socket, 200, "");
        });
        let mock = Mock::start(&[]);
        let dir = tempfile::TempDir::new().unwrap();
        let config = format!(
            "pools.p.backends = ['{}']\ntraces.endpoint = '{1}'\naudit.otlp = '{1}'",
            mock.url, collector.url
        );
        std::fs::write(dir.path().join("gateway.toml"), config).unwrap();
        let variables = [
            ("OTEL_SERVICE_NAME", "front"),
            ("OTEL_RESOURCE_ATTRIBUTES", "service.name=other,team=evals"),
            ("OTEL_SDK_DISABLED", disabled),
        ];
        let mut gateway = Gateway::start_under(&variables, &["--config", "gateway.toml"], dir);
        gateway.record(&gateway.chat(json!({})));
        eventually(|| exported.lock().unwrap().contains_key("/v1/logs").then_some(()));
        stop(&mut gateway);

        let exported = exported.lock().unwrap();
        assert_eq!(exported.contains_key("/v1/traces"), has_spans);
        for (path, body) in exported.iter() {
            for wanted in [text("service.name", "front"), text("team", "evals")] {
                assert!(body.windows(wanted.len()).any(|window| window == wanted), "{path}");
            }
        }
    }
}

#[test]
fn a_collector_that_asks_for_a_long_pause_gets_no_retry_of_spans_and_the_audit_lines_at_the_stop() {
    let paths = Arc::<Mutex<Vec<String>>>::default();
    let kept = paths.clone();
    let collector = Scripted::new(move |request, socket| {
        let mut paths = kept.lock().unwrap();
        let is_first = !paths.iter().any(|path| path == request.path());
        paths.push(request.path().into());
        let status = if is_first { "429 \r\nretry-after: 600" } else { "200 " };
        let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        std::io::Write::write_all(socket, head.as_bytes()).ok();
    });
    let mock = Mock::start(&[]);
    let config = format!("[traces]\nendpoint = '{0}'\n[audit]\notlp = '{0}'", collector.url);
    let mut gateway = watching(&[&mock.url], &config);
    let count = |wanted: &str| paths.lock().unwrap().iter().filter(|path| *path == wanted).count();
    // This request has one span, so there is one batch.
    assert_eq!(gateway.send("GET", "/v1/models", &[], "").status, 200);
    eventually(|| gateway.finding("audit_export_failing"));
    eventually(|| (count("/v1/traces") > 0).then_some(()));
    assert_eq!(count("/v1/logs"), 1);
    stop(&mut gateway);
    assert_eq!(count("/v1/traces"), 1);
    assert!(count("/v1/logs") > 1);
}

#[test]
fn the_standard_variables_alone_send_both_signals_and_each_names_the_other() {
    let exported = Arc::<Mutex<BTreeMap<String, Vec<u8>>>>::default();
    let kept = exported.clone();
    let collector = Scripted::new(move |request, socket| {
        assert!(request.head.contains("x-team: a b\r\n"), "{}", request.head);
        let mut all = kept.lock().unwrap();
        let body = all.entry(request.path().into()).or_default();
        flate2::read::GzDecoder::new(&request.body[..]).read_to_end(body).unwrap();
        answer(socket, 200, "");
    });
    let mock = Mock::start(&[]);
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url),
        ("OTEL_LOGS_EXPORTER", "otlp"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ];
    let mut gateway =
        Gateway::start_under(&variables, &["--backend", &mock.url], tempfile::TempDir::new().unwrap());
    let record = gateway.record(&gateway.chat(json!({})));
    stop(&mut gateway);

    let exported = exported.lock().unwrap();
    let [trace, span] =
        ["trace_id", "span_id"].map(|key| hex::decode(record[key].as_str().unwrap()).unwrap());
    for path in ["/v1/traces", "/v1/logs"] {
        for wanted in [&trace, &span, &text("tokenweir.id", record["id"].as_str().unwrap())] {
            assert!(exported[path].windows(wanted.len()).any(|window| window == wanted), "{path}");
        }
    }
}

#[test]
fn a_variable_that_cannot_be_followed_stops_the_start_by_its_name() {
    let dir = tempfile::TempDir::new().unwrap();
    let mut serve =
        tokenweir(&["serve", "--backend=127.0.0.1:1", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]);
    serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1").env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    let (status, said) = ran(serve.current_dir(&dir).output().unwrap());
    assert!(status == 2 && said.contains("OTEL_EXPORTER_OTLP_PROTOCOL: `grpc` is not supported"), "{said}");
}

#[test]
fn a_collector_that_refuses_spans_is_a_finding_until_it_takes_them() {
    let status = Arc::new(AtomicUsize::new(404));
    let given = status.clone();
    let collector = Scripted::new(move |_, socket| answer(socket, given.load(Ordering::SeqCst) as u16, ""));
    let mock = Mock::start(&[]);
    let variables = [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &*format!("{}/v1/traces?token=canary", collector.url)),
        ("OTEL_BSP_SCHEDULE_DELAY", "50"),
    ];
    let gateway =
        Gateway::start_under(&variables, &["--backend", &mock.url], tempfile::TempDir::new().unwrap());
    gateway.chat(json!({}));
    let finding = eventually(|| gateway.finding("traces_failing"));
    assert!(finding["message"].as_str().unwrap().contains("/v1/traces: it answers 404"), "{finding}");
    status.store(200, Ordering::SeqCst);
    gateway.chat(json!({}));
    eventually(|| gateway.finding("traces_failing").is_none().then_some(()));
}
