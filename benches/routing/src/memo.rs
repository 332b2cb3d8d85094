//! Remembers runs. The peers' are kept in a file too, so that a change to the scheduler reruns ours alone.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use tokenweir::unstable::simulate::figures::Figures;

/// All the code that a peer's figures depend on. When any changes, the file's runs no longer count.
const SOURCES: [&[u8]; 8] = [
    include_bytes!("../../../src/tools/simulate/cache.rs"),
    include_bytes!("../../../src/tools/simulate/driver.rs"),
    include_bytes!("../../../src/tools/simulate/engine.rs"),
    include_bytes!("../../../src/tools/simulate/figures.rs"),
    include_bytes!("../../../src/tools/simulate/hardware.rs"),
    include_bytes!("case.rs"),
    include_bytes!("peers.rs"),
    include_bytes!("sessions.rs"),
];

#[derive(Default)]
pub struct RunCache {
    runs: Mutex<HashMap<String, Figures>>,
    file: Option<File>,
}

impl RunCache {
    pub fn in_folder(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let code = SOURCES.iter().fold(0, |hash, source| xxh3_64_with_seed(source, hash));
        let path = folder.join(format!("peers-{code:016x}.jsonl"));
        let file = File::options().create(true).append(true).open(&path)?;
        // A line that an interrupt tore is a run to do again.
        let runs =
            fs::read_to_string(path)?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        Ok(Self { runs: Mutex::new(runs), file: Some(file) })
    }

    pub fn get_or_run(&self, key: String, is_peer: bool, run: impl FnOnce() -> Figures) -> Figures {
        if let Some(figures) = self.runs().get(&key) {
            return *figures;
        }
        let figures = run();
        if is_peer
            && let Some(mut file) = self.file.as_ref()
            && let Err(error) = file.write_all(format!("{}\n", serde_json::json!([key, figures])).as_bytes())
        {
            eprintln!("warning: cannot keep a peer's run: {error}");
        }
        self.runs().insert(key, figures);
        figures
    }

    fn runs(&self) -> MutexGuard<'_, HashMap<String, Figures>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
