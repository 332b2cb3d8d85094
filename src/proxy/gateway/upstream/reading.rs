//! From the engine's bytes to whole events or a whole reply, and whether that is all of it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::header;
use hyper::body::Body;

use super::{End, Upstream};
use crate::core::engine::Surface;
use crate::core::record::ReplyObserver;
use crate::core::wire::json::Json;
use crate::core::wire::sse::{self, Splitter};
use crate::proxy::gateway::vigil::Heard;

/// A reply of up to this size is part of what any connection may hold.
const SMALL_REPLY: usize = 64 << 10;

impl Upstream {
    /// Takes one piece from the engine, or the end.
    pub fn poll_more(&mut self, cx: &mut Context, can_move: &impl Fn() -> bool) -> Poll<()> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => frame.into_data().into_iter().for_each(|data| self.take(data)),
            Poll::Ready(Some(Err(_))) => self.end = Some(End::Broken),
            Poll::Ready(None) => self.finish(),
            Poll::Pending => self.end = Some(End::Lapsed(ready!(self.vigil.poll(cx, can_move)))),
        }
        // With a length, the client has the end with the last byte, and we are not polled again.
        if self.end.is_none() && self.body.is_end_stream() {
            self.finish();
        }
        Poll::Ready(())
    }

    fn take(&mut self, data: Bytes) {
        // Pings keep a stream alive, but are no first token.
        if !(self.streams() && self.endpoint.generates()) {
            self.vigil.begin();
        }
        if self.vigil.has_begun() {
            self.vigil.hear(Heard::Bytes);
        }
        let Some(splitter) = &mut self.splitter else {
            self.received = self.received.saturating_add(data.len());
            if (SMALL_REPLY..=self.handling.max_event).contains(&self.received)
                && !self.handling.portion.charge(data.len())
            {
                // Without the memory to hold it, it passes unread.
                self.handling.max_event = 0;
            }
            return self.ready.push_back(data);
        };
        let events = splitter.push(data);
        if splitter.held() > self.handling.max_event {
            self.end = Some(End::Oversize);
        }
        self.take_events(events);
    }

    fn take_events(&mut self, mut events: Bytes) {
        let (outputs, mut at) = (self.observer.outputs, 0);
        while let Some(length) = { sse::events(&events[at..]).next().map(<[u8]>::len) } {
            if length > self.handling.max_event {
                self.end = Some(End::Oversize);
                events.truncate(at);
            } else if self.observe(&events[at..][..length]) && self.handling.hides_usage {
                let before = events.split_to(at + length).slice(..at);
                self.pass(before);
                at = 0;
            } else {
                at += length;
            }
        }
        self.pass(events);
        if self.observer.outputs > outputs {
            self.note_output(self.observer.outputs - outputs);
        }
    }

    /// Returns whether the event holds the usage and no output.
    fn observe(&mut self, event: &[u8]) -> bool {
        let (name, data) = (sse::name(event), sse::data(event));
        if data.is_some() && name != Some(b"ping") {
            // Output of a shape that we do not know must not run into the deadline for the first.
            self.vigil.hear(Heard::Bytes);
            // A tool-call parser may hold back all output, but these send nothing before their prefill is over.
            if matches!(self.endpoint.surface, Surface::Chat | Surface::Completions | Surface::Messages) {
                self.lease.first_token();
            }
        }
        let is_usage = data.is_some_and(|data| self.observer.read(&data));
        // Its data need not be JSON.
        let is_error = name == Some(b"error");
        if is_error {
            self.observer.fail(event);
        }
        is_usage && !is_error
    }

    fn pass(&mut self, events: Bytes) {
        if !events.is_empty() {
            self.ready.push_back(events);
        }
    }

    fn note_output(&mut self, events: u64) {
        let now = Instant::now();
        self.vigil.hear(Heard::Output);
        self.gaps.note(now, events);
        if self.first_output.is_none() {
            self.first_output = Some(now);
            self.vigil.begin();
            self.lease.first_token();
            self.lease.backend.note_work();
        }
    }

    fn finish(&mut self) {
        self.end = Some(End::Whole);
        let is_whole = match self.splitter.as_mut().map(Splitter::take) {
            Some(rest) => self.finish_stream(rest),
            None => self.received > self.handling.max_event || self.finish_reply(),
        };
        if !is_whole {
            self.end = Some(End::Broken);
        }
    }

    /// The last event may lack its blank line, but half of one is dropped.
    fn finish_stream(&mut self, rest: Bytes) -> bool {
        let generates = self.endpoint.generates();
        let is_half = |data: &[u8]| data != b"[DONE]" && Json::parse(data).is_err();
        if generates && sse::data(&rest).is_some_and(|data| is_half(&data)) {
            return false;
        }
        let is_open = !rest.is_empty();
        self.take_events(rest);
        let ReplyObserver { closed, error, .. } = &self.observer;
        let is_whole = !generates
            || *closed
            || error.is_some()
            || self.handling.has_one_answer && self.observer.has_finish_reason();
        if is_open && !is_whole {
            // Our error must be an event of its own.
            self.pass(Bytes::from_static(b"\n\n"));
        }
        is_whole
    }

    fn finish_reply(&mut self) -> bool {
        if self.ready.len() > 1 {
            let whole = self.ready.make_contiguous().concat().into();
            // It counts until the client has taken it.
            self.ready = [Bytes::from_owner(self.handling.portion.hold(whole))].into();
        }
        let whole = self.ready.front().map_or(&[][..], |whole| whole);
        if !self.head.status.is_success() {
            self.observer.fail(whole);
            return true;
        }
        // Where only the connection's close marks the end, a backend that dies seems to have finished.
        let is_framed = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING]
            .iter()
            .any(|name| self.head.headers.contains_key(name));
        let surface = self.endpoint.surface;
        let took_the_model = surface.generates() || matches!(surface, Surface::Embeddings | Surface::Rerank);
        self.observer.read(whole);
        // A proxy before it may even frame what it got.
        let is_cut = |error: serde_json::Error| !is_framed || surface.generates() && error.is_eof();
        if took_the_model && !self.observer.has_finish_reason() && Json::parse(whole).is_err_and(is_cut) {
            return false;
        }
        if took_the_model {
            self.lease.backend.note_work();
        }
        true
    }
}
