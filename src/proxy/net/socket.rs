//! A client's socket, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::activity::Activity;

pub struct Socket<'a> {
    stream: Stream,
    activity: &'a Activity,
    pub http2: bool,
    blocked: bool,
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
/// How long a client that has had its last reply may pause before we stop listening.
const LINGER_SILENCE: Duration = Duration::from_secs(2);

macro_rules! on_stream {
    ($socket:ident.$method:ident($($argument:ident),*)) => {
        match &mut $socket.stream {
            Stream::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl<'a> Socket<'a> {
    /// Waits for the client's first bytes, and learns from them what it speaks.
    pub async fn greet(tcp: TcpStream, activity: &'a Activity) -> Option<Self> {
        let mut first = [0; 4];
        tcp.peek(&mut first).await.ok().filter(|count| *count > 0)?;
        let socket = |stream, http2| Self { stream, activity, http2, blocked: false };
        match &activity.terms.tls {
            None => Some(socket(Stream::Plain(tcp), first == *b"PRI ")),
            Some(config) if first[0] == HANDSHAKE => {
                let tls = TlsAcceptor::from(config.clone()).accept(tcp).await.ok()?;
                let http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
                Some(socket(Stream::Tls(Box::new(tls)), http2))
            }
            Some(_) => {
                let words = last_words("400 Bad Request", "this port speaks TLS; use https://");
                socket(Stream::Plain(tcp), false).linger(&words).await;
                None
            }
        }
    }

    /// Says `words`, closes our half, and discards what the client still sends. Closing with bytes
    /// unread would reset the connection, and the client could lose our reply.
    pub async fn linger(&mut self, words: &str) {
        let read = self.activity.terms.deadlines.read;
        let discard = async {
            self.write_all(words.as_bytes()).await?;
            self.shutdown().await?;
            let tcp = match &mut self.stream {
                Stream::Plain(tcp) => tcp,
                Stream::Tls(tls) => tls.get_mut().0,
            };
            let mut scrap = vec![0; 16 << 10];
            while timeout(LINGER_SILENCE, tcp.read(&mut scrap)).await?? > 0 {}
            io::Result::Ok(())
        };
        timeout(read, discard).await.ok();
    }

    fn wrote<T>(&mut self, result: Poll<T>) -> Poll<T> {
        // hyper may still be sending a reply whose request is over, at the pace of the client's window.
        let shows_life = self.http2 && self.activity.port.stopping.load(Relaxed);
        if result.is_pending() != self.blocked || shows_life && result.is_ready() {
            self.blocked = result.is_pending();
            self.activity.set_blocked(self.blocked);
        }
        result
    }
}

/// A whole HTTP/1 reply, for a client whose request we never had.
pub fn last_words(status: &str, message: &str) -> String {
    let body =
        serde_json::json!({"error": {"message": message, "type": "invalid_request_error"}}).to_string();
    let head = "connection: close\r\ncontent-type: application/json";
    format!("HTTP/1.1 {status}\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

impl AsyncRead for Socket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = on_stream!(self.poll_read(cx, buffer));
        // Over HTTP/2, bytes need not be a request's.
        if buffer.filled().len() > before && !self.http2 {
            self.activity.heard();
        }
        read
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = on_stream!(self.poll_write(cx, bytes));
        self.wrote(result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let result = on_stream!(self.poll_write_vectored(cx, slices));
        self.wrote(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Stream::Tls(tls) = &mut self.stream else { return Poll::Ready(Ok(())) };
        let result = Pin::new(tls).poll_flush(cx);
        self.wrote(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        on_stream!(self.poll_shutdown(cx))
    }
}
