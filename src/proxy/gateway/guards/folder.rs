//! Keeps each arm's state in a file of its own. Replicas that share the folder learn of stops through it too.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Guards, Store};
use crate::core::experiment::{ArmState, ArmStatus, Stops};

/// The folder's name within the audit log's.
const FOLDER: &str = "stops";
const SUFFIX: &str = ".json";
const READ_EVERY: Duration = Duration::from_secs(1);
const SAVE_DEADLINE: Duration = Duration::from_secs(5);
const MAX_FILE: u64 = 4096;
const MAX_WAITING: usize = 64;

/// The handle of the thread that reads and writes the folder.
pub struct StopsFolder(mpsc::SyncSender<oneshot::Sender<bool>>);

impl StopsFolder {
    /// It has read the folder when it returns.
    pub fn start(audit_dir: &Path, guards: &Arc<Guards>) -> io::Result<Self> {
        let folder = audit_dir.join(FOLDER);
        reconcile(&folder, guards);
        let (sender, requests) = mpsc::sync_channel(MAX_WAITING);
        let guards = Arc::downgrade(guards);
        thread::Builder::new().name("stops".into()).spawn(move || run(&folder, &guards, &requests))?;
        Ok(Self(sender))
    }

    pub fn save_soon(&self) {
        self.0.try_send(oneshot::channel().0).ok();
    }

    /// Returns whether all states are on disk.
    pub async fn save(&self) -> bool {
        let (done, saved) = oneshot::channel();
        self.0.try_send(done).is_ok() && matches!(timeout(SAVE_DEADLINE, saved).await, Ok(Ok(true)))
    }
}

fn run(folder: &Path, guards: &Weak<Guards>, requests: &mpsc::Receiver<oneshot::Sender<bool>>) {
    loop {
        let request = requests.recv_timeout(READ_EVERY);
        let Some(guards) = guards.upgrade() else { return };
        match request {
            Ok(done) => _ = done.send(reconcile(folder, &guards)),
            Err(RecvTimeoutError::Timeout) => _ = reconcile(folder, &guards),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// Brings the folder and the memory to the same states, and returns whether it could.
fn reconcile(folder: &Path, guards: &Guards) -> bool {
    let result = read(folder, &guards.stops()).and_then(|stored| {
        guards.reconcile(&stored).iter().try_for_each(|(key, state)| write(folder, key, state))
    });
    let problem = result.as_ref().err().filter(|_| guards.has_experiments()).map(|error| {
        format!(
            "cannot use {} ({}), so a restart might run a stopped arm again",
            folder.display(),
            error.kind()
        )
    });
    guards.set_problem(Store::Disk, problem);
    result.is_ok()
}

fn read(folder: &Path, known: &Stops) -> io::Result<BTreeMap<String, ArmState>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        entries => entries?,
    };
    let mut states = BTreeMap::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name();
        if let Some(key) =
            name.to_str().and_then(|name| name.strip_suffix(SUFFIX)).filter(|key| Stops::is_key(key))
        {
            // A damaged file may have held a stop, and so counts as one unless the arm's state is known.
            let is_unknown = || known.iter().all(|(known, _)| known != key);
            let state =
                read_state(&entry.path()).or_else(|| is_unknown().then(|| stop_for_damage(&entry.path())));
            states.extend(state.map(|state| (key.to_owned(), state)));
        }
    }
    Ok(states)
}

fn read_state(path: &Path) -> Option<ArmState> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)).ok()?;
    serde_json::from_slice(&bytes).ok()
}

fn stop_for_damage(path: &Path) -> ArmState {
    let reason = format!("{} could not be read", path.display());
    ArmState { status: ArmStatus::Stopped, since: Timestamp::now(), reason, lifted: None }
}

/// The file gets its name only when it is whole and on disk.
fn write(folder: &Path, key: &str, state: &ArmState) -> io::Result<()> {
    // The audit log makes the folder above again, if that is safe.
    if let Err(error) = fs::create_dir(folder)
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    let mut partial =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    partial.write_all(&serde_json::to_vec(state)?)?;
    partial.as_file().sync_all()?;
    partial.persist(folder.join(format!("{key}{SUFFIX}")))?;
    File::open(folder)?.sync_all()
}
