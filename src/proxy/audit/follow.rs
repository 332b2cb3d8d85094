//! Reads what is new in audit folders, across rotation and compression, each line once.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use super::reader::{LineLocation, RawLine, ReadCursor, SegmentId, segments};

#[derive(Default)]
pub struct LogFollower {
    cursors: BTreeMap<SegmentId, ReadCursor>,
}

impl LogFollower {
    /// Visits what has come since the last call. An unfinished line comes again in the next.
    pub fn catch_up(
        &mut self,
        dirs: &[PathBuf],
        mut visit: impl FnMut(LineLocation, RawLine) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let files = segments(dirs)?;
        self.cursors.retain(|name, _| files.contains_key(name));
        for (name, path) in files {
            let cursor = self.cursors.entry(name).or_default();
            if !cursor.ended && cursor.read(&path, &mut visit).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
