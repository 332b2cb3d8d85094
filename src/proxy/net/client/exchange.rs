//! One request and its reply on one connection. Whoever polls it reads the socket, so an event crosses no task or
//! channel, and a stream at rest holds no buffer.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use http::{Response, Version, header, request};
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::ReadBuf;

use super::framing::{self, Framing};
use super::pool::{Origin, Pool, Socket};
use super::{head, invalid};
use crate::core::wire::pieces::Pieces;

/// On the stack, while a read lasts.
const READ: usize = 16 << 10;
const SLICES: usize = 16;

/// A reply's body. Dropped before its end, it closes the connection.
pub struct ResponseBody {
    /// `None` once the reply has ended.
    socket: Option<Socket>,
    /// Where the connection goes afterwards, if it is fit for another request.
    home: Option<(Arc<Pool>, Origin)>,
    unsent: Option<Box<Chain<Bytes, Pieces>>>,
    framing: Framing,
    /// Read, and not yet taken.
    body: Vec<u8>,
}

impl ResponseBody {
    /// Returns at the reply's head.
    pub fn start(
        socket: Socket,
        home: (Arc<Pool>, Origin),
        (request, body): (request::Parts, Pieces),
    ) -> impl Future<Output = io::Result<Response<Self>>> {
        let unsent = Some(Box::new(Bytes::from(head::write(&request, body.remaining())).chain(body)));
        let mut exchange = Self {
            socket: Some(socket),
            home: Some(home),
            unsent,
            framing: Framing::Invalid,
            body: Vec::new(),
        };
        let method = request.method;
        async move {
            let mut text = Vec::new();
            let (reply, length) = loop {
                if poll_fn(|cx| exchange.poll_read(cx, |_, read| text.extend_from_slice(read))).await? == 0 {
                    return Err(invalid("the connection closed before the reply's head"));
                } else if let Some(head) = head::read(&text)? {
                    break head;
                }
            };
            let closes = framing::items(reply.headers(), header::CONNECTION)
                .any(|item| item.eq_ignore_ascii_case(b"close"));
            exchange.home.take_if(|_| closes || reply.version() == Version::HTTP_10);
            exchange.framing = Framing::of(&method, reply.status(), reply.headers());
            if exchange.framing == Framing::Invalid {
                return Err(invalid("the reply's content-length is not one number"));
            }
            exchange.take(&text[length..]);
            Ok(reply.map(|()| exchange))
        }
    }

    /// Returns how many bytes it has given to `take`, which is 0 once the connection is closed.
    fn poll_read(
        &mut self,
        cx: &mut Context,
        take: impl FnOnce(&mut Self, &[u8]),
    ) -> Poll<io::Result<usize>> {
        // An engine may answer before it has read all, and hang up. Then its reply counts, and not our failed write.
        match self.poll_write(cx) {
            Poll::Ready(Ok(())) => self.unsent = None,
            Poll::Ready(Err(_)) => (self.unsent, self.home) = (None, None),
            Poll::Pending => {}
        }
        let Some(socket) = &mut self.socket else { return Poll::Ready(Ok(0)) };
        let mut space = [const { MaybeUninit::uninit() }; READ];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(socket.as_mut().poll_read(cx, &mut buffer))?;
        take(self, buffer.filled());
        Poll::Ready(Ok(buffer.filled().len()))
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let (Some(unsent), Some(socket)) = (&mut self.unsent, &mut self.socket) else {
            return Poll::Ready(Ok(()));
        };
        while unsent.has_remaining() {
            let mut slices = [IoSlice::new(&[]); SLICES];
            let filled = unsent.chunks_vectored(&mut slices);
            match ready!(socket.as_mut().poll_write_vectored(cx, &slices[..filled]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => unsent.advance(written),
            }
        }
        socket.as_mut().poll_flush(cx)
    }

    fn take(&mut self, read: &[u8]) {
        self.body.reserve_exact(read.len());
        let beyond = self.framing.read(read, &mut self.body);
        if self.framing == Framing::Ended
            && let (Some(socket), Some((pool, origin))) = (self.socket.take(), self.home.take())
            && beyond.is_empty()
            && self.unsent.is_none()
        {
            pool.put(origin, socket);
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while self.body.is_empty() {
            let framing = self.framing;
            match framing {
                Framing::Ended => return Poll::Ready(None),
                Framing::Invalid => {
                    return Poll::Ready(Some(Err(invalid("the reply's chunks are malformed"))));
                }
                _ if ready!(self.poll_read(cx, Self::take))? > 0 => {}
                Framing::UntilClose => (self.framing, self.socket) = (Framing::Ended, None),
                _ => return Poll::Ready(Some(Err(invalid("the connection closed before the reply's end")))),
            }
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.body).into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.framing == Framing::Ended && self.body.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        match self.framing {
            Framing::Length(left) => SizeHint::with_exact(left.saturating_add(self.body.len() as u64)),
            Framing::Ended => SizeHint::with_exact(self.body.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
