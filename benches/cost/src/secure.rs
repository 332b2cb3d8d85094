//! Small requests over TLS, in HTTP/1.1 or HTTP/2, on connections that stay open.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::chat::{ChatKind, ChatRequest};
use crate::load::{CONVERSATIONS, SMALL, TIMEOUT};

const HOST: &str = "localhost";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HttpVersion {
    One,
    Two,
}

#[derive(Clone)]
pub struct SecureClient(ClientConfig);

enum Sender {
    One(http1::SendRequest<Full<Bytes>>),
    Two(http2::SendRequest<Full<Bytes>>),
}

impl SecureClient {
    /// Writes `cert.pem` and `key.pem` into `folder`, and returns a client that trusts them.
    pub fn with_certificate_in(folder: &Path) -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
        fs::write(folder.join("cert.pem"), made.cert.pem())?;
        fs::write(folder.join("key.pem"), made.signing_key.serialize_pem())?;
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone())?;
        #[expect(deprecated, reason = "the gateway uses ring too")]
        let config = ClientConfig::builder_with_provider(ring::default_provider().into());
        Ok(Self(
            config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth(),
        ))
    }

    /// As [`crate::load::requests`]. Each connection sends at least one.
    pub async fn requests(&self, port: u16, version: HttpVersion, time: Duration) -> Result<u64> {
        let start = Instant::now();
        let mut clients = JoinSet::new();
        for conversation in 0..CONVERSATIONS {
            let mut sender = self.connect(port, version).await?;
            let mut chat = ChatRequest::new(conversation, SMALL, ChatKind::Plain);
            clients.spawn(async move {
                let mut count = 0;
                while count == 0 || start.elapsed() < time {
                    sender.exchange(chat.next()?).await?;
                    count += 1;
                }
                Ok(count)
            });
        }
        tokio::time::timeout(time + TIMEOUT, clients.join_all())
            .await
            .context("requests are stuck")?
            .into_iter()
            .sum()
    }

    async fn connect(&self, port: u16, version: HttpVersion) -> Result<Sender> {
        let mut config = self.0.clone();
        config.alpn_protocols = vec![if version == HttpVersion::Two { "h2" } else { "http/1.1" }.into()];
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        let stream =
            TokioIo::new(TlsConnector::from(Arc::new(config)).connect(HOST.try_into()?, socket).await?);
        if version == HttpVersion::Two {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(connection);
            return Ok(Sender::Two(sender));
        }
        let (sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Sender::One(sender))
    }
}

impl Sender {
    /// `written` is the request in HTTP/1.1.
    async fn exchange(&mut self, written: &[u8]) -> Result<()> {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = head.parse(written)? else {
            anyhow::bail!("a head has no end")
        };
        let is_http2 = matches!(self, Self::Two(_));
        let origin = if is_http2 { "https://127.0.0.1" } else { "" };
        let request = Request::post(format!("{origin}{}", head.path.unwrap_or_default()));
        // HTTP/2 has the host in the target, and nginx refuses a second one.
        let headers = head.headers.iter().filter(|it| !(is_http2 && it.name.eq_ignore_ascii_case("host")));
        let request = headers.fold(request, |request, it| request.header(it.name, it.value));
        let request = request.body(Bytes::copy_from_slice(&written[length..]).into())?;
        let reply = match self {
            Self::One(sender) => {
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Self::Two(sender) => sender.send_request(request).await?,
        };
        ensure!(reply.status().is_success(), "status {}", reply.status());
        reply.collect().await?;
        Ok(())
    }
}
