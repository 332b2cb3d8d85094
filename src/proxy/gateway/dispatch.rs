//! Plans a request for each kind of backend that could take it, and chooses those that would serve it best.

mod attempts;
mod explain;
mod setback;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use xxhash_rust::xxh3::xxh3_64;

pub use self::setback::Setbacks;
use super::recorder::Recorder;
use super::target::{self, Candidate, unavailable};
use super::{Caller, Gateway, Wanted, intake};
use crate::core::config::Model;
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::experiment::{self, ExperimentRequest, Treatment, enrol};
use crate::core::record::clip;
use crate::core::routing::{BackendId, Fingerprint};
use crate::core::sampling::{RequestBody, RuleContext, SamplingPlan};
use crate::core::wire::json::Json;
use crate::proxy::backends::{BackendInfo, FleetSnapshot, Pulse};

/// A request that has arrived whole, with the configuration that it runs under.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub lineup: &'a FleetSnapshot,
    pub head: &'a Parts,
    pub caller: Caller<'a>,
    pub endpoint: &'static Endpoint,
    pub bytes: &'a Bytes,
}

pub struct Dispatch<'a> {
    gateway: &'a Gateway,
    arrival: Arrival<'a>,
    /// `None` for a body that we need not read and could not.
    request: Option<RequestBody<'a>>,
    policy: RuleContext<'a>,
    prompt: Arc<Fingerprint>,
    /// A hash of the served model's name.
    model: u64,
    /// By the backends' profile.
    plans: BTreeMap<u64, Arc<SamplingPlan>>,
    backends: Vec<Candidate>,
    /// Those of them that the next attempt may go to.
    eligible: Arc<[BackendId]>,
    /// They outlive this plan, if a reload calls for another.
    setbacks: &'a mut Setbacks,
    /// It follows a response that one backend stored.
    follows: bool,
}

impl<'a> Dispatch<'a> {
    pub fn plan(
        gateway: &'a Gateway,
        arrival: Arrival<'a>,
        setbacks: &'a mut Setbacks,
        recorder: &mut Recorder,
    ) -> Result<Self, Failure> {
        let Arrival { lineup, caller, endpoint, bytes, .. } = arrival;
        let opaque = matches!(endpoint.surface, Surface::Other | Surface::Models | Surface::StoredResponse);
        let request = RequestBody::read(endpoint, bytes)
            .map(Some)
            .or_else(|failure| if opaque { Ok(None) } else { Err(failure) })?;
        request.iter().try_for_each(|request| intake::refuse_rank(&lineup.config, request))?;
        let name = request.as_ref().map(RequestBody::model).transpose()?.flatten();
        recorder.record.model = name.as_deref().map(clip);
        recorder.record.stream = request.as_ref().is_some_and(RequestBody::streams);
        recorder.single = request.as_ref().is_none_or(|request| request.prompts() == 1);
        let mut dispatch = Self {
            gateway,
            arrival,
            request,
            policy: RuleContext {
                key: caller.key,
                strict: lineup.config.strict,
                plans: Some(&lineup.plans),
                ..RuleContext::default()
            },
            prompt: Arc::default(),
            model: 0,
            plans: BTreeMap::new(),
            backends: Vec::new(),
            eligible: Arc::default(),
            setbacks,
            follows: false,
        };
        let is_limited =
            caller.key.is_some_and(|key| key.models.is_some()) && endpoint.surface == Surface::Other;
        dispatch.backends = match opaque && name.is_none() && !is_limited {
            true => target::offering(lineup, None, endpoint),
            false => dispatch.find_backends(name.as_deref(), recorder)?,
        };
        dispatch.fingerprint(recorder);
        dispatch.follow_stored_response()?;
        if dispatch.choose() { Ok(dispatch) } else { Err(dispatch.refusal(recorder)) }
    }

    fn find_backends(
        &mut self,
        name: Option<&str>,
        recorder: &mut Recorder,
    ) -> Result<Vec<Candidate>, Failure> {
        let Arrival { lineup, caller, endpoint, .. } = self.arrival;
        let is_offered = |model: &Model| {
            lineup.has_empty(Some(&model.pools))
                || !target::offering(lineup, Some(&model.pools), endpoint).is_empty()
        };
        let wanted = Wanted::of(&lineup.config, caller, name, is_offered)?;
        (self.policy.model, recorder.label) = (wanted.model, wanted.entry.map(str::to_owned));
        let wanted = self.enrol(wanted, name, recorder)?;
        let (backends, label) = wanted.backends(lineup, endpoint)?;
        self.policy.served_as = wanted.renaming(endpoint, name);
        recorder.record.model = recorder.record.model.take().or(label.clone());
        recorder.record.served_model = wanted.served.as_deref().or(label.as_deref()).map(clip);
        recorder.label = label;
        Ok(backends)
    }

    /// Puts the request's arms into the policy, and returns the model as they would have it.
    fn enrol(
        &mut self,
        wanted: Wanted<'a>,
        name: Option<&str>,
        recorder: &mut Recorder,
    ) -> Result<Wanted<'a>, Failure> {
        let (Arrival { lineup, head, caller, endpoint, .. }, fleet) = (self.arrival, &self.gateway.fleet);
        let Some(request) = self.request.as_ref().filter(|_| !lineup.config.experiments.is_empty()) else {
            return Ok(wanted);
        };
        let (headers, model) = (&head.headers, &wanted.names(name));
        let traffic = ExperimentRequest { request, headers, model, key: caller.name, policy: &self.policy };
        let enrolments = enrol(&lineup.config, &traffic, |arms| wanted.under(arms).venues(lineup, endpoint))?;
        recorder.record.experiments =
            experiment::apply(&enrolments, headers, &mut self.policy, |unit| fleet.log.digest(unit));
        if recorder.is_open() {
            fleet.note_exposures(&recorder.record.experiments);
        }
        Ok(wanted.under(&Treatment::of(&enrolments)))
    }

    fn fingerprint(&mut self, recorder: &mut Recorder) {
        let Some(request) = &self.request else { return };
        let [model, salt] = [&recorder.record.served_model, &self.policy.salt]
            .map(|part| part.as_deref().unwrap_or_default());
        self.prompt = Fingerprint::of(&request.indexed(), request.endpoint.prompt, model, salt).into();
        self.model = xxh3_64(model.as_bytes());
        recorder.record.prompt_digest =
            self.prompt.hash().map(|hash| self.gateway.fleet.log.digest(&hash.to_le_bytes()));
    }

    fn follow_stored_response(&mut self) -> Result<(), Failure> {
        let previous = self
            .request
            .as_ref()
            .and_then(|request| request.body.at("previous_response_id"))
            .and_then(Json::str);
        let id = match self.arrival.endpoint.surface {
            Surface::Responses => previous.as_deref(),
            Surface::StoredResponse => intake::stored_response(self.arrival.head.uri.path()),
            _ => None,
        };
        let Some(id) = id else { return Ok(()) };
        let home = self.gateway.fleet.stored_response(id);
        self.follows = self.backends.iter().any(|candidate| Some(candidate.backend.id) == home);
        if self.follows {
            self.backends.retain(|candidate| Some(candidate.backend.id) == home);
        } else if self.backends.len() > 1 && self.arrival.endpoint.surface == Surface::StoredResponse {
            let message =
                "this gateway does not know which backend stored that response; it forgets when it restarts";
            return Err(Failure::new(Cause::UnknownResponse, message).got(id));
        }
        Ok(())
    }

    /// Chooses, of the backends that it has not tried, those that would honour the most of the request. Returns
    /// whether any of them is up.
    fn choose(&mut self) -> bool {
        let backends = std::mem::take(&mut self.backends);
        backends.iter().filter_map(Candidate::seen).for_each(|seen| _ = self.plan_for(seen));
        self.backends = backends;
        // A backend that is merely busy or late is no reason to settle for less.
        let merit = |candidate: &Candidate| {
            Some((candidate.view.pulse() >= Pulse::Stopped, self.shortfall(candidate)?))
        };
        let is_up = |candidate: &&Candidate| candidate.view.takes_requests();
        let Some(best) = self.backends.iter().filter(is_up).filter_map(merit).min() else { return false };
        let equals = self.backends.iter().filter(|candidate| {
            merit(candidate) == Some(best) && !self.setbacks.has_tried(candidate.backend.id)
        });
        let Some(pulse) = equals.clone().filter(is_up).map(|candidate| candidate.view.pulse()).min() else {
            return false;
        };
        // One that is down may be back before the request leaves the queue.
        let chosen = equals.filter(|candidate| candidate.view.pulse() <= pulse && !candidate.view.excluded);
        self.eligible = chosen.map(|candidate| candidate.backend.id).collect();
        true
    }

    fn choose_afresh(&mut self) -> bool {
        self.backends.iter_mut().for_each(|candidate| candidate.view = candidate.backend.view());
        self.choose()
    }

    /// `None` if it would be refused there.
    fn shortfall(&self, candidate: &Candidate) -> Option<usize> {
        self.plans
            .get(&candidate.seen()?.profile)
            .filter(|plan| plan.refusal.is_none())
            .map(|plan| plan.shortfall())
    }

    fn plan_for(&mut self, seen: &BackendInfo) -> &SamplingPlan {
        let plan = || self.request.as_ref().map(|request| self.policy.plan(request, &seen.settings));
        self.plans.entry(seen.profile).or_insert_with(|| plan().unwrap_or_default())
    }

    /// Why there is no backend to choose.
    fn refusal(&self, recorder: &mut Recorder) -> Failure {
        let plan = |candidate: &Candidate| self.plans.get(&candidate.seen()?.profile);
        // A backend that is down would take it, or might: that is no fault of the request's.
        let willing = self.backends.iter().filter_map(plan).find(|plan| plan.refusal.is_none());
        let Some(plan) = willing.or(self.backends.iter().find_map(plan)) else { return unavailable() };
        recorder.record.follow(plan);
        recorder.nothing_sent();
        let never_seen = self.backends.iter().any(|candidate| candidate.seen().is_none());
        plan.refusal
            .clone()
            .filter(|refusal| !(never_seen && refusal.cause == Cause::Undeliverable))
            .unwrap_or_else(unavailable)
    }
}
