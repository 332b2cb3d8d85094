//! Takes over the segments that ended processes left, and mends a line that a crash tore.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use jiff::Timestamp;
use memchr::{memmem, memrchr};

use super::chain::{self, Link};
use super::segment::{self, COMPRESSED, PLAIN, Segment};

/// Several times the longest line.
const TAIL: u64 = 4 << 20;

pub struct Left {
    pub segment: Segment,
    pub end: Link,
    pub torn_bytes: u64,
    /// Its process ended here, without a `stop` line.
    pub unclean: bool,
}

/// A file that cannot be understood stays as it is, for `verify` to judge.
pub fn take_over(dir: &Path) -> io::Result<Vec<Left>> {
    let files = segment::files(dir)?;
    let names =
        files.iter().filter_map(|path| segment::named(path, PLAIN).or(segment::named(path, COMPRESSED)));
    let names: Vec<_> = names.collect();
    let take = |path: &std::path::PathBuf| {
        let name = segment::named(path, PLAIN)?;
        let mut left = mend(Segment::claim(path.clone())?, name).ok()??;
        left.unclean &= !names.iter().any(|later| later.starts_with(&left.end.instance) && *later > name);
        Some(left)
    };
    Ok(files.iter().filter_map(take).collect())
}

fn mend(segment: Segment, name: &str) -> io::Result<Option<Left>> {
    let metadata = segment.file.metadata()?;
    let (start, modified) = (metadata.len().saturating_sub(TAIL), metadata.modified()?);
    let mut tail = vec![0; (metadata.len() - start) as usize];
    segment.file.read_exact_at(&mut tail, start)?;
    let (lines, rest) = tail.split_at(memrchr(b'\n', &tail).map_or(0, |newline| newline + 1));
    let whole = link(rest);
    let lacks_newline = whole.is_some();
    let Some(end) = whole.or_else(|| lines.rsplit(|byte| *byte == b'\n').find_map(link)) else {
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
    Ok(Some(Left {
        end: Link {
            segment: name.to_owned(),
            time: Timestamp::try_from(modified).unwrap_or(end.time),
            ..end
        },
        torn_bytes: if lacks_newline { 0 } else { rest.len() as u64 },
        unclean: memmem::rfind(&tail, br#","type":"stop","time":"#).is_none(),
        segment,
    }))
}

fn link(line: &[u8]) -> Option<Link> {
    chain::split(line.trim_ascii())?;
    serde_json::from_slice(line).ok()
}
