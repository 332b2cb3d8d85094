//! Follows an engine's reply from the moment the request is sent to its end, without any I/O.

mod hidden_usage;
mod observer;
mod stored;
mod timeouts;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use serde::de::IgnoredAny;

use self::hidden_usage::UsageFilter;
use self::observer::{EventKind, ExpectedAnswers};
pub use self::observer::{OutputSize, ReplyObserver};
pub use self::stored::{StoredStatus, read_stored_response};
use self::timeouts::StreamActivity;
pub use self::timeouts::{LONGEST_TICK, ResponseTimeouts, TimeoutKind};
use crate::core::config::Size;
use crate::core::engine::{Cause, Endpoint, Failure, Outcome, Route, Surface};
use crate::core::wire::json::{Json, Kind};
use crate::core::wire::sse::{self, Splitter};

/// Turns the bytes of one reply into whole events, or a whole body, and knows whether that is all of it.
///
/// The caller reports what happens, in this order:
///
/// 1. [`Self::on_head`], once.
/// 2. [`Self::on_bytes`], for each piece of the body.
/// 3. [`Self::on_end`] when the body ends, [`Self::on_break`] when the connection fails, or [`Self::on_timeout`] when
///    [`Self::timeouts`] says so. Nothing is reported after that.
///
/// The bytes to pass on collect in [`Self::ready`], unchanged but for what [`UsageFilter`] undoes. A stream's events
/// appear there as soon as they are whole, unless it holds one. [`Self::outcome`] says how the reply ended as soon as
/// that is certain, which may be before its last byte. All times count from the request's arrival.
pub struct ResponseTracker {
    endpoint: &'static Endpoint,
    options: ResponseOptions,
    pub timeouts: ResponseTimeouts,
    pub observer: ReplyObserver,
    pub ready: VecDeque<Bytes>,
    /// How many events with data a stream has had.
    pub events: u64,
    usage_filter: UsageFilter,
    status: StatusCode,
    /// Whether the head says where the body ends. If not, only the connection's close does.
    is_framed: bool,
    /// It is `None` unless the reply is a stream.
    splitter: Option<Splitter>,
    /// The bytes so far of a reply that is not a stream.
    received: usize,
    /// Whether a reply that is not a stream is too large to hold, and so passes unread.
    passes_unread: bool,
    /// Whether a reply that is not a stream has `"choices": []`.
    has_empty_choices: bool,
    has_malformed_event: bool,
    has_prefilled: bool,
    first_output: Option<Duration>,
    end: Option<ResponseEnd>,
    break_detail: Option<Box<str>>,
}

pub struct ResponseOptions {
    /// The gateway asked for a stream's usage and the client did not, so that event is taken out.
    pub hides_usage: bool,
    /// A larger event ends its stream. A larger reply that is not a stream passes unread.
    pub max_event: usize,
    /// The request has one prompt and `n` is 1, so a finish reason is as good as the event that closes a stream.
    pub has_one_answer: bool,
    pub prompts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponseEnd {
    Whole,
    Broken,
    EventTooLarge,
    TimedOut(TimeoutKind),
}

/// What the latest bytes have shown of the engine's work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    /// The engine has finished the prefill. This is set only once.
    pub prefill_ended: bool,
    /// The number of events that carried output.
    pub outputs: u64,
    /// The model has given its first output, or a whole answer.
    pub model_answered: bool,
}

impl ResponseTracker {
    pub fn new(
        endpoint: &'static Endpoint,
        route: Option<&Route>,
        options: ResponseOptions,
        timeouts: ResponseTimeouts,
    ) -> Self {
        let expected = ExpectedAnswers { prompts: options.prompts, is_one: options.has_one_answer };
        Self {
            endpoint,
            usage_filter: UsageFilter::new(options.hides_usage, route),
            options,
            timeouts,
            observer: ReplyObserver::new(endpoint, route, expected),
            ready: VecDeque::new(),
            events: 0,
            status: StatusCode::OK,
            is_framed: false,
            splitter: None,
            received: 0,
            passes_unread: false,
            has_empty_choices: false,
            has_malformed_event: false,
            has_prefilled: false,
            first_output: None,
            end: None,
            break_detail: None,
        }
    }

    pub fn on_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.status = status;
        self.is_framed =
            headers.contains_key(header::CONTENT_LENGTH) || headers.contains_key(header::TRANSFER_ENCODING);
        if status.is_success() && is_event_stream(headers) {
            self.splitter = Some(Splitter::default());
        }
    }

    pub fn on_bytes(&mut self, now: Duration, bytes: Bytes) -> Progress {
        // Pings keep a generating stream alive, but are no first token.
        if !(self.is_stream() && self.endpoint.generates()) {
            self.timeouts.begin();
        }
        if self.timeouts.has_begun() {
            self.timeouts.note_activity(StreamActivity::Bytes);
        }
        let Some(splitter) = &mut self.splitter else {
            self.received = self.received.saturating_add(bytes.len());
            self.passes_unread |= self.received > self.options.max_event;
            self.ready.push_back(bytes);
            return Progress::default();
        };
        let events = splitter.push(bytes);
        if splitter.held() > self.options.max_event {
            self.end = Some(ResponseEnd::EventTooLarge);
        }
        self.read_events(now, events)
    }

    pub fn on_end(&mut self, now: Duration) -> Progress {
        self.end = Some(ResponseEnd::Whole);
        match self.splitter.as_mut().map(Splitter::take) {
            Some(rest) => self.end_stream(now, rest),
            None if self.passes_unread => Progress::default(),
            None => self.end_whole_reply(),
        }
    }

    /// `detail` is the network's error.
    pub fn on_break(&mut self, detail: String) {
        self.usage_filter.release(&mut self.ready);
        self.break_detail = Some(detail.into());
        self.end = Some(ResponseEnd::Broken);
    }

    pub fn on_timeout(&mut self, kind: TimeoutKind) {
        self.usage_filter.release(&mut self.ready);
        self.end = Some(ResponseEnd::TimedOut(kind));
    }

    /// Stops holding events for a usage that has not come within a tick. Returns whether there were any.
    pub fn release_overdue(&mut self) -> bool {
        let is_overdue = self.usage_filter.is_holding() && self.timeouts.is_quiet();
        if is_overdue {
            self.usage_filter.release(&mut self.ready);
        }
        is_overdue
    }

    /// Lets a reply that is not a stream pass unread, because there is no memory to hold it.
    pub fn stop_holding(&mut self) {
        self.passes_unread = true;
    }

    pub fn is_stream(&self) -> bool {
        self.splitter.is_some()
    }

    /// Returns the bytes that are held, and will be parsed when the event or the reply that they belong to is whole.
    pub fn unparsed_bytes(&self) -> usize {
        match &self.splitter {
            Some(splitter) => splitter.held(),
            None if self.passes_unread => 0,
            None => self.received,
        }
    }

    /// Returns whether the reply's head may go to the client. Until then the request can still go elsewhere. A stream
    /// needs its first event; any other reply must be whole, so that its headers can say what the engine did.
    pub fn is_ready_to_relay(&self) -> bool {
        let has_event = !self.ready.is_empty() || self.usage_filter.is_holding();
        self.end.is_some() || if self.is_stream() { has_event } else { self.passes_unread }
    }

    /// Returns whether the reply is a stream that has had only its opening events, so that a refusal may still follow.
    pub fn awaits_output_or_error(&self) -> bool {
        self.is_stream()
            && self.end.is_none()
            && self.first_output.is_none()
            && self.observer.error.is_none()
            && self.ready.iter().map(Bytes::len).sum::<usize>() <= self.options.max_event
    }

    pub fn end(&self) -> Option<ResponseEnd> {
        self.end
    }

    pub fn break_detail(&self) -> Option<&str> {
        self.break_detail.as_deref()
    }

    pub fn first_output(&self) -> Option<Duration> {
        self.first_output
    }

    pub fn head_status(&self) -> StatusCode {
        self.status
    }

    /// Returns the engine's error, if that came before any output.
    pub fn refusal(&self) -> Option<&str> {
        if self.first_output.is_some() { None } else { self.observer.error.as_deref() }
    }

    /// Returns the status that a refusal inside a stream stands for, or else the status in the head.
    pub fn meant_status(&self) -> StatusCode {
        if self.is_stream()
            && self.refusal().is_some()
            && let Some(status) =
                self.observer.error_status.and_then(|status| StatusCode::from_u16(status).ok())
        {
            return status;
        }
        self.status
    }

    /// Returns whether the engine is known to have read the prompt, and so to hold it in its cache.
    pub fn has_read_prompt(&self) -> bool {
        self.has_prefilled && self.refusal().is_none()
    }

    /// Returns the body of a reply that is not a stream, from its end until it is passed on.
    pub fn whole_body(&self) -> Option<&[u8]> {
        let is_held = self.end == Some(ResponseEnd::Whole) && !self.is_stream() && !self.passes_unread;
        is_held.then(|| self.ready.front().map_or(&[][..], |body| body))
    }

    /// Returns whether a reply that has ended shows no generation. One that only our parser refuses, as for a `NaN`,
    /// may hold one.
    pub fn lacks_answer(&self) -> bool {
        let looks_like_json = |body: &[u8]| body.trim_ascii_start().starts_with(b"{\"");
        let may_hold_one = self.passes_unread
            || self.observer.has_unread_parts() && self.whole_body().is_some_and(looks_like_json);
        self.has_empty_choices || !may_hold_one && !self.observer.has_seen_generation()
    }

    /// Returns whether a stream has had an event, other than a ping, whose data is not JSON.
    pub fn has_malformed_event(&self) -> bool {
        self.has_malformed_event
    }

    /// Returns whether there is anything of use to a client. Half a reply is not, unless it has a stream's output or
    /// error.
    pub fn is_usable(&self) -> bool {
        self.failure().is_none()
            || self.is_stream() && (self.first_output.is_some() || self.refusal().is_some())
    }

    /// Returns why the reply is not whole, once that is certain.
    pub fn failure(&self) -> Option<Failure> {
        if self.has_closing_event() {
            return None;
        }
        match self.end? {
            ResponseEnd::Whole => None,
            ResponseEnd::Broken => Some(broken_reply()),
            ResponseEnd::EventTooLarge => {
                let limit = Size(self.options.max_event as u64);
                let message = format!("an event of the backend's reply is over {limit} (limits.event)");
                Some(Failure::new(Cause::EventTooLarge, message))
            }
            ResponseEnd::TimedOut(kind) => Some(kind.failure()),
        }
    }

    /// Returns how the transfer ended, once that is certain. An error inside a whole reply does not count here.
    pub fn outcome(&self) -> Option<Outcome> {
        if self.end.is_none() && !self.has_closing_event() {
            return None;
        }
        Some(match self.failure() {
            Some(failure) => failure.cause.outcome(),
            None if self.status.is_success() => Outcome::Ok,
            None => Outcome::EngineError,
        })
    }

    /// What follows a stream's closing event cannot spoil the stream.
    fn has_closing_event(&self) -> bool {
        self.observer.closed && self.is_stream()
    }

    /// `events` holds whole events only.
    fn read_events(&mut self, now: Duration, mut events: Bytes) -> Progress {
        let outputs_before = self.observer.outputs;
        let had_prefilled = self.has_prefilled;
        let mut offset = 0;
        while let Some(length) = { sse::events(&events[offset..]).next().map(<[u8]>::len) } {
            if length > self.options.max_event {
                self.end = Some(ResponseEnd::EventTooLarge);
                events.truncate(offset);
                break;
            }
            let kind = self.read_event(&events[offset..][..length]);
            if self.usage_filter.takes(kind) {
                self.pass_on(events.split_to(offset));
                self.usage_filter.on_event(kind, events.split_to(length), &mut self.ready);
                offset = 0;
            } else {
                offset += length;
            }
        }
        if self.end.is_some() {
            self.usage_filter.release(&mut self.ready);
        }
        self.pass_on(events);
        let outputs = self.observer.outputs - outputs_before;
        let is_first_output = outputs > 0 && self.first_output.is_none();
        if is_first_output {
            self.first_output = Some(now);
            self.has_prefilled = true;
            self.timeouts.begin();
        }
        if outputs > 0 {
            self.timeouts.note_activity(StreamActivity::Output);
        }
        Progress {
            prefill_ended: self.has_prefilled && !had_prefilled,
            outputs,
            model_answered: is_first_output,
        }
    }

    fn read_event(&mut self, event: &[u8]) -> EventKind {
        let name = sse::name(event);
        let data = sse::data(event);
        self.events += u64::from(data.is_some());
        let kind = data.as_ref().map_or(EventKind::Other, |data| self.observer.read(data));
        // The data of such an event need not be JSON.
        let is_error = name == Some(b"error");
        if is_error {
            self.observer.fail(event);
        }
        if data.is_some() && name != Some(b"ping") {
            // A stream that the observer could read in full is not parsed twice.
            if self.observer.has_unread_parts() && !self.observer.closed && !self.has_malformed_event {
                self.has_malformed_event = data.as_deref().is_some_and(is_malformed);
            }
            // Output of a shape that we do not know must not run into the deadline for the first token.
            self.timeouts.note_activity(StreamActivity::Bytes);
            self.has_prefilled = self.has_prefilled || self.follows_prefill(name);
        }
        if is_error { EventKind::Other } else { kind }
    }

    /// Returns whether the event that was just read shows that the prefill is over. Output alone would not do, because
    /// a tool-call parser may hold all of it back.
    fn follows_prefill(&self, name: Option<&[u8]>) -> bool {
        if self.observer.error.is_some() {
            return false;
        }
        match self.endpoint.surface {
            Surface::Chat | Surface::Completions => true,
            // SGLang 1.0.1 opens a stream that it refuses with a `message_start` that counts no tokens.
            Surface::Messages => name != Some(b"message_start") || self.observer.has_counted_prompt(),
            _ => false,
        }
    }

    fn pass_on(&mut self, events: Bytes) {
        if !events.is_empty() {
            self.ready.push_back(events);
        }
    }

    /// The last event may lack its blank line, but half an event is dropped.
    fn end_stream(&mut self, now: Duration, rest: Bytes) -> Progress {
        let generates = self.endpoint.generates();
        let is_half = |data: &[u8]| data != b"[DONE]" && Json::parse(data).is_err();
        if generates && sse::data(&rest).is_some_and(|data| is_half(&data)) {
            self.usage_filter.release(&mut self.ready);
            self.end = Some(ResponseEnd::Broken);
            return Progress::default();
        }
        let lacks_blank_line = !rest.is_empty();
        let progress = self.read_events(now, rest);
        let is_whole = !generates
            || self.observer.closed
            || self.observer.error.is_some()
            || self.observer.has_every_answer();
        if !is_whole {
            if lacks_blank_line {
                // Our error must be an event of its own.
                self.pass_on(Bytes::from_static(b"\n\n"));
            }
            self.end = Some(ResponseEnd::Broken);
        }
        progress
    }

    fn end_whole_reply(&mut self) -> Progress {
        if self.ready.len() > 1 {
            self.ready = [self.ready.make_contiguous().concat().into()].into();
        }
        let body = self.ready.front().map_or(&[][..], |body| body);
        if !self.status.is_success() {
            self.observer.fail(body);
            return Progress::default();
        }
        self.observer.read(body);
        let surface = self.endpoint.surface;
        if !surface.generates() && !surface.pools() {
            return Progress::default();
        }
        // Where only the connection's close marks the end, a backend that dies seems to have finished. A proxy in
        // front of it may even frame what it got.
        let is_cut = |error: serde_json::Error| !self.is_framed || surface.generates() && error.is_eof();
        if (body.is_empty() || self.observer.has_unread_parts()) && Json::parse(body).is_err_and(is_cut) {
            self.end = Some(ResponseEnd::Broken);
            return Progress::default();
        }
        self.has_empty_choices = surface.generates() && self.observer.outputs == 0 && has_empty_choices(body);
        Progress { model_answered: true, ..Progress::default() }
    }
}

fn has_empty_choices(body: &[u8]) -> bool {
    let choices = Json::parse(body).ok().and_then(|reply| reply.at("choices"));
    choices.is_some_and(|choices| choices.kind() == Kind::Array && choices.items().next().is_none())
}

/// A healthy engine in Python may write a logprob as `NaN` or `-Infinity`, so those pass for numbers.
fn is_malformed(data: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(data) else { return true };
    let text = text.replace("NaN", "0").replace("Infinity", "0");
    !text.trim().is_empty() && serde_json::from_str::<IgnoredAny>(&text).is_err()
}

pub fn broken_reply() -> Failure {
    Failure::new(Cause::BrokenReply, "the backend's reply broke off before its end")
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let wanted = b"text/event-stream";
    let given = headers.get(header::CONTENT_TYPE).and_then(|given| given.as_bytes().get(..wanted.len()));
    given.is_some_and(|given| given.eq_ignore_ascii_case(wanted))
}

#[cfg(test)]
mod tests;
