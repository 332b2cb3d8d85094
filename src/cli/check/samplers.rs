//! Measures the backends' samplers for `check --live`.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::report::{CheckCode, CheckReport};
use crate::cli::announce::AnnouncingTransport;
use crate::core::config::BaseUrl;
use crate::core::fleet::{BackendView, FleetView};
use crate::core::measure::sampler::{SamplerResult, SamplerVerdict};
use crate::core::measuring::{ProfilePlanner, SamplerProfile};
use crate::core::record::FindingCode;
use crate::core::routing::BackendId;
use crate::proxy::backends::{EngineClient, MeasuringClient, measure_samplers_once};
use crate::proxy::net::RestartSigns;

/// The most time that each backend gets. All are measured at once.
const TIME_TO_MEASURE: Duration = Duration::from_secs(120);

type Results = Vec<(SamplerProfile, Result<SamplerResult, String>)>;

impl CheckReport {
    /// `urls` has the address of each of the fleet's backends.
    pub(super) async fn check_samplers(
        &mut self,
        transport: &AnnouncingTransport,
        fleet: &Arc<FleetView>,
        urls: &[(BackendId, BaseUrl)],
    ) {
        let mut tasks = JoinSet::new();
        for backend in fleet.backends().filter(|backend| backend.status.is_up && !backend.status.is_paused) {
            let Some((_, url)) = urls.iter().find(|(id, _)| *id == backend.id) else { continue };
            let (transport, fleet, backend, url) =
                (transport.clone(), fleet.clone(), backend.clone(), url.clone());
            tasks.spawn(async move { (measure(&transport, &fleet, &backend, &url).await, backend.name) });
        }
        for (results, backend) in tasks.join_all().await {
            match results {
                Ok(results) => results
                    .into_iter()
                    .for_each(|(profile, result)| self.add_sampler(&backend, &profile, result)),
                Err(why) => {
                    self.add_note(
                        &*backend,
                        CheckCode::SamplerUnmeasured,
                        format!("its sampler was not measured: {why}"),
                    );
                }
            }
        }
    }

    fn add_sampler(
        &mut self,
        backend: &str,
        profile: &SamplerProfile,
        result: Result<SamplerResult, String>,
    ) {
        let subject = format!("the sampler for {}", profile.title());
        let SamplerResult { verdict, claimed, tokens, message, .. } = match result {
            Ok(result) => result,
            Err(why) => {
                return self.add_note(
                    backend,
                    CheckCode::SamplerUnmeasured,
                    format!("{subject} was not measured: {why}"),
                );
            }
        };
        let says = |verdict| format!("{subject} ({claimed}) {verdict} {tokens} tokens: {message}");
        match verdict {
            SamplerVerdict::Differs => {
                self.add_finding(
                    backend,
                    CheckCode::Finding(FindingCode::SamplerDiffers),
                    says("differs over"),
                );
            }
            SamplerVerdict::Consistent => {
                self.add_note(backend, CheckCode::SamplerConsistent, says("is consistent over"))
            }
            SamplerVerdict::TooLittleEvidence => {
                self.add_note(backend, CheckCode::SamplerUnmeasured, says("gave too little evidence in"));
            }
            SamplerVerdict::NotObservable => {
                self.add_note(
                    backend,
                    CheckCode::SamplerNotObservable,
                    format!("{subject} is not observable: {message}"),
                );
            }
        }
    }
}

async fn measure(
    transport: &AnnouncingTransport,
    fleet: &Arc<FleetView>,
    backend: &BackendView,
    url: &BaseUrl,
) -> Result<Results, String> {
    let pool = &fleet.config().pools[&*backend.pool];
    let (Some(info), Some(planner), true) =
        (&backend.info, ProfilePlanner::new(fleet, backend), pool.measure)
    else {
        return Ok(Results::new());
    };
    let engine = EngineClient { transport, url, pool, restart_signs: &RestartSigns::default() };
    let client = MeasuringClient::standalone(engine, info.settings());
    if !client.may_generate().await.map_err(|why| why.to_string())? {
        return Ok(Results::new());
    }
    Ok(measure_samplers_once(&client, info.settings(), planner.configured(), TIME_TO_MEASURE).await)
}
