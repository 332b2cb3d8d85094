//! Takes over the segments that ended processes left, and repairs a line that a crash tore.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use jiff::Timestamp;
use memchr::{memmem, memrchr};

use super::chain::{self, ChainLink};
use super::segment::{self, COMPRESSED, PLAIN, SegmentFile};

/// This much of a segment's end is read. It is several times the longest line.
const TAIL_SIZE: u64 = 4 << 20;

/// A plain segment of a process that has ended. This process now holds its lock.
pub struct RecoveredSegment {
    pub segment: SegmentFile,
    pub end: ChainLink,
    /// The length of the torn line that was cut off.
    pub torn_bytes: u64,
    /// Whether its process ended in it, without a `stop` line.
    pub unclean: bool,
}

/// A file that cannot be understood stays as it is, for `verify` to report.
pub fn recover_segments(dir: &Path) -> io::Result<Vec<RecoveredSegment>> {
    let files = segment::files(dir)?;
    let names: Vec<_> = files
        .iter()
        .filter_map(|path| segment::name_of(path, PLAIN).or(segment::name_of(path, COMPRESSED)))
        .collect();
    let mut all = Vec::new();
    for path in &files {
        let Some(name) = segment::name_of(path, PLAIN) else { continue };
        let Some(segment) = SegmentFile::claim(path.clone()) else { continue };
        let Ok(Some(mut recovered)) = repair(segment, name) else { continue };
        let has_successor =
            names.iter().any(|other| other.starts_with(&recovered.end.instance) && *other > name);
        if has_successor {
            recovered.unclean = false;
        }
        all.push(recovered);
    }
    Ok(all)
}

/// Makes the segment end with a whole line. Returns `None` if no line near its end is one of ours.
fn repair(segment: SegmentFile, name: &str) -> io::Result<Option<RecoveredSegment>> {
    let metadata = segment.file.metadata()?;
    let modified = metadata.modified()?;
    let start = metadata.len().saturating_sub(TAIL_SIZE);
    let mut tail = vec![0; (metadata.len() - start) as usize];
    segment.file.read_exact_at(&mut tail, start)?;
    let (lines, rest) = tail.split_at(memrchr(b'\n', &tail).map_or(0, |newline| newline + 1));
    let unterminated = parse_link(rest);
    let lacks_newline = unterminated.is_some();
    let Some(end) = unterminated.or_else(|| lines.rsplit(|byte| *byte == b'\n').find_map(parse_link)) else {
        return Ok(None);
    };
    if lacks_newline {
        segment.file.write_all_at(b"\n", metadata.len())?;
    } else if !rest.is_empty() {
        segment.file.set_len(start + lines.len() as u64)?;
    }
    // Retention goes by this time.
    segment.file.set_modified(modified).ok();
    // A killed process leaves lines that only the kernel has, and we are about to vouch for them.
    segment.file.sync_all()?;
    Ok(Some(RecoveredSegment {
        end: ChainLink {
            segment: name.to_owned(),
            time: Timestamp::try_from(modified).unwrap_or(end.time),
            ..end
        },
        torn_bytes: if lacks_newline { 0 } else { rest.len() as u64 },
        unclean: memmem::rfind(&tail, br#","type":"stop","time":"#).is_none(),
        segment,
    }))
}

fn parse_link(line: &[u8]) -> Option<ChainLink> {
    chain::split(line.trim_ascii())?;
    serde_json::from_slice(line).ok()
}
