//! Scrapes, saved and live.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::folder::*;

const VLLM: &str = "\
# HELP vllm:gpu_prefix_cache_hits_total DEPRECATED: see the other one.
vllm:gpu_prefix_cache_hits_total{engine=\"0\"} 7.0
vllm:prefix_cache_hits_total{engine=\"0\"} 7.0
process_open_fds 12
";

fn against(scrape: &str, query: &str) -> Vec<String> {
    let folder = Folder::with_queries(&[query]);
    folder.write("scrape", scrape.as_bytes());
    folder.findings("--against scrape", "level verdict fix")
}

/// Answers one request, and returns the address.
fn serve(status: &'static str, body: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        let head: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
        assert_eq!(head[0], "GET /metrics HTTP/1.1");
        write!(stream, "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).ok();
    });
    address
}

#[test]
fn a_scrape_judges_its_own_families_only() {
    assert!(against(VLLM, "sglang:nonsense + node_load1 + process_max_fds + tokenweir_nonsense").is_empty());
    assert_eq!(against(VLLM, "vllm:num_requests_running"), ["error absent null"]);
    assert_eq!(against(VLLM, "vllm:lora_requests_info"), ["note conditional null"]);
    assert_eq!(against("node_load1 0.5", "node_load1 + node_load2 + node:load:avg"), ["error unknown null"]);
}

#[test]
fn a_help_line_that_says_deprecated_warns_and_the_new_name_is_used() {
    let findings = against(VLLM, "vllm:gpu_prefix_cache_hits_total");
    assert_eq!(findings, ["warning deprecated vllm:prefix_cache_hits_total"]);
}

#[test]
fn a_separator_mismatch_is_no_removal_either_way() {
    let (colon, underscore) = ("sglang:num_queue_reqs", "sglang_num_queue_reqs");
    for (scraped, asked) in [(colon, underscore), (underscore, colon)] {
        assert_eq!(against(&format!("{scraped} 1"), asked), [format!("error separator {scraped}")]);
        assert!(against(&format!("{scraped} 1"), scraped).is_empty());
    }
}

#[test]
fn the_last_batch_gauge_draws_a_warning_although_it_exists() {
    assert_eq!(
        against("sglang:cache_hit_rate 0", "sglang:cache_hit_rate"),
        ["warning misleading_gauge null"]
    );
}

#[test]
fn a_series_that_waits_for_its_first_use_is_not_dead() {
    let gateway = "tokenweir_prefix_cache_hits_total 0";
    assert_eq!(against(gateway, "tokenweir_routes_total"), ["note conditional null"]);
    assert_eq!(against(gateway, "tokenweir_nonsense_total"), ["error unknown null"]);
    assert_eq!(against("sglang:token_usage 0", "sglang:cached_tokens_total"), ["note conditional null"]);
}

#[test]
fn a_live_page_is_read_from_an_address_as_people_type_it() {
    let folder = Folder::with_queries(&[OLD]);
    for form in ["ADDRESS", "http://ADDRESS/metrics", "http://ADDRESS/v1"] {
        let url = form.replace("ADDRESS", &serve("200 OK", VLLM.into()));
        assert_eq!(folder.verdicts(&format!("--against {url}")), "error removed");
    }
}

#[test]
fn a_page_that_is_no_scrape_stops_the_run() {
    for (status, body, why) in [
        ("200 OK", String::new(), "no samples"),
        ("200 OK", "<html>\nError 502\n</html>".into(), "not in Prometheus's text format"),
        ("404 Not Found", VLLM.into(), "answers 404"),
        ("200 OK", "a 1\n".repeat(9 << 20), "is over 32 MiB"),
    ] {
        let (status, output) =
            Folder::with_queries(&[OLD]).lint(&format!(". --against {}", serve(status, body)));
        assert!(status == 2 && output.contains(why), "{output}");
    }
}

#[test]
fn a_silent_server_is_given_up_on() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (status, output) =
        Folder::with_queries(&[OLD]).lint(&format!(". --against {}", listener.local_addr().unwrap()));
    assert!(status == 2 && output.contains("no reply within 10s"), "{output}");
}
