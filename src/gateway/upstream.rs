//! An engine's reply on its way through: read piece by piece, observed, and ready to pass on.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Response, header, response};
use hyper::body::{Body, Incoming};
use prometheus::Histogram;

use crate::api::{Cause, Endpoint, Failure, Outcome};
use crate::fleet::{Confirmation, Lease, Seen};
use crate::record::Observer;
use crate::wire::sse::{self, Splitter};

/// A larger reply or event passes unread, and its record lacks what it said.
const MAX_READ: usize = 32 << 20;
/// How long the start of a stream is held back for a refusal that we could mend.
const MAX_HOLD: Duration = Duration::from_secs(2);
/// How long a frozen backend's reply may bring nothing.
const STALL: Duration = Duration::from_secs(2);

type Watch = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

pub struct Upstream {
    pub head: response::Parts,
    body: Incoming,
    pub endpoint: &'static Endpoint,
    pub lease: Lease,
    pub seen: Arc<Seen>,
    pub confirmation: Option<Confirmation>,
    pub observer: Observer,
    /// `None` for a reply that is not a stream.
    splitter: Option<Splitter>,
    hides_usage: bool,
    pub ready: VecDeque<Bytes>,
    received: usize,
    /// With what had been received when the watch began.
    stall: Option<(usize, Watch)>,
    pub end: Option<End>,
    pub first_output: Option<Instant>,
    last_output: Option<Instant>,
    pub inter_token: Option<Histogram>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Whole,
    Broken,
}

impl Upstream {
    pub fn new(
        reply: Response<Incoming>,
        endpoint: &'static Endpoint,
        lease: Lease,
        seen: Arc<Seen>,
        hides_usage: bool,
        confirmation: Option<Confirmation>,
    ) -> Self {
        let (head, body) = reply.into_parts();
        let streams = head
            .headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        Self {
            observer: Observer::new(endpoint, seen.settings.dialect.route(endpoint)),
            splitter: (streams && head.status.is_success()).then(Splitter::default),
            head,
            body,
            endpoint,
            lease,
            seen,
            confirmation,
            hides_usage,
            ready: VecDeque::new(),
            received: 0,
            stall: None,
            end: None,
            first_output: None,
            last_output: None,
            inter_token: None,
        }
    }

    pub fn streams(&self) -> bool {
        self.splitter.is_some()
    }

    /// Reads a whole reply before the client sees any, so that its headers can say what the engine did.
    /// A stream is held only on request, up to its first output.
    pub async fn hold(&mut self, stream_too: bool) {
        let streams = self.streams();
        let read = async {
            while self.end.is_none()
                && self.received <= MAX_READ
                && self.first_output.is_none()
                && self.observer.error.is_none()
            {
                poll_fn(|cx| self.poll_more(cx)).await;
            }
        };
        if !streams {
            read.await;
        } else if stream_too {
            tokio::time::timeout(MAX_HOLD, read).await.ok();
        }
    }

    /// The engine's error, if it came before any output.
    pub fn refusal(&self) -> Option<&str> {
        self.observer.error.as_deref().filter(|_| self.first_output.is_none())
    }

    /// Half of a reply that is not streamed is of no use to anyone.
    pub fn unless_broken(self) -> Result<Self, Failure> {
        if self.end == Some(End::Broken) && !self.streams() { Err(broken()) } else { Ok(self) }
    }

    /// How the transfer ended, once that is certain.
    pub fn outcome(&self) -> Option<Outcome> {
        match self.end {
            _ if self.observer.closed && self.streams() => Some(Outcome::Ok),
            Some(End::Broken) => Some(Outcome::Truncated),
            Some(End::Whole) if self.head.status.is_success() => Some(Outcome::Ok),
            Some(End::Whole) => Some(Outcome::EngineError),
            None => None,
        }
    }

    /// Takes one piece from the engine.
    pub fn poll_more(&mut self, cx: &mut Context) -> Poll<()> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => frame.into_data().into_iter().for_each(|data| self.take(data)),
            Poll::Ready(Some(Err(_))) => self.end = Some(End::Broken),
            Poll::Ready(None) => self.finish(),
            Poll::Pending => {
                ready!(self.poll_stalled(cx));
                self.end = Some(End::Broken);
            }
        }
        Poll::Ready(())
    }

    /// Ready once the backend is frozen and this reply has stopped, too.
    fn poll_stalled(&mut self, cx: &mut Context) -> Poll<()> {
        loop {
            let (received, watch) = self.stall.get_or_insert_with(|| {
                let backend = self.lease.backend.clone();
                let watch = async move {
                    backend.frozen().await;
                    tokio::time::sleep(STALL).await;
                    backend.frozen().await;
                };
                (self.received, Box::pin(watch))
            });
            ready!(watch.as_mut().poll(cx));
            if *received == self.received {
                return Poll::Ready(());
            }
            self.stall = None;
        }
    }

    fn take(&mut self, data: Bytes) {
        self.received = self.received.saturating_add(data.len());
        let Some(splitter) = &mut self.splitter else { return self.ready.push_back(data) };
        let events = splitter.push(data);
        let oversize = (splitter.held() > MAX_READ).then(|| splitter.take());
        self.take_events(&events);
        self.ready.extend(oversize);
    }

    fn take_events(&mut self, events: &Bytes) {
        let (outputs, mut kept, mut at) = (self.observer.outputs, 0, 0);
        for event in sse::events(events) {
            if sse::data(event).is_some_and(|data| self.observer.read(&data)) && self.hides_usage {
                self.ready.push_back(events.slice(kept..at));
                kept = at + event.len();
            }
            at += event.len();
        }
        self.ready.push_back(events.slice(kept..));
        self.ready.retain(|piece| !piece.is_empty());
        if self.observer.outputs > outputs {
            let now = Instant::now();
            match (self.last_output.replace(now), &self.inter_token) {
                (Some(last), Some(histogram)) => histogram.observe((now - last).as_secs_f64()),
                (Some(_), None) => {}
                (None, _) => {
                    self.first_output = Some(now);
                    self.lease.first_token();
                }
            }
        }
    }

    fn finish(&mut self) {
        self.end = Some(End::Whole);
        if let Some(rest) = self.splitter.as_mut().map(Splitter::take) {
            // The last event may lack its blank line, but half of one is dropped.
            let is_whole = |data: &[u8]| data == b"[DONE]" || crate::wire::json::Json::parse(data).is_ok();
            if sse::data(&rest).is_none_or(|data| is_whole(&data)) {
                self.take_events(&rest);
            }
            if self.endpoint.generates() && !self.observer.is_finished() && self.observer.error.is_none() {
                self.end = Some(End::Broken);
            }
        } else if self.received <= MAX_READ {
            let whole = if self.ready.len() == 1 {
                self.ready[0].clone()
            } else {
                self.ready.make_contiguous().concat().into()
            };
            match self.head.status.is_success() {
                true => drop(self.observer.read(&whole)),
                false => self.observer.fail(&whole),
            }
        }
    }
}

pub fn broken() -> Failure {
    Failure::new(Cause::BrokenReply, "the backend's reply broke off before its end")
}
