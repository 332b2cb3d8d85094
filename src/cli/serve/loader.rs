//! Reads the configuration, and can tell when it would read differently.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use crate::cli::files;
use crate::core::config::{Config, ConfigError, Outside, Overrides};
use crate::core::experiment::{ExperimentProblem, fatal_problems_offline};
use crate::proxy::services::run_blocking;

/// Files are read again, and not watched: a ConfigMap changes by a link two levels up, and some mounts send no events.
const READ_EVERY: Duration = Duration::from_millis(500);

/// The hash of each file, or `None` if it could not be read.
type FileHashes = BTreeMap<PathBuf, Option<blake3::Hash>>;

pub struct ConfigLoader {
    path: Option<PathBuf>,
    flags: Overrides,
    /// The files that the last load read, whether or not that succeeded.
    last_read: ArcSwap<FileHashes>,
}

/// What is wrong with a configuration, as far as that shows without asking a backend.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Unreadable(String),
    #[error("{}", .0.brief())]
    Invalid(ConfigError),
    #[error("there is no backend: add a [pools.NAME] table, or --backend URL")]
    NoBackend,
    #[error("{0}")]
    CertificateExpired(String),
    #[error("{0}")]
    Experiment(ExperimentProblem),
}

impl ConfigLoader {
    pub fn new(path: Option<PathBuf>, flags: Overrides) -> Arc<Self> {
        Arc::new(Self { path, flags, last_read: ArcSwap::default() })
    }

    pub fn load(&self) -> Result<Arc<Config>, LoadError> {
        let read = RefCell::new(FileHashes::new());
        let file = |path: &Path| {
            let text = files::text(path);
            read.borrow_mut().insert(path.into(), hash(&text));
            text
        };
        let loaded =
            files::load_by(self.path.as_deref(), &self.flags, Outside { file: &file, ..files::outside() });
        self.last_read.store(Arc::new(read.into_inner()));
        let config = loaded.map_err(LoadError::Unreadable)?.map_err(LoadError::Invalid)?;
        if config.pools.is_empty() {
            return Err(LoadError::NoBackend);
        }
        if let Some(why) = config.tls.expired(jiff::Timestamp::now()) {
            return Err(LoadError::CertificateExpired(why));
        }
        match fatal_problems_offline(&config).into_iter().next() {
            Some(problem) => Err(LoadError::Experiment(problem)),
            None => Ok(Arc::new(config)),
        }
    }

    /// Resolves once a file differs from the last load and is the same twice in a row, since it may be half written.
    pub async fn changed(&self) {
        let mut previous = None;
        loop {
            tokio::time::sleep(READ_EVERY).await;
            let loaded = self.last_read.load_full();
            let read_again = |path: &PathBuf| (path.clone(), hash(&files::text(path)));
            let current: FileHashes = run_blocking(|| loaded.keys().map(read_again).collect());
            if current != *loaded && previous.as_ref() == Some(&current) {
                return;
            }
            previous = Some(current);
        }
    }
}

fn hash(text: &Result<String, String>) -> Option<blake3::Hash> {
    text.as_ref().ok().map(|text| blake3::hash(text.as_bytes()))
}
