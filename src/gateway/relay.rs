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
use super::upstream::{End, Upstream, broken};
use super::{Reply, headers};
use crate::api::Outcome;

pub struct Relay {
    upstream: Box<Upstream>,
    recorder: Recorder,
    farewell: Farewell,
}

/// A broken stream gets an error event, and then a cut that no client can take for an end.
enum Farewell {
    Due,
    Flush,
    Cut,
}

impl Relay {
    pub async fn start(mut upstream: Upstream, mut recorder: Recorder) -> Reply {
        recorder.commit(&mut upstream);
        if let Some(outcome) = upstream.outcome() {
            recorder.close(&mut upstream, outcome);
            if let Err(failure) = poll_fn(|cx| recorder.poll_recorded(cx)).await {
                return recorder.refusal(&failure).map(Either::Left);
            }
        } else if recorder.holds_the_end() {
            // With a length, the client would have the end before we know that it is the end.
            upstream.head.headers.remove(header::CONTENT_LENGTH);
        }
        let (status, mut reply_headers) = (upstream.head.status, std::mem::take(&mut upstream.head.headers));
        headers::towards_client(&mut reply_headers, &recorder.record, upstream.streams());
        let mut reply =
            Response::new(Self { upstream: Box::new(upstream), recorder, farewell: Farewell::Due });
        (*reply.status_mut(), *reply.headers_mut()) = (status, reply_headers);
        reply.map(Either::Right)
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { upstream, recorder, farewell } = &mut *self;
        loop {
            // The record is written before the client has the last bytes.
            if let Some(outcome) = upstream.outcome() {
                recorder.close(upstream, outcome);
            }
            recorder.note_stored_response(upstream);
            if let Err(failure) = ready!(recorder.poll_recorded(cx)) {
                let event = upstream.streams().then(|| failure.event(upstream.endpoint.surface));
                upstream.ready = event.map(Bytes::from).into_iter().collect();
                (upstream.end, *farewell) = (Some(End::Broken), Farewell::Flush);
            }
            if let Some(data) = upstream.ready.pop_front() {
                recorder.capture.iter_mut().for_each(|capture| capture.reply(&data));
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            match (upstream.end, &farewell) {
                (None, _) => ready!(upstream.poll_more(cx)),
                (Some(End::Broken), Farewell::Due) if !upstream.observer.closed => {
                    let event = upstream.streams().then(|| broken().event(upstream.endpoint.surface));
                    upstream.ready.extend(event.map(Bytes::from));
                    *farewell = Farewell::Flush;
                }
                (Some(_), Farewell::Due) => return Poll::Ready(None),
                (Some(_), Farewell::Flush) => {
                    // hyper writes out what it holds only when the body is pending.
                    *farewell = Farewell::Cut;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                (Some(_), Farewell::Cut) => {
                    return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())));
                }
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.recorder.close(&mut self.upstream, Outcome::ClientClosed);
    }
}
