//! Gives a client the stream that it would have got if the gateway had not asked for the usage.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::Bytes;

use super::observer::EventKind;
use crate::core::engine::Route;
use crate::core::wire::json::{Json, Object, quote};
use crate::core::wire::sse;

/// Beyond this many bytes, earlier events go on as they are.
const MAX_HELD: usize = 256 << 10;

/// Takes the usage event out of a stream, and puts back what the engine moved there from the events that finish answers.
///
/// Such events are held until the next event of another kind. That is the usage, which the engine sends at once, unless
/// other answers still run. Then they go on as they are, since a late end would be worse than a missing member.
pub struct UsageFilter {
    hides_usage: bool,
    /// The member that moves. Without one, nothing is held.
    moved: Option<Box<str>>,
    held: Vec<Bytes>,
    held_bytes: usize,
}

impl UsageFilter {
    pub fn new(hides_usage: bool, route: Option<&Route>) -> Self {
        let moved = if hides_usage { route.and_then(|route| route.moves_to_usage.as_deref()) } else { None };
        Self { hides_usage, moved: moved.map(Into::into), held: Vec::new(), held_bytes: 0 }
    }

    /// Returns whether the next event must go through [`Self::on_event`].
    pub fn takes(&self, kind: EventKind) -> bool {
        match kind {
            EventKind::Other => self.is_holding(),
            EventKind::Finish { .. } => self.moved.is_some(),
            EventKind::Usage => self.hides_usage,
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn on_event(&mut self, kind: EventKind, event: Bytes, ready: &mut VecDeque<Bytes>) {
        match kind {
            EventKind::Usage => self.restore(&event),
            EventKind::Finish { has_usage: false } => {
                if self.held_bytes + event.len() > MAX_HELD {
                    self.release(ready);
                }
                self.held_bytes += event.len();
                self.held.push(event);
                return;
            }
            // We did not ask for this usage. With `--enable-force-include-usage`, vLLM gives every client all of it.
            EventKind::Finish { has_usage: true } => {
                self.hides_usage = false;
                self.moved = None;
                self.held.push(event);
            }
            EventKind::Other => self.held.push(event),
        }
        self.release(ready);
    }

    pub fn release(&mut self, ready: &mut VecDeque<Bytes>) {
        ready.extend(self.held.drain(..));
        self.held_bytes = 0;
    }

    fn restore(&mut self, usage_event: &[u8]) {
        let Some(name) = self.moved.as_deref() else { return };
        let Some(value) = one_line_json(usage_event).and_then(|usage| usage.at(name)) else { return };
        for event in &mut self.held {
            if let Some(restored) = with_member(event, name, value) {
                *event = restored;
            }
        }
    }
}

/// Returns the event with one more member, or `None` if it has one of that name. It must have others.
fn with_member(event: &[u8], name: &str, value: Json) -> Option<Bytes> {
    let object = one_line_json(event)?;
    if Object::of(object)?.get(name).is_some() {
        return None;
    }
    let start = object.raw().as_ptr().addr() - event.as_ptr().addr();
    let (before, after) = event.split_at(start + object.raw().len() - 1);
    let member = format!(",{}:{}", quote(name), value.raw());
    Some([before, member.as_bytes(), after].concat().into())
}

/// Returns an event's data as a slice of it. No engine spreads its data over several lines.
fn one_line_json(event: &[u8]) -> Option<Json<'_>> {
    match sse::data(event)? {
        Cow::Borrowed(data) => Json::parse(data).ok(),
        Cow::Owned(_) => None,
    }
}
