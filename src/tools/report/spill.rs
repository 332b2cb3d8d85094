//! Rows set aside on disk in parts, by a hash of their key, so that a join holds one part at a time.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

pub const PARTS: usize = 256;
/// What each part holds in memory before it goes to the file.
const CHUNK: usize = 8 << 10;

pub struct Spill {
    parts: Vec<Part>,
    /// Nameless, so it goes with the process. A small log never needs it.
    file: Option<File>,
    written: u64,
}

#[derive(Clone, Default)]
struct Part {
    /// Offset and length in the file.
    chunks: Vec<(u64, usize)>,
    tail: Vec<u8>,
}

/// A row's bytes, taken from the front.
pub struct Row<'a>(&'a [u8]);

impl Spill {
    /// `key` must be a hash. The fields together must be shorter than a chunk.
    pub fn push(&mut self, key: u128, fields: &[&[u8]]) -> io::Result<()> {
        let part = &mut self.parts[key as usize % PARTS];
        let length = size_of::<u128>() + fields.iter().map(|field| field.len()).sum::<usize>();
        if part.tail.len() + size_of::<u16>() + length > CHUNK {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            file.write_all(&part.tail)?;
            part.chunks.push((self.written, part.tail.len()));
            self.written += part.tail.len() as u64;
            part.tail.clear();
        }
        part.tail.reserve_exact(CHUNK - part.tail.len());
        part.tail.extend((length as u16).to_le_bytes());
        part.tail.extend(key.to_le_bytes());
        fields.iter().for_each(|field| part.tail.extend_from_slice(field));
        Ok(())
    }

    /// The rows of one part, in the order in which they came.
    pub fn each(&self, part: usize, mut visit: impl FnMut(u128, Row)) -> io::Result<()> {
        let mut rows = |mut bytes: &[u8]| {
            while let Some((length, rest)) = bytes.split_first_chunk()
                && let Some((row, rest)) = rest.split_at_checked(u16::from_le_bytes(*length).into())
            {
                let mut row = Row(row);
                visit(u128::from_le_bytes(row.take()), row);
                bytes = rest;
            }
        };
        let Part { chunks, tail } = &self.parts[part];
        if let Some(file) = &self.file {
            let mut chunk = [0; CHUNK];
            for &(offset, length) in chunks {
                file.read_exact_at(&mut chunk[..length], offset)?;
                rows(&chunk[..length]);
            }
        }
        rows(tail);
        Ok(())
    }
}

impl Default for Spill {
    fn default() -> Self {
        Self { parts: vec![Part::default(); PARTS], file: None, written: 0 }
    }
}

impl<'a> Row<'a> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    pub fn text(self) -> &'a str {
        str::from_utf8(self.0).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_whole_and_in_order_from_file_and_memory() {
        let mut spill = Spill::default();
        let text = |number: u32| "é".repeat(number as usize % 40);
        for number in 0..5000_u32 {
            spill.push((number % 2).into(), &[&number.to_le_bytes(), text(number).as_bytes()]).unwrap();
        }
        assert!(spill.written > 0);
        let mut rows = Vec::new();
        let keep =
            |key, mut row: Row| rows.push((key, u32::from_le_bytes(row.take()), row.text().to_owned()));
        spill.each(1, keep).unwrap();
        assert_eq!(rows, (1..5000).step_by(2).map(|number| (1, number, text(number))).collect::<Vec<_>>());
    }
}
