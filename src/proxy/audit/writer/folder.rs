//! The audit folder as it was, so that it can be made again after a deletion.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub struct Folder {
    path: PathBuf,
    device: u64,
    mode: u32,
}

impl Folder {
    pub fn create(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let metadata = fs::metadata(path)?;
        Ok(Self { path: path.to_owned(), device: metadata.dev(), mode: metadata.mode() })
    }

    /// Makes the folder if it is missing and that is safe. Returns whether it did.
    pub fn restore(&self) -> io::Result<bool> {
        let parent = self.path.with_file_name(".");
        // If a volume has gone, the log must not go on unnoticed on the disk beneath it.
        if !fs::metadata(&parent).is_ok_and(|parent| parent.dev() == self.device) {
            return Ok(false);
        }
        match DirBuilder::new().mode(self.mode).create(&self.path) {
            Ok(()) => File::open(parent)?.sync_all().map(|()| true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_folder_comes_back_only_in_a_parent_on_its_own_file_system_and_stays_private() {
        let home = tempfile::tempdir().unwrap();
        let (parent, path) = (home.path().join("volume"), home.path().join("volume/audit"));
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        let folder = Folder::create(&path).unwrap();
        fs::remove_dir_all(&parent).unwrap();
        assert!(!folder.restore().unwrap() && !parent.exists());
        fs::create_dir(&parent).unwrap();
        let elsewhere = Folder { path: path.clone(), device: folder.device + 1, ..folder };
        assert!(!elsewhere.restore().unwrap() && !path.exists());
        assert!(folder.restore().unwrap());
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);
    }
}
