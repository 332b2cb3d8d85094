//! The seam between the gateway and the network. The gateway reaches its backends only through a [`Transport`], so a
//! test can put engines that live in memory behind it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use ulid::Ulid;

use super::client::{NetError, root_cause};
use crate::core::journal::REQUEST_ID_HEADER;
use crate::core::wire::pieces::Pieces;

pub(super) const MAX_FETCHED: usize = 32 << 20;
/// The `x-request-id` of every request that the gateway makes by itself starts with this, and no other does.
pub const OWN_ID_PREFIX: &str = "tokenweir-";

/// The body of a reply. Dropping it before its end closes the connection.
pub type ReplyBody = UnsyncBoxBody<Bytes, io::Error>;

/// Connecting is a step of its own, so that the caller knows for certain whether anything was sent, and can check the
/// backend once more just before it sends.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Returns an idle connection to the host of `uri`, or a new one. If the peer has closed an idle connection without
    /// notice, that is counted in `restart_signs`.
    async fn connect(&self, uri: &Uri, restart_signs: &RestartSigns)
    -> Result<Box<dyn Connection>, NetError>;
}

#[async_trait]
pub trait Connection: Send {
    /// Returns at the head of the reply. Dropping the future closes the connection.
    async fn send(self: Box<Self>, request: Request<Pieces>) -> Result<Response<ReplyBody>, NetError>;
}

/// Counts the signs that a peer may have restarted. The count never falls.
#[derive(Default)]
pub struct RestartSigns {
    /// Peers at one origin share their idle connections, so a dropped one counts for them all, whichever finds it.
    dropped_connections: Arc<AtomicU64>,
    others: AtomicU64,
}

/// A reply that was read to its end.
pub struct FetchedReply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl RestartSigns {
    /// Returns the count for another peer at the same origin.
    pub fn for_same_origin(&self) -> Self {
        Self { dropped_connections: self.dropped_connections.clone(), others: AtomicU64::new(0) }
    }

    pub fn add_dropped_connection(&self) {
        self.dropped_connections.fetch_add(1, Ordering::SeqCst);
    }

    /// Adds a sign that concerns this peer alone.
    pub fn add(&self) {
        self.others.fetch_add(1, Ordering::SeqCst);
    }

    pub fn count(&self) -> u64 {
        self.dropped_connections.load(Ordering::SeqCst) + self.others.load(Ordering::SeqCst)
    }
}

/// Returns a new id for a request of the gateway's own. vLLM takes it for the request's id, so no two may be alike.
pub fn own_request_id() -> String {
    format!("{OWN_ID_PREFIX}{}", Ulid::generate())
}

/// Returns a request of the gateway's own with this id. It POSTs `json`, or GETs without it.
pub fn own_request(
    id: &str,
    url: &str,
    json: Option<Bytes>,
    authorization: Option<&HeaderValue>,
) -> Result<Request<Bytes>, NetError> {
    let mut request = json_request(url, json, authorization)?;
    let id = HeaderValue::try_from(id).map_err(|error| NetError::Connect(error.to_string()))?;
    request.headers_mut().insert(REQUEST_ID_HEADER, id);
    Ok(request)
}

/// Returns a request that POSTs `json`, or a GET without it.
pub(super) fn json_request(
    url: &str,
    json: Option<Bytes>,
    authorization: Option<&HeaderValue>,
) -> Result<Request<Bytes>, NetError> {
    let mut request = Request::builder().uri(url).header(header::ACCEPT_ENCODING, "identity");
    if json.is_some() {
        request = request.method(Method::POST).header(header::CONTENT_TYPE, "application/json");
    }
    if let Some(authorization) = authorization {
        request = request.header(header::AUTHORIZATION, authorization);
    }
    request.body(json.unwrap_or_default()).map_err(|error| NetError::Connect(error.to_string()))
}

/// Sends the request, and reads the whole reply within `deadline`.
pub async fn fetch(
    transport: &dyn Transport,
    request: Request<Bytes>,
    restart_signs: &RestartSigns,
    deadline: Duration,
) -> Result<FetchedReply, NetError> {
    let exchange = async {
        let connection = transport.connect(request.uri(), restart_signs).await?;
        let (head, body) = connection.send(request.map(Into::into)).await?.into_parts();
        match Limited::new(body, MAX_FETCHED).collect().await {
            Ok(body) => {
                Ok(FetchedReply { status: head.status, headers: head.headers, body: body.to_bytes() })
            }
            Err(error) if error.is::<LengthLimitError>() => Err(NetError::TooLarge),
            Err(error) => Err(NetError::Broken(root_cause(&*error))),
        }
    };
    let fetched = tokio::time::timeout(deadline, exchange).await.map_err(|_| NetError::Timeout(deadline))?;
    if matches!(fetched, Err(NetError::Broken(_))) {
        restart_signs.add_dropped_connection();
    }
    fetched
}
