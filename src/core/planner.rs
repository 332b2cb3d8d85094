//! Decides what happens to a request: its caller, model and arms, the backends that may take it, and the values that
//! it would run with on each. `serve`, `explain`, `check` and the console all call [`plan`].

mod controls;
mod experiments;
mod isolation;
mod model;
mod model_list;
mod pairs;
mod response_id;
mod selection;
mod stored;
mod unruled;
mod weights;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use xxhash_rust::xxh3::xxh3_64;

pub use self::controls::RANK_HEADER;
pub use self::experiments::{experiment_problems, failing_experiments};
pub use self::isolation::RESPONSE_ID_FIELD;
use self::isolation::Tenant;
use self::model::ResolvedModel;
pub use self::model_list::answer_models;
pub use self::response_id::ResponseId;
pub use self::selection::{Constraints, Selection};
use self::weights::ChosenWeights;
use crate::core::config::Config;
use crate::core::engine::{
    AnyEngineFields, Cause, Dialect, Engine, EngineFamily, EngineSettings, Failure, Role, Surface,
};
use crate::core::experiment::{self, ChosenArms, ExperimentRequest, Exposure, Stops, Treatment};
use crate::core::fleet::{BackendGroup, BackendProfile, FleetView};
use crate::core::mirror::CopyOf;
use crate::core::record::clip;
use crate::core::request::{Caller, ParsedRequest, is_response_id};
use crate::core::routing::{BackendId, Fingerprint};
use crate::core::sampling::{
    MaxTokensFit, RandomSeed, RequestBody, RuleContext, SamplingPlan, leave_no_trace,
};

/// What planning needs beside the fleet and the request.
#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    /// Gives the digest that stands for a unit or a prompt in the record.
    pub digest: &'a dyn Fn(&[u8]) -> String,
    /// The backend from which this replica saw the caller get the response that the request names.
    pub stored_on: Option<BackendId>,
    /// A random number that is the same in each plan of one request, and of its copies.
    pub nonce: u64,
    pub limit_fit: Option<&'a LimitFit>,
    pub stops: &'a Stops,
}

impl Default for PlanInputs<'_> {
    /// These suit a request that is planned and never sent.
    fn default() -> Self {
        Self { digest: &|_| String::new(), stored_on: None, nonce: 0, limit_fit: None, stops: Stops::NONE }
    }
}

/// An output limit that fits, after an engine with these settings refused the one that a rule had set.
#[derive(Clone)]
pub struct LimitFit {
    pub settings: Arc<EngineSettings>,
    pub fit: MaxTokensFit,
}

/// What would happen to one request on each group of backends that serves its model.
///
/// A plan is made for one [`FleetView`], and never changes. It may be carried out on a backend only if
/// [`Self::sampling_for`] has an answer for the backend's pool and profile at the moment of sending. If not, the backend
/// has changed since, and the request must be planned again from the start.
pub struct RoutePlan {
    pub fleet: Arc<FleetView>,
    pub summary: Arc<PlanSummary>,
    pub fingerprint: Arc<Fingerprint>,
    /// A hash of the served model's name.
    pub model_hash: u64,
    /// A hash of the session's name, if the request has one.
    pub session_hash: Option<u64>,
    /// The only backend that may take the request, because it stored the response that the request names.
    pub stored_on: Option<BackendId>,
    candidates: Vec<Candidate>,
    /// The prefill workers that would sample the first token, and so have plans of their own.
    prefill_candidates: Vec<Candidate>,
}

struct Candidate {
    /// The index of the group in the fleet's view.
    group: usize,
    /// It is `None` for backends that have never answered.
    sampling: Option<Arc<SamplingPlan>>,
    /// Whether they are decode workers that cannot answer, for want of a prefill worker.
    lacks_prefill: bool,
}

/// The decisions that are the same on every backend, as the record states them.
#[derive(Default)]
pub struct PlanSummary {
    pub config_digest: String,
    pub key: Option<String>,
    pub model: Option<String>,
    pub served_model: Option<String>,
    /// The model's name in metrics. It comes from the configuration or a backend, never from a client.
    pub metric_label: Option<String>,
    pub streams: bool,
    /// Whether the request has several prompts, so that its usage is a sum.
    pub is_batch: bool,
    /// Whether the request runs no model, so that a paused engine can answer it. It may be the one that wakes the engine.
    pub ignores_pause: bool,
    pub experiments: BTreeMap<String, Exposure>,
    pub prompt_digest: Option<String>,
    /// The stored response that the request reads, cancels or continues.
    pub named_response: Option<String>,
}

/// Why a request goes to no backend, with what had been decided by then.
pub struct Rejection {
    pub failure: Failure,
    pub summary: Arc<PlanSummary>,
    /// It shows the values that the client asked for.
    pub sampling: Option<Arc<SamplingPlan>>,
    /// The index of the group of backends that `sampling` was planned for, if any.
    pub group: Option<usize>,
}

pub fn plan(
    fleet: &Arc<FleetView>,
    request: &ParsedRequest,
    inputs: PlanInputs,
) -> Result<RoutePlan, Box<Rejection>> {
    let mut summary = PlanSummary {
        config_digest: fleet.config().digest.clone(),
        streams: request.streams(),
        is_batch: request.body().is_some_and(|body| body.prompts() != 1),
        named_response: request.stored_response_id().filter(|id| is_response_id(id)).map(|id| clip(&id)),
        ..PlanSummary::default()
    };
    let resolved = match resolve(fleet, request, inputs, &mut summary) {
        Ok(resolved) => resolved,
        Err(failure) => {
            return Err(Box::new(Rejection {
                failure,
                summary: summary.into(),
                sampling: requested_values(request),
                group: None,
            }));
        }
    };
    let served_model = summary.served_model.as_deref().unwrap_or_default();
    let model_hash = xxh3_64(served_model.as_bytes());
    let mut fingerprint = Fingerprint::default();
    let salt = resolved.rules.salt.as_deref().unwrap_or_default();
    if let Some(body) = request.body() {
        fingerprint = fingerprint_of(body, served_model, salt);
    }
    summary.prompt_digest = fingerprint.hash().map(|hash| (inputs.digest)(&hash.to_le_bytes()));
    let tenant = Tenant::of(fleet.config(), request, resolved.caller, salt, inputs.nonce);
    let plan_for =
        |groups: &[usize]| plan_groups(fleet, groups, request, &resolved, tenant.as_ref(), inputs.limit_fit);
    let mut candidates = plan_for(&resolved.groups);
    let prefill_candidates = pairs::plan_rooms(fleet, request, &summary, &mut candidates, plan_for);
    if let Some(tenant) = &tenant {
        let mut plans = candidates.iter().filter_map(|candidate| candidate.sampling.as_ref());
        let reads_no_cache = plans.all(|plan| plan.is_reuse_off());
        fingerprint = tenant.fingerprint(&fingerprint, reads_no_cache);
    }
    Ok(RoutePlan {
        fleet: fleet.clone(),
        summary: summary.into(),
        fingerprint: fingerprint.into(),
        model_hash,
        session_hash: session_hash(fleet.config(), request, &resolved),
        stored_on: resolved.stored_on,
        candidates,
        prefill_candidates,
    })
}

impl RoutePlan {
    /// Returns what to send to a backend of this pool and profile. It is `None` if the plan was not made for such a
    /// backend, or the request would be refused there.
    pub fn sampling_for(&self, pool: &str, profile: &BackendProfile) -> Option<&Arc<SamplingPlan>> {
        let is_match = |group: &BackendGroup| *group.pool == *pool && group.profile.as_ref() == Some(profile);
        let (_, sampling) = self.groups().find(|(group, _)| is_match(group))?;
        sampling.filter(|sampling| sampling.refusal.is_none())
    }

    /// Returns the groups that serve the request's model, each with its plan unless it has never answered.
    pub fn groups(&self) -> impl Iterator<Item = (&BackendGroup, Option<&Arc<SamplingPlan>>)> + Clone {
        self.candidates
            .iter()
            .map(|candidate| (&self.fleet.groups[candidate.group], candidate.sampling.as_ref()))
    }
}

/// Whose request it is, the rules that it falls under, and where it may go.
struct Resolved<'f> {
    caller: Caller<'f>,
    rules: RuleContext<'f>,
    groups: Vec<usize>,
    stored_on: Option<BackendId>,
}

/// Notes each decision in `summary` as it is made, so that a refusal's record has those that came before it.
fn resolve<'f>(
    fleet: &'f FleetView,
    request: &ParsedRequest,
    inputs: PlanInputs,
    summary: &mut PlanSummary,
) -> Result<Resolved<'f>, Failure> {
    let config = fleet.config();
    let endpoint = request.endpoint;
    let headers = &request.head.headers;
    let name = request.body().map_or(Ok(None), RequestBody::model);
    if let Ok(Some(name)) = &name {
        summary.model = Some(clip(name));
    }
    let caller = Caller::identify(config, &request.credentials, &request.head)?;
    summary.key = caller.name.map(str::to_owned);
    stored::check_owner(fleet, request, caller, inputs.stored_on)?;
    if let Some(body) = request.body() {
        controls::refuse_closed_fields(config, body)?;
    }
    let name = name?;
    let name = name.as_deref();
    let mut rules = RuleContext {
        key: caller.key,
        strict: config.strict,
        plans: Some(&fleet.active.plans),
        ..Default::default()
    };

    // A key that is limited to some models must not reach the others through `pass_paths`.
    let must_name_model =
        endpoint.surface == Surface::Other && caller.key.is_some_and(|key| key.models.is_some());
    let has_no_model = name.is_none_or(|name| unruled::passes_unlisted(config, request, name));
    if request.is_opaque() && has_no_model && !must_name_model {
        unruled::check(request, caller, &mut rules)?;
        summary.ignores_pause = true;
        let groups = fleet.groups_with(endpoint, &[]);
        let stored_on = stored::find_backend(fleet, request, &groups, inputs.stored_on)?;
        return Ok(Resolved { caller, rules, groups, stored_on });
    }

    let weights = request.body().map_or(Ok(None), |body| ChosenWeights::read(fleet, body, name))?;
    let name_with_weights = weights.as_ref().map(ChosenWeights::name);
    let mut model = match weights.as_ref().zip(name_with_weights.as_deref()) {
        Some((weights, name)) => {
            summary.model = Some(clip(name));
            weights.resolve(fleet, endpoint, caller)?
        }
        None => ResolvedModel::resolve(fleet, endpoint, caller, name)?,
    };
    summary.metric_label = model.entry.map(str::to_owned);
    rules.model = model.config;
    unruled::check(request, caller, &mut rules)?;
    if let Some(body) = request.body()
        && !config.experiments.is_empty()
    {
        let names = model.names(name_with_weights.as_deref().or(name));
        let (key, verdicts) = (caller.name, Some(&fleet.verdicts));
        let subject =
            ExperimentRequest { request: body, headers, model: &names, key, rules: &rules, verdicts };
        let enrolments = match request.head.extensions.get::<ChosenArms>() {
            Some(chosen) => chosen.enrolments(config),
            None => experiment::enrol(config, &subject, inputs.stops, |arms| {
                model.under(arms).classes(fleet, endpoint)
            })?,
        };
        summary.experiments = experiment::apply(&enrolments, headers, &mut rules, inputs.digest);
        model = model.under(&Treatment::of(&enrolments));
    }
    if let Some(copy) = request.head.extensions.get::<CopyOf>() {
        let mirror = copy.mirror_in(config)?;
        rules.mirror = Some(&mirror.rules);
        model = model.mirrored(mirror);
    }
    // The arms have been compared without it, so that a draw of a seed sets none apart.
    rules.seed = RandomSeed::from_bits(inputs.nonce);

    let serving = model.serving_groups(fleet, endpoint)?;
    rules.served_as = model.name_to_send(endpoint, name, weights.as_ref());
    rules.adapter =
        weights::adapter_choice(fleet, &serving.groups, model.served.as_deref(), weights.as_ref())?;
    if summary.model.is_none() {
        summary.model.clone_from(&serving.label);
    }
    summary.served_model = model.served.as_deref().or(serving.label.as_deref()).map(clip);
    summary.metric_label = serving.label;
    let stored_on = stored::find_backend(fleet, request, &serving.groups, inputs.stored_on)?;
    Ok(Resolved { caller, rules, groups: serving.groups, stored_on })
}

/// Returns the fingerprint of the API's own prompt fields, after any field of an engine's that replaces or adds to them.
fn fingerprint_of(request: &RequestBody, model: &str, salt: &str) -> Fingerprint {
    let own = request.endpoint.prompt;
    let is_extra = |path: &&str| !own.contains(path) && request.body.at(path).is_some();
    let extra = AnyEngineFields::on(request.endpoint.surface).prompt.iter().copied().filter(is_extra);
    // An endpoint without a prompt, such as `/tokenize`, fills no cache.
    let parts = if own.is_empty() { Vec::new() } else { extra.chain(own.iter().copied()).collect() };
    Fingerprint::of(&request.indexed(), &parts, model, salt)
}

/// Groups that differ only in their models, as backends with different adapters do, share one plan.
fn plan_groups(
    fleet: &FleetView,
    groups: &[usize],
    request: &ParsedRequest,
    resolved: &Resolved,
    tenant: Option<&Tenant>,
    limit_fit: Option<&LimitFit>,
) -> Vec<Candidate> {
    let mut candidates: Vec<Candidate> = Vec::with_capacity(groups.len());
    for &group in groups {
        let sampling = fleet.groups[group].profile.as_ref().and_then(|profile| {
            let has_same_settings = |other: &&Candidate| {
                let other = fleet.groups[other.group].profile.as_ref();
                other.is_some_and(|other| Arc::ptr_eq(&other.settings, &profile.settings))
            };
            match candidates.iter().find(has_same_settings) {
                Some(other) => other.sampling.clone(),
                None => {
                    let mut plan = plan_sampling(request, &resolved.rules, profile, limit_fit);
                    if let Some(tenant) = tenant {
                        plan = tenant.isolate(plan, &profile.settings);
                    }
                    if let Some(body) = request.body()
                        && resolved.rules.mirror.is_some()
                        && plan.refusal.is_none()
                    {
                        leave_no_trace(Arc::make_mut(&mut plan), body);
                    }
                    Some(plan)
                }
            }
        });
        candidates.push(Candidate { group, sampling, lacks_prefill: false });
    }
    candidates
}

fn plan_sampling(
    request: &ParsedRequest,
    rules: &RuleContext,
    profile: &BackendProfile,
    limit_fit: Option<&LimitFit>,
) -> Arc<SamplingPlan> {
    let Some(body) = request.body() else { return Arc::default() };
    match limit_fit {
        // A prefill worker checks the limit that its decode worker has refused.
        Some(LimitFit { settings, fit })
            if profile.has_settings(settings) || profile.settings.pairing.role == Some(Role::Prefill) =>
        {
            RuleContext { fit: Some(*fit), ..rules.clone() }.plan(body, &profile.settings)
        }
        _ => rules.plan(body, &profile.settings),
    }
}

/// Reads the client's values where there is no backend to plan for, so that the record still has them.
fn requested_values(request: &ParsedRequest) -> Option<Arc<SamplingPlan>> {
    // SGLang's dialect has every route. Nothing but the requested values is kept of the plan.
    static ANY_ENGINE: LazyLock<EngineSettings> =
        LazyLock::new(|| EngineSettings::new(Arc::new(Dialect::of(Engine::new(EngineFamily::Sglang))), None));
    let rules = RuleContext { lenient: true, ..RuleContext::default() };
    let mut plan = SamplingPlan::default();
    plan.params = SamplingPlan::new(request.body()?, &rules, &ANY_ENGINE).params.only_requested();
    Some(Arc::new(plan))
}

fn session_hash(config: &Config, request: &ParsedRequest, resolved: &Resolved) -> Option<u64> {
    let subject = ExperimentRequest {
        request: request.body()?,
        headers: &request.head.headers,
        model: &[],
        key: resolved.caller.name,
        rules: &resolved.rules,
        verdicts: None,
    };
    subject.unit(&config.routing.session).map(|name| xxh3_64(&name))
}

pub fn no_backend() -> Failure {
    Failure::new(Cause::NoBackend, "no backend that can take this request is up; try again shortly")
}

#[cfg(test)]
mod tests;
