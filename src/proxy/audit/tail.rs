//! The last lines that one run of the gateway wrote, however long its log is.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::SystemTime;

use super::reader::{is_compressed, segments};
use super::segment::{self, PLAIN};

/// Returns the instance of each run that has a segment in the folder, with the time when its last one was modified. The
/// latest comes first.
pub fn runs(dir: &Path) -> io::Result<Vec<(String, SystemTime)>> {
    let mut last_segments = BTreeMap::new();
    for ((name, _), path) in segments(&[dir.to_owned()])? {
        if let Some(name) = segment::name_of(Path::new(&name), PLAIN)
            && let Some((instance, _)) = name.split_once('-')
        {
            last_segments.insert(instance.to_owned(), path);
        }
    }
    let mut runs = Vec::new();
    for (instance, path) in last_segments {
        // A file that is gone has just been compressed, or deleted.
        let modified = fs::metadata(path).and_then(|file| file.modified());
        runs.push((instance, modified.unwrap_or_else(|_| SystemTime::now())));
    }
    runs.sort_by_key(|(_, modified)| Reverse(*modified));
    Ok(runs)
}

/// Visits the whole lines among the last `bytes`, the newest first. Returns false if `bytes` ran out
/// before the start of the log was reached or `visit` broke.
pub fn tail(
    dir: &Path,
    instance: &str,
    mut bytes: usize,
    mut visit: impl FnMut(&[u8]) -> ControlFlow<()>,
) -> io::Result<bool> {
    let files = segments(&[dir.to_owned()])?;
    let own = files.iter().filter(|((name, _), _)| name.to_string_lossy().starts_with(instance));
    for (_, path) in own.rev() {
        let text = match read_last_bytes(path, bytes + 1) {
            // It was compressed after we listed it.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !is_compressed(path) => {
                read_last_bytes(&path.with_added_extension("zst"), bytes + 1)
            }
            text => text,
        }?;
        let is_cut = text.len() > bytes;
        let mut lines = text.split(|byte| *byte == b'\n');
        // The last may still be being written, and the first may have lost its start.
        lines.next_back();
        if is_cut {
            lines.next();
        }
        if lines.rev().try_for_each(&mut visit).is_break() {
            return Ok(true);
        }
        if is_cut {
            return Ok(false);
        }
        bytes -= text.len();
    }
    Ok(true)
}

fn read_last_bytes(path: &Path, bytes: usize) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut text = Vec::new();
    if is_compressed(path) {
        let mut source = zstd::Decoder::new(file)?;
        while source.by_ref().take(bytes as u64).read_to_end(&mut text)? > 0 {
            text.drain(..text.len().saturating_sub(bytes));
        }
    } else {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes as u64)))?;
        file.take(bytes as u64).read_to_end(&mut text)?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_whole_lines_of_one_instance_across_plain_and_compressed_segments() {
        let dir = tempfile::tempdir().unwrap();
        let [own, other] = [1, 2].map(|number| ulid::Ulid(number).to_string());
        let write = |name: String, text: &[u8]| std::fs::write(dir.path().join(name), text).unwrap();
        write(format!("{own}-00000001.jsonl.zst"), &zstd::encode_all(&b"aaa\nbbb\nccc\n"[..], 1).unwrap());
        write(format!("{own}-00000002.jsonl"), b"ddd\neee\nff");
        write(format!("{other}-00000001.jsonl"), b"zzz\n");
        let last = |bytes| {
            let mut lines = String::new();
            let all = tail(dir.path(), &own, bytes, |line| {
                lines += str::from_utf8(line).unwrap();
                ControlFlow::Continue(())
            });
            (lines, all.unwrap())
        };
        assert_eq!(last(22), ("eeedddcccbbbaaa".into(), true));
        assert_eq!(last(15), ("eeedddccc".into(), false));
        assert_eq!(last(6), ("eee".into(), false));
        assert!(tail(dir.path(), &own, 6, |_| ControlFlow::Break(())).unwrap());
        assert_eq!(last(5), (String::new(), false));
    }
}
