//! Measures a backend's sampler: all the time in a running gateway, and once for `check --live`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{MeasuringClient, NoCompletion};
use crate::core::engine::EngineSettings;
use crate::core::fleet::{ActiveConfig, BackendInfo};
use crate::core::health::Liveness;
use crate::core::measure::logprobs::Completion;
use crate::core::measure::sampler::SamplerResult;
use crate::core::measuring::{
    Funding, ProfilePlanner, SamplerProfile, SamplerSchedule, ScheduledProfile, TokenBudget, Turn,
};
use crate::core::record::{FindingCode, LogEntry, MeasurementRecord, Time};
use crate::proxy::backends::{Backend, BackendRegistry, BackendState, Stage};
use crate::proxy::net::own_request_id;

/// How often the measurer looks at the backend: while nothing is due, while a request waits, and while one is open.
const RESTING_INTERVAL: Duration = Duration::from_secs(1);
const WAITING_INTERVAL: Duration = Duration::from_millis(250);
const WATCHING_INTERVAL: Duration = Duration::from_millis(25);
/// `check --live` gives a profile up after this many failed requests in a row, and skips the pauses between them.
const TRIES_IN_A_CHECK: u32 = 3;
const RETRY_WITHIN: Duration = Duration::from_secs(10);

struct SamplerMeasurer<'a> {
    registry: &'a Arc<BackendRegistry>,
    backend: &'a Arc<Backend>,
    schedule: SamplerSchedule,
    budget: TokenBudget,
    /// What the schedule's profiles were planned for.
    planned_for: Option<(Arc<ActiveConfig>, Arc<BackendInfo>)>,
    epoch: u64,
    /// Whether the engine generates, once it has said so in this epoch.
    generates: Option<bool>,
    traffic_read_at: Instant,
    /// The message that `sampler_differs` was last given.
    finding: Option<String>,
}

/// The next request of a measurement.
struct NextRequest {
    measurement_id: String,
    body: Value,
    max_tokens: u64,
}

pub async fn keep_measuring_samplers(registry: &Arc<BackendRegistry>, backend: &Arc<Backend>) -> Infallible {
    let is_wanted = |state: &BackendState| state.stage == Stage::Installed && state.pool.measure;
    loop {
        backend.wait_until(is_wanted).await;
        let mut measurer = SamplerMeasurer::new(registry, backend);
        tokio::select! {
            biased;
            () = backend.wait_until(|state| !is_wanted(state)) => {}
            _ = measurer.run() => {}
        }
        measurer.schedule = SamplerSchedule::default();
        measurer.show_results();
    }
}

/// Measures these profiles in turn, until each has a result or the time is up, and returns them with their results.
/// A profile that the engine does not generate for is left out.
pub async fn measure_samplers_once(
    client: &MeasuringClient<'_>,
    settings: &EngineSettings,
    profiles: Vec<SamplerProfile>,
    time: Duration,
) -> Vec<(SamplerProfile, Result<SamplerResult, String>)> {
    let started = Instant::now();
    let mut schedule = SamplerSchedule::default();
    schedule.replan(Duration::ZERO, profiles, |_| None);
    let mut results = Vec::new();
    let measure_all = async {
        let mut failures = 0;
        // A profile whose request has failed is asked again at once, with another seed.
        while let Some(scheduled) = schedule.next_due(started.elapsed() + RETRY_WITHIN, Duration::MAX) {
            let Some(request) = NextRequest::of(scheduled, settings) else { break };
            let reply = client.complete(&request.measurement_id, request.body).await;
            failures = if matches!(reply, Err(NoCompletion::TryLater(_))) { failures + 1 } else { 0 };
            let turn = match reply {
                Err(NoCompletion::TryLater(why)) if failures >= TRIES_IN_A_CHECK => {
                    results.push((scheduled.profile.clone(), Err(why)));
                    Turn::Skipped
                }
                reply => turn_of(reply),
            };
            if let Some((_, result)) = scheduled.add(started.elapsed(), turn) {
                results.push((scheduled.profile.clone(), Ok(result)));
            }
        }
    };
    timeout(time, measure_all).await.ok();
    for unfinished in schedule.profiles().iter().filter(|scheduled| !scheduled.is_repeat()) {
        let why = || format!("its turn did not come within {} s", time.as_secs());
        results.push((unfinished.profile.clone(), unfinished.result_so_far().ok_or_else(why)));
    }
    // Each profile keeps its last result, unless that is a failure after a difference.
    let mut latest: Vec<(SamplerProfile, Result<SamplerResult, String>)> = Vec::new();
    for (profile, result) in results {
        match latest.iter_mut().find(|(known, _)| *known == profile) {
            Some((_, known)) if result.is_ok() => *known = result,
            Some(_) => {}
            None => latest.push((profile, result)),
        }
    }
    latest
}

impl<'a> SamplerMeasurer<'a> {
    fn new(registry: &'a Arc<BackendRegistry>, backend: &'a Arc<Backend>) -> Self {
        backend.history().take_traffic();
        Self {
            registry,
            backend,
            schedule: SamplerSchedule::default(),
            budget: TokenBudget::new(registry.services.uptime()),
            planned_for: None,
            epoch: 0,
            generates: None,
            traffic_read_at: Instant::now(),
            finding: None,
        }
    }

    async fn run(&mut self) -> Infallible {
        loop {
            let pause = self.take_turn().await;
            self.show_results();
            sleep(pause).await;
        }
    }

    /// Sends one request if one is due and may go, and returns how long to pause after that.
    async fn take_turn(&mut self) -> Duration {
        let (registry, backend) = (self.registry, self.backend);
        let state = backend.state();
        let Some(client) = MeasuringClient::of(registry, backend, &state) else { return RESTING_INTERVAL };
        observe_load(&mut self.budget, registry, backend);
        self.budget.follow_interval(state.pool.measure_every);
        // A measurement would share its batches with the recovery of a default, and its values may be about to change.
        let awaits_defaults = state.inspection.as_ref().is_some_and(|last| last.is_recovering_defaults());
        if awaits_defaults || !is_ready(backend, &state) {
            return RESTING_INTERVAL;
        }
        if self.epoch != state.epoch {
            self.epoch = state.epoch;
            self.generates = None;
            self.schedule.start_over(registry.services.uptime());
        }
        if self.generates.is_none() {
            self.generates = client.may_generate().await.ok();
        }
        let Some(info) = self.follow_fleet_and_traffic() else { return RESTING_INTERVAL };
        // The snapshot follows the backend's state by a moment.
        let is_current = state.info().is_some_and(|known| known.profile == info.profile);
        if !is_current || self.generates != Some(true) || registry.outliers().is_avoided(backend.id) {
            return RESTING_INTERVAL;
        }
        let now = registry.services.uptime();
        let Some(scheduled) = self.schedule.next_due(now, state.pool.measure_every) else {
            return RESTING_INTERVAL;
        };
        let Some(request) = NextRequest::of(scheduled, info.settings()) else { return RESTING_INTERVAL };
        // Waiting for the lock would leave all of the above stale.
        let Ok(_only_one) = backend.measurement_lock.try_lock() else { return WAITING_INTERVAL };
        let Some(mut funding) = self.budget.fund(request.max_tokens, scheduled.is_repeat()) else {
            return WAITING_INTERVAL;
        };
        let reply = tokio::select! {
            biased;
            reply = client.complete(&request.measurement_id, request.body) => reply,
            () = wait_to_give_way(&mut self.budget, &mut funding, registry, backend) => return WAITING_INTERVAL,
        };
        let generated = match &reply {
            Ok(reply) => reply.generated(),
            // It may have failed after its last token.
            Err(NoCompletion::TryLater(_)) => request.max_tokens,
            Err(_) => 0,
        };
        self.budget.settle(funding, generated);
        // An engine that has restarted meanwhile may have answered with other defaults than those that were claimed.
        if reply.is_ok() && (backend.state().epoch != state.epoch || backend.awaits_inspection()) {
            return WAITING_INTERVAL;
        }
        if let Some((id, result)) = scheduled.add(registry.services.uptime(), turn_of(reply)) {
            write_line(scheduled, id, result, registry, backend);
        }
        WATCHING_INTERVAL
    }

    /// Brings the schedule's profiles up to date, and returns the backend's info that they hold for.
    fn follow_fleet_and_traffic(&mut self) -> Option<Arc<BackendInfo>> {
        let now = self.registry.services.uptime();
        let fleet = self.registry.snapshot().view.clone();
        let view = fleet.backends_in(&self.backend.pool).find(|view| view.id == self.backend.id)?;
        let (planner, info) = (ProfilePlanner::new(&fleet, view)?, view.info.clone()?);
        let is_current = |(active, known): &(Arc<ActiveConfig>, Arc<BackendInfo>)| {
            Arc::ptr_eq(active, &fleet.active) && known.profile == info.profile
        };
        if !self.planned_for.as_ref().is_some_and(is_current) {
            self.schedule.replan(now, planner.configured(), |choice| planner.plan(choice));
            self.planned_for = Some((fleet.active.clone(), info.clone()));
        }
        if self.traffic_read_at.elapsed() >= RESTING_INTERVAL {
            self.traffic_read_at = Instant::now();
            let traffic = self.backend.history().take_traffic();
            self.budget.add_served(traffic.output_tokens);
            for set in traffic.sets {
                if let Some(profile) = planner.plan(&set.choice) {
                    self.schedule.add_traffic(now, profile, set.choice, set.requests);
                }
            }
            self.schedule.forget_unused(now);
        }
        Some(info)
    }

    fn show_results(&mut self) {
        let latest = self.schedule.profiles().iter().filter_map(|scheduled| scheduled.latest.as_ref());
        let line = |record: &MeasurementRecord| record.time.0;
        let mut history = self.backend.history();
        if !latest.clone().map(line).eq(history.sampler_measurements.iter().map(line)) {
            history.sampler_measurements = latest.cloned().collect();
        }
        drop(history);
        let finding = self.schedule.finding();
        // A backend that leaves the fleet for a moment loses its findings, so one that stands is always set again.
        if finding.is_some() || self.finding.is_some() {
            self.registry.set_findings(self.backend, [(FindingCode::SamplerDiffers, finding.clone())]);
        }
        self.finding = finding;
    }
}

impl NextRequest {
    fn of(scheduled: &mut ScheduledProfile, settings: &EngineSettings) -> Option<Self> {
        let route = settings.chat()?;
        let planned = scheduled.profile.planned.clone();
        let (id, measurement) =
            scheduled.measurement(&settings.dialect.engine, || (own_request_id(), fastrand::u64(..)));
        let request = measurement.next_request()?;
        Some(Self {
            measurement_id: id.into(),
            body: request.body(&planned, route),
            max_tokens: request.max_tokens,
        })
    }
}

fn turn_of(reply: Result<Completion, NoCompletion>) -> Turn {
    const NO_CHAT: [StatusCode; 3] =
        [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED, StatusCode::NOT_IMPLEMENTED];
    match reply {
        Ok(completion) => Turn::Reply(completion),
        Err(NoCompletion::Refused { status, .. }) if NO_CHAT.contains(&status) => Turn::Skipped,
        Err(NoCompletion::Refused { reason, .. }) => Turn::Refused(reason),
        Err(NoCompletion::TryLater(reason)) => Turn::Failed(reason),
    }
}

/// Returns whether the backend takes requests, answers promptly, and has given no sign of a restart since its inspection.
fn is_ready(backend: &Backend, state: &BackendState) -> bool {
    state.takes_requests()
        && state.health.status().liveness == Liveness::Responsive
        && !backend.awaits_inspection()
}

fn observe_load(budget: &mut TokenBudget, registry: &BackendRegistry, backend: &Backend) {
    budget.observe(registry.services.uptime(), registry.snapshot().load_of(backend));
}

/// Resolves when real requests need the place, or the backend is to get no requests.
async fn wait_to_give_way(
    budget: &mut TokenBudget,
    funding: &mut Funding,
    registry: &BackendRegistry,
    backend: &Backend,
) {
    loop {
        sleep(WATCHING_INTERVAL).await;
        observe_load(budget, registry, backend);
        if !backend.status().takes_requests() || !budget.may_continue(funding) {
            return;
        }
    }
}

fn write_line(
    scheduled: &mut ScheduledProfile,
    id: String,
    result: SamplerResult,
    registry: &BackendRegistry,
    backend: &Backend,
) {
    if !scheduled.is_open() {
        registry.services.metrics.count_measurement(&backend.pool, "sampler", result.verdict.into());
        if result.tokens == 0 {
            tracing::warn!(backend = %backend.name, "its sampler cannot be measured: {}", result.message);
        }
    }
    let SamplerProfile { served_model, mode, arms, .. } = scheduled.profile.clone();
    let record = MeasurementRecord {
        time: Time(Timestamp::now()),
        id,
        pool: backend.pool.to_string(),
        backend: backend.name.to_string(),
        served_model,
        mode,
        arms,
        sampler: Some(result),
        weights: None,
    };
    registry.services.audit.write(LogEntry::Measurement(Box::new(record.clone())));
    scheduled.latest = Some(record);
}
