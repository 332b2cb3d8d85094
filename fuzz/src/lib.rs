//! What must hold of our parsers for any input. The fuzz targets and `cargo test` call the same checks.
//!
//! A check panics at a fault. It returns whether the parser accepted the input, so that a test can tell
//! that it did more than watch refusals.

#![cfg(not(test))]

#[path = "../../src"]
#[allow(dead_code, unused_imports, unfulfilled_lint_expectations, reason = "only the parsers are called")]
mod src {
    #[cfg(feature = "lint")]
    pub mod api {
        mod engine;
        pub use engine::*;
    }
    #[cfg(feature = "lint")]
    pub mod lint;
    pub mod wire;
    pub mod net {
        pub mod client {
            pub mod framing;
            pub mod head;

            fn invalid(why: impl ToString) -> std::io::Error {
                std::io::Error::other(why.to_string())
            }
        }
    }
    pub mod routing {
        pub mod fingerprint;

        pub fn blocks(prompt: &fingerprint::Fingerprint) -> Vec<(u64, u64)> {
            prompt.blocks.iter().map(|block| (block.hash, block.end)).collect()
        }
    }
}
#[cfg(feature = "lint")]
use src::api;
use src::wire;

mod edits;
mod events;
mod fingerprint;
mod framing;
mod json;
#[cfg(feature = "lint")]
mod lint;
mod metrics;
mod tree;

#[cfg(feature = "lint")]
pub use lint::check as lint;

/// What a client sends.
pub fn body(input: &[u8]) -> bool {
    let rng = &mut rng_of(input);
    fingerprint::check(input, rng);
    json::check(input, rng)
}

/// What an engine sends.
pub fn reply(input: &[u8]) -> bool {
    let rng = &mut rng_of(input);
    metrics::check(&String::from_utf8_lossy(input), rng);
    framing::check(input, rng) | events::check(input, rng)
}

/// For a check's own choices, so that an input repeats them.
fn rng_of(input: &[u8]) -> fastrand::Rng {
    fastrand::Rng::with_seed(xxhash_rust::xxh3::xxh3_64(input))
}
