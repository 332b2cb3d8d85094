//! A client's socket, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::state::ConnectionState;

/// A socket that reports its reads, and writes that block, to its connection's state.
pub struct ClientSocket<'a> {
    stream: ClientStream,
    state: &'a ConnectionState,
    pub http2: bool,
    write_blocked: bool,
}

enum ClientStream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a client that has had its last reply may pause before we stop listening.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

macro_rules! on_stream {
    ($socket:ident.$method:ident($($argument:ident),*)) => {
        match &mut $socket.stream {
            ClientStream::Plain(stream) => Pin::new(stream).$method($($argument),*),
            ClientStream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl<'a> ClientSocket<'a> {
    /// Waits for the client's first bytes, learns its protocol from them, and completes TLS if that is configured.
    /// Returns `None` if the client leaves, or fails to speak TLS.
    pub async fn handshake(tcp: TcpStream, state: &'a ConnectionState) -> Option<Self> {
        let mut first = [0; 4];
        if tcp.peek(&mut first).await.ok()? == 0 {
            return None;
        }
        let socket = |stream, http2| Self { stream, state, http2, write_blocked: false };
        match &state.settings.tls {
            None => Some(socket(ClientStream::Plain(tcp), first == *b"PRI ")),
            Some(config) if first[0] == TLS_HANDSHAKE => {
                let tls = TlsAcceptor::from(config.clone()).accept(tcp).await.ok()?;
                let http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
                Some(socket(ClientStream::Tls(Box::new(tls)), http2))
            }
            Some(_) => {
                let response = final_response("400 Bad Request", "this port speaks TLS; use https://");
                socket(ClientStream::Plain(tcp), false).linger(&response).await;
                None
            }
        }
    }

    /// Writes `response`, closes our half, and discards what the client still sends. Closing with bytes
    /// unread would reset the connection, and the client could lose our reply.
    pub async fn linger(&mut self, response: &str) {
        let read_timeout = self.state.settings.deadlines.read;
        let discard = async {
            self.write_all(response.as_bytes()).await?;
            self.shutdown().await?;
            let tcp = match &mut self.stream {
                ClientStream::Plain(tcp) => tcp,
                ClientStream::Tls(tls) => tls.get_mut().0,
            };
            let mut discarded = vec![0; 16 << 10];
            while timeout(LINGER_TIMEOUT, tcp.read(&mut discarded)).await?? > 0 {}
            io::Result::Ok(())
        };
        timeout(read_timeout, discard).await.ok();
    }

    fn record_write<T>(&mut self, result: Poll<T>) -> Poll<T> {
        // During a stop, each write restarts the idle timeout: hyper may still be sending a reply whose request is
        // over, at the pace of the client's HTTP/2 window.
        let is_draining = self.http2 && self.state.is_stopping() && result.is_ready();
        if result.is_pending() != self.write_blocked || is_draining {
            self.write_blocked = result.is_pending();
            self.state.set_write_blocked(self.write_blocked);
        }
        result
    }
}

/// Returns a whole HTTP/1 error response, for a client whose request never reached the handler.
pub fn final_response(status: &str, message: &str) -> String {
    let body =
        serde_json::json!({"error": {"message": message, "type": "invalid_request_error"}}).to_string();
    let head = "connection: close\r\ncontent-type: application/json";
    format!("HTTP/1.1 {status}\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

impl AsyncRead for ClientSocket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = on_stream!(self.poll_read(cx, buffer));
        // Over HTTP/2, bytes need not be a request's.
        if buffer.filled().len() > before && !self.http2 {
            self.state.on_http1_bytes();
        }
        read
    }
}

impl AsyncWrite for ClientSocket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = on_stream!(self.poll_write(cx, bytes));
        self.record_write(result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let result = on_stream!(self.poll_write_vectored(cx, slices));
        self.record_write(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let ClientStream::Tls(tls) = &mut self.stream else { return Poll::Ready(Ok(())) };
        let result = Pin::new(tls).poll_flush(cx);
        self.record_write(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        on_stream!(self.poll_shutdown(cx))
    }
}
