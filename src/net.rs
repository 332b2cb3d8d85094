//! HTTP on sockets: the one client and the one accept loop that everything else uses.

mod activity;
mod client;
mod connection;
mod server;
mod socket;
mod streams;
mod trust;

use bytes::Bytes;
pub use client::{Client, Exchange, Fetched, NetError, root_cause};
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
pub use server::{Surplus, Terms, bind, room_for_connections, serve, serve_until};

pub fn json_reply(status: StatusCode, body: &serde_json::Value) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::from(body.to_string()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}
