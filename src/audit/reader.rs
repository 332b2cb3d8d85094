//! Reads the lines of one or more audit folders, compressed or not.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

/// A longer line is no record of ours, and is cut here.
const MAX_LINE: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a Path,
    pub line: u64,
}

/// The log's files in `dirs`, the oldest first.
pub fn segments(dirs: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for dir in dirs {
        let named = |error: io::Error| io::Error::other(format!("cannot read {}: {error}", dir.display()));
        for entry in fs::read_dir(dir).map_err(named)? {
            let path = entry.map_err(named)?.path();
            if path.to_str().is_some_and(|name| name.ends_with(".jsonl") || name.ends_with(".jsonl.zst")) {
                files.push(path);
            }
        }
    }
    files.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    Ok(files)
}

/// Calls `visit` with each line that is not blank, less its line end and any byte-order mark.
pub fn each_line(dirs: &[PathBuf], mut visit: impl FnMut(Place, &[u8]) -> ControlFlow<()>) -> io::Result<()> {
    let mut text = Vec::new();
    for path in segments(dirs)? {
        let file = File::open(&path)?;
        let compressed = path.extension().is_some_and(|extension| extension == "zst");
        let source: Box<dyn Read> =
            if compressed { Box::new(zstd::Decoder::new(file)?) } else { Box::new(file) };
        let mut source = BufReader::with_capacity(1 << 18, source);
        for line in 1.. {
            text.clear();
            if source.by_ref().take(MAX_LINE).read_until(b'\n', &mut text)? == 0 {
                break;
            }
            let text = text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text).trim_ascii();
            if !text.is_empty() && visit(Place { file: &path, line }, text).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}
