//! Running settings against `expect`, the pool and the backend's own past.

use super::*;
use crate::commands::check;

const NO_CACHE: [&str; 2] = ["--cache-tokens", "0"];

fn sglang_info(seed: u64, policy: &str) -> Value {
    json!({"version": "1.0.1", "random_seed": seed, "schedule_policy": policy, "enable_cache_report": true})
}

#[test]
fn drift_is_told_everywhere_with_both_values_and_clears_by_itself() {
    let mock = Mock::start(&[]);
    let gateway = watching(&[&mock.url], "expect = { defaults = { temperature = 0.6 } }");
    assert_eq!(gateway.get("/api/findings").json(), json!([]));

    let mock = restart(mock, &["--default", "temperature=0.9"]);
    let words =
        "defaults.temperature is meant to be 0.6 and runs as 0.9: change --override-generation-config";
    let finding = raised(&gateway, "drift", words);
    assert_eq!((&finding["pool"], &finding["backend"]), (&json!("p"), &json!(mock.url)));
    assert_eq!(gateway.metric("findings", &["\"drift\"", &mock.url]), Some(1.0));
    eventually(|| gateway.process.stderr().contains(words).then_some(()));
    assert_eq!(gateway.record(&gateway.chat(json!({})))["params"]["temperature"]["effective"], 0.9);

    let mock = restart(mock, &["--default", "temperature=1.2"]);
    assert_eq!(raised(&gateway, "drift", "runs as 1.2")["since"].as_str().unwrap(), finding["since"]);

    let _mock = restart(mock, &[]);
    cleared(&gateway, "drift");
    assert_eq!(gateway.metric("findings", &["\"drift\""]), None);
    let logged = eventually(|| {
        let all = gateway.entries("finding").into_iter().filter(|entry| entry["code"] == "drift");
        Some(all.collect::<Vec<_>>()).filter(|all| all.last().is_some_and(|last| last["cleared"] == true))
    });
    let says = |entry: &Value, words| entry["message"].as_str().unwrap().contains(words);
    assert!(matches!(&logged[..], [a, b, _] if says(a, "as 0.9") && says(b, "as 1.2")), "{logged:?}");
}

#[test]
fn every_setting_is_met_as_an_operator_would_write_it_and_can_drift() {
    let mock = Mock::start(&["--default", "temperature=1", "--default", "max_new_tokens=9"]);
    let pool = format!("[pools.p]\nbackends = ['{}']\n[pools.p.expect]\n", mock.url);
    let settings = [
        ("engine", "'vLLM'", "'sglang'"),
        ("version", "'v0.35'", "'0.3'"),
        ("model", "'mock'", "'moc'"),
        ("context_length", "32768", "4096"),
        ("prefix_caching", "true", "false"),
        ("block_size", "16", "1"),
        ("defaults.temperature", "1", "0"),
        ("defaults.top_k", "-1", "20"),
        ("defaults.min_p", "0", "0.1"),
        ("defaults.max_tokens", "9", "90"),
    ];
    let right: String = settings.map(|(name, right, _)| format!("{name} = {right}\n")).concat();
    let (status, said) = check("--live", &format!("{pool}{right}"));
    assert_eq!(status, 0, "{said}");
    let wrong: String = settings.map(|(name, _, wrong)| format!("{name} = {wrong}\n")).concat();
    let (status, said) = check("--live --json", &format!("{pool}{wrong}"));
    let findings = &serde_json::from_str::<Value>(&said).unwrap()["findings"];
    assert_eq!((status, &findings[0]["code"], &findings[0]["about"]), (1, &json!("drift"), &json!(mock.url)));
    assert!(settings.iter().all(|(name, ..)| said.contains(&format!("{name} is meant to be"))), "{said}");
    assert_eq!(check("", &format!("{pool}{wrong}")).0, 0);
}

#[test]
fn the_one_replica_of_three_without_caching_is_named_with_or_without_expect() {
    for engine in ["vllm", "sglang"] {
        let args = ["--engine", engine];
        let mocks = [Mock::start(&args), Mock::start(&[args, NO_CACHE].concat()), Mock::start(&args)];
        let urls = mocks.each_ref().map(|mock| mock.url.as_str());
        let gateway = watching(&urls, "");
        raised(&gateway, "differs_from_pool", "prefix_caching runs as false here and as true on http");
        assert_eq!(named(&gateway, "differs_from_pool"), [urls[1]]);
        let (status, said) = check("--live", &format!("[pools.p]\nbackends = {urls:?}"));
        assert!(status == 1 && said.contains(&format!("finding: {}: prefix_caching", urls[1])), "{said}");

        reload(&gateway, "expect = { prefix_caching = true }");
        assert_eq!(named(&gateway, "drift"), [urls[1]]);
        assert_eq!(gateway.finding("differs_from_pool"), None);
    }
}

#[test]
fn a_backend_differs_neither_from_another_engine_nor_from_one_that_is_down() {
    let (usual, odd, other) =
        (Mock::start(&[]), Mock::start(&NO_CACHE), Mock::start(&["--engine", "sglang"]));
    let gateway = watching(&[&usual.url, &odd.url, &other.url], "");
    let both = named(&gateway, "differs_from_pool");
    assert!(both.len() == 2 && !both.contains(&other.url), "{both:?}");
    drop(odd);
    cleared(&gateway, "differs_from_pool");
}

#[test]
fn a_pool_can_stop_sending_to_a_backend_that_has_drifted() {
    let (sound, drifted) = (Mock::start(&[]), Mock::start(&NO_CACHE));
    let gateway =
        watching(&[&drifted.url, &sound.url], "exclude_drifted = true\nexpect = { prefix_caching = true }");
    raised(&gateway, "drift", "it gets no requests");
    assert!((0..12).all(|n| gateway.chat(prompt(&n.to_string())).status == 200));
    assert_eq!((drifted.log().len(), &state(&gateway)["excluded"]), (0, &json!(true)));

    drop(sound);
    raised(&gateway, "backend_down", "");
    assert_eq!((gateway.chat(json!({})).status, gateway.get("/readyz").status), (503, 503));
    let mended = restart(drifted, &[]);
    cleared(&gateway, "drift");
    assert_eq!((gateway.chat(json!({})).status, mended.log().len()), (200, 1));
}

#[test]
fn what_cannot_be_read_is_not_observable_even_where_the_pool_declares_it() {
    let mock = Mock::start(&["--no-render"]);
    let expect = "expect = { scheduling_policy = 'fcfs', defaults = { temperature = 0.6, top_k = 20 } }";
    let gateway = watching(&[&mock.url], &format!("exclude_drifted = true\n{expect}"));
    raised(&gateway, "not_observable", "fcfs and is not observable: start it with VLLM_SERVER_DEV_MODE=1");
    raised(&gateway, "not_observable", "20 and is not observable: start it with --enable-scale-out");
    let settings = &state(&gateway)["settings"];
    assert_eq!(
        [&settings["scheduling_policy"], &settings["defaults.temperature"]],
        ["not observable", "0.6"]
    );
    assert_eq!((gateway.finding("drift"), gateway.chat(json!({})).status), (None, 200));

    let guarded = Scripted::new(|_, socket| answer(socket, 404, "{}"));
    for declared in ["", "engine = 'sglang@1.0.1'\n"] {
        let config =
            format!("[pools.p]\nbackends = ['{}']\n{declared}expect.engine = 'sglang@1.0'", guarded.url);
        let (status, said) = check("--live", &config);
        let blind = ["sglang", "1.0"].map(|meant| {
            said.contains(&format!("is meant to be {meant}")) && said.contains("not observable")
        });
        assert_eq!((status, blind), (1, [true; 2]), "{said}");
    }
}

#[test]
fn a_live_check_says_where_an_api_key_leaves_invocations_open() {
    use crate::scripted::{Scripted, answer, look_like_vllm};
    for (needs_key, invocations, is_open) in [(true, 400, true), (true, 404, false), (false, 400, false)] {
        let engine = Scripted::new(move |request, socket| match request.path() {
            "/invocations" if request.body == b"{}" => answer(socket, invocations, "{}"),
            "/metrics" => answer(socket, 200, "\nvllm:num_requests_waiting 0\n"),
            path if needs_key && path.starts_with("/v1") => answer(socket, 401, "{}"),
            _ => look_like_vllm(request, socket),
        });
        let (_, said) = check("--live", &format!("[pools.p]\nbackends = ['{}']", engine.url));
        let note = format!("note: {}: its API key does not protect POST /invocations", engine.url);
        assert_eq!(said.contains(&note), is_open, "{said}");
    }
}

#[test]
fn vllms_scheduling_policy_is_read_in_dev_mode() {
    let backend = Puppet::new("vllm");
    let info = json!({"vllm_config": {"scheduler_config": {"policy": "priority"}}});
    backend.set("/server_info?config_format=json", 200, info);
    let gateway = watching(&[&backend.url], "expect = { scheduling_policy = 'fcfs' }");
    raised(&gateway, "drift", "runs as priority: change --scheduling-policy");
}

#[test]
fn a_change_at_a_restart_stands_until_it_is_undone_or_accepted() {
    let (mock, short) = (Mock::start(&[]), ["--context-length", "4096"]);
    let gateway = watching(&[&mock.url], "");
    let mock = restart(mock, &short);
    raised(
        &gateway,
        "changed_at_restart",
        "context_length was 32768 and now runs as 4096: change --max-model-len",
    );
    let mock = restart(mock, &[]);
    cleared(&gateway, "changed_at_restart");
    let _mock = restart(mock, &short);
    raised(&gateway, "changed_at_restart", "4096");
    reload(&gateway, "");
    cleared(&gateway, "changed_at_restart");
}

#[test]
fn a_change_is_noticed_although_the_engine_said_nothing_at_first() {
    let backend = Puppet::new("sglang");
    backend.set("/server_info", 200, sglang_info(1, "fcfs"));
    let gateway = watching(&[&backend.url], "");
    backend.show("/server_info", 404, "{}");
    assert_eq!(state(&gateway)["settings"]["scheduling_policy"], "not observable");
    backend.show("/server_info", 200, sglang_info(2, "lpm"));
    raised(&gateway, "changed_at_restart", "scheduling_policy was fcfs and now runs as lpm");
}

#[test]
fn a_failing_info_route_is_a_finding_and_lets_no_drifted_backend_back_in() {
    let backend = Puppet::new("sglang");
    backend.set("/server_info", 200, sglang_info(1, "lpm"));
    let gateway =
        watching(&[&backend.url], "exclude_drifted = true\nexpect = { scheduling_policy = 'fcfs' }");
    backend.set("/server_info", 500, "{}");
    raised(&gateway, "settings_stale", "/server_info answers 500");
    assert_eq!((named(&gateway, "drift").len(), gateway.chat(json!({})).status), (1, 503));
    backend.show("/server_info", 200, sglang_info(2, "fcfs"));
    assert_eq!(gateway.get("/api/findings").json(), json!([]));
}

#[test]
fn the_secrets_of_info_routes_are_never_kept_nor_passed_on() {
    for owner in ["sglang", "vllm"] {
        let backend = Puppet::new(owner);
        let start = |seed: u64, policy| {
            let mut info = sglang_info(seed, policy);
            info["api_key"] = format!("canary-{seed}").into();
            info["launch_command"] = format!("serve --api-key canary-{seed}").into();
            info["vllm_config"] = json!({"scheduler_config": {"policy": policy}, "hf_token": "canary"});
            backend.set("/server_info", 200, &info);
            backend.set("/server_info?config_format=json", 200, &info);
            backend.set("/metrics", 200, format!("process_start_time_seconds {seed}\n"));
        };
        start(1, "fcfs");
        let gateway = watching(&[&backend.url], "");
        start(2, "priority");
        raised(&gateway, "changed_at_restart", "priority");
        let config = format!("[pools.p]\nbackends = ['{}']\nexpect.scheduling_policy = 'fcfs'", backend.url);
        let logged =
            || Some(format!("{:?}", gateway.entries("finding"))).filter(|all| all.contains("priority"));
        let told = [
            gateway.get("/api/state").text,
            gateway.get("/api/findings").text,
            eventually(logged),
            eventually(|| Some(gateway.process.stderr()).filter(|said| said.contains("priority"))),
            check("--live --json", &config).1,
        ];
        assert!(told.iter().all(|text| text.contains("priority") && !text.contains("canary")), "{told:?}");
        assert!(!gateway.get("/metrics").text.contains("canary"));
        assert_eq!(gateway.send("GET", "/server_info", &[], "").status, 404);
    }
}
