//! Deletes the closed segments that are past `retain` or beyond `max_total`, and says so in the log.
//!
//! The line comes first, so that a crash never leaves a deletion unexplained. A full disk has no room for that line.
//! There, an empty file takes the place of each deleted segment until the line is written, by this run or a later one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use super::chain::{EntryJson, InternalEntry};
use super::error::IoContext;
use super::queue::WriteQueue;
use super::segment::{self, COMPRESSED, PARTIAL, PLAIN, SegmentFile};
use crate::core::config;
use crate::core::record::Time;

/// The suffix of the empty file that stands for a deletion which no line names yet.
const TOMBSTONE: &str = ".deleted";
/// A partial file that nobody has written to for this long belongs to a process that died.
const STALE_PARTIAL: Duration = Duration::from_secs(3600);
/// A file's time comes from a coarse clock, so it may be this much before that of its last line.
const CLOCK_TICK: Duration = Duration::from_millis(10);
const NAMES_PER_LINE: usize = 1000;
/// One sweep locks at most this many plain segments. Further ones wait for the next.
const MAX_CLAIMS: usize = 64;

pub struct Retention {
    config: config::Audit,
    instance: String,
    queue: WriteQueue,
    /// The segments that were deleted without a line, each with the cut-off that covers it.
    unlogged: BTreeMap<String, SystemTime>,
}

/// A segment in the folder: plain, compressed, or for a moment both.
struct StoredSegment {
    name: String,
    size: u64,
    modified: SystemTime,
    is_plain: bool,
}

/// The segments to delete.
#[derive(Default)]
struct Selection {
    /// Each has the cut-off that covers it.
    segments: Vec<(String, SystemTime)>,
    /// The locks on the plain ones, which keep a starting replica from taking them over.
    claims: Vec<SegmentFile>,
}

impl Retention {
    pub fn new(config: config::Audit, instance: String, queue: WriteQueue) -> Self {
        Self { config, instance, queue, unlogged: BTreeMap::new() }
    }

    pub fn bounds_size(&self) -> bool {
        self.config.max_total.is_some()
    }

    pub fn owes_a_line(&self) -> bool {
        !self.unlogged.is_empty()
    }

    /// Deletes stale partial files and the segments that are no longer kept. Returns whether there were such segments.
    /// `held` are the closed segments whose locks this process has.
    pub fn sweep(&mut self, held: &[SegmentFile]) -> io::Result<bool> {
        let files = segment::files(&self.config.dir)?;
        let now = SystemTime::now();
        for path in &files {
            if is_partial(path) && modified(path).is_some_and(|time| time < now - STALE_PARTIAL) {
                fs::remove_file(path).ok();
            }
        }
        // Anyone who can write to the folder can make a tombstone, so only a log with retention vouches for one.
        if self.config.retain.is_none() && !self.bounds_size() {
            return Ok(false);
        }
        for path in &files {
            if let Some((name, cutoff)) = segment::name_of(path, TOMBSTONE).zip(modified(path)) {
                self.unlogged.entry(name.to_owned()).or_insert(cutoff.min(now));
            }
        }
        let selection = self.select(stored_segments(&files), held, now);
        let mut removed = Ok(());
        for segments in selection.segments.chunks(NAMES_PER_LINE) {
            let is_logged = self.log(segments);
            for (name, cutoff) in segments {
                removed = removed.and(if is_logged {
                    self.remove(name)
                } else {
                    self.remove_unlogged(name, *cutoff)
                });
            }
        }
        self.log_late();
        removed.map(|()| !selection.segments.is_empty())
    }

    /// Chooses from the oldest on, and passes over the segments that a living process writes or compresses.
    fn select(&self, mut stored: Vec<StoredSegment>, held: &[SegmentFile], now: SystemTime) -> Selection {
        let is_held = |path: &Path| held.iter().any(|segment| segment.path == path);
        // The open segment counts as full, so that the folder stays within its bound until the next rotation.
        let own_last = stored.iter().rposition(|segment| segment.name.starts_with(&self.instance));
        let open_size = own_last.map_or(0, |index| stored.remove(index).size).max(self.config.rotate_size);
        let mut total = open_size.saturating_add(stored.iter().map(|segment| segment.size).sum());
        let age_cutoff = self.config.retain.and_then(|retain| now.checked_sub(retain));
        stored.sort_by_key(|segment| segment.modified);
        let mut selection = Selection::default();
        for StoredSegment { name, size, modified, is_plain } in stored {
            let cutoff = match age_cutoff {
                Some(cutoff) if modified < cutoff => cutoff,
                _ if self.config.max_total.is_some_and(|max| total > max) => (modified + CLOCK_TICK).min(now),
                _ => break,
            };
            let plain = self.path(&name, PLAIN);
            if is_plain && !is_held(&plain) {
                if selection.claims.len() == MAX_CLAIMS {
                    break;
                }
                let Some(claim) = SegmentFile::claim(plain) else { continue };
                selection.claims.push(claim);
            }
            total -= size;
            selection.segments.push((name, cutoff));
        }
        selection
    }

    /// Writes a `retention` line, and returns whether it is on disk.
    fn log(&self, segments: &[(String, SystemTime)]) -> bool {
        let cutoff = segments.iter().filter_map(|(_, cutoff)| Timestamp::try_from(*cutoff).ok()).max();
        let deleted: Vec<_> = segments.iter().map(|(name, _)| name.clone()).collect();
        let before = Time(cutoff.unwrap_or_default());
        let line = InternalEntry::Retention { time: Time(Timestamp::now()), before, deleted: &deleted };
        self.queue.state.write_error.load().is_none() && self.queue.sync(Some(EntryJson::new(&line)))
    }

    /// Writes the lines for the deletions that had none, if the log works again.
    fn log_late(&mut self) {
        let unlogged: Vec<_> = self.unlogged.clone().into_iter().collect();
        for segments in unlogged.chunks(NAMES_PER_LINE) {
            if !self.log(segments) {
                return;
            }
            for (name, _) in segments {
                fs::remove_file(self.path(name, TOMBSTONE)).ok();
                self.unlogged.remove(name);
            }
        }
    }

    fn remove_unlogged(&mut self, name: &str, cutoff: SystemTime) -> io::Result<()> {
        let tombstone = self.path(name, TOMBSTONE);
        let mark = || File::create(&tombstone).and_then(|file| file.set_modified(cutoff));
        let marked = mark();
        self.remove(name).inspect_err(|_| drop(fs::remove_file(&tombstone)))?;
        // Some file systems have no room even for an empty file until another is gone.
        marked.or_else(|_| mark()).ok();
        self.unlogged.insert(name.to_owned(), cutoff);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        for path in [PLAIN, COMPRESSED].map(|suffix| self.path(name, suffix)) {
            // Most segments have one of the two files, and another replica may have been first.
            if let Err(error) = fs::remove_file(&path)
                && error.kind() != io::ErrorKind::NotFound
            {
                return Err(error).with_context(|| path.display().to_string());
            }
        }
        Ok(())
    }

    fn path(&self, name: &str, suffix: &str) -> PathBuf {
        self.config.dir.join(format!("{name}{suffix}"))
    }
}

/// Returns the segments among the sorted `files`, in their order.
fn stored_segments(files: &[PathBuf]) -> Vec<StoredSegment> {
    let mut stored = Vec::<StoredSegment>::new();
    for path in files {
        let plain_name = segment::name_of(path, PLAIN);
        let Some(name) = plain_name.or(segment::name_of(path, COMPRESSED)) else { continue };
        let Ok((size, modified)) = fs::metadata(path).and_then(|file| Ok((file.len(), file.modified()?)))
        else {
            continue;
        };
        match stored.last_mut() {
            // Its compression is just ending, so the plain file is about to go.
            Some(plain) if plain.name == name => plain.size = size,
            _ => stored.push(StoredSegment {
                name: name.to_owned(),
                size,
                modified,
                is_plain: plain_name.is_some(),
            }),
        }
    }
    stored
}

fn is_partial(path: &Path) -> bool {
    [PLAIN, COMPRESSED].iter().any(|suffix| segment::name_of(path, &format!("{suffix}{PARTIAL}")).is_some())
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}
