//! HTTP on sockets: the one client and the one accept loop that everything else uses.

mod activity;
mod client;
mod connection;
mod server;
mod socket;
mod streams;
mod trust;

pub use client::{Client, Exchange, Fetched, NetError, root_cause};
pub use server::{Surplus, Terms, bind, json_reply, room_for_connections, serve, serve_until};
