//! A fleet on a virtual clock: the gateway's own scheduler in front of modelled engines.

pub mod cache;
pub mod engine;
pub mod hardware;
pub mod trace;
