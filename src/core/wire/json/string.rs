//! Strings, which are nearly all of a body: where they end, and what their escapes mean.
//!
//! Prose and code have an escape every few words, so stopping at each would cost more than all the
//! rest. They are found 64 bytes at a time, as bit masks (Langdale and Lemire, "Parsing Gigabytes of
//! JSON per Second").

use wide::u8x16;

/// How a value is spelt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// The value is a string without escapes.
    Unescaped,
    /// The value is as [`super::Json::canonical`] would write it.
    Canonical,
    /// The value has `\u` or `\/`, or white space between tokens.
    Loose,
}

const LANES: usize = 16;
const WINDOW: usize = 64;
/// The bytes that `normalise` may read at once: a window, a surrogate pair that starts at its end, and a window
/// after that.
const VIEW: usize = 2 * WINDOW + 12;

/// Returns the offset after the string whose opening quote is at `start`, and its spelling, if it is valid. Its
/// UTF-8 is not checked.
#[inline(always)]
pub fn scan(text: &[u8], start: usize) -> Option<(usize, Spelling)> {
    // Keys and most other values are short and bare.
    if let Some(head) = text[start + 1..].first_chunk::<LANES>() {
        let lanes = u8x16::from_array(*head);
        let first = (stops(lanes) | is(lanes, b'\\')).to_bitmask().trailing_zeros() as usize;
        if head.get(first) == Some(&b'"') {
            return Some((start + first + 2, Spelling::Unescaped));
        }
    }
    scan_windows(text, start + 1)
}

fn scan_windows(text: &[u8], mut at: usize) -> Option<(usize, Spelling)> {
    let mut carry = 0;
    let mut escapes = 0;
    let mut loose = false;
    let mut padded_tail;
    loop {
        let window = match text[at..].first_chunk() {
            Some(window) => window,
            None => {
                // Zeros stop a string that has no end.
                padded_tail = padded::<WINDOW>(&text[at..]);
                &padded_tail
            }
        };
        let escaped = escaped(mask(window, |lanes| is(lanes, b'\\')), &mut carry);
        let stop = mask(window, stops) & !escaped;
        let escaped = escaped & stop.wrapping_sub(1) & !stop;
        escapes |= escaped;
        let common = |lanes| is(lanes, b'n') | is(lanes, b't') | is(lanes, b'"') | is(lanes, b'\\');
        let mut rare = escaped & !mask(window, common);
        while rare != 0 {
            let letter = at + rare.trailing_zeros() as usize;
            rare &= rare - 1;
            match text.get(letter)? {
                b'u' => {
                    hex(&text[letter + 1..])?;
                    loose = true;
                }
                b'/' => loose = true,
                b'r' | b'b' | b'f' => {}
                _ => return None,
            }
        }
        if stop != 0 {
            let end = at + stop.trailing_zeros() as usize;
            let spelling = if loose {
                Spelling::Loose
            } else if escapes == 0 {
                Spelling::Unescaped
            } else {
                Spelling::Canonical
            };
            return (text.get(end) == Some(&b'"')).then_some((end + 1, spelling));
        }
        at += WINDOW;
    }
}

/// Returns the mask of the bytes that follow an odd run of backslashes. `carry` is that bit for a window's first byte.
#[inline(always)]
fn escaped(backslashes: u64, carry: &mut u64) -> u64 {
    const ODD: u64 = 0xAAAA_AAAA_AAAA_AAAA;
    let unescaped = backslashes & !*carry;
    // The borrow of the subtraction runs along each run, and so gives it the parity of its start.
    let alternate = ((unescaped << 1) | ODD).wrapping_sub(unescaped) ^ ODD;
    let escaped = alternate ^ (backslashes | *carry);
    *carry = (alternate & backslashes) >> 63;
    escaped
}

/// Writes valid text with each `\u` and `\/` replaced by its shortest spelling.
///
/// A copy of varying length costs a mispredicted branch. So each copy takes a whole window, and the
/// next overwrites what was too much.
pub fn normalise(text: &[u8], write: &mut impl FnMut(&[u8])) {
    let mut out = [0; 8 * WINDOW];
    let mut length = 0;
    // `read` counts from the window's start, and an escape may take it past the window's end.
    let mut read = 0;
    let mut carry = 0;
    let mut padded_tail;
    for start in (0..text.len()).step_by(WINDOW) {
        let view: &[u8; VIEW] = match text[start..].first_chunk() {
            Some(view) => view,
            None => {
                padded_tail = padded(&text[start..]);
                &padded_tail
            }
        };
        let window = |at: usize| &view[at..].as_chunks::<WINDOW>().0[0];
        let backslashes = mask(window(0), |lanes| is(lanes, b'\\'));
        let escapes = backslashes & !escaped(backslashes, &mut carry);
        let mut loose = escapes & mask(window(1), |lanes| is(lanes, b'u') | is(lanes, b'/'));
        while loose != 0 {
            let at = loose.trailing_zeros() as usize;
            loose &= loose - 1;
            // The second half of a surrogate pair was read with the first.
            let Some(before) = at.checked_sub(read) else { continue };
            let (code, escape_length) = unescape(&view[at..]);
            let (bytes, count) = match u8::try_from(code).ok().and_then(letter_of) {
                Some(letter) => ([b'\\', letter, 0, 0], 2),
                None => utf8(code),
            };
            out[length..][..WINDOW].copy_from_slice(window(read));
            out[length + before..][..4].copy_from_slice(&bytes);
            length += before + count;
            read = at + escape_length;
        }
        out[length..][..WINDOW].copy_from_slice(window(read));
        length += WINDOW.min(text.len() - start).saturating_sub(read);
        read = read.saturating_sub(WINDOW);
        if length + VIEW > out.len() {
            write(&out[..std::mem::take(&mut length)]);
        }
    }
    write(&out[..length]);
}

/// Decodes the text between a valid string's quotes.
pub fn decode(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memchr(b'\\', text) {
        let (code, read) = unescape(&text[at..]);
        let (bytes, count) = utf8(code);
        out.extend_from_slice(&text[..at]);
        out.extend_from_slice(&bytes[..count]);
        text = &text[at + read..];
    }
    out.extend_from_slice(text);
    out
}

pub fn decode_lossy(text: &str) -> String {
    String::from_utf8(decode(text.as_bytes()))
        .unwrap_or_else(|lone| String::from_utf8_lossy(lone.as_bytes()).into_owned())
}

/// Returns the code point of the valid escape that `text` starts with, and the escape's length.
#[inline(always)]
fn unescape(text: &[u8]) -> (u32, usize) {
    let byte = match text[1] {
        b'u' => {
            let unit = hex(&text[2..]).unwrap_or_default();
            let next = || text[6..].strip_prefix(b"\\u").and_then(hex);
            return match (0xD800..0xDC00).contains(&unit).then(next).flatten() {
                Some(low @ 0xDC00..0xE000) => (0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00), 12),
                _ => (unit, 6),
            };
        }
        b'n' => b'\n',
        b't' => b'\t',
        b'r' => b'\r',
        b'b' => 0x08,
        b'f' => 0x0C,
        itself => itself,
    };
    (byte.into(), 2)
}

/// Returns what follows the backslash, for a byte that has an escape of its own.
fn letter_of(byte: u8) -> Option<u8> {
    match byte {
        b'\n' => Some(b'n'),
        b'\t' => Some(b't'),
        b'\r' => Some(b'r'),
        0x08 => Some(b'b'),
        0x0C => Some(b'f'),
        b'"' | b'\\' => Some(byte),
        _ => None,
    }
}

/// Encodes a code point, and returns the bytes and their number. Unlike `char`, it takes a lone surrogate.
#[inline(always)]
fn utf8(code: u32) -> ([u8; 4], usize) {
    let six = |shift: u32| 0x80 | (code >> shift) as u8 & 0x3F;
    match code {
        ..0x80 => ([code as u8, 0, 0, 0], 1),
        0x80..0x800 => ([0xC0 | (code >> 6) as u8, six(0), 0, 0], 2),
        0x800..0x10000 => ([0xE0 | (code >> 12) as u8, six(6), six(0), 0], 3),
        _ => ([0xF0 | (code >> 18) as u8, six(12), six(6), six(0)], 4),
    }
}

/// Returns the value of the four hex digits that `text` starts with.
#[inline(always)]
fn hex(text: &[u8]) -> Option<u32> {
    // A byte that is no hex digit has a negative value.
    const VALUES: [i8; 256] = {
        let mut values = [-1; 256];
        let mut digit = 0;
        while digit < 16 {
            values[b"0123456789abcdef"[digit] as usize] = digit as i8;
            values[b"0123456789ABCDEF"[digit] as usize] = digit as i8;
            digit += 1;
        }
        values
    };
    let [a, b, c, d] = text.first_chunk()?.map(|digit| i32::from(VALUES[usize::from(digit)]));
    u32::try_from(a << 12 | b << 8 | c << 4 | d).ok()
}

pub fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded[..text.len()].copy_from_slice(text);
    padded
}

/// Returns one bit for each byte that passes `test`. The first byte has the lowest.
#[inline(always)]
fn mask(window: &[u8; WINDOW], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let (quarters, _) = window.as_chunks();
    let bits = |quarter: usize| {
        u64::from(test(u8x16::from_array(quarters[quarter])).to_bitmask()) << (quarter * LANES)
    };
    bits(0) | bits(1) | bits(2) | bits(3)
}

/// Marks the quotes, and the control characters that no string may hold.
#[inline(always)]
fn stops(lanes: u8x16) -> u8x16 {
    is(lanes, b'"') | lanes.min(u8x16::splat(0x1F)).simd_eq(lanes)
}

#[inline(always)]
fn is(lanes: u8x16, byte: u8) -> u8x16 {
    lanes.simd_eq(u8x16::splat(byte))
}
