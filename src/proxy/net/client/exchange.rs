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

/// The size of the read buffer, which is on the stack only while a read lasts.
const READ_BUFFER: usize = 16 << 10;
const MAX_WRITE_SLICES: usize = 16;

/// A reply's body, which owns its connection.
///
/// Each poll first writes what is left of the request, so an engine may answer before it has read it all. At the
/// body's end the connection goes back to the pool, if both messages were complete and nothing follows the reply.
/// Dropping the body earlier closes the connection, which is how an engine learns that the client has left.
pub struct ResponseBody {
    /// It is `None` once the reply has ended.
    socket: Option<Socket>,
    /// The pool that takes the connection back. It is `None` if the connection is not fit for another request.
    return_to: Option<(Arc<Pool>, Origin)>,
    unsent: Option<Box<Chain<Bytes, Pieces>>>,
    framing: Framing,
    /// The bytes of the body that have been read and not yet returned as a frame.
    buffered: Vec<u8>,
}

/// Why the head of a reply cannot be used. Unlike a connection that closes, it shows that the peer has answered.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MalformedHead(String);

impl ResponseBody {
    /// Sends the request, and resolves once the reply's head has arrived.
    pub fn start(
        socket: Socket,
        return_to: (Arc<Pool>, Origin),
        (request, body): (request::Parts, Pieces),
    ) -> impl Future<Output = io::Result<Response<Self>>> {
        let unsent = Some(Box::new(Bytes::from(head::write(&request, body.remaining())).chain(body)));
        let mut exchange = Self {
            socket: Some(socket),
            return_to: Some(return_to),
            unsent,
            framing: Framing::Invalid,
            buffered: Vec::new(),
        };
        let method = request.method;
        async move {
            let mut received = Vec::new();
            let (reply, head_length) = loop {
                let read = poll_fn(|cx| exchange.poll_read(cx, |_, bytes| received.extend_from_slice(bytes)));
                if read.await? == 0 {
                    return Err(invalid("the connection closed before the reply's head"));
                }
                if let Some(head) = head::read(&received).map_err(malformed)? {
                    break head;
                }
            };
            let closes = framing::list_items(reply.headers(), header::CONNECTION)
                .any(|item| item.eq_ignore_ascii_case(b"close"));
            if closes || reply.version() == Version::HTTP_10 {
                exchange.return_to = None;
            }
            exchange.framing = Framing::of(&method, reply.status(), reply.headers());
            if exchange.framing == Framing::Invalid {
                return Err(malformed(if reply.headers().contains_key(header::TRANSFER_ENCODING) {
                    "the reply has a transfer coding other than chunked"
                } else {
                    "the reply's content-length is not one number"
                }));
            }
            exchange.decode(&received[head_length..]);
            Ok(reply.map(|()| exchange))
        }
    }

    /// Reads once, and gives the bytes to `on_bytes`. Returns their number, which is 0 once the connection is closed.
    fn poll_read(
        &mut self,
        cx: &mut Context,
        on_bytes: impl FnOnce(&mut Self, &[u8]),
    ) -> Poll<io::Result<usize>> {
        // An engine may answer before it has read all, and hang up. Then its reply counts, and not our failed write.
        match self.poll_write(cx) {
            Poll::Ready(Ok(())) => self.unsent = None,
            Poll::Ready(Err(_)) => {
                self.unsent = None;
                self.return_to = None;
            }
            Poll::Pending => {}
        }
        let Some(socket) = &mut self.socket else { return Poll::Ready(Ok(0)) };
        let mut space = [const { MaybeUninit::uninit() }; READ_BUFFER];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(socket.as_mut().poll_read(cx, &mut buffer))?;
        on_bytes(self, buffer.filled());
        Poll::Ready(Ok(buffer.filled().len()))
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let (Some(unsent), Some(socket)) = (&mut self.unsent, &mut self.socket) else {
            return Poll::Ready(Ok(()));
        };
        while unsent.has_remaining() {
            let mut slices = [IoSlice::new(&[]); MAX_WRITE_SLICES];
            let filled = unsent.chunks_vectored(&mut slices);
            match ready!(socket.as_mut().poll_write_vectored(cx, &slices[..filled]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => unsent.advance(written),
            }
        }
        socket.as_mut().poll_flush(cx)
    }

    /// Adds the body's part of `read` to `buffered`, and releases the connection at the body's end.
    fn decode(&mut self, read: &[u8]) {
        self.buffered.reserve_exact(read.len());
        let excess = self.framing.read(read, &mut self.buffered);
        if self.framing == Framing::Ended
            && let (Some(socket), Some((pool, origin))) = (self.socket.take(), self.return_to.take())
            && excess.is_empty()
            && self.unsent.is_none()
        {
            pool.put(origin, socket);
        }
    }
}

fn malformed(why: impl ToString) -> io::Error {
    invalid(MalformedHead(why.to_string()))
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while self.buffered.is_empty() {
            match self.framing {
                Framing::Ended => return Poll::Ready(None),
                Framing::Invalid => {
                    return Poll::Ready(Some(Err(invalid("the reply's chunks are malformed"))));
                }
                Framing::Length(_) | Framing::Chunked(..) | Framing::UntilClose => {}
            }
            let is_closed = ready!(self.poll_read(cx, Self::decode))? == 0;
            if is_closed {
                if self.framing != Framing::UntilClose {
                    return Poll::Ready(Some(Err(invalid("the connection closed before the reply's end"))));
                }
                self.framing = Framing::Ended;
                self.socket = None;
            }
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffered).into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.framing == Framing::Ended && self.buffered.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        match self.framing {
            Framing::Length(left) => SizeHint::with_exact(left.saturating_add(self.buffered.len() as u64)),
            Framing::Ended => SizeHint::with_exact(self.buffered.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
