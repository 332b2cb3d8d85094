//! Takes up a configuration, at the start or by a reload. A change is prepared and checked first, and then committed,
//! so one that is refused changes nothing.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::Timestamp;

use super::Gateway;
use super::provider::FetchError;
use crate::core::config::Config;
use crate::core::experiment::ExperimentProblem;
use crate::core::fleet::UnservedModel;
use crate::core::record::{FindingCode, LogEntry, Time};
use crate::proxy::backends::PrepareError;
use crate::proxy::services::{Subject, run_blocking};

/// Why a reload was refused. The old configuration stays.
#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    /// The configuration cannot be read, or is not valid.
    #[error(transparent)]
    Load(Box<dyn Error + Send + Sync>),
    #[error("{0} changes only with a restart")]
    NeedsRestart(&'static str),
    /// Unlike the others, this may pass later without an edit.
    #[error(transparent)]
    Fleet(#[from] FleetError),
    #[error("the gateway is starting or stopping")]
    NotServing,
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

/// Why a valid configuration cannot run with the backends or the identity provider as they are.
#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Backends(#[from] PrepareError),
    #[error("{0}")]
    Experiment(ExperimentProblem),
    #[error(transparent)]
    Unserved(#[from] UnservedModel),
    #[error(transparent)]
    Provider(#[from] FetchError),
}

impl Gateway {
    /// Runs under `config` once its new backends have been inspected. It returns when the findings are up to date.
    pub async fn configure(&self, config: Arc<Config>) -> Result<(), FleetError> {
        self.provider.prepare(&config, &self.config()).await?;
        let staged = self.registry.prepare(config.clone()).await?;
        let view = staged.view();
        // At the start there is no working configuration to keep, so the other models are served, with a finding.
        if self.serving.load(Ordering::Relaxed)
            && let Some(model) = run_blocking(|| self.reviewer.newly_unserved_model(&view))
        {
            return Err(model.into());
        }
        if let Some(problem) = self.reviewer.newly_failing_experiment(&view).await {
            return Err(FleetError::Experiment(problem));
        }
        run_blocking(|| {
            self.services.audit.write_rules(&config);
            self.experiments.announce(&config);
            self.services.metrics.set_keys(&config.keys);
            self.key_limiter.prepare(&config);
            staged.commit();
            // New limits may wake requests that wait, and those must find the new keys and rules.
            self.key_limiter.configure(&config);
            self.per_key.retain_keys_of(&config);
        });
        self.review_identity();
        self.reviewer.review().await;
        Ok(())
    }

    /// Takes up the configuration that `load` reads, records how that went, and returns what has changed.
    pub async fn reload(
        &self,
        load: impl FnOnce() -> Result<Arc<Config>, Box<dyn Error + Send + Sync>>,
    ) -> Result<Vec<String>, ReloadError> {
        let _guard = self.reload_lock.lock().await;
        let reloaded = self.try_reload(load).await;
        let config = self.config().digest.clone();
        let (changes, error) = match &reloaded {
            Ok(changes) => {
                let summary = if changes.is_empty() { "no change".into() } else { changes.join("; ") };
                tracing::info!("reloaded {config}: {summary}");
                (changes.clone(), None)
            }
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let finding = error.as_ref().map(|error| format!("the old configuration still runs: {error}"));
        self.services.findings.set(&Subject::Gateway, FindingCode::ReloadFailed, finding);
        self.services.audit.write(LogEntry::Reload { time: Time(Timestamp::now()), config, changes, error });
        reloaded
    }

    async fn try_reload(
        &self,
        load: impl FnOnce() -> Result<Arc<Config>, Box<dyn Error + Send + Sync>>,
    ) -> Result<Vec<String>, ReloadError> {
        let old = self.config();
        let new = run_blocking(load).map_err(ReloadError::Load)?;
        if let Some(setting) = new.needs_restart(&old) {
            return Err(ReloadError::NeedsRestart(setting));
        }
        let moves = self.experiments.describe_moves(&old, &new);
        self.configure(new.clone()).await?;
        // Freeing a large configuration takes as long as comparing it, so that happens here too.
        Ok(run_blocking(move || [new.changes_since(&old), moves].concat()))
    }
}
