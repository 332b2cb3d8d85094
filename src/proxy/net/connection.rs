//! One client's connection, from its first byte to its close.
//!
//! An open stream keeps [`serve`]'s future, so whatever plain HTTP/1 does not need while it streams
//! is boxed.

use std::convert::Infallible;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};

use super::OverLimit;
use super::activity::{Activity, GRACE, Open};
use super::socket::{Socket, last_words};
use super::streams::{self, Streams};

/// A function from a request to its reply.
pub trait Handler: Clone + Send + Sync + Unpin + 'static {
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static;

    fn handle(self, request: Request<Incoming>) -> impl Future<Output = Response<Self::Body>> + Send;
}

type BoxError = Box<dyn Error + Send + Sync>;

/// hyper's default of 400 KiB doubles what idle connections hold.
const BUFFER: usize = 64 << 10;
/// Request bytes on their way over HTTP/2, for a stream and for its whole connection.
const WINDOW: u32 = 1 << 20;
/// Resetting an HTTP/2 stream discards what it has yet to send, such as the event that says why.
const BEFORE_RESET: Duration = Duration::from_millis(100);

pub async fn serve(tcp: TcpStream, activity: Arc<Activity>, handler: impl Handler) {
    let Some(mut socket) = Box::pin(greet(tcp, &activity)).await else { return };
    let service = Answering { handler, activity: activity.clone() };
    if socket.http2 {
        return Box::pin(serve_http2(socket, service)).await;
    }
    let ended = {
        let headers = activity.terms.limits.headers;
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(headers)
            .max_buf_size(BUFFER.max(headers))
            .keep_alive(!activity.is_surplus())
            .serve_connection(TokioIo::new(&mut socket), service);
        drive(&mut connection, http1::Connection::graceful_shutdown, &activity).await
    };
    let words = match ended {
        None if activity.is_within_head() => {
            let message = format!("the request's head took over {:?}", activity.terms.deadlines.read);
            last_words("408 Request Timeout", &message)
        }
        Some(Ok(())) if activity.has_refused() => String::new(),
        // hyper has answered 400 or 431.
        Some(Err(error)) if error.is_parse() => String::new(),
        _ => return,
    };
    Box::pin(socket.linger(&words)).await;
}

async fn greet(tcp: TcpStream, activity: &Activity) -> Option<Socket<'_>> {
    let stopped = async {
        let stopped = activity.port.stopped.notified();
        if !activity.port.stopping.load(Relaxed) {
            stopped.await;
        }
        sleep(GRACE).await;
    };
    tokio::select! {
        socket = timeout(activity.terms.deadlines.read, Socket::greet(tcp, activity)) => socket.ok()?,
        () = stopped => None,
    }
}

async fn serve_http2(mut socket: Socket<'_>, service: Answering<impl Handler>) {
    let activity = service.activity.clone();
    let mut connection = http2::Builder::new(Streams { idle: activity.terms.deadlines.idle })
        .max_concurrent_streams(activity.terms.limits.streams)
        .max_header_list_size(activity.terms.limits.headers.try_into().unwrap_or(u32::MAX))
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_send_buf_size(BUFFER)
        .serve_connection(TokioIo::new(&mut socket), service);
    if drive(&mut connection, http2::Connection::graceful_shutdown, &activity).await.is_none() {
        Pin::new(&mut connection).graceful_shutdown();
        // A request that crossed the GOAWAY is still served.
        while timeout(GRACE, &mut connection).await.is_err() && activity.next_look().is_some() {}
    }
    drop(connection);
    socket.linger("").await;
}

/// Polls `connection` to its end, and tells it to `finish` when no more requests are welcome. `None`
/// if it became overdue first.
///
/// This runs for each event of a stream. The timer and the notice of a stop are polled only when a
/// flag says that they have news: they keep the task's waker, which never changes.
async fn drive<C: Future + Unpin>(
    connection: &mut C,
    finish: fn(Pin<&mut C>),
    activity: &Activity,
) -> Option<C::Output> {
    let (mut timer, mut stopped) =
        (pin!(sleep_until(activity.next_look()?)), pin!(activity.port.stopped.notified()));
    // Whether we were stopping when the timer was last set.
    let (mut armed, mut finishing) = (None, false);
    poll_fn(|cx| {
        if let Poll::Ready(ended) = Pin::new(&mut *connection).poll(cx) {
            return Poll::Ready(Some(ended));
        }
        let stopping = activity.port.stopping.load(Relaxed);
        if armed != Some(stopping) || timer.is_elapsed() {
            if armed.replace(stopping) != Some(stopping) && stopping {
                timer.as_mut().reset(Instant::now());
            }
            let _registered = stopped.as_mut().poll(cx);
            while pin!(unconstrained(timer.as_mut())).poll(cx).is_ready() {
                let Some(next) = activity.next_look() else { return Poll::Ready(None) };
                timer.as_mut().reset(next);
            }
        }
        let unwelcome = activity.is_surplus() || stopping;
        // hyper would cut off a request whose head is on its way.
        if unwelcome && !finishing && !activity.is_within_head() && !activity.has_had_no_request() {
            finishing = true;
            finish(Pin::new(connection));
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

impl<H, F, B> Handler for H
where
    H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + Unpin + 'static,
    F: Future<Output = Response<B>> + Send,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Body = B;

    fn handle(self, request: Request<Incoming>) -> impl Future<Output = Response<B>> + Send {
        self(request)
    }
}

struct Answering<H> {
    handler: H,
    activity: Arc<Activity>,
}

impl<H: Handler> Service<Request<Incoming>> for Answering<H> {
    type Response = Response<Sending<H::Body>>;
    type Error = Infallible;
    /// Boxed, or hyper would keep room for it as long as the connection lasts.
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let (handler, open) = (self.handler.clone(), self.activity.open());
        let http2 = request.version() == Version::HTTP_2;
        if open.surplus {
            request.extensions_mut().insert(OverLimit);
        }
        // Called now, for hyper never polls the future of a client that has already left. Boxed apart, or the block
        // below would keep room for it twice.
        let reply = Box::pin(handler.handle(request));
        Box::pin(async move {
            let reply = reply.await;
            open.answered(reply.status());
            Ok(reply.map(|body| Sending { body, http2, failed: None, _open: open }))
        })
    }
}

/// A reply's body. Its request counts as open until the body is gone, and with it the record.
struct Sending<B> {
    body: B,
    http2: bool,
    failed: Option<(BoxError, Pin<Box<Sleep>>)>,
    _open: Open,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Sending<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some((_, pause)) = &mut self.failed {
            ready!(pause.as_mut().poll(cx));
            return Poll::Ready(self.failed.take().map(|(error, _)| Err(error)));
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        if self.http2 {
            streams::note(polled.is_ready());
        }
        match ready!(polled) {
            Some(Err(error)) if self.http2 => {
                self.failed = Some((error.into(), Box::pin(sleep_until(Instant::now() + BEFORE_RESET))));
                self.poll_frame(cx)
            }
            frame => Poll::Ready(frame.map(|frame| frame.map_err(Into::into))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
