//! The reply's body. It owns the lease and the record, and has no task or channel of its own, so a
//! slow reader slows the engine and a hang-up reaches it.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Response, header};
use http_body_util::Either;
use hyper::body::{Body, Frame};

use super::recorder::Recorder;
use super::upstream::Upstream;
use super::{Reply, headers};
use crate::core::engine::{Failure, Outcome};

pub struct Relay {
    upstream: Box<Upstream>,
    recorder: Recorder,
    stage: Stage,
}

/// A reply that fails gets an error event if it is a stream, and then a cut that no client can take for an end.
enum Stage {
    Open,
    /// The record is closed, and the reply is whole.
    Whole,
    Failed,
    Cut,
}

impl Relay {
    pub async fn start(mut upstream: Upstream, mut recorder: Recorder) -> Reply {
        recorder.commit(&mut upstream);
        let mut relay = Self { upstream: Box::new(upstream), recorder, stage: Stage::Open };
        relay.settle();
        if let Err(failure) = poll_fn(|cx| relay.recorder.poll_recorded(cx)).await {
            return relay.recorder.refusal(&failure).map(Either::Left);
        }
        let Self { upstream, recorder, stage } = &mut relay;
        let (status, mut reply_headers) = (upstream.head.status, std::mem::take(&mut upstream.head.headers));
        if matches!(stage, Stage::Open) && recorder.holds_the_end() {
            // With a length, the client would have the end before we know that it is the end.
            reply_headers.remove(header::CONTENT_LENGTH);
        }
        headers::towards_client(&mut reply_headers, &recorder.record, upstream.streams());
        let mut reply = Response::new(Either::Right(relay));
        (*reply.status_mut(), *reply.headers_mut()) = (status, reply_headers);
        reply
    }

    /// Closes the record as soon as the outcome is certain, which is before the client has the last bytes.
    fn settle(&mut self) {
        self.recorder.note_stored_response(&mut self.upstream);
        let (Stage::Open, Some(outcome)) = (&self.stage, self.upstream.outcome()) else { return };
        self.stage = Stage::Whole;
        if let Some(failure) = self.upstream.failure() {
            self.upstream.lease.backend.suspect();
            self.fail(&failure);
            self.recorder.record.error = Some(failure);
        }
        self.recorder.close(&mut self.upstream, outcome);
    }

    fn fail(&mut self, failure: &Failure) {
        let event = self.upstream.streams().then(|| failure.event(self.upstream.endpoint.surface));
        self.upstream.ready.extend(event.map(Bytes::from));
        self.stage = Stage::Failed;
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        loop {
            if let Err(failure) = ready!(self.recorder.poll_recorded(cx)) {
                self.upstream.ready.clear();
                self.fail(&failure);
            }
            if let Some(data) = self.upstream.ready.pop_front() {
                self.recorder.capture.iter_mut().for_each(|capture| capture.reply(&data));
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            match self.stage {
                Stage::Whole if self.upstream.end.is_some() => return Poll::Ready(None),
                // After a stream's closing event we read on to the end, or its connection could not be used again.
                Stage::Open | Stage::Whole => {
                    ready!(self.upstream.poll_more(cx, &|| false));
                    self.settle();
                }
                Stage::Failed => {
                    // hyper writes out what it holds only when the body is pending.
                    self.stage = Stage::Cut;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Stage::Cut => return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into()))),
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.recorder.close(&mut self.upstream, Outcome::ClientClosed);
    }
}
