//! Other weights under the same name: in the gateway, in `check --live` and in `init`.

use std::fs;
use std::sync::atomic::AtomicBool;

use tempfile::TempDir;

use super::*;

const MEASURE: &str = "measure = true\n";
const EXPECT: &str = "exclude_drifted = true\nexpect.weights = 'w.json'\n";
const OTHER: &[&str] = &["--weights", "1"];

/// Runs a command in `dir`, with measuring on as it is by default.
fn run_in(dir: &TempDir, command: &str) -> (i32, String) {
    let args = Vec::from_iter(command.split(' '));
    ran(tokenweir(&args).env_remove("TOKENWEIR_MEASURE").current_dir(dir).output().unwrap())
}

fn save_reference(dir: &TempDir, url: &str) {
    let (status, said) = run_in(dir, &format!("init --weights-only --force --output w.json --backend {url}"));
    assert_eq!(status, 0, "{said}");
}

fn configure(dir: &TempDir, backends: &[&str], lines: &str) {
    let config = format!("[pools.p]\nbackends = {backends:?}\n{OFTEN}{MEASURE}{lines}");
    fs::write(dir.path().join("gateway.toml"), config).unwrap();
}

fn serve(dir: TempDir, backends: &[&str], lines: &str) -> Gateway {
    configure(&dir, backends, lines);
    Gateway::start(&["--config", "gateway.toml"], dir)
}

fn reload(gateway: &Gateway) -> Value {
    send("POST", &format!("{}/api/reload", gateway.admin), &[], "").json()
}

/// Waits for the backend's fingerprint with this number, counted from 1.
fn fingerprint(gateway: &Gateway, url: &str, number: usize) -> Value {
    eventually(|| {
        let lines = gateway.entries("measurement").into_iter();
        let mut own = lines.filter(|line| line["backend"] == url && line["weights"].is_object());
        Some(own.nth(number - 1)?["weights"].clone())
    })
}

/// Waits until a request's record names weights for which `holds` is true, and returns it.
fn record_with(gateway: &Gateway, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(|| Some(gateway.record(&gateway.chat(json!({})))).filter(|record| holds(&record["weights"])))
}

/// A vLLM whose weights can be swapped in place, and which can be paused or kept from answering for them.
#[derive(Default)]
struct Trainee {
    weights: AtomicUsize,
    is_paused: AtomicBool,
    completions: Mutex<()>,
    asked: AtomicUsize,
}

impl Trainee {
    fn start() -> (Arc<Self>, Scripted) {
        let trainee = Arc::new(Self::default());
        let engine = trainee.clone();
        let scripted = Scripted::new(move |request, socket| match request.path() {
            "/health_generate" if engine.is_paused.load(Ordering::SeqCst) => {
                answer(socket, 503, r#"{"reason":"sleeping"}"#)
            }
            "/health_generate" => answer(socket, 200, ""),
            "/v1/completions" if request.json()["logprobs"].is_number() => {
                engine.asked.fetch_add(1, Ordering::SeqCst);
                drop(engine.completions.lock());
                let weights = engine.weights.load(Ordering::SeqCst);
                let top = Value::from_iter((0..10).map(|rank| (format!("{weights}-{rank}"), -rank)));
                answer(socket, 200, &json!({"choices": [{"logprobs": {"top_logprobs": [top]}}]}).to_string());
            }
            _ if request.is_clients() => answer(socket, 200, r#"{"choices":[]}"#),
            _ => look_like_vllm(request, socket),
        });
        (trainee, scripted)
    }

    fn pause(&self, gateway: &Gateway) {
        self.is_paused.store(true, Ordering::SeqCst);
        eventually(|| gateway.finding("backend_paused"));
    }
}

#[test]
fn a_restart_on_other_weights_is_found_until_a_reload_accepts_it_and_an_unchanged_one_is_not() {
    let mock = Mock::start(&[]);
    let (url, gateway) = (mock.url.clone(), watching(&[&mock.url], MEASURE));
    let first = fingerprint(&gateway, &url, 1);
    assert_eq!((&first["verdict"], &first["requests"]), (&json!("first"), &json!(32)));
    let record = record_with(&gateway, |id| *id == first["id"]);
    let settings = &gateway.entries("settings")[0];
    assert_eq!((&settings["id"], &settings["values"]["engine"]), (&record["settings"], &json!("vllm")));

    // A faulty sampler is not other weights.
    let mock = restart(mock, &["--scale-temperature", "1.4", "--config-hash", "other"]);
    let second = fingerprint(&gateway, &url, 2);
    assert_eq!((&second["verdict"], &second["id"]), (&json!("consistent"), &first["id"]));
    assert!(second["message"].as_str().unwrap().contains("system_fingerprint was"), "{second}");
    assert!(gateway.entries("finding").iter().all(|finding| finding["code"] != "weights_differ"));

    let _mock = restart(mock, &["--weights-error", "1.5", "--default", "temperature=0.9"]);
    raised(&gateway, "weights_differ", "nats from its earlier ones");
    let changed = record_with(&gateway, Value::is_string);
    assert!(changed["weights"] != first["id"] && changed["settings"] != record["settings"]);
    let state = gateway.get("/api/state").json();
    let shown = state["backends"][0]["measurements"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (&shown["weights"]["verdict"], &shown["weights"]["id"]),
        (&json!("differs"), &changed["weights"])
    );
    assert_eq!(gateway.finding("bypass"), None);
    reload(&gateway);
    cleared(&gateway, "weights_differ");
}

#[test]
fn the_odd_one_out_of_a_pool_is_named_by_the_gateway_and_by_check() {
    let mocks = [&[], OTHER, &["--weights-error", "0.03"]].map(Mock::start);
    let urls = mocks.each_ref().map(|mock| mock.url.as_str());
    let gateway = serve(TempDir::new().unwrap(), &urls, "");
    let [a, b, c] = urls.map(|url| fingerprint(&gateway, url, 1)["id"].clone());
    assert!(a == c && a != b);
    eventually(|| (named(&gateway, "weights_differ") == [urls[1]]).then_some(()));

    let (status, said) = run_in(&gateway.process.dir, "check --config gateway.toml --live");
    let findings = Vec::from_iter(said.lines().filter(|line| line.starts_with("finding")));
    assert!(status == 1 && findings.len() == 1, "{said}");
    assert!(findings[0].starts_with(&format!("finding: {}: its weights are", urls[1])), "{said}");
    let (status, said) =
        run_in(&gateway.process.dir, &format!("init --output new.toml --backend {}", urls.join(" ")));
    assert!(status == 1 && said.contains(&format!("{} has other weights than", urls[1])), "{said}");
}

#[test]
fn other_weights_than_expected_get_no_request_until_the_reference_is_renewed() {
    let (dir, right, wrong) = (TempDir::new().unwrap(), Mock::start(&[]), Mock::start(OTHER));
    save_reference(&dir, &right.url);
    let saved: Value = serde_json::from_slice(&fs::read(dir.path().join("w.json")).unwrap()).unwrap();
    let gateway = serve(dir, &[&wrong.url, &right.url], EXPECT);
    for _ in 0..8 {
        let record = gateway.record(&gateway.chat(json!({})));
        assert_eq!((&record["backend"], &record["weights"]), (&json!(right.url), &saved["id"]));
    }
    raised(&gateway, "drift", "not those in expect.weights");
    raised(&gateway, "weights_differ", "nats from those in expect.weights");
    assert_eq!(named(&gateway, "weights_differ"), [wrong.url.as_str()]);
    reload(&gateway);
    assert_eq!(gateway.get("/api/state").json()["backends"][0]["excluded"], true);

    save_reference(&gateway.process.dir, &wrong.url);
    assert!(reload(&gateway).to_string().contains("pools.p.expect.weights: "));
    assert_eq!(gateway.record(&gateway.chat(json!({})))["backend"], wrong.url);
    eventually(|| (named(&gateway, "drift") == [right.url.as_str()]).then_some(()));
    let _mended = restart(right, OTHER);
    cleared(&gateway, "drift");
}

#[test]
fn requests_wait_for_the_comparison_of_a_backend_that_has_woken() {
    let (dir, (trainee, engine)) = (TempDir::new().unwrap(), Trainee::start());
    save_reference(&dir, &engine.url);
    let gateway = serve(dir, &[&engine.url], EXPECT);
    assert_eq!(gateway.chat(json!({})).status, 200);
    for (weights, status) in [(0, "200"), (1, "503")] {
        let (served, asked) = (engine.received().len(), trainee.asked.load(Ordering::SeqCst));
        trainee.pause(&gateway);
        trainee.weights.store(weights, Ordering::SeqCst);
        let held_back = trainee.completions.lock().unwrap();
        trainee.is_paused.store(false, Ordering::SeqCst);
        eventually(|| (trainee.asked.load(Ordering::SeqCst) > asked).then_some(()));
        let mut waiting = gateway.open(&chat(json!({})));
        eventually(|| gateway.get("/metrics").text.contains("tokenweir_queue_requests 1\n").then_some(()));
        assert_eq!((engine.received().len(), gateway.get("/readyz").status), (served, 200));
        drop(held_back);
        assert!(read_until(&mut waiting, "\r\n").contains(status));
    }
    assert_eq!(engine.received().len(), 2);
}

#[test]
fn weights_that_change_on_purpose_are_recorded_and_unknown_until_they_are_measured() {
    let (trainee, engine) = Trainee::start();
    let gateway = watching(&[&engine.url], &format!("{MEASURE}weights_change = true"));
    let before = record_with(&gateway, Value::is_string);
    trainee.pause(&gateway);
    trainee.weights.store(1, Ordering::SeqCst);
    let held_back = trainee.completions.lock().unwrap();
    trainee.is_paused.store(false, Ordering::SeqCst);
    assert_eq!(gateway.record(&gateway.chat(json!({})))["weights"], Value::Null);
    drop(held_back);
    let after = record_with(&gateway, Value::is_string);
    let line = fingerprint(&gateway, &engine.url, 2);
    assert_eq!((&line["verdict"], &line["id"]), (&json!("changed"), &after["weights"]));
    assert_eq!(line["compared"][0]["id"], before["weights"]);
    assert!(gateway.entries("finding").iter().all(|finding| finding["code"] != "weights_differ"));
}

#[test]
fn a_swap_that_gives_no_sign_is_found_in_time_and_a_reload_can_end_measuring() {
    let (trainee, engine) = Trainee::start();
    let gateway = serve(TempDir::new().unwrap(), &[&engine.url], "measure_every = '1s'");
    fingerprint(&gateway, &engine.url, 1);
    trainee.weights.store(1, Ordering::SeqCst);
    raised(&gateway, "weights_differ", "its earlier ones");
    let config = format!("[pools.p]\nbackends = ['{}']\nmeasure = false", engine.url);
    fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    reload(&gateway);
    cleared(&gateway, "weights_differ");
    assert_eq!(gateway.record(&gateway.chat(json!({})))["weights"], Value::Null);
}

#[test]
fn an_engine_without_logprobs_is_not_observable_and_is_served() {
    let (dir, mock) = (TempDir::new().unwrap(), Mock::start(&[]));
    save_reference(&dir, &mock.url);
    let blind = Scripted::vllm(|_, socket| answer(socket, 200, r#"{"choices":[]}"#));
    let gateway = serve(dir, &[&blind.url], EXPECT);
    let record = gateway.record(&gateway.chat(json!({})));
    assert_eq!((&record["status"], &record["weights"]), (&json!(200), &Value::Null));
    raised(&gateway, "not_observable", "its weights are meant to be those in expect.weights");
    assert_eq!(fingerprint(&gateway, &blind.url, 1)["verdict"], "not_observable");
    let (status, said) = run_in(&gateway.process.dir, "check --config gateway.toml --live");
    assert!(status == 1 && said.contains("are not observable, because it refuses"), "{said}");
    let (status, said) =
        run_in(&gateway.process.dir, &format!("init --weights-only --output x --backend {}", blind.url));
    assert!(status == 2 && said.contains("nothing was written"), "{said}");
}

#[test]
fn init_saves_a_reference_that_check_holds_the_backends_to_and_replaces_no_file() {
    let (dir, mock) = (TempDir::new().unwrap(), Mock::start(&[]));
    let files = || fs::read_dir(&dir).unwrap().count();
    let (status, said) = run_in(&dir, &format!("init --output - --backend {}", mock.url));
    assert!(status == 0 && said.contains("has no reference for its weights") && files() == 0, "{said}");
    assert_eq!(run_in(&dir, &format!("init --weights-only --backend {}", mock.url)).0, 2);

    fs::write(dir.path().join("gateway.mock.weights.json"), "mine").unwrap();
    assert_eq!(run_in(&dir, &format!("init --backend {}", mock.url)).0, 0);
    assert_eq!(fs::read_to_string(dir.path().join("gateway.mock.weights.json")).unwrap(), "mine");
    let (status, said) = run_in(&dir, "check --config gateway.toml --live");
    assert!(status == 0 && said.contains("0.00 nats from those in expect.weights"), "{said}");
    let _other = restart(mock, OTHER);
    let (status, said) = run_in(&dir, "check --config gateway.toml --live");
    assert!(status == 1 && said.contains("not those in expect.weights"), "{said}");

    let saved = dir.path().join("gateway.mock.weights-2.json");
    for (lines, why) in [
        ("expect.weights = 'gone.json'".into(), "cannot read gone.json"),
        ("expect.weights = 'gateway.mock.weights.json'".into(), "it is not a fingerprint of weights"),
        (format!("weights_change = true\nexpect.weights = {saved:?}"), "take one of them out"),
    ] {
        configure(&dir, &["unused:1"], &lines);
        let (status, said) = run_in(&dir, "check --config gateway.toml");
        assert!(status == 1 && said.contains(why), "{said}");
    }
}
