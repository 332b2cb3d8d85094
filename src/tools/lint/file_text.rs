//! Decodes a file, and makes edits of its text in its original bytes.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

use super::fix::TextEdit;

/// A file's bytes and the text that they decode to.
pub struct FileText<'a> {
    /// The text, without a byte-order mark. Bytes that are not UTF-8 appear as U+FFFD. Metric names are
    /// ASCII, so a file in a legacy code page can still be checked.
    pub text: Cow<'a, str>,
    bytes: &'a [u8],
    encoding: &'static Encoding,
    is_lossy: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error("it has NUL bytes, as binary files and UTF-16 without a byte-order mark do; save it as UTF-8")]
    Nul,
    #[error("it is not valid UTF-16; save it as UTF-8")]
    InvalidUtf16,
    #[error("the fix would have to copy text that is not UTF-8; save the file as UTF-8")]
    LossyEdit,
}

impl<'a> FileText<'a> {
    /// Decodes UTF-8, or UTF-16 that starts with a byte-order mark.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, TextError> {
        let (text, encoding, is_lossy) = UTF_8.decode(bytes);
        if text.contains('\0') {
            return Err(TextError::Nul);
        }
        if is_lossy && encoding != UTF_8 {
            return Err(TextError::InvalidUtf16);
        }
        Ok(Self { text, bytes, encoding, is_lossy })
    }

    /// Returns the file's bytes with the edits made. Every byte outside an edit is copied, never encoded
    /// again.
    ///
    /// The edits must be in the order of the text. One that overlaps an earlier one is skipped.
    pub fn edited<'e>(&self, edits: impl IntoIterator<Item = &'e TextEdit>) -> Result<Vec<u8>, TextError> {
        let mark_len = Encoding::for_bom(self.bytes).map_or(0, |(_, length)| length);
        let (mark, mut rest) = self.bytes.split_at(mark_len);
        let mut edited = mark.to_vec();
        // `rest` holds the bytes of the text from this offset on.
        let mut offset = 0;
        for edit in edits {
            let Some(unchanged) = self.text.get(offset..edit.span.start) else { continue };
            if self.is_lossy && edit.text.contains(char::REPLACEMENT_CHARACTER) {
                return Err(TextError::LossyEdit);
            }
            let (kept, after) = rest.split_at(self.source_len(unchanged, rest));
            edited.extend_from_slice(kept);
            edited.extend(self.encode(&edit.text));
            rest = &after[self.source_len(&self.text[edit.span.clone()], after)..];
            offset = edit.span.end;
        }
        edited.extend_from_slice(rest);
        Ok(edited)
    }

    /// Returns how many bytes at the start of `source` were decoded to `text`.
    fn source_len(&self, text: &str, source: &[u8]) -> usize {
        if self.encoding != UTF_8 {
            return 2 * text.encode_utf16().count();
        }
        // U+FFFD takes three bytes and replaces at most three, so the source is never the longer of the two.
        let source = &source[..source.len().min(text.len())];
        let mut length = 0;
        let mut remaining = text.len();
        for chunk in source.utf8_chunks() {
            if remaining <= chunk.valid().len() {
                break;
            }
            length += chunk.valid().len() + chunk.invalid().len();
            remaining -= chunk.valid().len() + char::REPLACEMENT_CHARACTER.len_utf8();
        }
        length + remaining
    }

    /// Encodes new text as the file is encoded. encoding_rs has no encoder for UTF-16.
    fn encode(&self, text: &str) -> Vec<u8> {
        if self.encoding == UTF_8 {
            return text.into();
        }
        let to_bytes = if self.encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
        text.encode_utf16().flat_map(to_bytes).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn edits_leave_any_bytes_around_them_alone(
            gaps in prop::collection::vec(prop::collection::vec(0x70..=0xF7_u8, 0..12), 1..5),
        ) {
            let before = gaps.join(&b"OLD"[..]);
            let file = FileText::decode(&before).unwrap();
            let names = file.text.match_indices("OLD");
            let edits: Vec<_> = names.map(|(at, _)| TextEdit { span: at..at + 3, text: "NEWER".into() }).collect();
            prop_assert_eq!(file.edited(&edits).unwrap(), gaps.join(&b"NEWER"[..]));
        }
    }
}
