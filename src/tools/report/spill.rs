//! Rows set aside on disk in partitions, by a hash of their key, so that a join holds one partition at a time.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

pub const PARTITIONS: usize = 256;
/// The bytes that each partition holds in memory before they go to the file.
const CHUNK_SIZE: usize = 8 << 10;

pub struct SpillFile {
    partitions: Vec<Partition>,
    /// The file has no name, so it goes with the process. A small log never needs it.
    file: Option<File>,
    written: u64,
}

#[derive(Clone, Default)]
struct Partition {
    /// The offset and length of each chunk in the file.
    chunks: Vec<(u64, usize)>,
    tail: Vec<u8>,
}

/// A row's bytes, taken from the front.
pub struct SpillRow<'a>(&'a [u8]);

impl SpillFile {
    /// Adds a row. `key` must be a hash, and the fields together must be shorter than a chunk.
    pub fn push(&mut self, key: u128, fields: &[&[u8]]) -> io::Result<()> {
        let partition = &mut self.partitions[key as usize % PARTITIONS];
        let length = size_of::<u128>() + fields.iter().map(|field| field.len()).sum::<usize>();
        if partition.tail.len() + size_of::<u16>() + length > CHUNK_SIZE {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            file.write_all(&partition.tail)?;
            partition.chunks.push((self.written, partition.tail.len()));
            self.written += partition.tail.len() as u64;
            partition.tail.clear();
        }
        partition.tail.reserve_exact(CHUNK_SIZE - partition.tail.len());
        partition.tail.extend((length as u16).to_le_bytes());
        partition.tail.extend(key.to_le_bytes());
        for field in fields {
            partition.tail.extend_from_slice(field);
        }
        Ok(())
    }

    /// Visits the rows of one partition, in the order in which they came.
    pub fn for_each_row(&self, partition: usize, mut visit: impl FnMut(u128, SpillRow)) -> io::Result<()> {
        let mut rows = |mut bytes: &[u8]| {
            while let Some((length, rest)) = bytes.split_first_chunk()
                && let Some((row, rest)) = rest.split_at_checked(u16::from_le_bytes(*length).into())
            {
                let mut row = SpillRow(row);
                visit(u128::from_le_bytes(row.take()), row);
                bytes = rest;
            }
        };
        let Partition { chunks, tail } = &self.partitions[partition];
        if let Some(file) = &self.file {
            let mut chunk = [0; CHUNK_SIZE];
            for &(offset, length) in chunks {
                file.read_exact_at(&mut chunk[..length], offset)?;
                rows(&chunk[..length]);
            }
        }
        rows(tail);
        Ok(())
    }
}

impl Default for SpillFile {
    fn default() -> Self {
        Self { partitions: vec![Partition::default(); PARTITIONS], file: None, written: 0 }
    }
}

impl<'a> SpillRow<'a> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.0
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
        let mut spill = SpillFile::default();
        let text = |number: u32| "é".repeat(number as usize % 40);
        for number in 0..5000_u32 {
            spill.push((number % 2).into(), &[&number.to_le_bytes(), text(number).as_bytes()]).unwrap();
        }
        assert!(spill.written > 0);
        let mut rows = Vec::new();
        let keep =
            |key, mut row: SpillRow| rows.push((key, u32::from_le_bytes(row.take()), row.text().to_owned()));
        spill.for_each_row(1, keep).unwrap();
        assert_eq!(rows, (1..5000).step_by(2).map(|number| (1, number, text(number))).collect::<Vec<_>>());
    }
}
