use std::io::Write;

use flate2::write::GzEncoder;

use super::*;

const GOOD: &str = r#"{"timestamp": 5, "input_length": 600, "output_length": 7, "hash_ids": [1, 2]}"#;

fn read(text: impl AsRef<[u8]>) -> Result<Trace, String> {
    Trace::mooncake(text.as_ref(), MOONCAKE_BLOCK_SIZE).map_err(|error| error.to_string())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_trace_reads_alike_however_it_was_saved() {
    let plain = read(format!("{GOOD}\n{GOOD}\n")).unwrap();
    assert_eq!((plain.requests.len(), plain.requests[1].prompt_tokens), (2, 600));
    assert_eq!(read(format!("\u{feff}{GOOD}\r\n\r\n{GOOD}")).unwrap(), plain);
    let utf16: Vec<u8> =
        format!("\u{feff}{GOOD}\r\n{GOOD}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(utf16).unwrap(), plain);
    assert_eq!(read(gzip(&format!("{GOOD}\n")).repeat(2)).unwrap(), plain);
}

#[test]
fn sessions_begin_after_a_system_prompt_that_not_all_have() {
    let line = |ids: String| GOOD.replace("1, 2", &ids) + "\n";
    let turns = (0..60).map(|turn| line(format!("0, {}", 1 + turn % 20)));
    let trace = read(String::from_iter(turns.chain([line("77, 78".into())]))).unwrap();
    let sessions = Vec::from_iter(trace.requests.iter().map(|request| request.session));
    assert_eq!(sessions[..20], sessions[20..40]);
    assert_eq!(std::collections::BTreeSet::from_iter(sessions).len(), 21);
}

#[test]
fn a_bad_line_gives_its_number_and_the_cause() {
    for (from, to, cause) in [
        ("}", "", "it is not a JSON object: EOF while parsing an object at column 76"),
        ("timestamp", "time", "`timestamp` is missing"),
        (": 5", ": -5", "`timestamp` has -5, but takes milliseconds"),
        ("600", "\"600\"", "`input_length` has \"600\", but takes a count of tokens"),
        ("7", "7.5", "`output_length` has 7.5, but takes a count of tokens"),
        ("7", "1e30", "`output_length` has 1e+30, but takes a count of tokens"),
        ("[1, 2]", "null", "`hash_ids` has null, but takes a list"),
        ("2]", "\"b\"]", "`hash_ids` has \"b\", but takes whole numbers"),
        ("2]", "2, 3]", "3 `hash_ids` do not fit 600 tokens in blocks of 512"),
    ] {
        let error = read(format!("{GOOD}\n\n{}\n", GOOD.replace(from, to))).unwrap_err();
        assert!(error.starts_with(&format!("line 3: {cause}")), "{error}");
    }
    assert_eq!(read("\n").unwrap_err(), "it holds no requests");
    let whole = gzip(&format!("{GOOD}\n"));
    assert!(read(&whole[..whole.len() - 4]).unwrap_err().starts_with("line 2: "));
}

#[test]
fn a_block_is_the_same_only_after_the_same_blocks() {
    let trace = read([GOOD, &GOOD.replace("2]", "3]"), &GOOD.replace("[1", "[4")].join("\n")).unwrap();
    let [a, b, c] = [0, 1, 2].map(|nth| &trace.requests[nth].blocks);
    assert!(a[0] == b[0] && a[1] != b[1] && a[1] != c[1]);
}

#[test]
fn clumps_are_spread_in_order_until_the_next_timestamp() {
    let lines = [9000, 3000, 3000, 3000, 6000].map(|at| GOOD.replace(": 5", &format!(": {at}")));
    let mut trace = read(lines.join("\n")).unwrap();
    trace.spread();
    let times = Vec::from_iter(trace.requests.iter().map(|request| request.at.as_millis()));
    assert!(times.is_sorted_by(|a, b| a < b) && times[3..] == [3000, 6000], "{times:?}");
}
