//! One client's connection, from its first byte to its close.
//!
//! The future of [`serve`] stays in memory as long as its connection is open. To keep it small, the steps that
//! plain HTTP/1 does not need while it streams are boxed.

use std::convert::Infallible;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{HeaderValue, Method, Request, Response, Version, header};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};

use super::OverLimit;
use super::exchange::OutgoingData;
use super::socket::{ClientSocket, final_response};
use super::state::{ConnectionState, OpenRequest, SHUTDOWN_GRACE};
use super::stream_executor::StreamExecutor;

/// A function from a request to its reply.
pub trait RequestHandler: Clone + Send + Sync + Unpin + 'static {
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static;

    fn handle(self, request: Request<Incoming>) -> impl Future<Output = Response<Self::Body>> + Send;
}

type BoxError = Box<dyn Error + Send + Sync>;

/// The most that hyper buffers for a connection. Its default of 400 KiB doubles what idle connections hold.
const MAX_BUFFER: usize = 64 << 10;
/// The flow-control window for request bodies, of each stream and of its whole connection.
const HTTP2_WINDOW: u32 = 1 << 20;
/// Resetting an HTTP/2 stream discards what it has yet to send, such as the event that says why.
const DELAY_BEFORE_RESET: Duration = Duration::from_millis(100);

pub async fn serve(tcp: TcpStream, state: Arc<ConnectionState>, handler: impl RequestHandler) {
    let Some(mut socket) = Box::pin(handshake(tcp, &state)).await else { return };
    let service = HandlerService { handler, state: state.clone() };
    if socket.http2 {
        return Box::pin(serve_http2(socket, service)).await;
    }
    let ended = {
        let max_head = state.settings.limits.headers;
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(max_head)
            .max_buf_size(MAX_BUFFER.max(max_head))
            .keep_alive(!state.is_over_limit())
            .serve_connection(TokioIo::new(&mut socket), service);
        drive(&mut connection, http1::Connection::graceful_shutdown, &state).await
    };
    // Only a client that may still be sending needs a lingering close.
    let response = match ended {
        None if state.is_reading_head() => {
            let message = format!("the request's head took over {:?}", state.settings.deadlines.read);
            final_response("408 Request Timeout", &message)
        }
        Some(Ok(())) if state.last_reply_was_error() => String::new(),
        // hyper has answered 400 or 431.
        Some(Err(error)) if error.is_parse() => String::new(),
        _ => return,
    };
    Box::pin(socket.linger(&response)).await;
}

/// Runs [`ClientSocket::handshake`] within the read deadline, or within a short grace once the listener stops.
async fn handshake(tcp: TcpStream, state: &ConnectionState) -> Option<ClientSocket<'_>> {
    let grace_ended = async {
        let stop_signal = state.listener.stop_signal.notified();
        if !state.is_stopping() {
            stop_signal.await;
        }
        sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        socket = timeout(state.settings.deadlines.read, ClientSocket::handshake(tcp, state)) => socket.ok()?,
        () = grace_ended => None,
    }
}

async fn serve_http2(mut socket: ClientSocket<'_>, service: HandlerService<impl RequestHandler>) {
    let state = service.state.clone();
    let mut connection = http2::Builder::new(StreamExecutor(state.clone()))
        .max_concurrent_streams(state.settings.limits.streams)
        .max_header_list_size(state.settings.limits.headers.try_into().unwrap_or(u32::MAX))
        .initial_stream_window_size(HTTP2_WINDOW)
        .initial_connection_window_size(HTTP2_WINDOW)
        .max_send_buf_size(MAX_BUFFER)
        .serve_connection(TokioIo::new(&mut socket), service);
    let timed_out = drive(&mut connection, http2::Connection::graceful_shutdown, &state).await.is_none();
    if timed_out {
        Pin::new(&mut connection).graceful_shutdown();
        // A request that crossed the GOAWAY is still served: while it is open, the connection has not timed out.
        while timeout(SHUTDOWN_GRACE, &mut connection).await.is_err() && state.next_check().is_some() {}
    }
    drop(connection);
    socket.linger("").await;
}

/// Polls hyper's `connection` to its end, and returns its output, or `None` if it timed out first.
///
/// hyper reads requests and writes replies, and leaves two things to its caller:
///
/// - **Timeouts.** One timer serves them all. When it fires, [`ConnectionState::next_check`] says whether the
///   connection has timed out, and otherwise when to look again. Traffic never resets the timer.
/// - **Closing.** Once the listener stops, or if the connection is over the limit or dismissed,
///   `graceful_shutdown` is called once. hyper then finishes the open requests and takes no more. The call waits until
///   the connection has had a request and is not in the middle of a head, because hyper would close it without an
///   answer in those cases.
///
/// A `select!` over the connection, the timer and the stop signal would do the same. But this future is polled for
/// each event of a stream, and `select!` would poll all three each time, which takes a lock that all connections
/// share in the stop signal. So the timer and the signal are polled only when a plain load shows that one has fired.
/// Skipping the other polls loses no wake-up: both keep the waker from their last poll, and a task's waker never
/// changes.
async fn drive<C: Future + Unpin>(
    connection: &mut C,
    graceful_shutdown: fn(Pin<&mut C>),
    state: &ConnectionState,
) -> Option<C::Output> {
    let mut timer = pin!(sleep_until(state.next_check()?));
    let mut stop_signal = pin!(state.listener.stop_signal.notified());
    let mut waker_is_registered = false;
    let mut has_seen_stop = false;
    let mut has_seen_dismissal = false;
    let mut is_closing = false;
    poll_fn(|cx| {
        if let Poll::Ready(ended) = Pin::new(&mut *connection).poll(cx) {
            return Poll::Ready(Some(ended));
        }

        let stopping = state.is_stopping();
        let stop_is_new = stopping && !has_seen_stop;
        let dismissed = state.is_dismissed();
        let has_news = stop_is_new || dismissed && !has_seen_dismissal;
        if has_news {
            has_seen_stop = stopping;
            has_seen_dismissal = dismissed;
            // Either shortens the timeouts, so the next check is due now.
            timer.as_mut().reset(Instant::now());
        }
        if !waker_is_registered || has_news || timer.is_elapsed() {
            waker_is_registered = true;
            if stop_signal.as_mut().poll(cx).is_ready() && !stopping {
                // The stop came just after the load above, and the signal will not fire again.
                cx.waker().wake_by_ref();
            }
            // It is unconstrained, because a task that has used up its budget would find even an elapsed timer pending.
            while pin!(unconstrained(timer.as_mut())).poll(cx).is_ready() {
                let Some(next) = state.next_check() else { return Poll::Ready(None) };
                timer.as_mut().reset(next);
            }
        }

        let should_close = stopping || dismissed || state.is_over_limit();
        if should_close && !is_closing && !state.is_reading_head() && !state.awaits_first_request() {
            is_closing = true;
            graceful_shutdown(Pin::new(connection));
            // hyper acts on the call only when it is next polled.
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

impl<H, F, B> RequestHandler for H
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

/// The handler as hyper's `Service`. It records each request in the connection's state.
struct HandlerService<H> {
    handler: H,
    state: Arc<ConnectionState>,
}

impl<H: RequestHandler> Service<Request<Incoming>> for HandlerService<H> {
    type Response = Response<OutgoingBody<H::Body>>;
    type Error = Infallible;
    /// It is boxed, or hyper would keep room for it as long as the connection lasts.
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let http2 = request.version() == Version::HTTP_2;
        let mut open_request = self.state.open_request(http2, request.method() == Method::HEAD);
        request.extensions_mut().insert(open_request.exchange.clone());
        if open_request.over_limit {
            request.extensions_mut().insert(OverLimit);
        }
        // The handler is called here, because hyper never polls the future of a client that has already left. Its
        // future has a box of its own, or the block below would keep room for it twice.
        let reply = Box::pin(self.handler.clone().handle(request));
        Box::pin(async move {
            let mut reply = reply.await;
            let closes = open_request.on_reply(reply.status(), reply.extensions().get().copied());
            if closes && !http2 {
                reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(reply.map(|body| OutgoingBody { body, rest: Bytes::new(), delayed_error: None, open_request }))
        })
    }
}

/// A reply's body on its way to the client.
struct OutgoingBody<B> {
    body: B,
    /// What is left of a frame that is over [`MAX_BUFFER`].
    rest: Bytes,
    /// An error of the body that waits for [`DELAY_BEFORE_RESET`].
    delayed_error: Option<(BoxError, Pin<Box<Sleep>>)>,
    /// It is dropped after `body`, so a shutdown waits for the record that the body writes when it is dropped.
    open_request: OpenRequest,
}

impl<B> OutgoingBody<B> {
    /// hyper gets a large frame in copied pieces, so that the frame's memory is free as soon as the body is dropped or
    /// polled again, whatever hyper still holds.
    fn next_piece(&mut self) -> OutgoingData {
        let bytes = Bytes::copy_from_slice(&self.rest[..self.rest.len().min(MAX_BUFFER)]);
        self.rest.advance(bytes.len());
        if self.rest.is_empty() {
            self.rest = Bytes::new();
        }
        OutgoingData { bytes, exchange: self.open_request.exchange.clone() }
    }

    fn on_data(&mut self, bytes: Bytes) -> OutgoingData {
        self.open_request.exchange.on_given(bytes.len());
        if bytes.len() <= MAX_BUFFER {
            return OutgoingData { bytes, exchange: self.open_request.exchange.clone() };
        }
        self.rest = bytes;
        self.next_piece()
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for OutgoingBody<B> {
    type Data = OutgoingData;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<OutgoingData>, BoxError>>> {
        if let Some((_, delay)) = &mut self.delayed_error {
            ready!(delay.as_mut().poll(cx));
            return Poll::Ready(self.delayed_error.take().map(|(error, _)| Err(error)));
        }
        if !self.rest.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(self.next_piece()))));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Ok(frame)) => Poll::Ready(Some(Ok(frame.map_data(|bytes| self.on_data(bytes))))),
            Some(Err(error)) if self.open_request.exchange.is_http2() => {
                self.delayed_error = Some((error.into(), Box::pin(sleep(DELAY_BEFORE_RESET))));
                self.poll_frame(cx)
            }
            Some(Err(error)) => Poll::Ready(Some(Err(error.into()))),
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint() + SizeHint::with_exact(self.rest.len() as u64)
    }
}
