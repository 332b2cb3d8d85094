//! What a benchmark over sockets needs: servers to start, a client for them, and traffic.

pub mod client;
pub mod process;
pub mod server;
