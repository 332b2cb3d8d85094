//! Formats on the wire: bytes in, slices of the same bytes out.

pub mod edit;
pub mod exposition;
pub mod json;
pub mod pieces;
pub mod sse;
