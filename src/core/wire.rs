//! Formats on the wire: bytes in, slices of the same bytes out.

pub mod edit;
pub mod exposition;
pub mod json;
pub mod pieces;
pub mod sse;

/// Returns whether `c` is a control character or a bidirectional override. Text from outside must not bring
/// one to a terminal.
pub fn is_control_or_bidi(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
