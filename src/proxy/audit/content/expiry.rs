//! Deletes captured exchanges once they are old. It touches only files that have the gateway's own names.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

/// It goes on after an error, and returns the first.
pub fn delete_older(dir: &Path, retain: Duration) -> io::Result<()> {
    let Some(cutoff) = SystemTime::now().checked_sub(retain) else { return Ok(()) };
    let Ok(last_day) = Timestamp::try_from(cutoff).map(|time| TimeZone::UTC.to_datetime(time).date()) else {
        return Ok(());
    };
    let mut result = Ok(());
    for folder in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Some(day) = folder.file_name().to_str().and_then(|name| name.parse::<Date>().ok()) else {
            continue;
        };
        if day > last_day {
            continue;
        }
        for file in fs::read_dir(folder.path()).into_iter().flatten().flatten().filter(is_exchange) {
            result = result.and(delete_if_before(&file, cutoff));
        }
        if day < last_day {
            // This fails while anything is left in it.
            fs::remove_dir(folder.path()).ok();
        }
    }
    result
}

fn is_exchange(file: &DirEntry) -> bool {
    file.file_name()
        .to_str()
        .and_then(|name| name.strip_suffix(".json"))
        .is_some_and(|id| id.parse::<ulid::Ulid>().is_ok())
}

fn delete_if_before(file: &DirEntry, cutoff: SystemTime) -> io::Result<()> {
    let modified = file.metadata().and_then(|metadata| metadata.modified());
    match modified.and_then(|modified| if modified < cutoff { fs::remove_file(file.path()) } else { Ok(()) })
    {
        // Another replica was first.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_old_exchanges_go_and_then_their_empty_days() {
        let dir = tempfile::tempdir().unwrap();
        let day = Duration::from_secs(86_400);
        let write = |name: &str, age: Duration| {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::File::create(&path).unwrap().set_modified(SystemTime::now() - age).unwrap();
            path
        };
        let id = ulid::Ulid::nil();
        let gone = [
            write(&format!("2020-01-01/{id}.json"), 3 * day),
            write(&format!("2020-01-02/{id}.json"), 3 * day),
        ];
        let kept = [
            write("2020-01-02/notes.json", 3 * day),
            write(&format!("saved/{id}.json"), 3 * day),
            write(&format!("2020-01-03/{id}.json"), day),
        ];
        delete_older(dir.path(), 2 * day).unwrap();
        assert!(gone.iter().all(|path| !path.exists()) && kept.iter().all(|path| path.exists()));
        assert!(!dir.path().join("2020-01-01").exists());
    }
}
