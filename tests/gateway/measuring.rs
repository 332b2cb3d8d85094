//! The gateway's own measurements of samplers, on mock engines behind a hop that rewrites requests.

use std::io::Read;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::clients::reload;
use crate::commands::check;
use crate::harness::*;
use crate::scripted::*;

const FINDING: &str = "sampler_differs";
const ARMS: &str = "[experiments.e]\nunit = ['header:x-user']\n\
    arms.narrow.force = { temperature = 1.0, top_p = 0.8 }\narms.wide.force = { temperature = 1.0, top_p = 1.0 }";

/// These values leave the most choices, and so take the fewest tokens.
const UNFILTERED: &str = "[models.mock]\nforce = { temperature = 1.0, top_p = 1.0 }";

type Fault = fn(&mut Value);

/// Passes everything on, and applies its fault to the bodies of chat requests alone.
struct Hop {
    scripted: Scripted,
    fault: Arc<Mutex<Fault>>,
    /// The bodies of the measurements' chat requests, as they arrived.
    measured: Arc<Mutex<Vec<Value>>>,
}

fn no_fault(_: &mut Value) {}

fn doubles_the_temperature(body: &mut Value) {
    if let Some(temperature) = body["temperature"].as_f64() {
        body["temperature"] = (2.0 * temperature).into();
    }
}

fn drops_top_p(body: &mut Value) {
    body["top_p"] = 1.0.into();
}

impl Hop {
    fn before(engine: &Mock, fault: Fault) -> Self {
        let (fault, measured) = (Arc::new(Mutex::new(fault)), Arc::<Mutex<Vec<Value>>>::default());
        let (url, current, seen) = (engine.url.clone(), fault.clone(), measured.clone());
        let scripted = Scripted::new(move |request, socket| {
            let mut body = String::from_utf8(request.body.clone()).unwrap();
            if request.path() == CHAT {
                let mut json = request.json();
                if !request.is_clients() {
                    seen.lock().unwrap().push(json.clone());
                }
                current.lock().unwrap()(&mut json);
                body = json.to_string();
            }
            let method = request.head.split(' ').next().unwrap();
            let reply = send(method, &format!("{url}{}", request.path()), &[], &body);
            answer(socket, reply.status, &reply.text);
        });
        Self { scripted, fault, measured }
    }

    fn config(&self, rest: &str) -> String {
        format!("[pools.p]\nbackends = ['{}']\nmeasure = true\n{rest}", self.scripted.url)
    }
}

fn sampler_lines(gateway: &Gateway) -> Vec<Value> {
    gateway.entries("measurement").into_iter().filter(|line| line["sampler"].is_object()).collect()
}

fn line_with(gateway: &Gateway, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(|| sampler_lines(gateway).into_iter().find(&holds))
}

fn shown(gateway: &Gateway) -> Vec<Value> {
    let state = gateway.get("/api/state").json();
    let all = state["backends"][0]["measurements"].as_array().unwrap().iter();
    all.filter(|line| line["sampler"].is_object()).cloned().collect()
}

#[test]
fn an_honest_engine_is_consistent_and_its_measurement_is_neither_traffic_nor_a_bypass() {
    for engine in ["vllm", "sglang"] {
        let mock = Mock::start(&["--engine", engine]);
        let config = format!("measure = true\nmeasure_every = '1s'\ncheck_every = '50ms'\n{UNFILTERED}");
        let gateway = Gateway::before(&[&mock.url], &config);
        // By chance, an honest sampler now and then gives too little evidence.
        let line = line_with(&gateway, |line| line["sampler"]["verdict"] == "consistent");
        assert!(line["served_model"] == "mock" && line["id"].as_str().unwrap().starts_with("tokenweir-"));
        assert_eq!(eventually(|| shown(&gateway).pop())["sampler"]["claimed"], line["sampler"]["claimed"]);
        assert!(gateway.metric("measurements_total", &["sampler", "consistent"]).unwrap() >= 1.0);
        assert!(gateway.metric("measurement_tokens_total", &["output"]).unwrap() >= 500.0);
        assert!(gateway.entries("request").is_empty() && gateway.metric("requests_total", &[]).is_none());

        // Once the counter has this request, the engine's counts have been read since the measurement.
        let prompt = gateway
            .post(CHAT, &chat(json!({"messages": [{"role": "user", "content": "word ".repeat(4000)}]})));
        let prompt = prompt.json()["usage"]["prompt_tokens"].as_f64().unwrap();
        let queries = eventually(|| {
            gateway.metric("engine_prefix_cache_queries_total", &[]).filter(|all| *all >= prompt)
        });
        assert!(queries < prompt + 200.0, "{engine}: {queries} for {prompt}");
        assert_eq!(gateway.entries("finding"), [json!(null); 0]);
    }
}

#[test]
fn a_dropped_value_is_found_for_its_arm_alone_and_clears_when_a_reload_ends_the_arm() {
    let mock = Mock::start(&[]);
    let hop = Hop::before(&mock, drops_top_p);
    let gateway = Gateway::with(&hop.config(&format!("[models.mock]\ndefault.top_p = 1.0\n{ARMS}")));
    let message = eventually(|| gateway.finding(FINDING))["message"].to_string();
    assert!(message.contains("model `mock`, arm e=narrow") && message.contains("top_p"), "{message}");
    for (arm, differs) in [("narrow", true), ("wide", false)] {
        let line = line_with(&gateway, |line| line["arms"][0]["arm"] == arm);
        assert_eq!(line["sampler"]["verdict"] == "differs", differs, "{line}");
    }
    reload(&gateway, &hop.config("[models.mock]\ndefault.top_p = 1.0"));
    eventually(|| gateway.finding(FINDING).is_none().then_some(()));
}

#[test]
fn a_second_keys_own_values_are_measured_without_its_text_and_stay_so_after_a_reload() {
    let mock = Mock::start(&[]);
    let hop = Hop::before(&mock, doubles_the_temperature);
    let keys = "[keys.a]\nsecrets = ['env:KEY_A']\n[keys.b]\nsecrets = ['env:KEY_B']\nforce.top_p = 1.0";
    let gateway = Gateway::with(&hop.config(keys));
    let body = json!({"temperature": 0.8, "seed": 987_654_321, "stop": ["zebra"], "user": "zebra"});
    assert_eq!(gateway.send("POST", CHAT, &[("x-api-key", "secret-b")], &chat(body).to_string()).status, 200);
    let line = line_with(&gateway, |line| line["sampler"]["claimed"]["temperature"] == 0.8);
    assert_eq!(
        json!([line["sampler"]["verdict"], line["sampler"]["claimed"]["top_p"]]),
        json!(["differs", 1.0])
    );
    eventually(|| gateway.finding(FINDING));
    let sent = json!(*hop.measured.lock().unwrap()).to_string();
    assert!(!sent.contains("zebra") && !sent.contains("987654321"));
    assert_eq!(gateway.metric("key_requests_total", &[]), Some(1.0));

    reload(
        &gateway,
        &hop.config(&format!("{keys}\n[models.mock]\n[models.other]\nserved_as = 'mock'\nforce.top_k = 7")),
    );
    line_with(&gateway, |line| line["sampler"]["claimed"]["top_k"] == 7.0);
    assert!(
        gateway.entries("finding").iter().all(|line| line["code"] != FINDING || line["cleared"] == false)
    );
    reload(&gateway, &hop.config(keys).replace("measure = true", "measure = false"));
    eventually(|| (gateway.finding(FINDING).is_none() && shown(&gateway).is_empty()).then_some(()));
}

#[test]
fn a_fault_that_comes_and_goes_without_a_restart_is_found_and_cleared() {
    let mock = Mock::start(&[]);
    let hop = Hop::before(&mock, no_fault);
    let gateway = Gateway::with(&hop.config(&format!("measure_every = '1s'\n{UNFILTERED}")));
    assert_ne!(line_with(&gateway, |_| true)["sampler"]["verdict"], "differs");
    *hop.fault.lock().unwrap() = doubles_the_temperature;
    eventually(|| gateway.finding(FINDING));
    *hop.fault.lock().unwrap() = no_fault;
    eventually(|| gateway.finding(FINDING).is_none().then_some(()));
}

#[test]
fn a_difference_clears_under_a_filter_that_is_too_narrow_to_confirm_the_temperature() {
    let mock = Mock::start(&[]);
    let hop = Hop::before(&mock, drops_top_p);
    let gateway = Gateway::with(
        &hop.config("measure_every = '1s'\n[models.mock]\nforce = { temperature = 1.0, top_p = 0.1 }"),
    );
    eventually(|| gateway.finding(FINDING));
    *hop.fault.lock().unwrap() = no_fault;
    eventually(|| gateway.finding(FINDING).is_none().then_some(()));
    line_with(&gateway, |line| line["sampler"]["verdict"] == "too_little_evidence");
}

#[test]
fn a_restart_is_measured_at_once_and_missing_logprobs_do_not_clear_the_finding() {
    let mock = Mock::start(&[]);
    let url = mock.url.clone();
    let config = format!("measure = true\nmeasure_every = '1h'\ncheck_every = '100ms'\n{UNFILTERED}");
    let gateway = Gateway::before(&[&url], &config);
    assert_ne!(line_with(&gateway, |_| true)["sampler"]["verdict"], "differs");
    drop(mock);
    let faulty = Mock::at(&url, &["--scale-temperature", "3"]);
    eventually(|| gateway.finding(FINDING));
    drop(faulty);
    let without_logprobs = Mock::at(&url, &["--speed", "100"]);
    line_with(&gateway, |line| line["sampler"]["verdict"] == "not_observable");
    assert!(gateway.finding(FINDING).is_some());
    drop(without_logprobs);
    let _mended = Mock::at(&url, &[]);
    eventually(|| gateway.finding(FINDING).is_none().then_some(()));
}

#[test]
fn a_measurement_is_given_up_for_a_request_that_needs_its_place() {
    // The engine has one place, which a measurement keeps until it hangs up.
    let (place, is_taken) = (Mutex::new(()), Arc::new(Mutex::new(false)));
    let taken = is_taken.clone();
    let engine = Scripted::new(move |request, socket| {
        if request.path() != CHAT {
            return look_like_vllm(request, socket);
        }
        let _place = place.lock().unwrap();
        if request.is_clients() {
            return answer(socket, 200, "{}");
        }
        *taken.lock().unwrap() = true;
        while socket.read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
    });
    let gateway = Gateway::before(&[&engine.url], "measure = true\nmax_sequences = 1");
    eventually(|| is_taken.lock().unwrap().then_some(()));
    assert_eq!(gateway.chat(json!({})).status, 200);
    assert!(sampler_lines(&gateway).is_empty());
}

#[test]
fn check_measures_each_profile_unless_the_pool_says_not_to() {
    let mock = Mock::start(&[]);
    let hop = Hop::before(&mock, no_fault);
    let (status, said) = check("--live", &hop.config(ARMS));
    assert!(status == 0 && said.matches("the sampler for").count() == 3, "{said}");
    assert!(said.contains("is consistent over"), "{said}");

    *hop.fault.lock().unwrap() = drops_top_p;
    let (status, said) = check("--live", &hop.config(ARMS));
    let is_finding = |line: &str| line.starts_with("finding") && line.contains("arm e=narrow");
    assert!(status == 1 && said.lines().any(is_finding), "{said}");

    *hop.fault.lock().unwrap() = |body| body["logprobs"] = false.into();
    let (status, said) = check("--live", &hop.config(""));
    assert!(status == 0 && said.contains("the sampler for model `mock` is not observable"), "{said}");

    hop.measured.lock().unwrap().clear();
    for off in [hop.config("").replace("measure = true", "measure = false"), hop.config("engine = 'openai'")]
    {
        let (_, said) = check("--live", &off);
        assert!(!said.contains("sampler") && hop.measured.lock().unwrap().is_empty(), "{said}");
    }
}
