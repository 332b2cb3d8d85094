//! A gateway in front of vLLM and SGLang: what you asked for is what ran, or you are told; and
//! afterwards you can prove it.
//!
//! The product is the `tokenweir` command, so the library's whole public API is [`run`].
//! `docs/architecture.md` explains the modules.

mod admin;
mod api;
mod audit;
mod cli;
mod config;
mod drift;
mod experiment;
mod fleet;
mod gateway;
mod lint;
mod mock;
mod net;
mod probe;
mod record;
mod report;
mod routing;
mod sampling;
mod simulate;
mod sync;
mod telemetry;
mod wire;

pub use cli::run;
