//! A gateway in front of vLLM and SGLang: what you asked for is what ran, or you are told; and
//! afterwards you can prove it.
//!
//! The product is the `tokenweir` command, so the library's whole stable API is [`run`].
//! `docs/architecture.md` explains the modules.

mod cli;
mod core;
mod proxy;
mod tools;

pub use cli::run;

/// The parts that this repository's fuzz targets, benchmarks and tests call. Any release may change them.
#[doc(hidden)]
pub mod unstable {
    pub use crate::core::{routing, wire};
    pub use crate::proxy::net::client::{framing, head};
    pub use crate::tools::{lint, simulate};
}
