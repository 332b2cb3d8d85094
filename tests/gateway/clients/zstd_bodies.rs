//! Bodies in zstd, which have the same bounds as those in gzip.

use super::*;

const ZSTD: (&str, &str) = ("content-encoding", "zstd");

/// Compresses as a stream does, so that the frame states its window and not its length.
fn compress(bytes: &[u8], window_log: u32) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(window_log).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.flush().unwrap();
    encoder.finish().unwrap()
}

/// A chat of exactly `size` bytes.
fn padded(size: usize) -> Vec<u8> {
    let bare = chat(json!({"user": ""})).to_string().len();
    chat(json!({"user": "x".repeat(size - bare)})).to_string().into_bytes()
}

#[test]
fn a_zstd_body_reaches_the_engine_plain_and_under_the_rules() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "[models.mock]\nforce = { top_k = 7 }");
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0ab".to_vec();
    // The second ends just as a step of the decoder does.
    for body in [padded(200), padded(64 << 10), padded(300_000)] {
        let in_two_frames =
            [compress(&body[..50], 10), skippable.clone(), compress(&body[50..], 20)].concat();
        for compressed in [zstd::bulk::compress(&body, 3).unwrap(), compress(&body, 23), in_two_frames] {
            assert_eq!(post_bytes(&gateway, CHAT, &[ZSTD], &compressed).status, 200);
            let received = engine.received().pop().unwrap();
            let mut expected: Value = serde_json::from_slice(&body).unwrap();
            expected["top_k"] = 7.into();
            assert!(received.json() == expected && !received.head.contains("content-encoding"));
        }
    }
}

#[test]
fn a_zstd_body_that_is_damaged_or_wants_too_large_a_window_is_refused_with_the_cause() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "");
    let whole = compress(&padded(5000), 20);
    let mut damaged = whole.clone();
    *damaged.last_mut().unwrap() ^= 1;
    let not_zstd = "400 malformed_body: the body is not whole and valid zstd";
    for (body, says) in [
        (padded(200), not_zstd),
        (Vec::new(), not_zstd),
        (whole[..whole.len() - 1].to_vec(), not_zstd),
        (damaged, not_zstd),
        ([&whole[..], b"more"].concat(), not_zstd),
        (compress(&padded(5000), 24), "400 malformed_body: the body's zstd window is over 8 MiB"),
    ] {
        let told = post_bytes(&gateway, CHAT, &[ZSTD], &body).refusal();
        assert!(told.starts_with(says), "{told}");
    }
    assert_eq!(engine.received().len(), 0);
}

#[test]
fn a_zstd_body_is_held_to_the_limit_and_its_window_to_the_budget() {
    let engine = serving(&["mock"]);
    let config = |limits: &str| format!("{}[limits]\n{limits}", pool("p", &engine));
    let gateway = Gateway::with(&config("body = '64 KiB'"));
    let post = |body: &[u8]| post_bytes(&gateway, CHAT, &[ZSTD], body);
    assert_eq!(post(&compress(&padded(65_536), 20)).status, 200);
    let bomb = compress(&vec![b' '; 16 << 20], 20).repeat(64);
    for body in [compress(&padded(65_537), 20), bomb] {
        assert!(body.len() < 64 << 10);
        assert_eq!(post(&body).refusal(), "413 body_too_large: the body is over 64 KiB");
    }

    reload(&gateway, &config("body = '2 MiB'\nbodies = '2 MiB'"));
    let large = padded(1_500_000);
    assert!(post(&compress(&large, 23)).refusal().starts_with("503 overloaded"));
    assert_eq!([post(&compress(&large, 16)).status, post(&compress(&padded(200), 23)).status], [200, 200]);
}
