//! The slow work on closed segments, away from the writer: compression and retention.

use std::fs;
use std::io::{self, Seek};
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::chain::{Body, Note};
use super::queue::Queue;
use super::segment::{self, COMPRESSED, DRAFT, Segment};
use crate::config;
use crate::record::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A draft that nobody has written to for this long belongs to a process that died.
const STALE_DRAFT: Duration = Duration::from_secs(3600);
const NAMES_A_LINE: usize = 1000;
const LEVEL: i32 = 3;

pub fn run(config: &config::Audit, closed: &Receiver<Segment>, queue: &Queue) {
    let mut next_sweep = Instant::now();
    loop {
        match closed.recv_timeout(next_sweep.saturating_duration_since(Instant::now())) {
            // One that cannot be compressed stays plain and readable, and the next start tries again.
            Ok(segment) => compress(segment).unwrap_or_default(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if Instant::now() >= next_sweep {
            sweep(config, queue).ok();
            next_sweep = Instant::now() + SWEEP_EVERY;
        }
    }
}

fn compress(Segment { mut file, path }: Segment) -> io::Result<()> {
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
    for deleted in expired.map(str::to_owned).collect::<Vec<_>>().chunks(NAMES_A_LINE) {
        // The line comes first, so that a crash never leaves a deletion unexplained.
        if !queue.sync(Some(Body::of(&Note::Retention { time: Time(Timestamp::now()), before, deleted }))) {
            break;
        }
        for name in deleted {
            fs::remove_file(config.dir.join(format!("{name}{COMPRESSED}"))).ok();
        }
    }
    Ok(())
}

fn is_older(path: &Path, time: SystemTime) -> bool {
    fs::metadata(path).and_then(|metadata| metadata.modified()).is_ok_and(|modified| modified < time)
}
