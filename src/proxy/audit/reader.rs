//! Reads the lines of one or more audit folders, compressed or not, while gateways write to them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use memchr::memchr_iter;
use serde::de::IgnoredAny;

use super::error::IoContext;
use super::progress::ProgressLine;
use super::segment::{self, COMPRESSED, PLAIN};

/// A longer line is no record of ours.
const MAX_LINE: usize = 1 << 20;
const READ_SIZE: usize = 128 << 10;
pub(super) const UNFINISHED: &str = "the last line is unfinished";

/// A file, and the number of a line in it, from 1.
#[derive(Clone, Copy)]
pub struct LineLocation<'a> {
    pub file: &'a Path,
    pub line: u64,
}

/// A line as it was found in a file, before any parsing.
pub enum RawLine<'a> {
    /// A line that is not blank, without its line end and any byte-order mark.
    Complete(&'a [u8]),
    /// Why a line, or the rest of a file, cannot be read.
    Damaged(&'a str),
    /// A last line that is still being written, or that a crash tore.
    Unfinished,
}

/// A segment's name, which survives compression, and its folder if the name alone is not unique.
pub(super) type SegmentId = (OsString, PathBuf);

/// How far a file has been read.
#[derive(Default)]
pub(super) struct ReadCursor {
    offset: u64,
    lines: u64,
    /// Whether the file will never have more to read.
    pub ended: bool,
}

/// Visits the lines of all segments in `dirs`, in order, until `visit` breaks. A terminal is shown the progress.
pub fn for_each_line(
    dirs: &[PathBuf],
    mut visit: impl FnMut(LineLocation, RawLine) -> ControlFlow<()>,
) -> io::Result<()> {
    let files = segments(dirs)?;
    let mut progress = ProgressLine::new(files.len());
    let _ = files.values().enumerate().try_for_each(|(index, path)| {
        ReadCursor::default().read(path, &mut |location, raw_line| {
            progress.count_line(index);
            visit(location, raw_line)
        })
    });
    Ok(())
}

/// Visits the segments from the last to the first, and the lines of each in order. It shows no progress.
pub fn for_each_line_newest_first(
    dirs: &[PathBuf],
    mut visit: impl FnMut(LineLocation, RawLine) -> ControlFlow<()>,
) -> io::Result<()> {
    let _ = segments(dirs)?.values().rev().try_for_each(|path| ReadCursor::default().read(path, &mut visit));
    Ok(())
}

/// Returns the files that [`for_each_line`] leaves out, because another holds as much of the same segment.
pub fn duplicate_files(dirs: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    Ok(files_by_segment(dirs)?.into_values().flat_map(|copies| copies.into_iter().skip(1)).collect())
}

/// Returns the log's files in order, each segment once.
pub(super) fn segments(dirs: &[PathBuf]) -> io::Result<BTreeMap<SegmentId, PathBuf>> {
    Ok(files_by_segment(dirs)?.into_iter().map(|(name, mut copies)| (name, copies.swap_remove(0))).collect())
}

/// Returns each segment's files, the most complete first. A path in `dirs` may also be one file.
fn files_by_segment(dirs: &[PathBuf]) -> io::Result<BTreeMap<SegmentId, Vec<PathBuf>>> {
    let mut found = BTreeMap::<_, Vec<PathBuf>>::new();
    for dir in dirs {
        let context = || format!("cannot read {}", dir.display());
        // A listing can miss both copies of a segment that is compressed meanwhile; two in a row cannot.
        let files = if fs::metadata(dir).with_context(context)?.is_dir() {
            [segment::files(dir).with_context(context)?, segment::files(dir).with_context(context)?].concat()
        } else {
            vec![dir.clone()]
        };
        let is_log = |name: &str| name.ends_with(PLAIN) || name.ends_with(COMPRESSED);
        for path in files.into_iter().filter(|path| path == dir || is_log(&path.to_string_lossy())) {
            let plain = if is_compressed(&path) { path.with_extension("") } else { path.clone() };
            // Our names are unique everywhere, others only in their folder.
            let folder = match segment::name_of(&plain, PLAIN) {
                Some(_) => PathBuf::new(),
                None => fs::canonicalize(path.with_file_name(".")).with_context(context)?,
            };
            let copies = found.entry((plain.file_name().unwrap_or_default().to_owned(), folder)).or_default();
            if !copies.contains(&path) {
                copies.push(path);
            }
        }
    }
    for copies in found.values_mut().filter(|copies| copies.len() > 1) {
        copies.sort_by_cached_key(|path| {
            Reverse((is_compressed(path), fs::metadata(path).map_or(0, |file| file.len())))
        });
    }
    Ok(found)
}

impl<'a> RawLine<'a> {
    /// Returns the line's bytes, or why there are none.
    pub fn bytes(self) -> Result<&'a [u8], &'a str> {
        match self {
            Self::Complete(line) => Ok(line),
            Self::Damaged(why) => Err(why),
            Self::Unfinished => Err(UNFINISHED),
        }
    }
}

impl ReadCursor {
    /// Reads on from where it last stopped.
    pub fn read(
        &mut self,
        path: &Path,
        visit: &mut impl FnMut(LineLocation, RawLine) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let mut file = File::open(path);
        let mut path = path.to_owned();
        if is_missing(&file) && !is_compressed(&path) {
            path.add_extension("zst");
            file = File::open(&path);
        }
        if is_missing(&file) {
            // Retention took it after we listed it.
            return ControlFlow::Continue(());
        }
        self.ended = is_compressed(&path);
        let source = file.and_then(|file| self.resume(file, is_compressed(&path)));
        source.and_then(|source| self.visit_lines(source, &path, visit)).unwrap_or_else(|error| {
            self.ended = true;
            let why = format!("the rest of this file cannot be read: {error}");
            visit(LineLocation { file: &path, line: self.lines + 1 }, RawLine::Damaged(&why))
        })
    }

    /// Returns the text of the file from this cursor on.
    fn resume(&self, mut file: File, is_compressed: bool) -> io::Result<Box<dyn Read>> {
        if is_compressed {
            let mut source = zstd::Decoder::new(file)?;
            io::copy(&mut source.by_ref().take(self.offset), &mut io::sink())?;
            return Ok(Box::new(source));
        }
        // A pipe cannot seek, and need not.
        if self.offset > 0 {
            file.seek(SeekFrom::Start(self.offset))?;
        }
        Ok(Box::new(file))
    }

    fn visit_lines(
        &mut self,
        mut source: impl Read,
        file: &Path,
        visit: &mut impl FnMut(LineLocation, RawLine) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let mut buffer = vec![0; MAX_LINE + READ_SIZE];
        // The length of the incomplete line at the start of the buffer.
        let mut held = 0;
        // The bytes of an over-long line that have left the buffer.
        let mut dropped = 0;
        while let count @ 1.. = source.read(&mut buffer[held..held + READ_SIZE])? {
            let text = &buffer[..held + count];
            let mut start = 0;
            if self.offset + dropped == 0
                && Encoding::for_bom(text).is_some_and(|(encoding, _)| encoding != UTF_8)
            {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            for end in memchr_iter(b'\n', text) {
                let line = &text[start..=end];
                let raw_line = classify(line, dropped);
                self.offset += line.len() as u64 + std::mem::take(&mut dropped);
                self.lines += 1;
                start = end + 1;
                if let Some(raw_line) = raw_line
                    && visit(LineLocation { file, line: self.lines }, raw_line).is_break()
                {
                    return Ok(ControlFlow::Break(()));
                }
            }
            let rest = start..text.len();
            held = rest.len();
            buffer.copy_within(rest, 0);
            if held > MAX_LINE {
                dropped += std::mem::take(&mut held) as u64;
            }
        }
        let location = LineLocation { file, line: self.lines + 1 };
        Ok(match classify(&buffer[..held], dropped) {
            None => ControlFlow::Continue(()),
            Some(RawLine::Complete(line)) if !self.ended && is_unfinished_object(line) => {
                visit(location, RawLine::Unfinished)
            }
            Some(raw_line) => {
                self.offset += held as u64 + dropped;
                visit(location, raw_line)
            }
        })
    }
}

/// Returns `None` for a blank line.
fn classify(line: &[u8], dropped: u64) -> Option<RawLine<'_>> {
    if dropped > 0 || line.len() > MAX_LINE {
        return Some(RawLine::Damaged("the line is over 1 MiB long"));
    }
    let line = match Encoding::for_bom(line) {
        Some((encoding, mark_len)) if encoding == UTF_8 => line[mark_len..].trim_ascii(),
        _ => line.trim_ascii(),
    };
    (!line.is_empty()).then_some(RawLine::Complete(line))
}

fn is_unfinished_object(line: &[u8]) -> bool {
    line.starts_with(b"{")
        && !line.contains(&b'\r')
        // A whole object with more after it is no torn line, and jq would take it for a record.
        && !matches!(serde_json::Deserializer::from_slice(line).into_iter().next(), Some(Ok(IgnoredAny)))
}

pub(super) fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "zst")
}

fn is_missing(file: &io::Result<File>) -> bool {
    file.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

impl fmt::Display for LineLocation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}
