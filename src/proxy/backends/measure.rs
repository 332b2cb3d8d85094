//! The gateway's own measurements of its backends. `docs/measuring.md` says when they are made.

mod client;

pub use self::client::{MeasuringClient, NoCompletion};
