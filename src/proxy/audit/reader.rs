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

use super::progress::Progress;
use super::segment::{self, COMPRESSED, PLAIN};

/// A longer line is no record of ours.
const MAX_LINE: usize = 1 << 20;
const CHUNK: usize = 128 << 10;
pub(super) const UNFINISHED: &str = "the last line is unfinished";

#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a Path,
    pub line: u64,
}

pub enum Piece<'a> {
    /// Not blank, less its line end and any byte-order mark.
    Line(&'a [u8]),
    /// Why a line, or the rest of a file, cannot be read.
    Damage(&'a str),
    /// A last line that is still being written, or that a crash tore.
    Unfinished,
}

/// A segment's name, which survives compression, and its folder if the name alone is not unique.
pub(super) type Name = (OsString, PathBuf);

/// How far a file has been read.
#[derive(Default)]
pub(super) struct Cursor {
    offset: u64,
    lines: u64,
    /// No more will come.
    pub ended: bool,
}

pub fn each_piece(
    dirs: &[PathBuf],
    mut visit: impl FnMut(Place, Piece) -> ControlFlow<()>,
) -> io::Result<()> {
    let files = segments(dirs)?;
    let mut progress = Progress::new(files.len());
    let _ = files.values().enumerate().try_for_each(|(index, path)| {
        Cursor::default().read(path, &mut |place, piece| {
            progress.line_in(index);
            visit(place, piece)
        })
    });
    Ok(())
}

/// As [`each_piece`], from the last segment to the first, and with no word on the terminal.
pub fn newest_first(
    dirs: &[PathBuf],
    mut visit: impl FnMut(Place, Piece) -> ControlFlow<()>,
) -> io::Result<()> {
    let _ = segments(dirs)?.values().rev().try_for_each(|path| Cursor::default().read(path, &mut visit));
    Ok(())
}

/// The files that [`each_piece`] leaves out, because another holds as much of the same segment.
pub fn spare_copies(dirs: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    Ok(forms(dirs)?.into_values().flat_map(|forms| forms.into_iter().skip(1)).collect())
}

/// The log's files in order, each segment once.
pub(super) fn segments(dirs: &[PathBuf]) -> io::Result<BTreeMap<Name, PathBuf>> {
    Ok(forms(dirs)?.into_iter().map(|(name, mut forms)| (name, forms.swap_remove(0))).collect())
}

/// Each segment's files, the most complete first. A path in `dirs` may also be one file.
fn forms(dirs: &[PathBuf]) -> io::Result<BTreeMap<Name, Vec<PathBuf>>> {
    let mut found = BTreeMap::<_, Vec<PathBuf>>::new();
    for dir in dirs {
        let named = |error: io::Error| io::Error::other(format!("cannot read {}: {error}", dir.display()));
        // A listing can miss both forms of a segment that is compressed meanwhile; two in a row cannot.
        let files = match fs::metadata(dir).map_err(named)?.is_dir() {
            true => [segment::files(dir).map_err(named)?, segment::files(dir).map_err(named)?].concat(),
            false => vec![dir.clone()],
        };
        let is_log = |name: &str| name.ends_with(PLAIN) || name.ends_with(COMPRESSED);
        for path in files.into_iter().filter(|path| path == dir || is_log(&path.to_string_lossy())) {
            let plain = if is_compressed(&path) { path.with_extension("") } else { path.clone() };
            // Our names are unique everywhere, others only in their folder.
            let folder = match segment::named(&plain, PLAIN) {
                Some(_) => PathBuf::new(),
                None => fs::canonicalize(path.with_file_name(".")).map_err(named)?,
            };
            let forms = found.entry((plain.file_name().unwrap_or_default().to_owned(), folder)).or_default();
            if !forms.contains(&path) {
                forms.push(path);
            }
        }
    }
    for forms in found.values_mut().filter(|forms| forms.len() > 1) {
        forms.sort_by_cached_key(|path| {
            Reverse((is_compressed(path), fs::metadata(path).map_or(0, |file| file.len())))
        });
    }
    Ok(found)
}

impl<'a> Piece<'a> {
    /// The line, or why there is none.
    pub fn line(self) -> Result<&'a [u8], &'a str> {
        match self {
            Self::Line(line) => Ok(line),
            Self::Damage(why) => Err(why),
            Self::Unfinished => Err(UNFINISHED),
        }
    }
}

impl Cursor {
    /// Reads on from where it last stopped.
    pub fn read(
        &mut self,
        path: &Path,
        visit: &mut impl FnMut(Place, Piece) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let (mut path, mut file) = (path.to_owned(), File::open(path));
        if is_missing(&file) && !is_compressed(&path) {
            path.add_extension("zst");
            file = File::open(&path);
        }
        if is_missing(&file) {
            // Retention took it after we listed it.
            return ControlFlow::Continue(());
        }
        self.ended = is_compressed(&path);
        let source = file.and_then(|file| self.resume(file));
        source.and_then(|source| self.split(source, &path, visit)).unwrap_or_else(|error| {
            self.ended = true;
            let why = format!("the rest of this file cannot be read: {error}");
            visit(Place { file: &path, line: self.lines + 1 }, Piece::Damage(&why))
        })
    }

    fn resume(&self, mut file: File) -> io::Result<Box<dyn Read>> {
        if self.ended {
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

    fn split(
        &mut self,
        mut source: impl Read,
        file: &Path,
        visit: &mut impl FnMut(Place, Piece) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        // `dropped` counts the bytes of an over-long line that have left the buffer.
        let (mut buffer, mut held, mut dropped) = (vec![0; MAX_LINE + CHUNK], 0, 0);
        while let count @ 1.. = source.read(&mut buffer[held..held + CHUNK])? {
            let (text, mut start) = (&buffer[..held + count], 0);
            if self.offset + dropped == 0
                && Encoding::for_bom(text).is_some_and(|(encoding, _)| encoding != UTF_8)
            {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            for end in memchr_iter(b'\n', text) {
                let line = &text[start..=end];
                let piece = piece(line, dropped);
                self.offset += line.len() as u64 + std::mem::take(&mut dropped);
                (self.lines, start) = (self.lines + 1, end + 1);
                if piece.is_some_and(|piece| visit(Place { file, line: self.lines }, piece).is_break()) {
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
        let place = Place { file, line: self.lines + 1 };
        Ok(match piece(&buffer[..held], dropped) {
            None => ControlFlow::Continue(()),
            Some(Piece::Line(line)) if !self.ended && is_start_of_object(line) => {
                visit(place, Piece::Unfinished)
            }
            Some(piece) => {
                self.offset += held as u64 + dropped;
                visit(place, piece)
            }
        })
    }
}

fn piece(line: &[u8], dropped: u64) -> Option<Piece<'_>> {
    if dropped > 0 || line.len() > MAX_LINE {
        return Some(Piece::Damage("the line is over 1 MiB long"));
    }
    let line = match Encoding::for_bom(line) {
        Some((encoding, mark_len)) if encoding == UTF_8 => line[mark_len..].trim_ascii(),
        _ => line.trim_ascii(),
    };
    (!line.is_empty()).then_some(Piece::Line(line))
}

fn is_start_of_object(line: &[u8]) -> bool {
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

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}
