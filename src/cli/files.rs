//! Reads the configuration, and the other text files that commands take.

use std::io::Read;
use std::path::Path;

use crate::core::config::{Config, ConfigError, NOT_UTF8, Outside, Overrides};

const MAX_FILE: u64 = 64 << 20;

/// Reads and parses the configuration. The outer error says that the file cannot be read, and the inner one
/// that it is invalid. Without a `path`, the configuration is empty.
pub fn load(path: Option<&Path>, flags: &Overrides) -> Result<Result<Config, ConfigError>, String> {
    load_by(path, flags, outside())
}

/// Returns this process's own files and environment.
pub fn outside<'a>() -> Outside<'a> {
    Outside {
        folder: Path::new(""),
        file: &text,
        variable: &|name| std::env::var(name).ok(),
        on_absent_secret: None,
    }
}

/// Does what [`load`] does, but takes the configuration and all that it names from `outside`.
pub fn load_by(
    path: Option<&Path>,
    flags: &Overrides,
    outside: Outside,
) -> Result<Result<Config, ConfigError>, String> {
    let text = path.map(outside.file).transpose()?.unwrap_or_default();
    let outside = Outside { folder: path.and_then(Path::parent).unwrap_or(Path::new("")), ..outside };
    Ok(Config::parse(
        &path.map(|path| path.display().to_string()).unwrap_or_default(),
        &text,
        &outside,
        flags,
    ))
}

/// Reads a file, or standard input for `-`, as UTF-8 or as UTF-16 with a byte-order mark.
pub fn text(path: &Path) -> Result<String, String> {
    let cannot_read = |why: &dyn std::fmt::Display| format!("cannot read {}: {why}", path.display());
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(path).map_err(|error| cannot_read(&error))?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(|error| cannot_read(&error))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(cannot_read(&format_args!("it is over {} MiB", MAX_FILE >> 20)));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // No text file holds NUL, but UTF-16 without a byte-order mark would otherwise pass for UTF-8.
    if is_malformed || text.contains('\0') {
        return Err(cannot_read(&NOT_UTF8));
    }
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_exactly_or_refused_with_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            text(file.path())
        };
        for bytes in [&b"a\xC3\xA9"[..], b"\xEF\xBB\xBFa\xC3\xA9", b"\xFF\xFEa\0\xE9\0", b"\xFE\xFF\0a\0\xE9"]
        {
            assert_eq!(read(bytes).unwrap(), "aé");
        }
        for bytes in [&b"a\xE9"[..], b"\xFF\xFEa\0\xE9", b"a\0b\0"] {
            assert!(read(bytes).unwrap_err().ends_with(NOT_UTF8), "{bytes:?}");
        }
    }
}
