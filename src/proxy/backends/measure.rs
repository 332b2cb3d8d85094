//! The gateway's own measurements of its backends. `docs/measuring.md` says when they are made.

mod client;
mod sampler;

pub use self::client::{MeasuringClient, NoCompletion};
pub use self::sampler::{keep_measuring_samplers, measure_samplers_once};
