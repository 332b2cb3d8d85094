//! The slow work on closed segments, away from the writer: compression and retention.

use std::fs;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::chain::{EntryJson, InternalEntry};
use super::error::IoContext;
use super::queue::WriteQueue;
use super::segment::{self, COMPRESSED, PARTIAL, SegmentFile};
use crate::core::config;
use crate::core::record::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A partial file that nobody has written to for this long belongs to a process that died.
const STALE_PARTIAL: Duration = Duration::from_secs(3600);
/// At most this many segments are held open for another try at compression. Further ones wait for the next start.
const MAX_RETRIES_HELD: usize = 64;
const NAMES_PER_LINE: usize = 1000;
const ZSTD_LEVEL: i32 = 3;

#[derive(Debug, thiserror::Error)]
enum UpkeepError {
    #[error("{} cannot be compressed: {source}", path.display())]
    Compress { path: PathBuf, source: io::Error },
    #[error("old segments cannot be deleted: {0}")]
    Delete(#[source] io::Error),
}

/// Compresses each segment that is `closed`, and deletes expired ones, until the writer ends.
pub fn run(config: &config::Audit, closed: &Receiver<SegmentFile>, queue: &WriteQueue) {
    let mut next_sweep = Instant::now();
    let mut to_retry = Vec::new();
    // Each holds the first error since the last sweep began.
    let mut compressed = Ok(());
    let mut deleted = Ok(());
    loop {
        match closed.recv_timeout(next_sweep.saturating_duration_since(Instant::now())) {
            Ok(segment) => compressed = compressed.and(compress_or_keep(segment, &mut to_retry)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if Instant::now() >= next_sweep {
            deleted = sweep(config, queue).map_err(UpkeepError::Delete);
            compressed = Ok(());
            for segment in std::mem::take(&mut to_retry) {
                compressed = compressed.and(compress_or_keep(segment, &mut to_retry));
            }
            next_sweep = Instant::now() + SWEEP_EVERY;
        }
        let error = compressed.as_ref().and(deleted.as_ref()).err();
        queue.state.upkeep_error.store(error.map(|error| Arc::new(error.to_string())));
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

/// Deletes stale partial files, and the compressed segments that are older than `retain`.
fn sweep(config: &config::Audit, queue: &WriteQueue) -> io::Result<()> {
    let files = segment::files(&config.dir)?;
    let now = SystemTime::now();
    let is_partial = |path: &Path| {
        [segment::PLAIN, COMPRESSED]
            .iter()
            .any(|suffix| segment::name_of(path, &format!("{suffix}{PARTIAL}")).is_some())
    };
    for path in &files {
        if is_partial(path) && is_older(path, now - STALE_PARTIAL) {
            fs::remove_file(path).ok();
        }
    }
    let Some(cutoff) = config.retain.and_then(|retain| now.checked_sub(retain)) else { return Ok(()) };
    let before = Time(Timestamp::try_from(cutoff).map_err(io::Error::other)?);
    let mut expired = Vec::new();
    for path in &files {
        if let Some(name) = segment::name_of(path, COMPRESSED)
            && is_older(path, cutoff)
        {
            expired.push(name.to_owned());
        }
    }
    let mut removed = Ok(());
    for deleted in expired.chunks(NAMES_PER_LINE) {
        // The line comes first, so that a crash never leaves a deletion unexplained.
        if !queue.sync(Some(EntryJson::new(&InternalEntry::Retention {
            time: Time(Timestamp::now()),
            before,
            deleted,
        }))) {
            return Err(io::Error::other("the line that says so cannot be written"));
        }
        for path in deleted.iter().map(|name| config.dir.join(format!("{name}{COMPRESSED}"))) {
            // Another replica may have been first.
            if let Err(error) = fs::remove_file(&path)
                && error.kind() != io::ErrorKind::NotFound
            {
                removed = Err(error).with_context(|| path.display().to_string());
            }
        }
    }
    removed
}

fn is_older(path: &Path, time: SystemTime) -> bool {
    fs::metadata(path).and_then(|metadata| metadata.modified()).is_ok_and(|modified| modified < time)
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
