//! The thread that does the slow work on closed segments, away from the writer: compression and retention.

use std::fs;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::queue::WriterState;
use super::retention::Retention;
use super::segment::{self, SegmentFile};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// While the log cannot be written, retention looks for room this often.
const POLL_EVERY: Duration = Duration::from_secs(1);
/// At most this many segments are held open for another try at compression. Further ones wait for the next start.
const MAX_RETRIES_HELD: usize = 64;
const ZSTD_LEVEL: i32 = 3;

pub struct Upkeep {
    pub retention: Retention,
    /// The closed segments that are still plain. This process holds their locks.
    pub uncompressed: Vec<SegmentFile>,
}

#[derive(Debug, thiserror::Error)]
enum UpkeepError {
    #[error("{} cannot be compressed: {source}", path.display())]
    Compress { path: PathBuf, source: io::Error },
    #[error("old segments cannot be deleted: {0}")]
    Delete(#[source] io::Error),
}

impl Upkeep {
    /// Deletes what retention no longer keeps, and returns whether there was any.
    pub fn sweep(&mut self) -> io::Result<bool> {
        let swept = self.retention.sweep(&self.uncompressed);
        // A deleted file takes up its room until it is closed.
        self.uncompressed.retain(|segment| segment.path.exists());
        swept
    }

    /// Compresses each segment that is `closed`, and applies retention, until the writer ends.
    pub fn run(mut self, closed: &Receiver<SegmentFile>, state: &WriterState) {
        let mut next_sweep = Instant::now();
        let mut should_retry = true;
        // It holds the first error since the last retry began.
        let mut compressed = Ok(());
        let mut deleted = Ok(());
        let mut newly_closed = Vec::new();
        loop {
            let is_due = Instant::now() >= next_sweep;
            if is_due {
                next_sweep = Instant::now() + SWEEP_EVERY;
            }
            let has_grown = !newly_closed.is_empty();
            should_retry |= is_due;
            // A start finds only plain segments, so those of ended processes stay plain until one of ours names them.
            if should_retry && state.has_begun.load(Relaxed) {
                should_retry = false;
                compressed = Ok(());
                newly_closed.append(&mut self.uncompressed);
            }
            for segment in newly_closed.drain(..) {
                compressed = compressed.and(compress_or_keep(segment, &mut self.uncompressed));
            }
            let lacks_room = state.write_error.load().is_some();
            if is_due
                || lacks_room
                || self.retention.owes_a_line()
                || has_grown && self.retention.bounds_size()
            {
                let swept = self.sweep();
                should_retry |= matches!(swept, Ok(true));
                deleted = swept.map(drop).map_err(UpkeepError::Delete);
            }
            let error = compressed.as_ref().and(deleted.as_ref()).err();
            state.upkeep_error.store(error.map(|error| Arc::new(error.to_string())));
            match closed.recv_timeout(POLL_EVERY) {
                Ok(segment) => newly_closed.extend([segment].into_iter().chain(closed.try_iter())),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

/// A segment that cannot be compressed stays plain and readable, and goes into `to_retry`.
fn compress_or_keep(segment: SegmentFile, to_retry: &mut Vec<SegmentFile>) -> Result<(), UpkeepError> {
    // Somebody has moved it away, and would not want it back.
    if !segment.path.exists() {
        return Ok(());
    }
    let Err(source) = compress(&segment) else { return Ok(()) };
    let path = segment.path.clone();
    if to_retry.len() < MAX_RETRIES_HELD {
        to_retry.push(segment);
    }
    Err(UpkeepError::Compress { path, source })
}

fn compress(segment: &SegmentFile) -> io::Result<()> {
    let mut file = &segment.file;
    let path = &segment.path;
    file.rewind()?;
    segment::create_atomically(&path.with_added_extension("zst"), |target| {
        let mut encoder = zstd::Encoder::new(target, ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        io::copy(&mut file, &mut encoder)?;
        // Retention goes by the time of the last line.
        encoder.finish()?.set_modified(file.metadata()?.modified()?).ok();
        Ok(())
    })?;
    fs::remove_file(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_that_was_moved_away_does_not_come_back() {
        let dir = tempfile::tempdir().unwrap();
        let segment = SegmentFile::create(dir.path().join("a.jsonl"), b"{}\n").unwrap();
        fs::remove_file(&segment.path).unwrap();
        compress_or_keep(segment, &mut Vec::new()).unwrap();
        assert_eq!(segment::files(dir.path()).unwrap().len(), 0);
    }

    #[test]
    fn a_segment_that_cannot_be_compressed_is_named_and_kept_for_another_try() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.jsonl");
        let mut to_retry = Vec::new();
        let target = path.with_added_extension("zst");
        fs::create_dir(&target).unwrap();
        let why =
            compress_or_keep(SegmentFile::create(path.clone(), b"{}\n").unwrap(), &mut to_retry).unwrap_err();
        assert!(why.to_string().contains("a.jsonl cannot be compressed") && path.exists(), "{why}");
        fs::remove_dir(&target).unwrap();
        compress_or_keep(to_retry.pop().unwrap(), &mut to_retry).unwrap();
        assert_eq!(
            (zstd::decode_all(fs::File::open(target).unwrap()).unwrap(), path.exists()),
            (b"{}\n".to_vec(), false)
        );
    }
}
