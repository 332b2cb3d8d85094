//! The segment that is being written, and what to do when another program, such as logrotate, has altered its file.

use std::cmp::Ordering;
use std::fs;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

use jiff::Timestamp;

use super::error::is_lack_of_room;
use super::segment::SegmentFile;
use super::sink::count_lines;

pub struct OpenSegment {
    pub segment: SegmentFile,
    /// The bytes and the lines that are synced.
    pub size: u64,
    lines: u64,
    /// The bytes that have been written since.
    unsynced: usize,
    pub created: Timestamp,
    /// When its first entry was synced.
    pub first_entry: Option<Instant>,
}

/// What another program has done to the file.
pub enum Alteration {
    /// It renamed, deleted or replaced the file, which has been put back whole.
    Displaced,
    /// It added bytes, which have been cut off again.
    Extended,
    /// It truncated the file, or removed it from a disk that has no room for a copy. The segment cannot go on.
    Destroyed { lost_lines: u64 },
}

impl OpenSegment {
    pub fn create(path: PathBuf, start: &[u8], created: Timestamp) -> io::Result<Self> {
        let segment = SegmentFile::create(path, start)?;
        let (size, lines) = (start.len() as u64, count_lines(start));
        Ok(Self { segment, size, lines, unsynced: 0, created, first_entry: None })
    }

    /// Writes what is new in `batch`, which is all the text since the last sync.
    pub fn write(&mut self, batch: &[u8]) -> io::Result<()> {
        self.segment.file.write_all(&batch[self.unsynced..])?;
        self.unsynced = batch.len();
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.segment.file.sync_data()
    }

    /// Takes `batch` as part of the segment, once it is synced and [`Self::mend`] has found nothing.
    pub fn accept(&mut self, batch: &[u8]) {
        self.size += batch.len() as u64;
        self.lines += count_lines(batch);
        self.unsynced = 0;
    }

    /// Goes back to the last synced line.
    pub fn roll_back(&mut self) -> io::Result<()> {
        self.unsynced = 0;
        // A file that was truncated must not grow again, by zeros.
        if self.segment.file.metadata()?.len() > self.size {
            self.segment.file.set_len(self.size)?;
        }
        Ok(())
    }

    /// Checks that the file is in its place with all that was written, and mends what it can.
    /// After an alteration, `batch` has to be written and synced again.
    pub fn mend(&mut self, batch: &[u8]) -> io::Result<Option<Alteration>> {
        let length = self.segment.file.metadata()?.len();
        match length.cmp(&(self.size + self.unsynced as u64)) {
            Ordering::Less => {
                let kept_lines = self.close_truncated(length, &batch[..self.unsynced])?;
                Ok(Some(Alteration::Destroyed { lost_lines: self.lines.saturating_sub(kept_lines) }))
            }
            Ordering::Greater => self.roll_back().map(|()| Some(Alteration::Extended)),
            Ordering::Equal if self.segment.is_in_place()? => Ok(None),
            Ordering::Equal => {
                self.roll_back()?;
                match self.segment.put_back() {
                    Ok(()) => Ok(Some(Alteration::Displaced)),
                    // Somebody may have deleted it to make room, which closing it gives them.
                    Err(error) if is_lack_of_room(&error) => {
                        Ok(Some(Alteration::Destroyed { lost_lines: self.lines }))
                    }
                    Err(error) => Err(error),
                }
            }
        }
    }

    /// Cuts off the `unsynced` lines that were written after the truncation, and returns how many lines remain.
    fn close_truncated(&self, mut length: u64, unsynced: &[u8]) -> io::Result<u64> {
        let mut file = &self.segment.file;
        for line in unsynced.split_inclusive(|byte| *byte == b'\n').rev() {
            let Some(start) = length.checked_sub(line.len() as u64) else { break };
            let mut found = vec![0; line.len()];
            file.read_exact_at(&mut found, start)?;
            if found != line {
                break;
            }
            length = start;
        }
        file.set_len(length.min(self.size))?;
        if length == 0 && self.segment.is_in_place()? {
            fs::remove_file(&self.segment.path)?;
        }
        file.rewind()?;
        let mut reader = BufReader::new(file);
        let mut lines = 0;
        while let text @ [_, ..] = reader.fill_buf()? {
            let count = text.len();
            lines += count_lines(text);
            reader.consume(count);
        }
        Ok(lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYNCED: &[u8] = b"one\ntwo\n";
    const BATCH: &[u8] = b"three\nfour\n";

    #[test]
    fn a_truncation_shows_and_is_counted_wherever_it_falls_among_the_writes() {
        for (written_before, kept, lost) in
            [(0, 0, 2), (6, 0, 2), (11, 0, 2), (0, 4, 1), (6, 4, 1), (11, 10, 0)]
        {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("a.jsonl");
            let mut open = OpenSegment::create(path.clone(), SYNCED, Timestamp::now()).unwrap();
            open.write(&BATCH[..written_before]).unwrap();
            fs::File::options().write(true).open(&path).unwrap().set_len(kept as u64).unwrap();
            open.write(BATCH).unwrap();
            let found = open.mend(BATCH).unwrap();
            assert!(matches!(found, Some(Alteration::Destroyed { lost_lines }) if lost_lines == lost));
            assert_eq!(fs::read(&path).ok(), (kept > 0).then(|| SYNCED[..kept.min(SYNCED.len())].to_vec()));
        }
    }
}
