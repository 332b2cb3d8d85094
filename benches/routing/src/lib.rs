//! The gateway's own pure modules, which its library does not export. Their tests run there.
#![allow(clippy::new_without_default, clippy::len_without_is_empty, reason = "no public API")]

#[path = "../../../src"]
mod src {
    pub mod routing;
    pub mod simulate;
    pub mod wire;
}

pub use src::*;
