//! Server-sent events pass unchanged, and as soon as they are whole, under any split.

use bytes::Bytes;
use fastrand::Rng;

use tokenweir::unstable::wire::sse::{self, Splitter};

pub fn check(input: &[u8], rng: &mut Rng) -> bool {
    let expected = reference_events(input);
    for longest in [1, 7, 200, input.len()] {
        let mut splitter = Splitter::default();
        let mut rest = input;
        let mut passed = Vec::new();
        let mut seen = Vec::new();
        while !rest.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(rng.usize(..=longest).min(rest.len()));
            let whole = splitter.push(Bytes::copy_from_slice(chunk));
            for event in sse::events(&whole) {
                passed.extend(event);
                seen.extend(sse::data(event).map(Vec::from));
            }
            let arrived = input.len() - rest.len();
            assert_eq!(passed.len() + splitter.held(), arrived);
            assert_eq!(seen.len(), expected.partition_point(|(end, _)| *end <= arrived), "no event waits");
        }
        assert!(seen.iter().eq(expected.iter().map(|(_, data)| data)), "{seen:?} against {expected:?}");
        passed.extend(splitter.take());
        assert_eq!(passed, input, "the bytes are unchanged");
    }
    !expected.is_empty()
}

/// Returns where each event with data ends, and its data. This is the reference, which reads line by line.
fn reference_events(stream: &[u8]) -> Vec<(usize, Vec<u8>)> {
    let mut events = Vec::new();
    let mut data = Vec::new();
    let mut end = 0;
    for line in stream.split_inclusive(|&byte| byte == b'\n') {
        end += line.len();
        data.extend(line.strip_prefix(b"data:").map(<[u8]>::trim_ascii));
        if matches!(line, b"\n" | b"\r\n") && !data.is_empty() {
            events.push((end, std::mem::take(&mut data).join(&b'\n')));
        }
    }
    events
}
