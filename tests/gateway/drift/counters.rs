//! The engines' own counters: their export, their going, and traffic around the gateway.

use super::*;

fn scrape(start: u64, prefix: &str, ranks: &[(u64, u64)]) -> String {
    let rank = |(rank, (queries, hits))| {
        format!(
            "vllm:{prefix}_queries_total{{engine=\"{rank}\"}} {queries}.0\nvllm:{prefix}_hits_total{{engine=\"{rank}\"}} {hits}.0\n"
        )
    };
    format!("process_start_time_seconds {start}\n")
        + &ranks.iter().copied().enumerate().map(rank).collect::<String>()
}

fn cache(gateway: &Gateway, prefix: &str) -> [f64; 2] {
    ["queries", "hits"]
        .map(|name| gateway.metric(&format!("{prefix}prefix_cache_{name}_total"), &[]).unwrap())
}

fn go_around(mock: &Mock, n: u64) {
    assert_eq!(
        send("POST", &format!("{}{CHAT}", mock.url), &[], &chat(json!({"n": n})).to_string()).status,
        200
    );
}

/// Returns once the gateway has judged all that the mock has done so far.
fn catch_up(gateway: &Gateway, mock: &Mock) {
    // The second reading shows that the first has been judged.
    for _ in 0..2 {
        assert_eq!(gateway.chat(json!({})).status, 200);
        let scrape = send("GET", &format!("{}/metrics", mock.url), &[], "").text;
        let line = scrape.lines().find(|line| line.contains(":prompt_tokens_total{")).unwrap();
        let tokens = line.rsplit(' ').next().unwrap().parse().ok();
        eventually(|| {
            (gateway.metric("engine_prefix_cache_queries_total", &["\"p\""]) == tokens).then_some(())
        });
    }
}

fn was_raised(gateway: &Gateway, code: &str) -> bool {
    gateway.finding(code).is_some() || gateway.process.stderr().contains(&format!("finding {code}"))
}

#[test]
fn direct_traffic_is_a_bypass_and_a_mixed_run_through_the_gateway_is_not() {
    for args in [&["--no-render"][..], &["--engine", "sglang"]] {
        let mock = Mock::start(&[args, &["--token-ms", "2"]].concat());
        go_around(&mock, 3);
        let gateway = watching(&[&mock.url], "");
        let replies = [
            gateway.chat(json!({"n": 8})),
            gateway.chat(json!({"n": 3, "stream": true})),
            gateway.post("/v1/completions", &json!({"model": "mock", "prompt": "Hi", "n": 2})),
            gateway.post("/v1/responses", &json!({"model": "mock", "input": "Hi"})),
            gateway.post("/v1/messages", &chat(json!({}))),
        ];
        assert_eq!(replies.map(|reply| reply.status), [200; 5]);
        catch_up(&gateway, &mock);
        for n in [1, 2, 3] {
            let long = json!({"stream": true, "n": n, "max_tokens": 30000, "ignore_eos": true});
            read_until(&mut gateway.open(&chat(long)), "data: ");
        }
        gateway.records(10);
        catch_up(&gateway, &mock);
        assert!(!was_raised(&gateway, "bypass") && state(&gateway)["bypass"] == "watched");

        // More than the hang-ups have left unused.
        go_around(&mock, 20);
        assert_eq!(raised(&gateway, "bypass", "close its port to others")["backend"], mock.url);
    }
}

#[test]
fn a_bypass_shows_on_a_version_whose_defaults_we_do_not_know() {
    let backend = Puppet::new("vllm");
    backend.set("/version", 200, r#"{"version":"9.0.0"}"#);
    backend.set("/metrics", 200, "vllm:request_success_total 0\n");
    backend.reply_with(10, Some(0));
    let gateway = watching(&[&backend.url], "");
    assert_eq!([json!({}), json!({"n": 30})].map(|fields| gateway.chat(fields).status), [200; 2]);
    backend.show("/metrics", 200, "vllm:request_success_total 31\n");
    assert_eq!(gateway.finding("bypass"), None);
    backend.show("/metrics", 200, "vllm:request_success_total 40\n");
    assert!(gateway.finding("bypass").is_some());
}

#[test]
fn a_bypass_is_not_observable_on_a_shared_backend() {
    let mock = Mock::start(&[]);
    let gateway = watching(&[&mock.url], "shared = true");
    go_around(&mock, 5);
    catch_up(&gateway, &mock);
    assert!(!was_raised(&gateway, "bypass") && state(&gateway)["bypass"] == "not observable");
}

#[test]
fn a_reload_that_changes_the_pool_counts_nothing_twice_and_sees_no_bypass() {
    let mock = Mock::start(&["--no-render", "--token-ms", "20"]);
    let gateway = watching(&[&mock.url], "");
    let mut open = gateway.open(&chat(json!({"stream": true, "max_tokens": 40, "ignore_eos": true})));
    read_until(&mut open, "data: ");
    reload(&gateway, "expect = { block_size = 16 }");
    read_until(&mut open, "[DONE]");
    catch_up(&gateway, &mock);
    assert!(!was_raised(&gateway, "bypass"));
}

#[test]
fn engine_counters_go_on_across_ranks_renames_faults_and_restarts() {
    let backend = Puppet::new("vllm");
    let (old, new) = ("gpu_prefix_cache", "prefix_cache");
    backend.set("/metrics", 200, scrape(1, old, &[(0, 0)]));
    let gateway = watching(&[&backend.url], "");
    assert_eq!(cache(&gateway, "engine_"), [0.0; 2]);
    let both = scrape(2, old, &[(200, 50); 2]) + &scrape(2, new, &[(200, 50); 2]);
    for (what, status, page, totals) in [
        ("two ranks", 200, scrape(1, old, &[(100, 40), (50, 10)]), [150, 50]),
        ("a restart, with higher counts under both names", 200, both.clone(), [550, 150]),
        ("a fault", 503, String::new(), [550, 150]),
        ("after it", 200, both.clone(), [550, 150]),
        ("no scrape", 404, String::new(), [550, 150]),
        ("after that", 200, both, [550, 150]),
        ("a restart that shows only in the counts", 200, scrape(2, new, &[(7, 1)]), [557, 151]),
    ] {
        backend.show("/metrics", status, page);
        assert_eq!(cache(&gateway, "engine_"), totals.map(f64::from), "{what}");
    }
}

#[test]
fn a_metric_that_we_read_is_missed_and_a_known_rename_is_not() {
    let backend = Puppet::new("vllm");
    backend.set("/metrics", 200, scrape(1, "gpu_prefix_cache", &[(5, 1)]));
    let gateway = watching(&[&backend.url], "");
    backend.show("/metrics", 200, scrape(2, "prefix_cache", &[(5, 1)]));
    assert_eq!(gateway.finding("metric_gone"), None);
    backend.set("/metrics", 200, scrape(3, "radix", &[(5, 1)]));
    raised(&gateway, "metric_gone", "vllm:prefix_cache_hits_total");
    backend.set("/metrics", 200, scrape(4, "prefix_cache", &[(5, 1)]));
    cleared(&gateway, "metric_gone");
}

#[test]
fn a_scrape_that_breaks_off_keeps_no_backend_out_of_service() {
    let backend = Scripted::new(|request, socket| match request.path() {
        "/metrics" => begin_stream(socket),
        _ => answer(socket, 200, VLLM_MODELS),
    });
    let gateway = watching(&[&backend.url], "");
    assert_eq!((gateway.chat(json!({})).status, &state(&gateway)["bypass"]), (200, &json!("not observable")));
}

#[test]
fn our_ratio_is_of_tokens_in_replies_whatever_the_engines_gauge_and_counters_say() {
    let backend = Puppet::new("sglang");
    backend.set("/server_info", 200, json!({"version": "1.0.1", "enable_cache_report": true}));
    let page =
        "sglang:cache_hit_rate 0.0\nsglang:prompt_tokens_total 5000\nsglang:cached_tokens_total 2000\n";
    backend.set("/metrics", 200, page);
    let gateway = watching(&[&backend.url], "");
    // With its flag on, SGLang leaves out a count of 0.
    for (prompt, cached) in [(1000, Some(900)), (10, None)] {
        backend.reply_with(prompt, cached);
        gateway.record(&gateway.chat(json!({})));
    }
    assert_eq!([cache(&gateway, ""), cache(&gateway, "engine_")], [[1010.0, 900.0], [5000.0, 2000.0]]);
}
