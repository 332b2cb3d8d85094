//! Takes up another configuration, and says and records how that went.

use std::sync::Arc;

use jiff::Timestamp;

use super::Gateway;
use crate::core::config::Config;
use crate::core::record::FindingCode;
use crate::core::record::{LogEntry, Time};
use crate::proxy::telemetry::say;

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    /// It fails again until something is edited.
    #[error("{0}")]
    Refused(String),
    /// It failed on what its backends said, and may pass later.
    #[error("{0}")]
    Backends(String),
}

impl Gateway {
    /// Returns what changed. With an error, the old configuration stays.
    pub async fn reload(
        &self,
        load: impl FnOnce() -> Result<Config, String>,
    ) -> Result<Vec<String>, ReloadError> {
        let _one_at_a_time = self.reloading.lock().await;
        let reloaded = self.take_up(load).await;
        let config = self.fleet.lineup().config.digest.clone();
        let error = reloaded.as_ref().err().map(ReloadError::to_string);
        let finding = error.as_ref().map(|error| format!("the old configuration still runs: {error}"));
        self.fleet.findings.set(None, FindingCode::ReloadFailed, finding);
        let changes = reloaded.as_ref().cloned().unwrap_or_default();
        if error.is_none() {
            let said = if changes.is_empty() { "no change".into() } else { changes.join("; ") };
            say(format_args!("reloaded {config}: {said}"));
        }
        self.fleet.log.write(LogEntry::Reload { time: Time(Timestamp::now()), config, changes, error });
        reloaded
    }

    async fn take_up(
        &self,
        load: impl FnOnce() -> Result<Config, String>,
    ) -> Result<Vec<String>, ReloadError> {
        let old = self.fleet.lineup().config.clone();
        let new = Arc::new(tokio::task::block_in_place(load).map_err(ReloadError::Refused)?);
        if let Some(setting) = new.needs_restart(&old) {
            return Err(ReloadError::Refused(format!("{setting} changes only with a restart")));
        }
        self.fleet.configure(new.clone()).await.map_err(ReloadError::Backends)?;
        self.seats.keep(&new);
        Ok(new.changes_since(&old))
    }
}
