//! Keeps a stream that waits in the queue alive, since load balancers close a connection that is silent.
//!
//! Once such a request has waited for `queue.keep_alive`, its client gets a 200 and then comments. The request goes on
//! exactly as any other, driven by that reply's body, so retries work and a hang-up drops it. The reply that it ends
//! with is put into the stream: its events as they are, or its error as an event.

use std::error::Error;
use std::future::{pending, poll_fn, ready};
use std::mem::replace;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::{BodyExt, Either, Limited};
use hyper::body::{Body, Frame};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep};

use super::record_guard::RecordGuard;
use super::{ClientBody, ClientReply};
use crate::core::engine::{Failure, Surface};
use crate::core::response::{broken_reply, is_event_stream};

const COMMENT: Bytes = Bytes::from_static(b": keep-alive\n\n");
/// These headers of the reply come too late for the head, so they are sent as comments before its first event.
const LATE_HEADERS: [&str; 4] =
    ["x-tokenweir-params", "x-tokenweir-warnings", "retry-after", "x-should-retry"];
/// The most of a reply that is no stream that is read, to be sent as one event.
const MAX_WHOLE_REPLY: usize = 4 << 20;

pub type KeptAlive = Either<ClientBody, Box<KeptAliveBody>>;
type KeptAliveReply = Response<KeptAlive>;

/// A request's means to send its head before it has a reply.
pub struct EarlyHead(oneshot::Sender<Opening>);

/// The other end of an [`EarlyHead`].
pub struct KeepAlive(oneshot::Receiver<Opening>);

struct Opening {
    headers: HeaderMap,
    surface: Surface,
    interval: Duration,
}

/// The body of a stream whose head has gone out early.
pub struct KeptAliveBody(Stage);

enum Stage {
    Waiting { request: BoxFuture<'static, Continuation>, timer: Pin<Box<Sleep>>, interval: Duration },
    Relaying(ClientBody),
    Ended,
}

/// What follows the comments: some text, and then the engine's stream if there is one.
struct Continuation {
    text: String,
    stream: Option<ClientBody>,
}

impl KeepAlive {
    /// Lets the request of `guard` send an early head. One that leaves no record never waits.
    pub fn new(guard: Option<&mut RecordGuard>) -> Self {
        let (sender, receiver) = oneshot::channel();
        if let Some(guard) = guard {
            guard.early_head = Some(Box::new(EarlyHead(sender)));
        }
        Self(receiver)
    }

    /// Runs `request` until it has its reply, or has sent its head.
    pub async fn run(mut self, mut request: BoxFuture<'static, ClientReply>) -> KeptAliveReply {
        // The head is sent only while the request is polled, so the channel needs no waker.
        poll_fn(|cx| match (request.poll_unpin(cx), self.0.try_recv()) {
            (Poll::Pending, Err(_)) => Poll::Pending,
            (Poll::Ready(reply), Err(_)) => Poll::Ready(reply.map(Either::Left)),
            (Poll::Pending, Ok(opening)) => {
                Poll::Ready(opening.begin(replace(&mut request, pending().boxed())))
            }
            (Poll::Ready(reply), Ok(opening)) => Poll::Ready(opening.begin(ready(reply).boxed())),
        })
        .await
    }
}

impl Opening {
    /// Returns the reply whose body goes on with `request`.
    fn begin(self, request: BoxFuture<'static, ClientReply>) -> KeptAliveReply {
        let Self { headers, surface, interval } = self;
        let request = request.then(move |reply| Continuation::of(reply, surface)).boxed();
        // Some proxies pass a head on only with the first bytes of its body, so the first comment is due at once.
        let stage = Stage::Waiting { request, timer: Box::pin(sleep(Duration::ZERO)), interval };
        let mut reply = Response::new(Either::Right(Box::new(KeptAliveBody(stage))));
        *reply.headers_mut() = headers;
        reply
    }
}

impl EarlyHead {
    /// Has the client sent a 200 with `headers`, and a comment after each `interval`.
    pub fn send(self, mut headers: HeaderMap, surface: Surface, interval: Duration) {
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        self.0.send(Opening { headers, surface, interval }).ok();
    }
}

impl Continuation {
    async fn of(reply: ClientReply, surface: Surface) -> Self {
        let (head, body) = reply.into_parts();
        let mut text = String::new();
        for name in LATE_HEADERS {
            if let Some(value) = head.headers.get(name).and_then(|value| value.to_str().ok()) {
                text.extend([": ", name, ": ", value, "\n\n"]);
            }
        }
        if head.status.is_success() && is_event_stream(&head.headers) {
            return Self { text, stream: Some(body) };
        }
        let body = Limited::new(body, MAX_WHOLE_REPLY).collect().await.ok().map(|body| body.to_bytes());
        text += &match body {
            // The engine has not taken the request for a stream. A line break in JSON is only a space.
            Some(body) if head.status.is_success() => {
                format!("data: {}\n\n", String::from_utf8_lossy(&body).replace(['\r', '\n'], " "))
            }
            None if head.status.is_success() => broken_reply().event(surface, 0),
            body => Failure::event_for_reply(surface, head.status, &body.unwrap_or_default()),
        };
        Self { text, stream: None }
    }
}

impl Body for KeptAliveBody {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let bytes = match &mut self.0 {
            Stage::Waiting { request, timer, interval } => match request.poll_unpin(cx) {
                Poll::Ready(Continuation { text, stream }) => {
                    self.0 = stream.map_or(Stage::Ended, Stage::Relaying);
                    if text.is_empty() {
                        return self.poll_frame(cx);
                    }
                    text.into()
                }
                Poll::Pending => {
                    ready!(timer.as_mut().poll(cx));
                    timer.as_mut().reset(Instant::now() + *interval);
                    COMMENT
                }
            },
            Stage::Relaying(body) => return Pin::new(body).poll_frame(cx),
            Stage::Ended => return Poll::Ready(None),
        };
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
