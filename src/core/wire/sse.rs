//! Reads server-sent events, wherever the network splits them.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

/// The buffer of a larger event is let go with the event, or the stream would keep it to its end.
const MAX_REUSED: usize = 64 << 10;

/// Cuts a stream at the ends of events. It holds the start of an event until its end arrives.
#[derive(Default)]
pub struct Splitter {
    partial: BytesMut,
}

impl Splitter {
    /// Returns the events that `chunk` completes, back to back. Only an event that was split is copied.
    pub fn push(&mut self, mut chunk: Bytes) -> Bytes {
        if self.partial.is_empty() {
            let whole = chunk.split_to(last_end(&chunk, 0));
            self.partial.extend_from_slice(&chunk);
            return whole;
        }
        let seen = self.partial.len();
        self.partial.extend_from_slice(&chunk);
        let whole = self.partial.split_to(last_end(&self.partial, seen)).freeze();
        if whole.len() > MAX_REUSED {
            self.partial = BytesMut::from(&self.partial[..]);
        }
        whole
    }

    /// Returns the bytes of the unfinished event.
    pub fn held(&self) -> usize {
        self.partial.len()
    }

    /// Removes and returns the unfinished event.
    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.partial).freeze()
    }
}

/// Returns each event in `text`, with the blank line that ends it.
pub fn events(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end =
            memchr::memchr_iter(b'\n', text).find(|&at| ends_event(text, at)).map_or(text.len(), |at| at + 1);
        let event;
        (event, text) = text.split_at(end);
        (!event.is_empty()).then_some(event)
    })
}

/// Returns an event's `data` with its lines joined, or `None` for a comment or a ping.
pub fn data(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut lines = lines(event).filter_map(|line| Some(line.strip_prefix(b"data:")?.trim_ascii()));
    let mut data = Cow::Borrowed(lines.next()?);
    for line in lines {
        data.to_mut().push(b'\n');
        data.to_mut().extend(line);
    }
    Some(data)
}

/// Returns an event's `event` field. llama.cpp writes an `error` field instead, which reads as `error`.
pub fn name(event: &[u8]) -> Option<&[u8]> {
    lines(event).find_map(|line| match line.strip_prefix(b"event:") {
        Some(name) => Some(name.trim_ascii()),
        None => line.starts_with(b"error:").then_some(b"error".as_slice()),
    })
}

fn lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    ends.scan(0, |start, end| Some(&event[std::mem::replace(start, end + 1)..end]))
}

/// Returns the offset after the last event that ends at or after `from`, or 0 if none does.
fn last_end(text: &[u8], from: usize) -> usize {
    let mut newlines = memchr::memrchr_iter(b'\n', &text[from..]).map(|at| from + at);
    newlines.find(|&at| ends_event(text, at)).map_or(0, |at| at + 1)
}

fn ends_event(text: &[u8], newline: usize) -> bool {
    text[..newline].ends_with(b"\n") || text[..newline].ends_with(b"\n\r")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_gives_the_same_events() {
        let stream = b"data: {\"a\":1}\n\n: ping\n\nevent: x\r\ndata:1\r\ndata: 2\r\n\r\ndata: [DONE]\n\n";
        for size in 1..=stream.len() {
            let mut splitter = Splitter::default();
            let mut bytes = Vec::new();
            let mut seen = Vec::new();
            for chunk in stream.chunks(size) {
                let whole = splitter.push(Bytes::copy_from_slice(chunk));
                seen.extend(
                    events(&whole).filter_map(data).map(|data| String::from_utf8(data.into()).unwrap()),
                );
                bytes.extend(whole);
            }
            assert_eq!(seen, ["{\"a\":1}", "1\n2", "[DONE]"], "chunks of {size}");
            assert_eq!(bytes, stream);
        }
    }
}
