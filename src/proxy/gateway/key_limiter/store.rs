//! Keeps the use of tokens on disk, so that it survives a restart or a crash.
//!
//! Replicas may share the folder. So each run has a file of its own, which it keeps locked and replaces whole. It reads
//! all files at its start. It takes over the file of a run that has ended, and deletes that once its own has the content.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::KeyTable;
use crate::core::quota::{RunId, RunShare};
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::services::Subject;

/// The folder's name within the audit log's.
pub const FOLDER: &str = "budgets";
const SAVED: &str = "json";
const PARTIAL: &str = "part";
const DAMAGED: &str = "damaged";
const SAVE_INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_DEADLINE: Duration = Duration::from_secs(5);
/// A file that is still partial at this age was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
const MAX_FILE: u64 = 256 << 20;

/// The handle of the thread that saves.
pub struct Saver(mpsc::Sender<mpsc::Sender<()>>);

#[derive(Serialize, Deserialize)]
struct SavedUse {
    /// With this, a replica that starts while Valkey is down knows its part.
    replicas: u32,
    keys: BTreeMap<Arc<str>, BTreeMap<RunId, RunShare>>,
}

struct Store {
    folder: PathBuf,
    path: PathBuf,
    table: Arc<KeyTable>,
    /// Our file, whose lock tells the others that this run is alive.
    own: Option<File>,
}

/// What a look at the folder has found.
#[derive(Default)]
struct Survey {
    /// The files of runs that have ended, which we have read and hold locked.
    taken_over: Vec<(PathBuf, File)>,
    problem: Option<String>,
}

impl Saver {
    /// Reads what earlier runs have saved, and starts the thread.
    pub fn start(folder: PathBuf, table: Arc<KeyTable>) -> Option<Self> {
        let path = folder.join(&*table.context.run).with_extension(SAVED);
        let mut store = Store { folder, path, table: table.clone(), own: None };
        store.keep_up(true);
        let (flush, flushes) = mpsc::channel();
        let started = thread::Builder::new().name("budgets".into()).spawn(move || store.run(&flushes));
        if let Err(error) = &started {
            set_finding(&table, Some(format!("the use of tokens is not being saved: {error}")));
        }
        started.ok().map(|_| Self(flush))
    }

    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        if self.0.send(done).is_err() || flushed.recv_timeout(FLUSH_DEADLINE).is_err() {
            tracing::warn!("the disk does not answer, so the last use of keys' tokens may be lost");
        }
    }
}

impl Store {
    fn run(mut self, flushes: &mpsc::Receiver<mpsc::Sender<()>>) {
        loop {
            match flushes.recv_timeout(SAVE_INTERVAL) {
                Ok(done) => {
                    // What the other replicas have used is saved only along with a change of ours, or now.
                    self.table.context.is_unsaved.store(true, Ordering::SeqCst);
                    self.keep_up(false);
                    done.send(()).ok();
                }
                Err(RecvTimeoutError::Timeout) => self.keep_up(false),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn keep_up(&mut self, is_start: bool) {
        let Survey { taken_over, mut problem } = self.survey(is_start);
        let is_missing = self.own.as_ref().is_some_and(|file| !is_at(file, &self.path));
        let has_changed = self.table.context.is_unsaved.swap(false, Ordering::SeqCst);
        if has_changed || is_missing || !taken_over.is_empty() {
            match self.save() {
                Ok(()) => {
                    for (path, _lock) in taken_over {
                        // If it stays, it is only read again.
                        fs::remove_file(path).ok();
                    }
                }
                Err(error) => {
                    self.table.context.is_unsaved.store(true, Ordering::SeqCst);
                    problem = Some(format!(
                        "cannot write {} ({error}), so a restart would forget the tokens that keys have used since",
                        self.path.display()
                    ));
                }
            }
        }
        set_finding(&self.table, problem);
    }

    fn survey(&self, is_start: bool) -> Survey {
        let mut survey = Survey::default();
        let entries = match fs::read_dir(&self.folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return survey,
            Err(error) => return Survey { problem: Some(unreadable(&self.folder, &error)), ..survey },
        };
        for path in entries.flatten().map(|entry| entry.path()).filter(|path| *path != self.path) {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(SAVED) => match self.read(&path, is_start) {
                    Ok(ended) => survey.taken_over.extend(ended.map(|file| (path, file))),
                    // Another replica has just taken it over.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        let aside = path.with_added_extension(DAMAGED);
                        survey.problem =
                            Some(damaged(if fs::rename(&path, &aside).is_ok() { &aside } else { &path }));
                    }
                    Err(error) => survey.problem = Some(unreadable(&path, &error)),
                },
                Some(DAMAGED) => survey.problem = Some(damaged(&path)),
                Some(PARTIAL) if age_of(&path).is_some_and(|age| age > ABANDONED_AFTER) => {
                    fs::remove_file(&path).ok();
                }
                _ => {}
            }
        }
        survey
    }

    /// Counts what another run has saved, and returns its file if that run has ended. A living run's file is read only
    /// at the start, as it may hold what it has taken over from our predecessor.
    fn read(&self, path: &Path, is_start: bool) -> io::Result<Option<File>> {
        let file = File::options().read(true).write(true).open(path)?;
        // A living run gives up the lock of the file that it has just replaced.
        let has_ended = file.try_lock().is_ok() && is_at(&file, path);
        if !has_ended && !is_start {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        (&file).take(MAX_FILE).read_to_end(&mut bytes)?;
        let saved: SavedUse = serde_json::from_slice(&bytes)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let mut entries = lock(&self.table.entries);
        if is_start {
            entries.replicas = entries.replicas.max(saved.replicas);
        }
        for (name, shares) in saved.keys {
            let key = entries.key(&name, &self.table.context);
            key.with_account(|account, quota, now| account.adopt(quota, shares, now.time));
        }
        Ok(has_ended.then_some(file))
    }

    /// The file gets its name only when it is locked, whole and on disk.
    fn save(&mut self) -> io::Result<()> {
        let mut saved = SavedUse { replicas: lock(&self.table.entries).replicas, keys: BTreeMap::new() };
        for key in self.table.all() {
            let shares = key.with_account(|account, _, now| account.to_save(now.time));
            if !shares.is_empty() {
                saved.keys.insert(key.name.clone(), shares);
            }
        }
        // The audit log makes the folder above again if that is safe.
        if let Err(error) = fs::create_dir(&self.folder)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
        let partial = self.path.with_extension(PARTIAL);
        let mut file = File::create(&partial)?;
        file.try_lock()?;
        file.write_all(&serde_json::to_vec(&saved)?)?;
        file.sync_all()?;
        fs::rename(&partial, &self.path)?;
        self.own = Some(file);
        File::open(&self.folder)?.sync_all()
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    file.metadata().map(identity).is_ok_and(|own| fs::metadata(path).map(identity).is_ok_and(|it| it == own))
}

fn age_of(path: &Path) -> Option<Duration> {
    fs::metadata(path).ok()?.modified().ok()?.elapsed().ok()
}

fn damaged(path: &Path) -> String {
    format!(
        "{} is damaged, so keys may have used more tokens than their budgets count; delete it to accept that",
        path.display()
    )
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!(
        "cannot read {} ({error}), so keys may have used more tokens than their budgets count",
        path.display()
    )
}

fn set_finding(table: &KeyTable, message: Option<String>) {
    table.context.services.findings.set(&Subject::Gateway, FindingCode::BudgetStateFailing, message);
}
