//! Files as people save them.

use std::io::Read;
use std::path::Path;

use crate::core::config::{Config, ConfigError, NOT_UTF8, Outside, Overrides};

const MAX_FILE: u64 = 64 << 20;

/// The outer error is about reading the file, the inner one about what it says. No file is an empty one.
pub fn load(path: Option<&Path>, flags: &Overrides) -> Result<Result<Config, ConfigError>, String> {
    load_by(path, flags, &text)
}

/// As [`load`], with each file read by `read`.
pub fn load_by(
    path: Option<&Path>,
    flags: &Overrides,
    read: &dyn Fn(&Path) -> Result<String, String>,
) -> Result<Result<Config, ConfigError>, String> {
    let text = path.map(read).transpose()?.unwrap_or_default();
    let outside = Outside {
        folder: path.and_then(Path::parent).unwrap_or(Path::new("")),
        file: read,
        variable: &|name| std::env::var(name).ok(),
    };
    Ok(Config::parse(
        &path.map(|path| path.display().to_string()).unwrap_or_default(),
        &text,
        &outside,
        flags,
    ))
}

/// Reads a file, or standard input for `-`, as UTF-8 or as UTF-16 with a byte-order mark.
pub fn text(path: &Path) -> Result<String, String> {
    let named = |why: &dyn std::fmt::Display| format!("cannot read {}: {why}", path.display());
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(path).map_err(|error| named(&error))?),
    };
    let mut bytes = Vec::new();
    if source.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(|error| named(&error))? as u64 > MAX_FILE {
        return Err(named(&format_args!("it is over {} MiB", MAX_FILE >> 20)));
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match &bytes[..] {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
    .ok_or_else(|| named(&NOT_UTF8))
}
