//! What `/proc` says of a process and its children together.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// Linux reports CPU time in hundredths of a second on every architecture that it runs engines on.
const TICK: Duration = Duration::from_millis(10);

pub struct ProcessTree(Vec<u32>);

impl ProcessTree {
    pub fn of(parent: u32) -> Result<Self> {
        let all = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_child = |pid: &u32| stat(*pid).is_ok_and(|fields| fields[4] == u64::from(parent));
        Ok(Self(all.filter(is_child).chain([parent]).collect()))
    }

    /// Returns the user and system time of all threads, ended ones too.
    pub fn cpu(&self) -> Result<Duration> {
        self.0.iter().map(|&pid| Ok(TICK * stat(pid)?[14..=17].iter().sum::<u64>() as u32)).sum()
    }

    /// Returns the resident memory, in KB.
    pub fn memory(&self) -> Result<f64> {
        let resident = |pid: &u32| -> Result<f64> {
            let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
            let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("it has ended")?;
            Ok(line.trim_end_matches("kB").trim().parse()?)
        };
        self.0.iter().map(resident).sum()
    }
}

/// Returns the fields of a process's `stat` file, at the indexes that proc_pid_stat(5) gives them.
fn stat(pid: u32) -> Result<Vec<u64>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = text.rsplit_once(") ").context("a stat file has no name in it")?;
    Ok([0; 3].into_iter().chain(fields.split(' ').map(|field| field.parse().unwrap_or(0))).collect())
}
