//! HTTP on sockets: the one client and the one accept loop that everything else uses.

pub mod backoff;
pub mod client;
mod connection;
mod exchange;
mod server;
mod shared_bound;
mod socket;
mod state;
mod stream_executor;
mod transport;
mod trust;

use bytes::Bytes;
pub use client::{HttpClient, NetError, root_cause};
pub use exchange::Exchange;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
pub use server::{
    AfterKeyless, ConnectionSettings, OverLimit, bind, room_for_connections, serve, serve_until,
};
pub use shared_bound::{BoundKind, PushOut, SharedBound, Stake};
pub use transport::{
    Connection, FetchedReply, OWN_ID_PREFIX, ReplyBody, RestartSigns, Transport, fetch, own_request,
    own_request_id,
};

pub fn json_reply(status: StatusCode, body: &serde_json::Value) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::from(body.to_string()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}
