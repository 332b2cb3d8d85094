//! Keeps a request open until its reply has been delivered: its record is unwritten, and its key's permit is held.
//!
//! The record must still come before the reply's end, so that a client that has the end finds its permit free and a
//! required record on disk. So the reply's last few bytes are held back until the socket has taken all the others. Then
//! the record is written, and they follow. A short reply on a free socket needs none of this.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Frame, SizeHint};

use super::body_budget::MemoryReservation;
use super::record_guard::RecordGuard;
use super::{ClientBody, bounds, headers};
use crate::core::engine::Outcome;
use crate::core::holdings::Rank;
use crate::core::journal::RequestEnding;
use crate::core::record::RequestRecord;
use crate::core::wire::sse;

/// Without so many of its last bytes, no JSON text is whole.
const HELD_BYTES: usize = 16;
/// A stream's last event is held back whole up to this size, since clients act on its first line.
const MAX_HELD_EVENT: usize = 1 << 10;

/// A finished record, and the end of the reply, which waits for it.
pub struct Undelivered {
    record: RequestRecord,
    end: Bytes,
    /// Whether all the bytes before `end` have been given to the server.
    is_rest_given: bool,
}

/// The body of a reply of the gateway's own.
pub type OwnBody = Either<Full<Bytes>, Box<UndeliveredBody>>;

/// An own body that the socket may not take at once, such as a long list of models.
pub struct UndeliveredBody {
    ready: VecDeque<Bytes>,
    remaining: usize,
    guard: RecordGuard,
    _reservation: MemoryReservation,
}

impl RecordGuard {
    /// Writes the record now if the socket will take `ready`, which is the rest of the reply. Otherwise it takes the
    /// reply's end out of `ready`, and [`Self::poll_delivered`] must be called once the other bytes have been passed on.
    pub fn write_on_delivery(&mut self, record: RequestRecord, ready: &mut VecDeque<Bytes>, is_stream: bool) {
        if self.exchange.takes_at_once(ready.iter().map(Bytes::len).sum()) {
            return self.write(&record);
        }
        self.memory.rerank(Rank::Unread);
        let end = split_off_end(ready, is_stream);
        self.undelivered = Some(Box::new(Undelivered { record, end, is_rest_given: false }));
    }

    /// Waits for the socket, writes the record, and returns the reply's end. It is `None` if nothing is held back.
    pub fn poll_delivered(&mut self, cx: &mut Context) -> Poll<Option<Bytes>> {
        if let Some(undelivered) = &mut self.undelivered {
            undelivered.is_rest_given = true;
            ready!(self.exchange.poll_sent(cx));
        }
        let Some(undelivered) = self.undelivered.take() else { return Poll::Ready(None) };
        self.write(&undelivered.record);
        Poll::Ready(Some(undelivered.end))
    }

    /// Writes the record that still waits, if one does, because the reply has been dropped.
    pub fn write_undelivered(&mut self) {
        let Some(undelivered) = self.undelivered.take() else { return };
        // A client may hang up as soon as it has its answer, without waiting for the event that closes the stream.
        if undelivered.is_rest_given && self.exchange.is_sent() {
            self.write(&undelivered.record);
        } else {
            self.write_abandoned(undelivered.record);
        }
    }

    /// Writes the record of a request whose client has not had the whole reply. What the engine did stays in it.
    pub fn write_abandoned(&mut self, mut record: RequestRecord) {
        if record.outcome == Outcome::Ok {
            record.outcome = self.outcome_if_abandoned();
            record.answer_digest = None;
        }
        if record.outcome == Outcome::Shed {
            record.error = self.exchange.pushed_out_of().map(bounds::gave_way);
        }
        self.write(&record);
    }

    /// As [`Self::answer`], for a reply that counts as `ok` only once it has been delivered.
    pub async fn deliver(mut self, reply: Response<Full<Bytes>>) -> Response<OwnBody> {
        let length = reply.body().size_hint().lower() as usize;
        if self.exchange.takes_at_once(length) {
            return self.answer(reply).await.map(Either::Left);
        }
        let reservation = match self.memory.overhead(length) {
            Ok(reservation) => reservation,
            Err(failure) => return self.refuse(&failure).await.map(Either::Left),
        };
        let (mut head, body) = reply.into_parts();
        let Ok(body) = body.collect().await;
        let mut ready = VecDeque::from([body.to_bytes()]);
        let record = self.build_record(&RequestEnding::Answered(head.status)).record;
        headers::towards_client(&mut head.headers, &(&record).into(), false);
        self.state_limits_in(&mut head.headers);
        self.write_on_delivery(record, &mut ready, false);
        let body = UndeliveredBody { ready, remaining: length, guard: self, _reservation: reservation };
        Response::from_parts(head, Either::Right(Box::new(body)))
    }
}

/// Returns a body of the gateway's own whose record has been written.
pub fn recorded(body: Full<Bytes>) -> ClientBody {
    Either::Left(Either::Left(body))
}

/// The end is copied, so that it keeps no large buffer alive.
fn split_off_end(ready: &mut VecDeque<Bytes>, is_stream: bool) -> Bytes {
    let Some(mut last) = ready.pop_back() else { return Bytes::new() };
    let last_event = if is_stream { sse::events(&last).last() } else { None };
    let length = match last_event {
        Some(event) if event.len() <= MAX_HELD_EVENT => event.len(),
        _ => HELD_BYTES.min(last.len()),
    };
    let end = Bytes::copy_from_slice(&last.split_off(last.len() - length));
    if !last.is_empty() {
        ready.push_back(last);
    }
    end
}

impl Body for UndeliveredBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        loop {
            if ready!(self.guard.poll_recorded(cx)).is_err() {
                return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())));
            }
            if let Some(bytes) = self.ready.pop_front() {
                self.remaining -= bytes.len();
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            let Some(end) = ready!(self.guard.poll_delivered(cx)) else { return Poll::Ready(None) };
            self.ready.push_back(end);
        }
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining as u64)
    }
}
