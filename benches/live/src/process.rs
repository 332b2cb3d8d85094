//! A child process that ends when it is dropped, and the CPU time that it and the machine have used.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};

/// The unit of CPU time in `/proc`.
const TICK: Duration = Duration::from_millis(10);
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`. Its output replaces the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, log: log.into() })
    }

    /// Tries `attempt` until it succeeds. Fails if the process ends first, or takes too long.
    pub async fn retry_until_ok<T>(&mut self, mut attempt: impl AsyncFnMut(&Self) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let attempted = tokio::time::timeout_at(deadline.into(), attempt(self)).await;
            match attempted.context("no answer").flatten() {
                Ok(found) => return Ok(found),
                Err(error) if Instant::now() >= deadline || self.child.try_wait()?.is_some() => {
                    bail!("it does not start: {error:#}\n{}", self.output()?)
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

/// Runs `work`. SIGTERM or Ctrl-C drops it, and so ends its processes.
pub async fn until_signal(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        done = work => done,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

/// Returns the user and system time of all threads of a process.
pub fn cpu(id: u32) -> Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("a stat file has no name in it")?;
    after_name.split(' ').skip(11).take(2).map(ticks).sum()
}

/// Returns what all cores have spent on anything but waiting, with the time that a hypervisor took.
pub fn machine_cpu() -> Result<Duration> {
    let stat = fs::read_to_string("/proc/stat")?;
    let columns = stat.split_whitespace().skip(1).take(8).enumerate();
    columns.filter(|(column, _)| !matches!(column, 3 | 4)).map(|(_, count)| ticks(count)).sum()
}

fn ticks(count: &str) -> Result<Duration> {
    Ok(TICK.mul_f64(count.parse()?))
}
