//! Goes on reading a stream whose client lags, where keys share the fleet.
//!
//! hyper stops polling a body whose bytes the client does not take. The request would then keep its backend's place long
//! after the engine has finished, and its later tokens would not be billed. So a task polls the body meanwhile, and what it
//! gives waits in the key's part of `limits.bodies`.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body_util::Either;
use hyper::body::{Body, Frame};
use tokio::time::{interval, sleep};

use super::body_budget::{MemoryReservation, RequestMemory};
use super::upstream::SMALL_REPLY;
use crate::core::response::is_event_stream;
use crate::core::sync::lock;
use crate::proxy::net::Exchange;

/// How often the task looks whether the server has stopped polling.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The body is dropped with this, and not when the task next looks.
pub struct ReadAhead<B: Body>(Arc<Mutex<Option<Backlog<B>>>>);

struct Backlog<B: Body> {
    body: B,
    pieces: VecDeque<Bytes>,
    /// The bytes in `pieces`. The exchange counts them as unsent.
    queued: usize,
    /// How the body has ended, if the task has seen that.
    end: Option<Result<(), B::Error>>,
    /// The length of the piece that the server was given last, and may still hold.
    last_given: usize,
    /// The part of `last_given` that came from `pieces`. It stays unsent until the server has counted it itself.
    handed_over: usize,
    /// Whether the server waits for the body. The task must not poll then, since it would take the server's wake-up.
    is_awaited: bool,
    exchange: Arc<Exchange>,
    reservation: MemoryReservation,
}

/// Has a reply read ahead if it is a stream. Without `memory`, no other key can be kept waiting, and it is left alone.
pub fn if_stream<B>(
    reply: Response<B>,
    memory: Option<Arc<RequestMemory>>,
) -> Response<Either<B, ReadAhead<B>>>
where
    B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static,
{
    let Some(memory) = memory.filter(|_| is_event_stream(reply.headers())) else {
        return reply.map(Either::Left);
    };
    reply.map(|body| {
        let backlog = Arc::new(Mutex::new(Some(Backlog {
            body,
            pieces: VecDeque::new(),
            queued: 0,
            end: None,
            last_given: 0,
            handed_over: 0,
            is_awaited: false,
            exchange: memory.exchange.clone(),
            reservation: memory.reservation(),
        })));
        let followed = backlog.clone();
        tokio::spawn(async move {
            sleep(CHECK_EVERY).await;
            let mut checks = interval(CHECK_EVERY);
            poll_fn(move |cx| {
                while checks.poll_tick(cx).is_ready() {}
                lock(&followed).as_mut().map_or(Poll::Ready(()), |backlog| backlog.poll_ahead(cx))
            })
            .await;
        });
        Either::Right(ReadAhead(backlog))
    })
}

impl<B: Body<Data = Bytes> + Unpin> Backlog<B> {
    /// Queues what the body has. It is ready when the task has nothing more to do.
    fn poll_ahead(&mut self, cx: &mut Context) -> Poll<()> {
        while !self.is_awaited {
            match Pin::new(&mut self.body).poll_frame(cx) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(frame))) => {
                    let Ok(piece) = frame.into_data() else { continue };
                    self.exchange.on_given(piece.len());
                    self.queued += piece.len();
                    self.pieces.push_back(piece);
                    if !self.reservation.resize(self.size()) {
                        self.reservation.give_up();
                        return Poll::Ready(());
                    }
                }
                Poll::Ready(end) => {
                    self.end = Some(end.transpose().map(drop));
                    return Poll::Ready(());
                }
            }
        }
        Poll::Pending
    }

    /// Returns the memory to charge. A short backlog is let be, as a socket's buffer is.
    fn size(&self) -> usize {
        let size = self.queued + self.last_given + self.pieces.len() * size_of::<Bytes>();
        if size < SMALL_REPLY { 0 } else { size }
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        self.exchange.take_back(std::mem::take(&mut self.handed_over));
        self.last_given = 0;
        self.reservation.shrink_to(self.size());
        if let Some(piece) = self.pieces.pop_front() {
            self.queued -= piece.len();
            (self.last_given, self.handed_over) = (piece.len(), piece.len());
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        if let Some(end) = &mut self.end {
            return Poll::Ready(std::mem::replace(end, Ok(())).err().map(Err));
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        // A body that has ended must not be polled again either.
        self.is_awaited = !matches!(polled, Poll::Ready(Some(Ok(_))));
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.last_given = frame.data_ref().map_or(0, Bytes::len);
        }
        polled
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for ReadAhead<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        lock(&self.0).as_mut().map_or(Poll::Ready(None), |backlog| backlog.poll_next(cx))
    }
}

impl<B: Body> Drop for ReadAhead<B> {
    fn drop(&mut self) {
        let backlog = lock(&self.0).take();
        drop(backlog);
    }
}
