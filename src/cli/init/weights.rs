//! The references that `init` saves: a fingerprint of each pool's weights.

use std::path::{Path, PathBuf};

use futures_util::future::join_all;

use crate::core::config::{BaseUrl, Pool};
use crate::core::fleet::{BackendInfo, TooNoisy};
use crate::proxy::backends::fingerprint_once;
use crate::proxy::net::Transport;

/// A reference that has yet to be written.
pub struct Reference {
    /// The file's name, beside the configuration.
    pub name: String,
    pub text: String,
}

#[derive(Debug, thiserror::Error)]
pub enum NoReference {
    #[error("{url} has no fingerprint, because {why}")]
    NotObservable { url: BaseUrl, why: String },
    #[error(
        "{url} has other weights than {first}: their logprobs are {distance:.2} nats apart, and only up to \
         {limit:.2} counts as noise"
    )]
    Differ { url: BaseUrl, first: BaseUrl, distance: f64, limit: f64 },
    #[error("none was taken, because {0}")]
    NotTaken(&'static str),
}

/// Fingerprints the backends, and returns the text of a reference that holds for them all.
pub async fn take_reference(
    client: &dyn Transport,
    pool: &Pool,
    backends: &[(BaseUrl, BackendInfo)],
    paused: &[BaseUrl],
) -> Result<String, NoReference> {
    let take = async |(url, info): &(BaseUrl, BackendInfo)| {
        let not_observable = |why: String| NoReference::NotObservable { url: url.clone(), why };
        if paused.contains(url) {
            return Err(not_observable("it is asleep or paused".into()));
        }
        match fingerprint_once(client, url, pool, info).await {
            Ok(sample) if sample.fingerprint.is_too_noisy() => {
                Err(not_observable(TooNoisy(sample.fingerprint.noise()).to_string()))
            }
            result => result.map_err(|why| not_observable(why.to_string())),
        }
    };
    let samples = join_all(backends.iter().map(take)).await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let first = samples.first().ok_or(NoReference::NotTaken("there is no backend"))?;
    for ((url, _), sample) in backends.iter().zip(&samples) {
        let (own, other) = (&sample.fingerprint, &first.fingerprint);
        if own.differs_from(other) {
            let (distance, limit) = (own.distance(other), own.limit(other));
            return Err(NoReference::Differ {
                url: url.clone(),
                first: backends[0].0.clone(),
                distance,
                limit,
            });
        }
    }
    Ok(first.fingerprint.to_reference(&first.served_model))
}

impl Reference {
    /// Names the file after the configuration and the pool. Unless files may be replaced, it takes a name that is free,
    /// since another configuration may name the file that is there.
    pub fn beside(config: &Path, pool: &str, text: String, may_replace: bool) -> Self {
        let stem = config.file_stem().unwrap_or_default().to_string_lossy();
        let mut reference = Self { name: format!("{stem}.{pool}.weights.json"), text };
        let mut number = 1;
        while !may_replace && reference.path(config).symlink_metadata().is_ok() {
            number += 1;
            reference.name = format!("{stem}.{pool}.weights-{number}.json");
        }
        reference
    }

    pub fn path(&self, config: &Path) -> PathBuf {
        config.with_file_name(&self.name)
    }
}
