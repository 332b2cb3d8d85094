//! Keeps the key in the audit folder, where there is no `secret`. Without it, no segment there can be verified.

use std::fs;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::chain::ChainKey;
use super::error::IoContext;
use super::queue::Incident;
use super::reader::{ReadCursor, segments};
use crate::core::record::view::SegmentView;

const FILE: &str = "audit.key";
/// A key that another has displaced is kept as `audit-ID.key`.
const SPARE_PREFIX: &str = "audit-";
const SPARE_SUFFIX: &str = ".key";

/// The key of this run, and what has become of its file.
pub struct KeyFile {
    dir: PathBuf,
    pub key: blake3::Hash,
    /// The id of the key of the newest segment at the start, while no file in the folder has that key.
    lost_id: Option<String>,
    incident: Option<Incident>,
}

/// Where [`KeyFile::save`] found or put the key.
pub enum Saved {
    AlreadyThere,
    Written,
    /// `audit.key` holds something else, so the key is in the file of this name.
    Beside(String),
}

/// Returns the keys in `dir`: that of `audit.key`, and any that it has displaced.
pub fn load_all(dir: &Path) -> io::Result<Vec<blake3::Hash>> {
    let is_key = |name: &str| name == FILE || name.starts_with(SPARE_PREFIX) && name.ends_with(SPARE_SUFFIX);
    let mut keys = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_key) {
            keys.extend(read(&entry.path())?);
        }
    }
    Ok(keys)
}

impl KeyFile {
    /// Reads the folder's key, or makes one. On a full disk a new key is only in memory until [`Self::save`] succeeds.
    pub fn open(dir: &Path) -> io::Result<Self> {
        // This comes first, because a replica that starts at the same time writes its key before its first segment.
        let earlier_id = newest_key_id(dir);
        let path = dir.join(FILE);
        let key = match read(&path)? {
            Some(key) => key,
            None => {
                let mut key = [0; blake3::KEY_LEN];
                getrandom::fill(&mut key).map_err(io::Error::other)?;
                // A failure shows again before the first segment. If another process was first, its key is the one to use.
                write_new(&path, &key.into()).ok();
                read(&path)?.unwrap_or(key.into())
            }
        };
        let lost_id = earlier_id.filter(|id| *id != ChainKey::derive(&key).id());
        let incident = lost_id.as_ref().filter(|id| has_key(dir, id)).map(|_| {
            Incident::new(format!(
                "{} holds another key than the last run used, so digests have changed",
                path.display()
            ))
        });
        Ok(Self { dir: dir.to_owned(), key, lost_id, incident })
    }

    /// Makes sure that the folder has this run's key. It never replaces another.
    pub fn save(&self) -> io::Result<Saved> {
        let path = self.dir.join(FILE);
        match read(&path) {
            Ok(Some(key)) if key == self.key => return Ok(Saved::AlreadyThere),
            Ok(None) => return write_new(&path, &self.key).map(|()| Saved::Written),
            // A failure to read, as for lack of file descriptors, does not show that the file has changed.
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
            Ok(Some(_)) | Err(_) => {}
        }
        let name = format!("{SPARE_PREFIX}{}{SPARE_SUFFIX}", ChainKey::derive(&self.key).id());
        let spare = self.dir.join(&name);
        if !spare.exists() {
            write_new(&spare, &self.key)?;
        }
        Ok(Saved::Beside(name))
    }

    /// Saves the key again if need be, and returns what the operator should know about it.
    pub fn check(&mut self) -> Option<String> {
        let path = self.dir.join(FILE).display().to_string();
        match self.save() {
            Ok(Saved::AlreadyThere) => {}
            Ok(Saved::Written) => {
                self.incident =
                    Some(Incident::new(format!("{path} was removed, and has been written again")));
            }
            Ok(Saved::Beside(name)) => {
                return Some(format!(
                    "{path} no longer holds the key in use, which has been saved beside it as {name}; \
                     the next start will not use it, so digests will change"
                ));
            }
            // The error's own text names a temporary file, and so would be news at each check.
            Err(error) => return Some(format!("the key in use cannot be kept in {path}: {}", error.kind())),
        }
        self.lost_id.take_if(|id| has_key(&self.dir, id));
        if let Some(id) = &self.lost_id {
            return Some(format!(
                "earlier segments were written with the key {id:.16}, and {path} now holds another; \
                 they cannot be verified without the old file or secret, and digests have changed"
            ));
        }
        self.incident.as_ref().and_then(Incident::recent)
    }
}

fn has_key(dir: &Path, id: &str) -> bool {
    load_all(dir).is_ok_and(|keys| keys.iter().any(|key| ChainKey::derive(key).id() == id))
}

/// Returns `None` if there is no such file.
fn read(path: &Path) -> io::Result<Option<blake3::Hash>> {
    let key = match fs::read(path) {
        Ok(bytes) => blake3::Hash::from_hex(encoding_rs::UTF_8.decode(&bytes).0.trim())
            .map(Some)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    };
    key.with_context(|| path.display().to_string())
}

/// The file appears whole, so that a second process never reads half a key. Only its owner may read it.
fn write_new(path: &Path, key: &blake3::Hash) -> io::Result<()> {
    let mut partial = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
    writeln!(partial.as_file_mut(), "{key}")?;
    partial.as_file().sync_all()?;
    partial.persist_noclobber(path)?;
    Ok(())
}

fn newest_key_id(dir: &Path) -> Option<String> {
    segments(&[dir.to_owned()]).ok()?.values().rev().find_map(|path| {
        let mut header = None::<SegmentView>;
        let _ = ReadCursor::default().read(path, &mut |_, line| {
            header = line.bytes().ok().and_then(|line| serde_json::from_slice(line).ok());
            ControlFlow::Break(())
        });
        header.map(|header| header.key_id)
    })
}
