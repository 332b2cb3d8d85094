//! Plans a request for each kind of backend that could take it, and tries those that would serve it best.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http_body_util::Full;
use tower::retry::budget::Budget;
use xxhash_rust::xxh3::xxh3_64;

use super::recorder::Recorder;
use super::target::{self, Candidate};
use super::upstream::{Awaited, Upstream};
use super::vigil::Vigil;
use super::{Caller, Gateway, Wanted, headers, intake};
use crate::api::{Cause, Endpoint, Failure, Param, Surface, Value};
use crate::config::Model;
use crate::experiment::{self, Traffic, Treatment, enrol};
use crate::fleet::{Lease, Lineup, Seen};
use crate::net::NetError;
use crate::record::clip;
use crate::routing::{self, Fingerprint, Reason, Shed};
use crate::sampling::{Fit, Plan, Policy, Request, Sampling};
use crate::wire::json::Json;

const MAX_ATTEMPTS: u32 = 4;
/// For a request that the engine may count any number of times, such as a beam search.
const ANY_NUMBER: u64 = 1 << 20;

/// A request that has arrived whole, with the configuration that it runs under.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub lineup: &'a Lineup,
    pub head: &'a Parts,
    pub caller: Caller<'a>,
    pub endpoint: &'static Endpoint,
    pub bytes: &'a Bytes,
}

pub struct Dispatch<'a> {
    gateway: &'a Gateway,
    arrival: Arrival<'a>,
    /// `None` for a body that we need not read and could not.
    request: Option<Request<'a>>,
    policy: Policy<'a>,
    prompt: Arc<Fingerprint>,
    /// A hash of the served model's name.
    model: u64,
    /// By the backends' profile.
    plans: BTreeMap<u64, Plan>,
    backends: Vec<Candidate>,
    /// It follows a response that one backend stored.
    follows: bool,
}

impl<'a> Dispatch<'a> {
    pub fn plan(
        gateway: &'a Gateway,
        arrival: Arrival<'a>,
        recorder: &mut Recorder,
    ) -> Result<Self, Failure> {
        let Arrival { lineup, caller, endpoint, bytes, .. } = arrival;
        let opaque = matches!(endpoint.surface, Surface::Other | Surface::Models | Surface::StoredResponse);
        let request = Request::read(endpoint, bytes)
            .map(Some)
            .or_else(|failure| if opaque { Ok(None) } else { Err(failure) })?;
        request.iter().try_for_each(|request| intake::refuse_rank(&lineup.config, request))?;
        let name = request.as_ref().map(Request::model).transpose()?.flatten();
        recorder.record.model = name.as_deref().map(clip);
        recorder.record.stream = request.as_ref().is_some_and(Request::streams);
        recorder.single = request.as_ref().is_none_or(|request| request.prompts() == 1);
        let mut dispatch = Self {
            gateway,
            arrival,
            request,
            policy: Policy { key: caller.key, strict: lineup.config.strict, ..Policy::default() },
            prompt: Arc::default(),
            model: 0,
            plans: BTreeMap::new(),
            backends: Vec::new(),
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
        dispatch.keep_the_best(recorder)?;
        Ok(dispatch)
    }

    fn find_backends(
        &mut self,
        name: Option<&str>,
        recorder: &mut Recorder,
    ) -> Result<Vec<Candidate>, Failure> {
        let Arrival { lineup, caller, endpoint, .. } = self.arrival;
        let is_offered = |model: &Model| !target::offering(lineup, Some(&model.pools), endpoint).is_empty();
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
        let traffic = Traffic { request, headers, model, key: caller.name, policy: &self.policy };
        let enrolments = enrol(&lineup.config, &traffic, |arms| wanted.under(arms).venues(lineup, endpoint))?;
        recorder.record.experiments =
            experiment::apply(&enrolments, headers, &mut self.policy, |unit| fleet.log.digest(unit));
        fleet.note_exposures(&recorder.record.experiments);
        Ok(wanted.under(&Treatment::of(&enrolments)))
    }

    fn fingerprint(&mut self, recorder: &mut Recorder) {
        let Some(request) = &self.request else { return };
        let cache = [&recorder.record.served_model, &self.policy.salt]
            .map(|part| part.as_deref().unwrap_or_default());
        self.prompt = Fingerprint::of(&request.body, request.endpoint.prompt, &cache.join(" ")).into();
        self.model = xxh3_64(cache[0].as_bytes());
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

    /// Keeps the backends that are up and would honour the most of the request.
    fn keep_the_best(&mut self, recorder: &mut Recorder) -> Result<(), Failure> {
        let backends = std::mem::take(&mut self.backends);
        backends.iter().filter_map(Candidate::seen).for_each(|seen| _ = self.plan_for(seen));
        self.backends = backends;
        let plans = &self.plans;
        let plan = |candidate: &Candidate| plans.get(&candidate.seen()?.profile);
        let shortfall = |candidate: &Candidate| {
            plan(candidate)
                .filter(|plan| plan.refusal.is_none() && candidate.view.takes_requests())
                .map(Plan::shortfall)
        };
        if let Some(least) = self.backends.iter().filter_map(shortfall).min() {
            self.backends.retain(|candidate| shortfall(candidate) == Some(least));
            return Ok(());
        }
        // A backend that is down would take it, or might: that is no fault of the request's.
        let willing = self.backends.iter().filter_map(plan).find(|plan| plan.refusal.is_none());
        let Some(plan) = willing.or(self.backends.iter().find_map(plan)) else { return Err(unavailable()) };
        recorder.record.follow(plan);
        recorder.record.nothing_sent();
        let never_seen = self.backends.iter().any(|candidate| candidate.seen().is_none());
        Err(plan
            .refusal
            .clone()
            .filter(|refusal| !(never_seen && refusal.cause == Cause::Undeliverable))
            .unwrap_or_else(unavailable))
    }

    /// Tries again only while the client has seen nothing.
    pub async fn run(mut self, recorder: &mut Recorder) -> Result<Upstream, Failure> {
        self.gateway.retries.deposit();
        for _ in 0..MAX_ATTEMPTS {
            let (lease, seen) = self.lease(recorder).await?;
            let backend = lease.backend.clone();
            let attempt = tokio::select! {
                attempt = self.attempt(lease, &seen, recorder) => attempt,
                () = backend.frozen() => Err(NetError::Broken("the backend is frozen".into())),
            };
            match attempt {
                Ok(upstream) => match self.fit_after(&upstream, &seen) {
                    Some(plan) => {
                        self.plans.insert(seen.profile, plan);
                        self.backends.retain(|candidate| candidate.backend.id == backend.id);
                        continue;
                    }
                    None => return upstream.unless_broken(),
                },
                Err(NetError::Connect(_)) => {
                    backend.refused_connection();
                    recorder.record.nothing_sent();
                }
                Err(_) if self.gateway.retries.withdraw() => backend.suspect(),
                Err(_) => break,
            }
            // A lone backend gets a second try: it may have closed an idle connection just as we used it.
            let again = self.backends.len() == 1 && recorder.attempts() == 1 && backend.view().is_up();
            self.backends.retain(|candidate| again || candidate.backend.id != backend.id);
        }
        Err(unavailable())
    }

    /// Waits in the queue if need be.
    async fn lease(&mut self, recorder: &mut Recorder) -> Result<(Lease, Arc<Seen>), Failure> {
        let among = self.backends.iter().map(|candidate| &candidate.backend);
        let arrival = routing::Arrival {
            prompt: self.prompt.clone(),
            among: among.clone().map(|backend| backend.id).collect(),
            model: self.model,
            streams: recorder.record.stream,
            session: self.session(),
            bytes: self.arrival.bytes.len() as u64,
        };
        let mut lease = self.gateway.fleet.lease(arrival, among).await.map_err(|why| self.shed(why))?;
        if self.follows {
            lease.placement.reason = Reason::Stored;
        }
        // While it waited, the backend may have restarted with other settings.
        let seen = lease.backend.view().seen.ok_or_else(unavailable)?;
        let plan = self.plan_for(&seen);
        if let Some(refusal) = plan.refusal.clone() {
            recorder.record.follow(plan);
            recorder.record.nothing_sent();
            return Err(refusal);
        }
        Ok((lease, seen))
    }

    fn plan_for(&mut self, seen: &Seen) -> &Plan {
        let plan = || self.request.as_ref().map(|request| Plan::new(request, &self.policy, &seen.settings));
        self.plans.entry(seen.profile).or_insert_with(|| plan().unwrap_or_default())
    }

    fn session(&self) -> Option<u64> {
        let Arrival { lineup, head, caller, .. } = self.arrival;
        let (request, headers) = (self.request.as_ref()?, &head.headers);
        let traffic = Traffic { request, headers, model: &[], key: caller.name, policy: &self.policy };
        traffic.unit(&lineup.config.routing.session).map(|name| xxh3_64(&name))
    }

    fn shed(&self, why: Shed) -> Failure {
        let max_wait = self.arrival.lineup.config.routing.options.max_wait;
        match why {
            Shed::Full => {
                Failure::new(Cause::QueueFull, "the backends are busy and the queue is full; try again")
            }
            Shed::Expired => Failure::new(
                Cause::QueueTimeout,
                format!("the backends were still busy after {max_wait:?} in the queue; try again"),
            ),
            Shed::Stranded => unavailable(),
        }
    }

    async fn attempt(
        &self,
        mut lease: Lease,
        seen: &Arc<Seen>,
        recorder: &mut Recorder,
    ) -> Result<Upstream, NetError> {
        let (fleet, plan, backend) = (&self.gateway.fleet, &self.plans[&seen.profile], lease.backend.clone());
        let body = self
            .request
            .as_ref()
            .and_then(|request| plan.body(request))
            .map_or_else(|| self.arrival.bytes.clone(), Bytes::from);
        let confirmation = fleet.draw(&backend, seen, self.arrival.endpoint, &body);
        let mut request = http::Request::new(Full::new(body));
        let path = self.arrival.head.uri.path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            backend.url.join(path).parse().map_err(|_| NetError::Broken("the path is too long".into()))?;
        *request.method_mut() = self.arrival.head.method.clone();
        *request.headers_mut() = headers::towards_engine(
            &self.arrival.head.headers,
            &self.arrival.lineup.config,
            &backend,
            &recorder.record.id,
        );
        if let Some(rank) = lease.placement.rank {
            // A client that may choose the rank has chosen.
            request.headers_mut().entry("x-data-parallel-rank").or_insert(rank.into());
        }
        recorder.attempt(plan, &lease, seen, request.headers_mut());
        lease.allow(self.allowance(plan));
        let reply = fleet.client.send(request).await?;
        let (endpoint, config, hides_usage) =
            (self.arrival.endpoint, &self.arrival.lineup.config, plan.hides_usage);
        let (vigil, max_event) =
            (Vigil::new(backend, &config.deadlines, recorder.record.stream), config.limits.event);
        let awaited =
            Awaited { endpoint, lease, seen: seen.clone(), confirmation, hides_usage, max_event, vigil };
        let mut upstream = Upstream::new(reply, awaited);
        upstream.hold(&|| false).await;
        // SGLang may refuse a limit inside a stream that has begun with 200.
        if self.may_refit(plan) {
            upstream.hold_for_output().await;
        }
        Ok(upstream)
    }

    /// The most that this request can add to the engine's own count of requests.
    fn allowance(&self, plan: &Plan) -> u64 {
        let samples = plan
            .params
            .get(Param::N)
            .and_then(|n| n.effective.as_ref().or(n.sent.as_ref()))
            .map_or(Some(1.0), Value::number)
            .filter(|_| plan.params.sampling() != Sampling::Beam);
        match (self.arrival.endpoint.surface, samples.zip(self.request.as_ref().map(Request::prompts))) {
            (Surface::Tokenize | Surface::CountTokens | Surface::Models | Surface::StoredResponse, _) => 0,
            // For several samples, SGLang runs the prompt once more by itself.
            (_, Some((samples, prompts))) => {
                ((samples + f64::from(samples > 1.0)) as u64).saturating_mul(prompts as u64).min(ANY_NUMBER)
            }
            _ => ANY_NUMBER,
        }
    }

    fn may_refit(&self, plan: &Plan) -> bool {
        self.policy.fit.is_none() && plan.params.limit_is_ours()
    }

    /// A new plan, if the engine refused an output limit of ours that did not fit.
    fn fit_after(&mut self, upstream: &Upstream, seen: &Seen) -> Option<Plan> {
        let error = upstream.refusal().filter(|_| self.may_refit(&self.plans[&seen.profile]))?;
        self.policy.fit =
            Some(Fit::after(error, seen.settings.dialect.route(self.arrival.endpoint)?, &seen.settings)?);
        Some(Plan::new(self.request.as_ref()?, &self.policy, &seen.settings))
            .filter(|plan| plan.refusal.is_none())
    }
}

fn unavailable() -> Failure {
    Failure::new(Cause::NoBackend, "no backend that can take this request is up; try again shortly")
}
