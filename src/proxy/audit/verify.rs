//! Checks lines against the hash chain. It reads no file: the caller feeds it the lines in order.

mod checkpoints;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Deserialize;

use self::checkpoints::Checkpoints;
pub use self::report::VerifyReport;
use self::report::{FileLine, ProblemKind};
use super::chain::{self, ChainKey, ChainLink};
use super::reader::{LineLocation, RawLine};
use crate::core::record::view::{LineType, OpenEnum};

/// Finds the lines of a log that were changed, removed or reordered.
///
/// The caller adds checkpoints with [`Self::add_checkpoint`], passes each file's lines in order to [`Self::read`], and
/// ends with [`Self::finish`], which checks what spans segments: predecessors, checkpoints and ends. What a line says,
/// such as that retention deleted a segment, counts only if that line's hash is right.
pub struct ChainVerifier {
    keys: Vec<ChainKey>,
    digest_keys: Vec<blake3::Hash>,
    content: Option<ReadContent>,
    checkpoints: Checkpoints,
    file: PathBuf,
    /// The segment being read.
    current: Option<SegmentCheck>,
    /// The segments that have been read, by name.
    segments: BTreeMap<String, SegmentRange>,
    /// The predecessors that segments name, and where they do.
    predecessors: Vec<(ChainLink, FileLine)>,
    deleted: BTreeSet<String>,
    /// Retention's latest cut-off in each folder. It speaks for deletions whose own lines have been deleted since.
    retention_cutoffs: BTreeMap<PathBuf, Timestamp>,
    /// The instances that have a `stop` line.
    stopped: BTreeSet<String>,
    /// The segments that `unclean_stop` lines name. One is named twice if a start was killed before it compressed it.
    crashed: BTreeSet<String>,
    report: VerifyReport,
}

/// A function that returns the bytes of the file that a `content` line names.
type ReadContent = Box<dyn Fn(&str) -> io::Result<Vec<u8>>>;

struct SegmentCheck {
    /// The segment's key. Without it no line can be checked, which has been reported.
    key: Option<ChainKey>,
    first_seq: u64,
    end: ChainLink,
    /// Whether the line before had no hash, so that the next cannot be checked.
    lacks_previous_hash: bool,
    file_line: FileLine,
}

struct SegmentRange {
    first_seq: u64,
    end: ChainLink,
    last_line: FileLine,
}

/// The keys that every line has.
#[derive(Deserialize)]
struct Envelope<'a> {
    instance: String,
    seq: u64,
    #[serde(borrow, rename = "type")]
    line_type: OpenEnum<'a, LineType>,
    time: Timestamp,
}

#[derive(Deserialize)]
struct SegmentHeader {
    segment: String,
    key_id: String,
    previous: Vec<ChainLink>,
}

/// The keys of `gap`, `keyless`, `unclean_stop`, `retention` and `content` lines that bear on the result.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EntryDetails {
    lost: u64,
    requests: u64,
    segment: String,
    before: Option<Timestamp>,
    deleted: Vec<String>,
    file: String,
    digest: String,
}

impl ChainVerifier {
    pub fn new(keys: &[blake3::Hash], content: Option<ReadContent>) -> Self {
        Self {
            keys: keys.iter().map(ChainKey::derive).collect(),
            digest_keys: keys.to_vec(),
            content,
            checkpoints: Checkpoints::default(),
            file: PathBuf::new(),
            current: None,
            segments: BTreeMap::new(),
            predecessors: Vec::new(),
            deleted: BTreeSet::new(),
            retention_cutoffs: BTreeMap::new(),
            crashed: BTreeSet::new(),
            stopped: BTreeSet::new(),
            report: VerifyReport::default(),
        }
    }

    /// Requires the log to reach this line. It must be called before [`Self::read`].
    pub fn add_checkpoint(&mut self, location: LineLocation, checkpoint: ChainLink) {
        self.checkpoints.add(location.into(), checkpoint);
    }

    /// Adds the problems in the lines of a segment's duplicate file, which `other` has read alone.
    pub fn merge(&mut self, other: Self) {
        self.report.merge(other.report);
    }

    pub fn read(&mut self, location: LineLocation, raw_line: RawLine) {
        if self.file.as_os_str() != location.file.as_os_str() {
            self.end_segment();
            self.file = location.file.to_owned();
        }
        match raw_line {
            RawLine::Complete(line) => self.check_line(location, line),
            RawLine::Damaged(why) => self.report.add(location, ProblemKind::Unreadable, why),
            RawLine::Unfinished => self.report.unfinished.push(location.into()),
        }
    }

    fn check_line(&mut self, location: LineLocation, line: &[u8]) {
        self.report.lines += 1;
        let (Some((covered, hash)), Ok(envelope)) =
            (chain::split(line), serde_json::from_slice::<Envelope>(line))
        else {
            if let Some(current) = &mut self.current {
                current.lacks_previous_hash = true;
            }
            return self.report.add(
                location,
                ProblemKind::Changed,
                "this is not a line as the gateway writes them",
            );
        };
        let line_type = envelope.line_type.known();
        let header = match line_type {
            Some(LineType::Segment) => serde_json::from_slice::<SegmentHeader>(line).ok(),
            _ => None,
        };
        let link = ChainLink {
            instance: envelope.instance,
            segment: String::new(),
            seq: envelope.seq,
            time: envelope.time,
            chain: hash.to_owned(),
        };
        let is_verified = match (header, &mut self.current) {
            (Some(header), _) => self.begin_segment(location, covered, &link, header),
            (None, Some(current)) => current.check_next(location, covered, &link, &mut self.report),
            (None, None) => {
                self.report.add(
                    location,
                    ProblemKind::Removed,
                    "the segment's first line is not before this one",
                );
                self.current = Some(SegmentCheck {
                    key: None,
                    first_seq: link.seq,
                    end: link,
                    lacks_previous_hash: false,
                    file_line: location.into(),
                });
                return;
            }
        };
        for (checkpoint, file_line) in self.checkpoints.take(&link) {
            if checkpoint.chain == link.chain {
                self.report.checkpoints += 1;
            } else {
                self.report.add(
                    location,
                    ProblemKind::Changed,
                    format!("the checkpoint at {file_line} has another hash"),
                );
            }
        }
        if is_verified {
            self.record_verified(location, line_type, link.instance, line);
        }
    }

    /// Checks a segment's first line, and returns whether its hash is right.
    fn begin_segment(
        &mut self,
        location: LineLocation,
        covered: &[u8],
        link: &ChainLink,
        header: SegmentHeader,
    ) -> bool {
        self.end_segment();
        self.report.segments += 1;
        let verified = self.keys.iter().find(|key| key.hash("", covered) == link.chain);
        let key = verified.or_else(|| self.keys.iter().find(|key| key.id() == header.key_id)).copied();
        match (verified, key) {
            (Some(_), _) if self.segments.contains_key(&header.segment) => {
                self.report.add(location, ProblemKind::Reordered, "this segment appears for the second time");
            }
            (Some(_), _) => {
                self.predecessors.extend(header.previous.into_iter().map(|link| (link, location.into())))
            }
            (None, Some(_)) => self.report.add(location, ProblemKind::Changed, report::HASH_MISMATCH),
            (None, None) => {
                self.report.without_key += 1;
                let message = format!("this segment's key, {:.16}, is not among those given", header.key_id);
                self.report.add(location, ProblemKind::UnknownKey, message);
            }
        }
        let end = ChainLink { segment: header.segment, ..link.clone() };
        self.current = Some(SegmentCheck {
            key,
            first_seq: link.seq,
            end,
            lacks_previous_hash: false,
            file_line: location.into(),
        });
        verified.is_some()
    }

    /// Takes note of what a line says, now that its hash is known to be right.
    fn record_verified(
        &mut self,
        location: LineLocation,
        line_type: Option<LineType>,
        instance: String,
        line: &[u8],
    ) {
        let details = || serde_json::from_slice::<EntryDetails>(line).unwrap_or_default();
        match line_type {
            Some(LineType::Request) => self.report.requests += 1,
            Some(LineType::Gap) => self.report.lost += details().lost,
            Some(LineType::Keyless) => self.report.keyless += details().requests,
            Some(LineType::UncleanStop) => drop(self.crashed.insert(details().segment)),
            Some(LineType::Stop) => drop(self.stopped.insert(instance)),
            Some(LineType::Retention) => {
                let EntryDetails { before, deleted, .. } = details();
                let cutoff = self.retention_cutoffs.entry(FileLine::from(location).folder()).or_default();
                *cutoff = before.unwrap_or_default().max(*cutoff);
                self.deleted.extend(deleted);
            }
            Some(LineType::Content) => self.compare_content(location, &details()),
            _ => {}
        }
    }

    fn compare_content(&mut self, location: LineLocation, EntryDetails { file, digest, .. }: &EntryDetails) {
        let Some(read) = &self.content else { return };
        let problems = self.report.problem_count;
        match read(file) {
            Ok(bytes) if self.digest_keys.iter().any(|key| super::digest(key, &bytes) == *digest) => {
                self.report.content_files += 1;
            }
            Ok(_) => {
                self.report.add(location, ProblemKind::Changed, format!("{file} does not match its digest"))
            }
            // Erasure is allowed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.report.add(location, ProblemKind::Unreadable, format!("{file}: {error}")),
        }
        self.report.content_faults += self.report.problem_count - problems;
    }

    fn end_segment(&mut self) {
        if let Some(SegmentCheck { first_seq, end, file_line, .. }) = self.current.take() {
            self.segments.entry(end.segment.clone()).or_insert(SegmentRange {
                first_seq,
                end,
                last_line: file_line,
            });
        }
    }

    pub fn finish(mut self) -> VerifyReport {
        self.end_segment();
        let Self {
            mut report,
            segments,
            predecessors,
            deleted,
            retention_cutoffs,
            stopped,
            crashed,
            checkpoints,
            ..
        } = self;
        // One replica's retention says nothing about another's folder. Where none is known, any may have held it.
        let expired = |link: &ChainLink, near: Option<&FileLine>| {
            let cutoff = near.map_or(retention_cutoffs.values().max(), |file_line| {
                retention_cutoffs.get(&file_line.folder())
            });
            deleted.contains(&link.segment) || Some(&link.time) < cutoff
        };
        for (link, file_line) in &predecessors {
            match segments.get(&link.segment) {
                Some(SegmentRange { end, .. }) if end.seq == link.seq && end.chain == link.chain => {}
                Some(SegmentRange { end, last_line, .. }) if end.seq < link.seq => {
                    report.cut_off(last_line, end.seq, link.seq, file_line)
                }
                Some(SegmentRange { last_line, .. }) => {
                    report.add(
                        last_line.clone(),
                        ProblemKind::Changed,
                        format!("{file_line} names another last line"),
                    );
                }
                None if expired(link, Some(file_line)) => {}
                None => {
                    let message = format!("the segment before this one, {}, is missing", link.segment);
                    report.add(file_line.clone(), ProblemKind::Removed, message);
                }
            }
        }
        // Names sort by age within an instance, so its last segment wins.
        let ends: BTreeMap<_, _> =
            segments.values().map(|range| (&range.end.instance, (&range.end, &range.last_line))).collect();
        for (link, file_line) in checkpoints.unmet() {
            let holds = |SegmentRange { first_seq, end, .. }: &SegmentRange| {
                end.instance == link.instance && (*first_seq..=end.seq).contains(&link.seq)
            };
            let was_there = segments.contains_key(&link.segment) || segments.values().any(holds);
            match ends.get(&link.instance) {
                end if expired(link, end.map(|(_, last)| *last)) && !was_there => {}
                Some((end, last)) if end.seq < link.seq => report.cut_off(last, end.seq, link.seq, file_line),
                _ => {
                    let message = format!(
                        "the log lacks this checkpoint's line, seq {} of {}",
                        link.seq, link.instance
                    );
                    report.add(file_line.clone(), ProblemKind::Removed, message);
                }
            }
        }
        let continued: BTreeSet<_> = predecessors.iter().map(|(link, _)| &link.segment).collect();
        let open = ends
            .values()
            .filter(|(end, _)| !stopped.contains(&end.instance) && !continued.contains(&end.segment));
        report.open_ends = open.map(|(_, file_line)| (*file_line).clone()).collect();
        report.ends = ends.into_values().map(|(end, _)| end.clone()).collect();
        report.unclean_stops = crashed.len() as u64;
        report.deleted_segments = deleted.iter().filter(|name| !segments.contains_key(*name)).count();
        report.sorted()
    }
}

impl SegmentCheck {
    /// Returns whether the line's hash is right. After a problem the check goes on from the line's own hash, to find the next.
    fn check_next(
        &mut self,
        location: LineLocation,
        covered: &[u8],
        link: &ChainLink,
        report: &mut VerifyReport,
    ) -> bool {
        let verified = self.key.is_some_and(|key| key.hash(&self.end.chain, covered) == link.chain);
        let expected_seq = self.end.seq.saturating_add(1);
        let lacks_previous_hash = std::mem::take(&mut self.lacks_previous_hash);
        if !verified && !lacks_previous_hash && self.key.is_some() {
            if link.seq < expected_seq || link.instance != self.end.instance {
                report.out_of_order(location, link.seq, self.end.seq);
                return false;
            }
            if link.seq == expected_seq {
                report.add(location, ProblemKind::Changed, report::HASH_MISMATCH);
            } else {
                report.missing(location, expected_seq..link.seq);
            }
        }
        self.end.seq = link.seq;
        self.end.time = link.time;
        self.file_line.line = location.line;
        self.end.chain.clone_from(&link.chain);
        verified
    }
}
