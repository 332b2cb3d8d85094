//! What must hold of our parsers for any input. The fuzz targets and `cargo test` call the same checks.
//!
//! A check panics at a fault. It returns whether the parser accepted the input, so that a test can tell
//! that it did more than watch refusals.

mod edits;
mod events;
mod fingerprint;
mod framing;
mod json;
mod lint;
mod metrics;
mod tree;

pub use lint::check as lint;

/// Checks the parsers of what a client sends.
pub fn body(input: &[u8]) -> bool {
    let rng = &mut rng_of(input);
    fingerprint::check(input, rng);
    json::check(input, rng)
}

/// Checks the parsers of what an engine sends.
pub fn reply(input: &[u8]) -> bool {
    let rng = &mut rng_of(input);
    metrics::check(&String::from_utf8_lossy(input), rng);
    framing::check(input, rng) | events::check(input, rng)
}

/// Returns a generator seeded by the input, so that an input always repeats a check's random choices.
fn rng_of(input: &[u8]) -> fastrand::Rng {
    fastrand::Rng::with_seed(xxhash_rust::xxh3::xxh3_64(input))
}
