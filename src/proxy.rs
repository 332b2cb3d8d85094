//! The running gateway: sockets, tasks, locks and the clock, around the decisions of [`crate::core`].

pub mod admin;
pub mod audit;
pub mod backends;
pub mod gateway;
pub mod net;
pub mod otel;
pub mod services;
pub mod telemetry;
