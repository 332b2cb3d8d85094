//! Reads what is new in audit folders, across rotation and compression, each line once.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use super::reader::{Cursor, Name, Piece, Place, segments};

#[derive(Default)]
pub struct Follower {
    cursors: BTreeMap<Name, Cursor>,
}

impl Follower {
    /// Visits what has come since the last call. An unfinished line comes again in the next.
    pub fn catch_up(
        &mut self,
        dirs: &[PathBuf],
        mut visit: impl FnMut(Place, Piece) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let files = segments(dirs)?;
        self.cursors.retain(|name, _| files.contains_key(name));
        Ok(files.into_iter().try_for_each(|(name, path)| match self.cursors.entry(name).or_default() {
            Cursor { ended: true, .. } => ControlFlow::Continue(()),
            cursor => cursor.read(&path, &mut visit),
        }))
    }
}
