//! The gateway's own measurements of its backends. `docs/measuring.md` says when they are made.

mod client;
mod fingerprint;
mod sampler;
mod weights;

pub use self::client::{MeasuringClient, NoCompletion};
pub use self::fingerprint::{Fingerprinting, NoFingerprint, fingerprint_once};
pub use self::sampler::{keep_measuring_samplers, measure_samplers_once};
pub use self::weights::keep_fingerprinting;
