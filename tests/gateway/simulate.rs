//! `simulate`.

use std::io::Write;

use serde_json::{Value, json};

use crate::commands::run;
use crate::harness::*;

/// Twenty conversations of five turns, each 4,096 tokens longer than the last.
fn trace() -> String {
    let line = |(turn, chat): (u64, u64)| {
        let ids = Vec::from_iter((0..8 * (turn + 1)).map(|block| 100 * chat + block));
        let (timestamp, tokens) = (10_000 * turn + 10 * (chat * (2 * turn + 1) % 23), 512 * ids.len());
        json!({"timestamp": timestamp, "input_length": tokens, "output_length": 20, "hash_ids": ids})
    };
    (0..100).map(|n| format!("{}\n", line((n / 20, n % 20)))).collect()
}

fn simulate(flags: &str, trace: &[u8]) -> (i32, String) {
    run(&format!("simulate --trace t {flags}"), &[("t", trace)])
}

#[test]
fn policies_stand_side_by_side_and_a_gzipped_trace_gives_the_same() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(trace().as_bytes()).unwrap();
    let flags = "--backends 3 --policy prefix,round_robin --json";
    let (status, said) = simulate(flags, trace().as_bytes());
    assert_eq!((status, said.clone()), simulate(flags, &gzip.finish().unwrap()));
    let report: Value = serde_json::from_str(&said).unwrap();
    let hits = |nth: usize| report["results"][nth]["fleets"][0]["figures"]["hit_ratio"].as_f64().unwrap();
    assert!(report["simulated"] == true && hits(0) > 0.6 && hits(1) < 0.5, "{said}");
}

#[test]
fn an_objective_gives_the_smallest_fleet_or_status_1() {
    let (status, said) = simulate("--policy prefix --ttft-p90 1s", trace().as_bytes());
    assert!(status == 0 && said.starts_with("Simulated") && said.contains("missed"), "{said}");
    assert!(said.contains("prefix, hrrn: 3 backends"), "{said}");
    assert_eq!(simulate("--backends 1,2 --ttft-p90 1ms", trace().as_bytes()).0, 1);
}

#[test]
fn a_cache_that_cannot_hold_a_prompt_is_refused() {
    let (status, said) = simulate("--cache-tokens 100", trace().as_bytes());
    assert!(status == 2 && said.contains("cannot run in a cache of 100"), "{said}");
}

#[test]
fn a_burst_is_called_one_and_a_plot_replaces_no_trace() {
    let warns = |speed| {
        simulate(&format!("--backends 2 --speed {speed}"), trace().as_bytes())
            .1
            .contains("Use a longer trace")
    };
    assert_eq!([0.01, 1000.0].map(warns), [false, true]);
    let (status, said) = simulate("--plot trace.jsonl", trace().as_bytes());
    assert!(status == 2 && said.contains("ends in .svg"), "{said}");
}

#[test]
fn a_bad_line_gets_its_number_and_the_cause() {
    let text = trace().replacen("\"output_length\":20", "\"output_length\":-1", 1);
    let (status, said) = simulate("--json", format!("\n\n{text}").as_bytes());
    assert!(status == 2 && said.contains("line 3: `output_length` has -1"), "{said}");
}

#[test]
fn a_gateways_own_log_is_replayed_and_drawn() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], "");
    for n in 0..20 {
        gateway
            .chat(json!({"messages": [{"role": "user", "content": format!("{} {n}", "word ".repeat(400))}]}));
    }
    gateway.chat(json!({"temperature": -1}));
    gateway.records(21);
    let folder = gateway.process.dir.path();
    let args = ["simulate", "--trace", "audit", "--backends", "1,2", "--json", "--plot", "plot.svg"];
    let (status, said) = ran(tokenweir(&args).current_dir(folder).output().unwrap());
    let report: Value = serde_json::from_str(&said).unwrap();
    let traffic = &report["traffic"];
    assert_eq!((status, &traffic["requests"], &traffic["audit_log"]["left_out"]), (0, &json!(20), &json!(1)));
    assert!(report["results"][0]["fleets"][0]["figures"]["hit_ratio"].as_f64().unwrap() > 0.9, "{said}");
    let plot = std::fs::read_to_string(folder.join("plot.svg")).unwrap();
    assert_eq!(plot.matches("<polyline").count(), 3 * 4);
}

#[test]
fn prefill_workers_stand_beside_an_undivided_fleet_and_free_its_streams_of_prompts() {
    let (status, said) = simulate("--backends 4 --prefill 0,1,3 --policy prefix --json", trace().as_bytes());
    let results = serde_json::from_str::<Value>(&said).unwrap()["results"].take();
    let figure =
        |nth: usize, path| results[nth]["fleets"][0]["figures"].pointer(path).unwrap().as_f64().unwrap();
    assert_eq!((status, &results[2]["prefill_workers"]), (0, &json!(3)));
    assert!(figure(1, "/tpot_seconds/mean") < figure(0, "/tpot_seconds/mean") / 2.0, "{said}");
    assert!(figure(2, "/ttft_seconds/mean") < figure(1, "/ttft_seconds/mean") / 2.0, "{said}");
    assert!(figure(2, "/hit_ratio") > 0.6 && figure(2, "/shed") == 0.0, "{said}");
    assert!(simulate("--backends 2 --prefill 2", trace().as_bytes()).1.contains("leaves no decode worker"));
    assert!(
        simulate("--prefill 3 --policy prefix --ttft-p90 5s", trace().as_bytes())
            .1
            .contains("3 prefill: 4 backends")
    );
}
