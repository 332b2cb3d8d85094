//! Reads the configuration, and can tell when it would read differently.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use crate::cli::files;
use crate::core::config::{Config, ConfigError, Overrides};

/// Files are read again, not watched: a ConfigMap changes by a link two levels up, and some mounts send no events.
const EVERY: Duration = Duration::from_millis(500);

/// The hash of each file; `None` if it could not be read.
type Read = BTreeMap<PathBuf, Option<blake3::Hash>>;

pub struct Loader {
    path: Option<PathBuf>,
    flags: Overrides,
    /// By the last load, whether that succeeded or not.
    read: ArcSwap<Read>,
}

impl Loader {
    pub fn new(path: Option<PathBuf>, flags: Overrides) -> Arc<Self> {
        Arc::new(Self { path, flags, read: ArcSwap::default() })
    }

    /// As [`files::load`].
    pub fn load(&self) -> Result<Result<Config, ConfigError>, String> {
        let read = RefCell::new(Read::new());
        let loaded = files::load_by(self.path.as_deref(), &self.flags, &|path| {
            let text = files::text(path);
            read.borrow_mut().insert(path.into(), hash(&text));
            text
        });
        self.read.store(Arc::new(read.into_inner()));
        loaded
    }

    /// Resolves once a file differs from the last load, and is the same twice in a row: one may be half written.
    pub async fn changed(&self) {
        let mut before = None;
        loop {
            tokio::time::sleep(EVERY).await;
            let read = self.read.load_full();
            let again = |path: &PathBuf| (path.clone(), hash(&files::text(Path::new(path))));
            let now: Read = tokio::task::block_in_place(|| read.keys().map(again).collect());
            if now != *read && before.as_ref() == Some(&now) {
                return;
            }
            before = Some(now);
        }
    }
}

fn hash(text: &Result<String, String>) -> Option<blake3::Hash> {
    text.as_ref().ok().map(|text| blake3::hash(text.as_bytes()))
}
