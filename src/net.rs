//! HTTP on sockets: the one client and the one accept loop that everything else uses.

mod client;
mod server;

pub use client::{Client, Fetched, NetError};
pub use server::{bind, json_reply, serve, serve_until};
