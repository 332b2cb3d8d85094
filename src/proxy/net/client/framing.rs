//! Where a reply's body ends, by RFC 9112, wherever the network splits it.

use http::{HeaderMap, Method, StatusCode, header};

/// The state of an incremental decoder for a body. `Ended` and `Invalid` are final.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// So many bytes are still to come, and at least one.
    Length(u64),
    /// The number counts the bytes since the last data. Its overflow ends an endless extension or trailer.
    Chunked(ChunkState, u16),
    UntilClose,
    Ended,
    Invalid,
}

/// The part of the chunked coding that the next byte belongs to. The numbers are the size of the chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChunkState {
    /// The size is `None` before its first digit.
    Size(Option<u64>),
    AfterSize(u64),
    Extension(u64),
    SizeLf(u64),
    /// So many bytes are still to come, and at least one.
    Data(u64),
    DataCr,
    DataLf,
    Trailers,
    TrailerName,
    TrailerValue,
    TrailerLf,
    LastLf,
}

impl Framing {
    pub fn of(method: &Method, status: StatusCode, headers: &HeaderMap) -> Self {
        if method == Method::HEAD || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&status) {
            return Self::Ended;
        }
        if headers.contains_key(header::TRANSFER_ENCODING) {
            let mut codings = list_items(headers, header::TRANSFER_ENCODING)
                .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"));
            // We send no `TE`, so only chunks may come. Any other coding would reach the client without its label.
            return match (codings.next(), codings.next()) {
                (None, _) => Self::UntilClose,
                (Some(only), None) if only.eq_ignore_ascii_case(b"chunked") => {
                    Self::Chunked(ChunkState::Size(None), 0)
                }
                _ => Self::Invalid,
            };
        }
        let mut lengths = list_items(headers, header::CONTENT_LENGTH).map(parse_length);
        match lengths.next() {
            None => Self::UntilClose,
            Some(None) => Self::Invalid,
            Some(first) if lengths.any(|other| other != first) => Self::Invalid,
            Some(Some(0)) => Self::Ended,
            Some(Some(length)) => Self::Length(length),
        }
    }

    /// Adds the body's bytes in `input` to `body`. Returns what lies beyond its end or its first fault.
    pub fn read<'i>(&mut self, mut input: &'i [u8], body: &mut Vec<u8>) -> &'i [u8] {
        while let Some((&byte, rest)) = input.split_first() {
            // It copies up to `most` bytes, and returns how many of them are still to come, if any.
            let mut take = |most: u64| {
                let data;
                (data, input) = input.split_at(most.min(input.len() as u64) as usize);
                body.extend_from_slice(data);
                Some(most - data.len() as u64).filter(|&left| left > 0)
            };
            *self = match *self {
                Self::Length(left) => take(left).map_or(Self::Ended, Self::Length),
                Self::UntilClose => {
                    take(u64::MAX);
                    Self::UntilClose
                }
                Self::Chunked(ChunkState::Data(left), _) => {
                    Self::Chunked(take(left).map_or(ChunkState::DataCr, ChunkState::Data), 0)
                }
                Self::Chunked(chunk, overhead) => {
                    input = rest;
                    match chunk.after(byte).zip(overhead.checked_add(1)) {
                        Some((chunk, overhead)) => Self::Chunked(chunk, overhead),
                        None if chunk == ChunkState::LastLf && byte == b'\n' => Self::Ended,
                        None => Self::Invalid,
                    }
                }
                Self::Ended | Self::Invalid => break,
            };
        }
        input
    }
}

impl ChunkState {
    /// Returns the state after a byte that is not data, or `None` if that byte ends the body or cannot stand here.
    fn after(self, byte: u8) -> Option<Self> {
        Some(match (self, byte) {
            (Self::Size(Some(size)) | Self::AfterSize(size), b' ' | b'\t') => Self::AfterSize(size),
            (Self::Size(Some(size)) | Self::AfterSize(size), b';') => Self::Extension(size),
            (Self::Size(Some(size)) | Self::AfterSize(size) | Self::Extension(size), b'\r') => {
                Self::SizeLf(size)
            }
            (Self::Size(size), digit) => {
                let digit = char::from(digit).to_digit(16)?;
                Self::Size(Some(size.unwrap_or(0).checked_mul(16)? + u64::from(digit)))
            }
            (Self::SizeLf(0) | Self::TrailerLf, b'\n') => Self::Trailers,
            (Self::SizeLf(size), b'\n') => Self::Data(size),
            (Self::DataCr, b'\r') => Self::DataLf,
            (Self::DataLf, b'\n') => Self::Size(None),
            (Self::Trailers, b'\r') => Self::LastLf,
            (Self::TrailerName, b':') => Self::TrailerValue,
            (Self::Trailers | Self::TrailerName, b'!'..=b'9' | b'A'..=b'~') => Self::TrailerName,
            (Self::TrailerValue, b'\r') => Self::TrailerLf,
            (Self::Extension(_) | Self::TrailerValue, _) if byte != b'\n' => self,
            _ => return None,
        })
    }
}

fn parse_length(text: &[u8]) -> Option<u64> {
    // Rust's parser takes a sign, and HTTP does not.
    if text.starts_with(b"+") {
        return None;
    }
    str::from_utf8(text).ok()?.parse().ok()
}

/// Returns the items of a header that is a comma-separated list, in one line or several.
pub fn list_items(headers: &HeaderMap, name: header::HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CHUNKED: Framing = Framing::Chunked(ChunkState::Size(None), 0);

    /// Returns the last state, the body and what is left over.
    fn read(mut framing: Framing, input: &[u8], piece: usize) -> (Framing, Vec<u8>, Vec<u8>) {
        let mut body = Vec::new();
        let rest = input.chunks(piece).flat_map(|piece| framing.read(piece, &mut body).to_vec()).collect();
        (framing, body, rest)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn chunks_give_their_bytes_however_they_are_split(
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..6),
            extension in "(| |;a=b)", trailers in "(x: y\r\n){0,2}", piece in 1..200_usize,
        ) {
            let framed = chunks.iter().map(|data| [format!("{:X}{extension}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat());
            let input: Vec<u8> = framed.flatten().chain(format!("0\r\n{trailers}\r\nnext").bytes()).collect();
            prop_assert_eq!(read(CHUNKED, &input, piece), (Framing::Ended, chunks.concat(), b"next".to_vec()));
            let cut = &input[..input.len() - "\nnext".len()];
            prop_assert!(matches!(read(CHUNKED, cut, piece).0, Framing::Chunked(..)));
        }

        #[test]
        fn no_split_changes_what_any_bytes_mean(input in "[0-3af;\r\n]{0,40}", piece in 1..9_usize, length in 1..50_u64) {
            for framing in [CHUNKED, Framing::Length(length), Framing::UntilClose] {
                prop_assert_eq!(read(framing, input.as_bytes(), piece), read(framing, input.as_bytes(), 99));
            }
        }
    }

    #[test]
    fn what_is_no_chunk_is_invalid_and_the_bytes_before_it_count() {
        let endless = [("1;", "x"), ("1", " "), ("", "0"), ("0\r\n", "a:b\r\n")]
            .map(|(start, more)| start.to_owned() + &more.repeat(70_000));
        let malformed =
            ["\r\n", "g\r\n", "-1\r\n", "1 2\r\n", "1\n", "1;\n", "0\r\nlost\r\n", "10000000000000000\r\n"];
        for fault in malformed.into_iter().chain(endless.iter().map(String::as_str)) {
            let (framing, body, _) = read(CHUNKED, format!("2\r\nok\r\n{fault}").as_bytes(), 7);
            assert_eq!((framing, &body[..]), (Framing::Invalid, &b"ok"[..]), "{fault:.20}");
        }
        assert_eq!(read(CHUNKED, b"1\r\nab\r\n", 7).0, Framing::Invalid);
    }

    #[test]
    fn the_head_says_how_the_body_ends() {
        let (length, coding) = ("content-length", "transfer-encoding");
        for (method, status, headers, framing) in [
            (Method::POST, 200, &[(length, "5")][..], Framing::Length(5)),
            (Method::POST, 200, &[(length, "5, 5"), (length, "5")], Framing::Length(5)),
            (Method::POST, 200, &[(length, "5"), (length, "6")], Framing::Invalid),
            (Method::POST, 200, &[(length, "+5")], Framing::Invalid),
            (Method::POST, 200, &[(length, "0")], Framing::Ended),
            (Method::POST, 200, &[(length, "5"), (coding, "Chunked")], CHUNKED),
            (Method::POST, 200, &[(coding, "gzip, chunked")], Framing::Invalid),
            (Method::POST, 200, &[(coding, "chunked"), (coding, "chunked")], Framing::Invalid),
            (Method::POST, 200, &[(coding, "gzip")], Framing::Invalid),
            (Method::POST, 200, &[(coding, "identity")], Framing::UntilClose),
            (Method::POST, 200, &[], Framing::UntilClose),
            (Method::POST, 204, &[], Framing::Ended),
            (Method::HEAD, 200, &[(length, "5")], Framing::Ended),
        ] {
            let map =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(Framing::of(&method, status.try_into().unwrap(), &map), framing, "{headers:?}");
        }
    }
}
