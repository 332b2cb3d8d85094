//! The slow work on closed segments, away from the writer: compression and retention.

use std::fs;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::chain::{Body, Note};
use super::queue::Queue;
use super::segment::{self, COMPRESSED, DRAFT, Segment};
use crate::core::config;
use crate::core::record::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A draft that nobody has written to for this long belongs to a process that died.
const STALE_DRAFT: Duration = Duration::from_secs(3600);
/// Each is an open file. Further ones wait for the next start.
const MAX_PLAIN: usize = 64;
const NAMES_A_LINE: usize = 1000;
const LEVEL: i32 = 3;

pub fn run(config: &config::Audit, closed: &Receiver<Segment>, queue: &Queue) {
    let (mut next_sweep, mut plain) = (Instant::now(), Vec::new());
    let (mut compressed, mut swept) = (Ok(()), Ok(()));
    loop {
        match closed.recv_timeout(next_sweep.saturating_duration_since(Instant::now())) {
            Ok(segment) => compressed = compressed.and(compress_or_keep(segment, &mut plain)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if Instant::now() >= next_sweep {
            swept = sweep(config, queue).map_err(|error| format!("old segments cannot be deleted: {error}"));
            let again = std::mem::take(&mut plain).into_iter();
            compressed = again.map(|segment| compress_or_keep(segment, &mut plain)).fold(Ok(()), Result::and);
            next_sweep = Instant::now() + SWEEP_EVERY;
        }
        let why = compressed.as_ref().and(swept.as_ref()).err();
        queue.state.unkept.store(why.cloned().map(Arc::new));
    }
}

/// One that cannot be compressed stays plain and readable.
fn compress_or_keep(segment: Segment, plain: &mut Vec<Segment>) -> Result<(), String> {
    // Somebody has moved it away, and would not want it back.
    if !segment.path.exists() {
        return Ok(());
    }
    let Err(error) = compress(&segment) else { return Ok(()) };
    let why = format!("{} cannot be compressed: {error}", segment.path.display());
    if plain.len() < MAX_PLAIN {
        plain.push(segment);
    }
    Err(why)
}

fn compress(segment: &Segment) -> io::Result<()> {
    let (mut file, path) = (&segment.file, &segment.path);
    file.rewind()?;
    segment::publish(&path.with_added_extension("zst"), |target| {
        let mut encoder = zstd::Encoder::new(target, LEVEL)?;
        encoder.include_checksum(true)?;
        io::copy(&mut file, &mut encoder)?;
        // Retention goes by the time of the last line.
        encoder.finish()?.set_modified(file.metadata()?.modified()?).ok();
        Ok(())
    })?;
    fs::remove_file(path)
}

fn sweep(config: &config::Audit, queue: &Queue) -> io::Result<()> {
    let (files, now) = (segment::files(&config.dir)?, SystemTime::now());
    let is_draft = |path: &Path| {
        [segment::PLAIN, COMPRESSED]
            .iter()
            .any(|form| segment::named(path, &format!("{form}{DRAFT}")).is_some())
    };
    for draft in files.iter().filter(|path| is_draft(path) && is_older(path, now - STALE_DRAFT)) {
        fs::remove_file(draft).ok();
    }
    let Some(cutoff) = config.retain.and_then(|retain| now.checked_sub(retain)) else { return Ok(()) };
    let before = Time(Timestamp::try_from(cutoff).map_err(io::Error::other)?);
    let expired =
        files.iter().filter_map(|path| segment::named(path, COMPRESSED).filter(|_| is_older(path, cutoff)));
    let mut removed = Ok(());
    for deleted in expired.map(str::to_owned).collect::<Vec<_>>().chunks(NAMES_A_LINE) {
        // The line comes first, so that a crash never leaves a deletion unexplained.
        if !queue.sync(Some(Body::of(&Note::Retention { time: Time(Timestamp::now()), before, deleted }))) {
            return Err(io::Error::other("the line that says so cannot be written"));
        }
        for path in deleted.iter().map(|name| config.dir.join(format!("{name}{COMPRESSED}"))) {
            // Another replica may have been first.
            if let Err(error) = fs::remove_file(&path)
                && error.kind() != io::ErrorKind::NotFound
            {
                removed = Err(io::Error::other(format!("{}: {error}", path.display())));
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
        let segment = Segment::create(dir.path().join("a.jsonl"), b"{}\n").unwrap();
        fs::remove_file(&segment.path).unwrap();
        compress_or_keep(segment, &mut Vec::new()).unwrap();
        assert_eq!(segment::files(dir.path()).unwrap().len(), 0);
    }

    #[test]
    fn a_segment_that_cannot_be_compressed_is_named_and_kept_for_another_try() {
        let dir = tempfile::tempdir().unwrap();
        let (path, mut plain) = (dir.path().join("a.jsonl"), Vec::new());
        let target = path.with_added_extension("zst");
        fs::create_dir(&target).unwrap();
        let why = compress_or_keep(Segment::create(path.clone(), b"{}\n").unwrap(), &mut plain).unwrap_err();
        assert!(why.contains("a.jsonl cannot be compressed") && path.exists(), "{why}");
        fs::remove_dir(&target).unwrap();
        compress_or_keep(plain.pop().unwrap(), &mut plain).unwrap();
        assert_eq!(
            (zstd::decode_all(fs::File::open(target).unwrap()).unwrap(), path.exists()),
            (b"{}\n".to_vec(), false)
        );
    }
}
