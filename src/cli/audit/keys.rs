//! Where a command finds the key of a log, and the gateway's configuration.

use std::path::PathBuf;

use crate::cli::{BoxError, files};
use crate::core::config::{Audit, Config, Overrides};
use crate::proxy::audit::read_keys;

#[derive(clap::Args)]
pub struct LogSources {
    /// An audit folder, or one file of it; repeat it for several replicas [default: the configuration's, or audit]
    #[arg(long = "dir", value_name = "DIR", num_args = 1..)]
    dirs: Vec<PathBuf>,
    /// The gateway's configuration, for its audit secret and folders
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The audit secret, as env:NAME or file:PATH; repeat it if it has changed [default: each folder's audit.key]
    #[arg(long = "secret", value_name = "REFERENCE")]
    secrets: Vec<String>,
    /// A folder with an audit.key that is kept elsewhere, or that a secret has replaced; repeatable
    #[arg(long = "key-dir", value_name = "DIR")]
    key_dirs: Vec<PathBuf>,
}

/// A log whose configuration has been read, if one was given.
pub struct Log<'a> {
    sources: &'a LogSources,
    pub config: Option<Config>,
    pub dirs: Vec<PathBuf>,
}

/// What a command says if it has no key for a log.
pub const NO_KEY: &str = "this log's audit key was not found: give it with --config FILE, --secret env:NAME, \
                          --secret file:PATH or --key-dir DIR";

impl LogSources {
    pub fn open(&self) -> Result<Log<'_>, BoxError> {
        let config = self.config.as_deref().map(|path| files::load(Some(path), &Overrides::default()));
        let config = config.transpose()?.transpose().map_err(|error| error.brief())?;
        let dirs = match (self.dirs.is_empty(), &config) {
            (true, Some(config)) => vec![config.audit.dir.clone()],
            (true, None) => vec!["audit".into()],
            (false, _) => self.dirs.clone(),
        };
        Ok(Log { sources: self, config, dirs })
    }
}

impl Log<'_> {
    pub fn keys(&self) -> Result<Vec<blake3::Hash>, BoxError> {
        let mut keys = Vec::from_iter(self.config.as_ref().and_then(|config| config.audit.key));
        for reference in &self.sources.secrets {
            if !reference.starts_with("env:") && !reference.starts_with("file:") {
                return Err("--secret takes env:NAME or file:PATH, not the secret itself".into());
            }
            keys.push(Audit::key_of(reference, &files::outside()).map_err(|error| error.to_string())?);
        }
        for dir in &self.sources.key_dirs {
            let found = read_keys(dir)?;
            if found.is_empty() {
                return Err(format!("there is no audit.key in {}", dir.display()).into());
            }
            keys.extend(found);
        }
        // Whoever can forge a folder can put a key in it, so one that is given stands alone.
        if keys.is_empty() {
            for dir in &self.dirs {
                keys.extend(read_keys(&if dir.is_dir() { dir.clone() } else { dir.with_file_name(".") })?);
            }
        }
        Ok(keys)
    }

    pub fn content_dir(&self) -> Option<PathBuf> {
        Some(self.config.as_ref()?.audit.content.as_ref()?.dir.clone())
    }
}
