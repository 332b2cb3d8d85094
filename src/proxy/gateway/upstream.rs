//! An engine's reply on its way through: read piece by piece, observed, and ready to pass on.

mod gaps;
mod reading;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Response, StatusCode, header, response};

use self::gaps::Gaps;
use super::memory::Portion;
use super::vigil::{Lapse, Vigil};
use crate::core::config::Size;
use crate::core::engine::{Cause, Endpoint, Failure, Outcome};
use crate::core::record::ReplyObserver;
use crate::core::wire::sse::Splitter;
use crate::proxy::backends::{BackendInfo, Confirmation, Lease};
use crate::proxy::net::ResponseBody;

/// How long a stream's opening events are held back for a refusal that we could mend.
const MAX_HOLD: Duration = Duration::from_secs(2);

/// What is known of a reply before it comes.
pub struct Awaited {
    pub endpoint: &'static Endpoint,
    pub lease: Lease,
    pub seen: Arc<BackendInfo>,
    pub confirmation: Option<Confirmation>,
    pub handling: Handling,
    pub vigil: Vigil,
}

pub struct Handling {
    /// We asked for the usage, and the client did not.
    pub hides_usage: bool,
    /// A larger event ends its stream. A larger reply that is not streamed passes unread.
    pub max_event: usize,
    /// Then its finish reason is as good as a closing event.
    pub has_one_answer: bool,
    pub portion: Portion,
}

pub struct Upstream {
    pub head: response::Parts,
    body: ResponseBody,
    pub endpoint: &'static Endpoint,
    pub lease: Lease,
    pub seen: Arc<BackendInfo>,
    pub confirmation: Option<Confirmation>,
    pub observer: ReplyObserver,
    /// `None` for a reply that is not a stream.
    splitter: Option<Splitter>,
    handling: Handling,
    vigil: Vigil,
    pub ready: VecDeque<Bytes>,
    /// Of a reply that is not a stream.
    received: usize,
    pub end: Option<End>,
    pub first_output: Option<Instant>,
    pub gaps: Gaps,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Whole,
    Broken,
    Oversize,
    Lapsed(Lapse),
}

impl Upstream {
    pub fn new(reply: Response<ResponseBody>, awaited: Awaited) -> Self {
        let Awaited { endpoint, lease, seen, confirmation, handling, vigil } = awaited;
        let (head, body) = reply.into_parts();
        let streams = head.status.is_success() && has_type(&head, "text/event-stream");
        Self {
            observer: ReplyObserver::new(endpoint, seen.settings.dialect.route(endpoint)),
            splitter: streams.then(Splitter::default),
            head,
            body,
            endpoint,
            lease,
            seen,
            confirmation,
            handling,
            vigil,
            ready: VecDeque::new(),
            received: 0,
            end: None,
            first_output: None,
            gaps: Gaps::default(),
        }
    }

    pub fn streams(&self) -> bool {
        self.splitter.is_some()
    }

    /// Reads while the client has seen nothing and the request can still go elsewhere: a stream's first event, or all
    /// of any other reply, whose headers can then say what the engine did.
    pub async fn hold(&mut self, can_move: &impl Fn() -> bool) {
        while self.end.is_none()
            && if self.streams() { self.ready.is_empty() } else { self.received <= self.handling.max_event }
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
                && self.ready.iter().map(Bytes::len).sum::<usize>() <= self.handling.max_event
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
                let most = Size(self.handling.max_event as u64);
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
}

pub fn broken() -> Failure {
    Failure::new(Cause::BrokenReply, "the backend's reply broke off before its end")
}

fn has_type(head: &response::Parts, name: &str) -> bool {
    let given = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..name.len()));
    given.is_some_and(|given| given.eq_ignore_ascii_case(name.as_bytes()))
}
