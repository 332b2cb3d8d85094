//! Reads numbers eight bytes at a time: a prompt of token ids is nothing else, and their lengths cannot be
//! predicted.

/// A word with 1 in each of its bytes.
const EACH_BYTE: u64 = u64::MAX / 0xFF;

/// Returns the offset after the number at `start`, if it is valid.
#[inline]
pub fn scan(text: &[u8], start: usize) -> Option<usize> {
    let is = |at: usize, any_of: &[u8]| text.get(at).is_some_and(|byte| any_of.contains(byte));
    let first = start + usize::from(is(start, b"-"));
    let mut at = digits(text, first).filter(|&end| !is(first, b"0") || end == first + 1)?;
    if is(at, b".") {
        at = digits(text, at + 1)?;
    }
    if is(at, b"eE") {
        at = digits(text, at + 1 + usize::from(is(at + 1, b"+-")))?;
    }
    Some(at)
}

/// Returns the items of a valid list, if they are all whole numbers without a sign. They wrap at 2^32.
pub fn naturals(list: &[u8]) -> Option<impl Iterator<Item = u32>> {
    let mut rest = list.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii_start();
    // The test of one chunk has no branch, so that it is vectorised. A list of anything else fails at its first chunk.
    let fits = |chunk: &[u8]| {
        chunk.iter().fold(true, |all, &byte| all & (byte.is_ascii_digit() | (byte <= b' ') | (byte == b',')))
    };
    if !rest.first()?.is_ascii_digit() || !rest.chunks(256).all(fits) {
        return None;
    }
    Some(std::iter::from_fn(move || {
        rest = &rest[rest.iter().position(u8::is_ascii_digit)?..];
        let (values, count) = leading_digits(rest);
        let mut number = eight_digits(values << (64 - 8 * count));
        rest = &rest[count..];
        while let [digit @ b'0'..=b'9', later @ ..] = rest {
            number = number.wrapping_mul(10).wrapping_add(u32::from(digit - b'0'));
            rest = later;
        }
        Some(number)
    }))
}

/// Returns the offset after the digits at `start`, if there is at least one.
#[inline(always)]
fn digits(text: &[u8], start: usize) -> Option<usize> {
    let mut at = start;
    loop {
        let (_, count) = leading_digits(&text[at..]);
        at += count;
        if count < 8 {
            return (at > start).then_some(at);
        }
    }
}

/// Returns the first eight bytes as the values of digits, the first lowest, and how many leading bytes are digits.
#[inline(always)]
fn leading_digits(text: &[u8]) -> (u64, usize) {
    let bytes = text.first_chunk().copied().unwrap_or_else(|| super::string::padded(text));
    let values = u64::from_le_bytes(bytes) ^ (EACH_BYTE * u64::from(b'0'));
    let above_nine = (values.wrapping_add(EACH_BYTE * (0x80 - 10)) | values) & (EACH_BYTE * 0x80);
    (values, above_nine.trailing_zeros() as usize / 8)
}

/// Returns the number that eight digit values spell. It joins neighbours into pairs, then fours, then one number.
#[inline(always)]
fn eight_digits(values: u64) -> u32 {
    let pairs = (values * 10 + (values >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    fours as u32 * 10_000 + (fours >> 32) as u32
}
