//! A segment's file. Whoever writes, repairs or compresses it holds its lock, which ends with the process.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const PLAIN: &str = ".jsonl";
pub const COMPRESSED: &str = ".jsonl.zst";
/// The suffix of a file that is not whole yet. No reader looks at it.
pub const PARTIAL: &str = ".part";
/// The extension for a file that somebody put in the place of an open segment.
const REPLACED: &str = "replaced";

pub struct SegmentFile {
    pub file: File,
    pub path: PathBuf,
}

impl SegmentFile {
    /// The file gets its name only when it is locked and `start` is on disk, so no segment is ever seen without either.
    pub fn create(path: PathBuf, start: &[u8]) -> io::Result<Self> {
        let file = create_atomically(&path, |file| {
            file.try_lock()?;
            file.write_all(start)
        })?;
        Ok(Self { file, path })
    }

    /// Locks an existing segment. Returns `None` if a living process has it, or if it is gone.
    pub fn claim(path: PathBuf) -> Option<Self> {
        let file = OpenOptions::new().read(true).write(true).open(&path).ok()?;
        // Its last holder may have compressed and removed it since we opened it.
        (file.try_lock().is_ok() && path.exists()).then_some(Self { file, path })
    }

    /// Returns whether the path still leads to this file. Writing to one that was removed succeeds, and records nothing.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let own = self.file.metadata()?;
        match fs::metadata(&self.path) {
            Ok(named) => Ok((named.dev(), named.ino()) == (own.dev(), own.ino())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Copies the file back to its path, and goes on with the copy. Another file there is set aside, unless it is empty.
    pub fn put_back(&mut self) -> io::Result<()> {
        if fs::metadata(&self.path).is_ok_and(|other| other.len() > 0) {
            fs::rename(&self.path, self.path.with_extension(REPLACED))?;
        }
        self.file.rewind()?;
        self.file = create_atomically(&self.path, |copy| {
            copy.try_lock()?;
            io::copy(&mut &self.file, copy).map(drop)
        })?;
        Ok(())
    }
}

/// Makes a file that exists whole and synced, or not at all.
pub fn create_atomically(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
    let partial = path.with_added_extension(&PARTIAL[1..]);
    fs::remove_file(&partial).ok();
    // A write at a fixed offset would fill a truncated file up with zeros, and its length would then look right.
    let mut file = OpenOptions::new().read(true).append(true).create_new(true).open(&partial)?;
    let renamed = fill(&mut file).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&partial, path));
    if let Err(error) = renamed {
        fs::remove_file(&partial).ok();
        return Err(error);
    }
    if let Err(error) = File::open(path.with_file_name(".")).and_then(|folder| folder.sync_all()) {
        fs::remove_file(path).ok();
        return Err(error);
    }
    Ok(file)
}

pub fn name(instance: &str, index: u64) -> String {
    format!("{instance}-{index:08}")
}

/// Returns the name of the segment in a file with this suffix, or `None` for a file that we did not name.
pub fn name_of<'p>(path: &'p Path, suffix: &str) -> Option<&'p str> {
    let name = path.file_name()?.to_str()?.strip_suffix(suffix)?;
    let (instance, index) = name.split_once('-')?;
    (instance.parse::<ulid::Ulid>().is_ok() && index.parse::<u64>().is_ok()).then_some(name)
}

/// Returns the folder's files sorted by name, which is by instance and then by age.
pub fn files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}
