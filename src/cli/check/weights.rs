//! The part of `check --live` that fingerprints the backends' weights.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::report::{CheckCode, CheckReport};
use crate::core::config::{BaseUrl, Pool};
use crate::core::engine::EngineFamily;
use crate::core::fleet::{BackendView, FleetView, PoolWeights, WeightsState};
use crate::core::measure::weights::WeightsComparison;
use crate::core::routing::BackendId;
use crate::proxy::backends::{NoFingerprint, fingerprint_once};
use crate::proxy::net::Transport;

impl CheckReport {
    /// `urls` has the address of each of the fleet's backends.
    pub(super) async fn check_weights(
        &mut self,
        client: &dyn Transport,
        fleet: &FleetView,
        urls: &[(BackendId, BaseUrl)],
    ) {
        let url_of = |backend: &BackendView| Some(&urls.iter().find(|(id, _)| *id == backend.id)?.1);
        let config = fleet.config();
        for group in config.pools.keys() {
            let backends = fleet.backends().filter(|backend| config.weights_group(&backend.pool) == group);
            let backends = backends
                .filter_map(|backend| Some((url_of(backend)?, backend, config.pools.get(&*backend.pool)?)));
            self.check_weights_of_group(client, &Vec::from_iter(backends)).await;
        }
    }

    /// Compares the backends' weights with each other, or with their pool's `expect`.
    async fn check_weights_of_group(
        &mut self,
        client: &dyn Transport,
        backends: &[(&BaseUrl, &BackendView, &Pool)],
    ) {
        let take = async |&(url, backend, pool): &(&BaseUrl, &BackendView, &Pool)| {
            let info = backend.info.as_ref().filter(|_| pool.measure)?;
            Some(if backend.status.is_paused {
                Err(NoFingerprint::NotObservable("it is asleep or paused".into()))
            } else {
                fingerprint_once(client, url, pool, info).await
            })
        };
        let results = join_all(backends.iter().map(take)).await;
        let mut named = Vec::new();
        let mut states = Vec::new();
        for (&(_, backend, pool), result) in backends.iter().zip(results) {
            let Some(info) = &backend.info else { continue };
            let mut state = WeightsState::default();
            let added = result.map(|result| {
                let sample = result.map_err(|why| why.to_string())?;
                state.add(Duration::ZERO, sample, pool, &named).map_err(|why| why.to_string())
            });
            if let Some(Err(why)) = added {
                if pool.expected_weights.is_none() && info.running.family != EngineFamily::Openai {
                    let message = format!("its weights are not observable, because {why}");
                    self.add_note(&*backend.name, CheckCode::Weights, message);
                }
                state.set_unobservable(why);
            }
            named.extend(state.named_by().filter(|it| !named.contains(it)).map(Arc::clone));
            states.push((&*backend.name, state, pool));
        }
        let peers: PoolWeights = states.iter().map(|(name, state, _)| (*name, state)).collect();
        for (name, state, pool) in &states {
            let mut findings = Vec::new();
            state.add_findings(Duration::ZERO, name, pool, &peers, &mut findings);
            for (code, message) in findings {
                if let Some(message) = message {
                    self.add_finding(*name, CheckCode::Finding(code), message);
                }
            }
            let comparisons = state.comparisons(Duration::ZERO, name, pool, &peers);
            if let Some(id) = state.id().filter(|_| !comparisons.iter().any(WeightsComparison::differs)) {
                let message = format!("weights {id}: {}", WeightsComparison::summary(&comparisons));
                self.add_note(*name, CheckCode::Weights, message);
            }
        }
    }
}
