//! Finds out from an engine's output what really ran. `docs/measuring.md` has the methods and their limits.

pub mod defaults;
pub mod logprobs;
pub mod sampler;
mod short_id;
pub mod weights;

pub use self::short_id::ShortId;
