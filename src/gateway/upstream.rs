//! An engine's reply on its way through: read piece by piece, observed, and ready to pass on.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Response, StatusCode, header, response};
use hyper::body::Body;
use prometheus::Histogram;

use super::memory::Share;
use super::vigil::{Heard, Lapse, Vigil};
use crate::api::{Cause, Endpoint, Failure, Outcome, Surface};
use crate::config::Size;
use crate::fleet::{Confirmation, Lease, Seen};
use crate::net::Exchange;
use crate::record::Observer;
use crate::wire::json::Json;
use crate::wire::sse::{self, Splitter};

/// How long a stream's opening events are held back for a refusal that we could mend.
const MAX_HOLD: Duration = Duration::from_secs(2);
/// A reply of up to this size is part of what any connection may hold.
const SMALL_REPLY: usize = 64 << 10;

/// What is known of a reply before it comes.
pub struct Awaited {
    pub endpoint: &'static Endpoint,
    pub lease: Lease,
    pub seen: Arc<Seen>,
    pub confirmation: Option<Confirmation>,
    /// We asked for the usage, and the client did not.
    pub hides_usage: bool,
    /// A larger event ends its stream. A larger reply that is not streamed passes unread.
    pub max_event: usize,
    /// Then its finish reason is as good as a closing event.
    pub has_one_answer: bool,
    pub share: Share,
    pub vigil: Vigil,
}

pub struct Upstream {
    pub head: response::Parts,
    body: Exchange,
    pub endpoint: &'static Endpoint,
    pub lease: Lease,
    pub seen: Arc<Seen>,
    pub confirmation: Option<Confirmation>,
    pub observer: Observer,
    /// `None` for a reply that is not a stream.
    splitter: Option<Splitter>,
    hides_usage: bool,
    max_event: usize,
    has_one_answer: bool,
    share: Share,
    vigil: Vigil,
    pub ready: VecDeque<Bytes>,
    /// Of a reply that is not a stream.
    received: usize,
    pub end: Option<End>,
    pub first_output: Option<Instant>,
    last_output: Option<Instant>,
    pub inter_token: Option<Histogram>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Whole,
    Broken,
    Oversize,
    Lapsed(Lapse),
}

impl Upstream {
    pub fn new(reply: Response<Exchange>, awaited: Awaited) -> Self {
        let Awaited {
            endpoint,
            lease,
            seen,
            confirmation,
            hides_usage,
            max_event,
            has_one_answer,
            share,
            vigil,
        } = awaited;
        let (head, body) = reply.into_parts();
        let streams = head.status.is_success() && has_type(&head, "text/event-stream");
        Self {
            observer: Observer::new(endpoint, seen.settings.dialect.route(endpoint)),
            splitter: streams.then(Splitter::default),
            head,
            body,
            endpoint,
            lease,
            seen,
            confirmation,
            hides_usage,
            max_event,
            has_one_answer,
            share,
            vigil,
            ready: VecDeque::new(),
            received: 0,
            end: None,
            first_output: None,
            last_output: None,
            inter_token: None,
        }
    }

    pub fn streams(&self) -> bool {
        self.splitter.is_some()
    }

    /// Reads while the client has seen nothing and the request can still go elsewhere: a stream's first event, or all
    /// of any other reply, whose headers can then say what the engine did.
    pub async fn hold(&mut self, can_move: &impl Fn() -> bool) {
        while self.end.is_none()
            && if self.streams() { self.ready.is_empty() } else { self.received <= self.max_event }
        {
            poll_fn(|cx| self.poll_more(cx, can_move)).await;
        }
    }

    /// Reads on, past the events that open a stream, to its first output or its error.
    pub async fn hold_for_output(&mut self) {
        let read = async {
            while self.streams()
                && self.end.is_none()
                && self.first_output.is_none()
                && self.observer.error.is_none()
                && self.ready.iter().map(Bytes::len).sum::<usize>() <= self.max_event
            {
                poll_fn(|cx| self.poll_more(cx, &|| false)).await;
            }
        };
        tokio::time::timeout(MAX_HOLD, read).await.ok();
    }

    /// The engine's error, if it came before any output.
    pub fn refusal(&self) -> Option<&str> {
        self.observer.error.as_deref().filter(|_| self.first_output.is_none())
    }

    /// The reply's status, or the one that a refusal inside a stream stands for.
    pub fn status(&self) -> StatusCode {
        let status = self.observer.error_status.filter(|_| self.streams() && self.refusal().is_some());
        status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or(self.head.status)
    }

    /// Whether there is anything of use to a client. Half of a reply is not, unless it is a stream's output or error.
    pub fn has_answered(&self) -> bool {
        self.failure().is_none()
            || self.streams() && (self.first_output.is_some() || self.refusal().is_some())
    }

    /// Why the reply is not whole, once that is certain.
    pub fn failure(&self) -> Option<Failure> {
        match self.end? {
            _ if self.has_closed() => None,
            End::Whole => None,
            End::Broken => Some(broken()),
            End::Oversize => {
                let most = Size(self.max_event as u64);
                let message = format!("an event of the backend's reply is over {most} (limits.event)");
                Some(Failure::new(Cause::EventTooLarge, message))
            }
            End::Lapsed(lapse) => Some(lapse.failure()),
        }
    }

    /// How the transfer ended, once that is certain.
    pub fn outcome(&self) -> Option<Outcome> {
        if self.end.is_none() && !self.has_closed() {
            return None;
        }
        let whole = if self.head.status.is_success() { Outcome::Ok } else { Outcome::EngineError };
        Some(self.failure().map_or(whole, |failure| failure.cause.outcome()))
    }

    /// What follows a stream's closing event cannot spoil it.
    fn has_closed(&self) -> bool {
        self.observer.closed && self.streams()
    }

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
            if (SMALL_REPLY..=self.max_event).contains(&self.received) && !self.share.charge(data.len()) {
                // Without the memory to hold it, it passes unread.
                self.max_event = 0;
            }
            return self.ready.push_back(data);
        };
        let events = splitter.push(data);
        if splitter.held() > self.max_event {
            self.end = Some(End::Oversize);
        }
        self.take_events(events);
    }

    fn take_events(&mut self, mut events: Bytes) {
        let (outputs, mut at) = (self.observer.outputs, 0);
        while let Some(length) = { sse::events(&events[at..]).next().map(<[u8]>::len) } {
            if length > self.max_event {
                self.end = Some(End::Oversize);
                events.truncate(at);
            } else if self.observe(&events[at..][..length]) && self.hides_usage {
                let before = events.split_to(at + length).slice(..at);
                self.pass(before);
                at = 0;
            } else {
                at += length;
            }
        }
        self.pass(events);
        if self.observer.outputs > outputs {
            self.note_output();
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

    fn note_output(&mut self) {
        let now = Instant::now();
        self.vigil.hear(Heard::Output);
        match (self.last_output.replace(now), &self.inter_token) {
            (Some(last), Some(histogram)) => histogram.observe((now - last).as_secs_f64()),
            (Some(_), None) => {}
            (None, _) => {
                self.first_output = Some(now);
                self.vigil.begin();
                self.lease.first_token();
                self.lease.backend.note_work();
            }
        }
    }

    fn finish(&mut self) {
        self.end = Some(End::Whole);
        let is_whole = match self.splitter.as_mut().map(Splitter::take) {
            Some(rest) => self.finish_stream(rest),
            None => self.received > self.max_event || self.finish_reply(),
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
        let Observer { closed, error, .. } = &self.observer;
        let is_whole = !generates
            || *closed
            || error.is_some()
            || self.has_one_answer && self.observer.has_finish_reason();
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
            self.ready = [Bytes::from_owner(self.share.hold(whole))].into();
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

pub fn broken() -> Failure {
    Failure::new(Cause::BrokenReply, "the backend's reply broke off before its end")
}

fn has_type(head: &response::Parts, name: &str) -> bool {
    let given = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..name.len()));
    given.is_some_and(|given| given.eq_ignore_ascii_case(name.as_bytes()))
}
