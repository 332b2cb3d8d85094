//! The key behind the log's digests. A plain hash of a short prompt could be guessed.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::error::IoContext;

const FILE: &str = "audit.key";

/// Returns the key in `dir`, and makes it on first use.
pub fn load_or_create(dir: &Path) -> io::Result<blake3::Hash> {
    let path = dir.join(FILE);
    if !path.exists() {
        let mut key = [0; blake3::KEY_LEN];
        getrandom::fill(&mut key).map_err(io::Error::other)?;
        // The file is linked into place whole, so that a second process never reads half a key.
        // It is not named after the process: replicas in containers all have the same id.
        let partial = dir.join(format!("{FILE}.{}", ulid::Ulid::generate()));
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        writeln!(file, "{}", blake3::Hash::from(key))?;
        file.sync_all()?;
        let linked = fs::hard_link(&partial, &path);
        fs::remove_file(&partial)?;
        // If the file exists now, another process was first, and its key is the one to use.
        if !path.exists() {
            linked?;
        }
    }
    read(&path)
}

/// Returns the key in `dir`, if there is one.
pub fn load(dir: &Path) -> io::Result<Option<blake3::Hash>> {
    let path = dir.join(FILE);
    path.exists().then(|| read(&path)).transpose()
}

fn read(path: &Path) -> io::Result<blake3::Hash> {
    let key = fs::read(path).and_then(|bytes| {
        blake3::Hash::from_hex(encoding_rs::UTF_8.decode(&bytes).0.trim()).map_err(io::Error::other)
    });
    key.with_context(|| path.display().to_string())
}

pub fn digest(key: &blake3::Hash, bytes: &[u8]) -> String {
    short_hex(blake3::keyed_hash(key.as_bytes(), bytes))
}

/// Returns the first half of a hash, in hex.
pub fn short_hex(hash: blake3::Hash) -> String {
    let mut text = vec![0; blake3::OUT_LEN];
    hex::encode_to_slice(&hash.as_bytes()[..blake3::OUT_LEN / 2], &mut text)
        .expect("a byte takes two digits");
    String::from_utf8(text).expect("hex is ASCII")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_hash_is_the_start_of_the_whole() {
        let hash = blake3::hash(b"a");
        assert_eq!(super::short_hex(hash), hash.to_hex()[..32]);
    }
}
