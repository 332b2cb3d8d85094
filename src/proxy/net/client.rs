//! The pooled HTTP/1.1 client towards engines. hyper-util connects, and httparse reads heads. The rest is ours, because
//! hyper's client spends a task, two channels and two buffers on each stream.

mod exchange;
pub mod framing;
pub mod head;
mod pool;

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::pki_types::CertificateDer;
use tower::ServiceExt;

use self::exchange::{MalformedHead, ResponseBody};
use self::pool::{Origin, Pool, Socket};
use super::transport::{
    Connection, FetchedReply, MAX_FETCHED, ReplyBody, RestartSigns, Transport, fetch, json_request,
};
use crate::core::config::Config;
use crate::core::wire::pieces::Pieces;

const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// A host that vanishes sends no reset, so a quiet connection is probed.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// These are ENFILE, EMFILE and ENOBUFS.
const EXHAUSTED: [i32; 3] = [23, 24, 105];

#[derive(Clone)]
pub struct HttpClient {
    connector: HttpsConnector<HttpConnector>,
    /// The deadline for resolving the name, connecting and TLS together.
    deadline: Duration,
    pool: Arc<Pool>,
}

/// A connection that is ready for one request.
struct PooledConnection {
    socket: Socket,
    /// The pool that it goes back to afterwards, and under which origin.
    home: (Arc<Pool>, Origin),
}

#[derive(Debug, thiserror::Error)]
pub enum NetError {
    /// Nothing was sent.
    #[error("cannot connect: {0}")]
    Connect(String),
    /// Nothing was sent, and nothing refused us either.
    #[error("cannot connect: {0}")]
    Unreachable(String),
    /// Nothing was sent, for want of a file descriptor or a buffer on our side.
    #[error("cannot connect: {0}")]
    Exhausted(String),
    /// A command has chosen not to send the request.
    #[error("the request was not sent, because {0}")]
    Withheld(&'static str),
    #[error("the exchange broke off: {0}")]
    Broken(String),
    /// A reply came, and its head cannot be used.
    #[error("the reply is malformed: {0}")]
    Malformed(String),
    #[error("the reply is over {} MiB", MAX_FETCHED >> 20)]
    TooLarge,
    #[error("no reply within {0:?}")]
    Timeout(Duration),
    #[error("{0} answers {1}")]
    Unhealthy(&'static str, StatusCode),
}

impl HttpClient {
    pub fn new() -> Self {
        Self::build(CONNECT_DEADLINE, &[])
    }

    /// Returns a client with the deadline for connecting and the authorities that `config` gives.
    pub fn under(config: &Config) -> Self {
        Self::build(config.deadlines.connect, &config.tls.trust)
    }

    fn build(deadline: Duration, authorities: &[CertificateDer<'static>]) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(deadline));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.enforce_http(false);
        let roots = HttpsConnectorBuilder::new().with_tls_config(super::trust::trusting(authorities));
        Self {
            connector: roots.https_or_http().enable_http1().wrap_connector(tcp),
            deadline,
            pool: Arc::default(),
        }
    }

    async fn open_socket(&self, uri: Uri) -> Result<Socket, NetError> {
        let connected = tokio::time::timeout(self.deadline, self.connector.clone().oneshot(uri)).await;
        let connected = connected
            .map_err(|_| NetError::Unreachable(format!("no connection within {:?}", self.deadline)))?;
        Ok(match connected.map_err(|error| NetError::connecting(&*error))? {
            MaybeHttpsStream::Http(tcp) => Box::pin(tcp.into_inner()),
            MaybeHttpsStream::Https(tls) => Box::pin(tls.into_inner()),
        })
    }

    /// POSTs `json`, or GETs without it, and reads the whole reply within `deadline`.
    pub async fn fetch(
        &self,
        url: &str,
        json: Option<Bytes>,
        authorization: Option<&HeaderValue>,
        deadline: Duration,
    ) -> Result<FetchedReply, NetError> {
        self.exchange(json_request(url, json, authorization)?, deadline).await
    }

    /// Sends the request, and reads the whole reply within `deadline`.
    pub async fn exchange(
        &self,
        request: Request<Bytes>,
        deadline: Duration,
    ) -> Result<FetchedReply, NetError> {
        fetch(self, request, &RestartSigns::default(), deadline).await
    }
}

#[async_trait]
impl Transport for HttpClient {
    async fn connect(
        &self,
        uri: &Uri,
        restart_signs: &RestartSigns,
    ) -> Result<Box<dyn Connection>, NetError> {
        let origin = uri.scheme().cloned().zip(uri.authority().cloned());
        let origin = origin.ok_or_else(|| NetError::Connect("the URL lacks a scheme or a host".into()))?;
        let socket = match self.pool.take(&origin, restart_signs) {
            Some(socket) => socket,
            None => Box::pin(self.open_socket(uri.clone())).await?,
        };
        Ok(Box::new(PooledConnection { socket, home: (self.pool.clone(), origin) }))
    }
}

#[async_trait]
impl Connection for PooledConnection {
    async fn send(self: Box<Self>, request: Request<Pieces>) -> Result<Response<ReplyBody>, NetError> {
        match ResponseBody::start(self.socket, self.home, request.into_parts()).await {
            Ok(reply) => Ok(reply.map(BodyExt::boxed_unsync)),
            Err(error) if error.get_ref().is_some_and(|cause| cause.is::<MalformedHead>()) => {
                Err(NetError::Malformed(error.to_string()))
            }
            Err(error) => Err(NetError::Broken(root_cause(&error))),
        }
    }
}

impl NetError {
    fn connecting(error: &(dyn Error + 'static)) -> Self {
        use io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkUnreachable, TimedOut};
        let mut causes = std::iter::successors(Some(error), |&error| error.source());
        let cause = causes.find_map(|error| error.downcast_ref::<io::Error>());
        let variant = match cause.map(|cause| (cause.kind(), cause.raw_os_error())) {
            Some((TimedOut | AddrNotAvailable | HostUnreachable | NetworkUnreachable, _)) => {
                Self::Unreachable
            }
            Some((_, Some(code))) if EXHAUSTED.contains(&code) => Self::Exhausted,
            _ => Self::Connect,
        };
        let cause = root_cause(error);
        variant(if cause.contains("InvalidContentType") {
            "it does not speak TLS; try http://".into()
        } else {
            cause
        })
    }
}

fn invalid(why: impl Into<Box<dyn Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests;
