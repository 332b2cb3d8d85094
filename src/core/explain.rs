//! What would happen to a request. It is planned as a real one is, and then nothing is sent, counted or recorded.

mod caveat;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use serde::Serialize;

pub use self::caveat::Caveat;
use crate::core::engine::{Cause, Endpoint, Failure, Outcome, Protocol, Surface};
use crate::core::experiment::Stops;
use crate::core::fleet::{BackendGroup, FleetView};
use crate::core::journal::{RequestEnding, RequestJournal};
use crate::core::legs::{PromptTokens, brings_own_room, why_undivided};
use crate::core::planner::{self, Constraints, PlanInputs, Rejection, RoutePlan, Selection};
use crate::core::quota::{Demand, UsualAnswer};
use crate::core::record::{PrefillRecord, RequestRecord, SkipReason, Time};
use crate::core::request::{
    Admission, Caller, ContentCoding, Credentials, ParsedRequest, body_too_large, check_page, endpoint_of,
    presented_token, strip_root_path,
};
use crate::core::routing::BYTES_PER_TOKEN;
use crate::core::sampling::SamplingPlan;

/// A request that is only asked about.
pub struct TrialRequest {
    pub head: Parts,
    pub credentials: Credentials,
    pub body: Bytes,
    pub time: Time,
    /// An error here is why the gateway would refuse any request at the moment.
    pub admission: Result<(), Failure>,
}

/// The request on one kind of backend, or its refusal.
#[derive(Serialize)]
pub struct Explanation {
    /// The backends of which the scheduler would pick one, by their load and caches at that moment.
    pub chosen: Vec<String>,
    /// The backends that are down, or would honour less of the request than others.
    pub passed_over: Vec<String>,
    pub record: RequestRecord,
    /// The body that would be sent, if that is not the client's own.
    pub body: Option<String>,
    pub caveats: Vec<Caveat>,
}

/// Reads a header as people type it, such as `x-user-id: 42`.
pub fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

/// Returns at least one explanation. The first is of what `serve` would do.
pub fn explain(
    fleet: &Arc<FleetView>,
    mut trial: TrialRequest,
    stops: &Stops,
    digest: &dyn Fn(&[u8]) -> String,
) -> Vec<Explanation> {
    strip_root_path(fleet.config(), &mut trial.head);
    let endpoint = endpoint_of(fleet.config(), &trial.head);
    let config = fleet.active.config.clone();
    let mut journal =
        RequestJournal::new("explain".into(), trial.time, config, &trial.head, endpoint.clone().ok());
    let mut refused_on = None;
    let failure = match admit(fleet, trial, endpoint, &mut journal) {
        Ok(request) => {
            match plan_and_select(fleet, &request, PlanInputs { digest, stops, ..PlanInputs::default() }) {
                Ok((plan, selection)) => {
                    journal.planned(plan.summary.clone(), None);
                    return explain_groups(&plan, &selection, &request, &journal, digest);
                }
                Err(rejection) => {
                    journal.planned(rejection.summary, rejection.sampling);
                    refused_on = rejection.group;
                    rejection.failure
                }
            }
        }
        Err(failure) => failure,
    };
    let mut record = journal.finish(Duration::ZERO, &RequestEnding::Failed(&failure), digest).record;
    if let Some(group) = refused_on {
        name_group(&mut record, &fleet.groups[group]);
    }
    vec![Explanation { chosen: Vec::new(), passed_over: Vec::new(), record, body: None, caveats: Vec::new() }]
}

/// Makes the checks that a real request passes while it arrives.
fn admit(
    fleet: &FleetView,
    mut trial: TrialRequest,
    endpoint: Result<&'static Endpoint, Failure>,
    journal: &mut RequestJournal,
) -> Result<ParsedRequest, Failure> {
    trial.admission?;
    let config = fleet.config();
    if matches!(trial.credentials, Credentials::InHeaders)
        && config.jwt.is_some()
        && presented_token(config, &trial.head.headers).is_some()
    {
        return Err(Failure::new(
            Cause::InvalidToken,
            "`explain` verifies no token; give the key's name instead",
        ));
    }
    let page_refusal = check_page(config, &trial.head).err().map(Box::new);
    trial.head.extensions.insert(Admission { time: trial.time.0, token: None, page_refusal });
    journal.authenticated(Caller::identify(config, &trial.credentials, &trial.head)?.name);
    let endpoint = endpoint?;
    if ContentCoding::take_from(&mut trial.head.headers, endpoint)? != ContentCoding::Identity {
        return Err(Failure::new(
            Cause::MalformedBody,
            "the body is text, though its Content-Encoding says that it is compressed",
        ));
    }
    if trial.body.len() > config.limits.body {
        return Err(body_too_large(config.limits.body));
    }
    if endpoint.surface == Surface::Feedback {
        return Err(Failure::new(Cause::UnknownPath, "feedback goes to no backend, so it has no plan"));
    }
    ParsedRequest::parse(trial.head, endpoint, trial.credentials, trial.body)
}

fn plan_and_select(
    fleet: &Arc<FleetView>,
    request: &ParsedRequest,
    inputs: PlanInputs,
) -> Result<(RoutePlan, Selection), Box<Rejection>> {
    let plan = planner::plan(fleet, request, inputs)?;
    match plan.select(Constraints::default()) {
        Some(selection) => match check_key_limits(request, &plan, &selection) {
            Ok(()) => Ok((plan, selection)),
            Err(failure) => Err(Box::new(Rejection { failure, ..*plan.rejection(request) })),
        },
        None => Err(plan.rejection(request)),
    }
}

/// Refuses a request that is larger than a whole limit of its key, which depends on no count.
fn check_key_limits(request: &ParsedRequest, plan: &RoutePlan, selection: &Selection) -> Result<(), Failure> {
    let Some(key) = plan.summary.key.as_ref().and_then(|name| plan.fleet.config().keys.get(name)) else {
        return Ok(());
    };
    Demand::of(request, &plan.fingerprint, &selection.sampling, UsualAnswer::default()).check_size(&key.quota)
}

fn name_group(record: &mut RequestRecord, group: &BackendGroup) {
    record.pool = Some(group.pool.to_string()).filter(|pool| !pool.is_empty());
    record.engine = group.profile.as_ref().map(|profile| profile.settings.dialect.engine.to_string());
}

/// Returns the leg that a request to `group` would have if none of its prompt were cached. Where that leg samples too,
/// `sampling` becomes what the two agree on.
fn prefill_leg(
    plan: &RoutePlan,
    group: &BackendGroup,
    sampling: &mut Arc<SamplingPlan>,
    request: &ParsedRequest,
) -> Option<Box<PrefillRecord>> {
    let side = plan.fleet.config().prefill_side(&group.pool)?;
    let body = request.body().filter(|_| request.endpoint.generates() && sampling.refusal.is_none())?;
    let settings = &group.profile.as_ref()?.settings;
    let worker =
        |protocol| plan.prefill_workers(&side.pool, protocol).find_map(|worker| worker.info.as_ref());
    let skipped = match settings.protocol().map(|protocol| (protocol, worker(protocol))) {
        None => Some(SkipReason::OtherEngine),
        Some(_) if brings_own_room(body) => Some(SkipReason::Stateful),
        Some((_, None)) => Some(SkipReason::NoWorker),
        Some((Protocol::Handover, Some(_))) => {
            let tokens = plan.fingerprint.prompt_bytes() / BYTES_PER_TOKEN;
            why_undivided(
                body,
                request.sequences(sampling),
                PromptTokens { all: tokens, uncached: tokens },
                side,
            )
        }
        Some((Protocol::Room, Some(worker))) => {
            let mut own = SamplingPlan::clone(plan.prefill_sampling_for(&side.pool, &worker.profile)?);
            Arc::make_mut(sampling).agree_with(&mut own, body, [settings, worker.settings()]);
            None
        }
    };
    Some(Box::new(PrefillRecord { pool: side.pool.clone(), skipped, ..PrefillRecord::default() }))
}

/// Groups that differ only in the models that they list get one explanation.
fn explain_groups(
    plan: &RoutePlan,
    selection: &Selection,
    request: &ParsedRequest,
    journal: &RequestJournal,
    digest: &dyn Fn(&[u8]) -> String,
) -> Vec<Explanation> {
    let mut kinds = Vec::new();
    let mut explanations: Vec<Explanation> = Vec::new();
    for (group, sampling) in plan.groups() {
        let (Some(profile), Some(sampling)) = (&group.profile, sampling) else { continue };
        let kind = (&group.pool, &profile.settings);
        let index = kinds.iter().position(|known| *known == kind).unwrap_or(kinds.len());
        if index == kinds.len() {
            kinds.push(kind);
            let mut record = journal.record_so_far(Duration::ZERO);
            name_group(&mut record, group);
            record.outcome = Outcome::Ok;
            let mut sampling = sampling.clone();
            record.prefill = prefill_leg(plan, group, &mut sampling, request);
            let sampling = &sampling;
            record.follow(sampling);
            if let Some(refusal) = &sampling.refusal {
                record.nothing_sent();
                record.fail(refusal);
            }
            record.params.seal(digest);
            let body =
                request.edited(sampling).map(|edited| String::from_utf8_lossy(&edited.joined()).into_owned());
            let caveats = Caveat::all(request, &plan.fingerprint, &record, &profile.settings);
            explanations.push(Explanation {
                chosen: Vec::new(),
                passed_over: Vec::new(),
                record,
                body,
                caveats,
            });
        }
        let explanation = &mut explanations[index];
        for backend in &group.members {
            let is_ready = backend.status.is_in_service() && backend.status.is_held() == selection.is_paused;
            if is_ready && selection.eligible.contains(&backend.id) {
                explanation.chosen.push(backend.name.to_string());
            } else {
                explanation.passed_over.push(backend.name.to_string());
            }
        }
    }
    explanations.sort_by_key(|explanation| explanation.chosen.is_empty());
    explanations
}
