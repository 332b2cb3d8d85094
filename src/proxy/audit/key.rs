//! The key behind the log's digests. A plain hash of a short prompt could be guessed.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const FILE: &str = "audit.key";

/// The key kept in `dir`, made on first use.
pub fn kept_in(dir: &Path) -> io::Result<blake3::Hash> {
    let path = dir.join(FILE);
    if !path.exists() {
        let mut key = [0; blake3::KEY_LEN];
        getrandom::fill(&mut key).map_err(io::Error::other)?;
        // Linked into place whole, so that a second process never reads half a key.
        // Not named after the process: replicas in containers all have the same id.
        let draft = dir.join(format!("{FILE}.{}", ulid::Ulid::generate()));
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        writeln!(file, "{}", blake3::Hash::from(key))?;
        file.sync_all()?;
        let linked = fs::hard_link(&draft, &path);
        fs::remove_file(&draft)?;
        linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
    }
    read(&path)
}

/// The key kept in `dir`, if there is one.
pub fn found_in(dir: &Path) -> io::Result<Option<blake3::Hash>> {
    let path = dir.join(FILE);
    path.exists().then(|| read(&path)).transpose()
}

fn read(path: &Path) -> io::Result<blake3::Hash> {
    let named = |error: &dyn std::fmt::Display| io::Error::other(format!("{}: {error}", path.display()));
    let bytes = fs::read(path).map_err(|error| named(&error))?;
    blake3::Hash::from_hex(encoding_rs::UTF_8.decode(&bytes).0.trim()).map_err(|error| named(&error))
}

pub fn digest(key: &blake3::Hash, bytes: &[u8]) -> String {
    short(blake3::keyed_hash(key.as_bytes(), bytes))
}

/// Its first half, in hex.
pub fn short(hash: blake3::Hash) -> String {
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
        assert_eq!(super::short(hash), hash.to_hex()[..32]);
    }
}
