//! Sends a planned request, and sends it again for as long as the client has seen nothing and that is safe.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use tower::retry::budget::Budget;
use xxhash_rust::xxh3::xxh3_64;

use super::setback::Setback;
use super::{Arrival, Dispatch, unavailable};
use crate::core::engine::{Cause, Failure, Param, Surface, Value};
use crate::core::experiment::ExperimentRequest;
use crate::core::routing::{self, RouteReason, ShedReason};
use crate::core::sampling::{MaxTokensFit, RequestBody, Sampling, SamplingPlan};
use crate::proxy::backends::{Backend, BackendInfo, Lease, Pulse};
use crate::proxy::gateway::headers;
use crate::proxy::gateway::memory::Portion;
use crate::proxy::gateway::recorder::Recorder;
use crate::proxy::gateway::upstream::{Awaited, Handling, Upstream};
use crate::proxy::gateway::vigil::{Lapse, Vigil};

/// For a request that the engine may count any number of times, such as a beam search.
const ANY_NUMBER: u64 = 1 << 20;

impl Dispatch<'_> {
    pub async fn run(mut self, recorder: &mut Recorder) -> Result<Upstream, Failure> {
        self.gateway.retries.deposit();
        // A turn ends the request, uses up its one refit, or adds a setback, of which there can be only so many.
        loop {
            let (lease, seen) = self.lease(recorder).await?;
            let backend = lease.backend.clone();
            let (setback, reply) = match self.attempt(lease, &seen, recorder).await {
                Ok(upstream) if self.refit(&upstream) => continue,
                Ok(upstream) => match Setback::in_reply(&upstream) {
                    Some(setback) => (setback, Some(upstream).filter(Upstream::has_answered)),
                    None => return Ok(self.accept(upstream)),
                },
                Err(setback) => (setback, None),
            };
            if setback.reached_the_engine() {
                recorder.keep_attempt();
            } else {
                recorder.nothing_sent();
            }
            if !self.may_retry(&backend, &setback).await {
                let is_stranded = !self.setbacks.are_final()
                    && !self.backends.iter().any(|candidate| candidate.backend.is_in_service());
                return reply.ok_or_else(|| setback.failure(is_stranded));
            }
        }
    }

    fn accept(&self, upstream: Upstream) -> Upstream {
        // This backend serves what those did not, so the fault was theirs and not the request's.
        if upstream.status().is_success() {
            let others = self.backends.iter().map(|candidate| &candidate.backend);
            let others = others.filter(|backend| backend.id != upstream.lease.backend.id);
            others.filter(|backend| self.setbacks.has_tried(backend.id)).for_each(|backend| backend.doubt());
        }
        upstream
    }

    /// If so, it has chosen the backends for that.
    async fn may_retry(&mut self, backend: &Backend, setback: &Setback) -> bool {
        setback.report(backend);
        self.setbacks.add(backend.id, setback, self.is_repeatable());
        if self.setbacks.are_final() {
            return false;
        }
        if !self.choose_afresh() {
            // The last backend may have closed an idle connection just as we used it.
            if !matches!(setback, Setback::NoReply) {
                return false;
            }
            self.eligible = [backend.id].into();
        }
        if matches!(setback, Setback::InternalError) && !backend.proves_down().await {
            return false;
        }
        !setback.draws_on_the_budget() || self.gateway.retries.withdraw()
    }

    /// Nothing is known of what a path in `pass_paths` does.
    fn is_repeatable(&self) -> bool {
        self.arrival.endpoint.surface != Surface::Other || self.arrival.head.method.is_idempotent()
    }

    /// Whether the request could leave `backend`, should that stop, for one that is well.
    fn can_leave(&self, backend: &Backend) -> bool {
        let mut others = self.backends.iter().filter(|other| other.backend.id != backend.id);
        self.is_repeatable()
            && self.setbacks.can_bear_a_break()
            && others.any(|other| {
                let view = other.backend.view();
                let is_well = view.takes_requests() && view.pulse() == Pulse::Steady;
                is_well && !self.setbacks.has_tried(other.backend.id) && self.shortfall(other).is_some()
            })
    }

    /// Waits in the queue if need be.
    async fn lease(&mut self, recorder: &mut Recorder) -> Result<(Lease, Arc<BackendInfo>), Failure> {
        recorder.queued = self.backends.first().map(|first| (Instant::now(), first.backend.clone()));
        let mut lease = match self.queue(recorder.record.stream).await {
            // Those that it waited for are gone, but others may have recovered.
            Err(ShedReason::NoHealthyBackend) if self.choose_afresh() => {
                self.queue(recorder.record.stream).await
            }
            lease => lease,
        }
        .map_err(|why| self.shed(why))?;
        recorder.queued = None;
        if self.follows {
            lease.placement.reason = RouteReason::Stored;
        }
        // While it waited, the backend may have restarted with other settings.
        let seen = lease.backend.view().seen.ok_or_else(unavailable)?;
        let plan = self.plan_for(&seen);
        if let Some(refusal) = plan.refusal.clone() {
            recorder.record.follow(plan);
            recorder.nothing_sent();
            return Err(refusal);
        }
        Ok((lease, seen))
    }

    async fn queue(&self, streams: bool) -> Result<Lease, ShedReason> {
        let arrival = routing::Arrival {
            prompt: self.prompt.clone(),
            eligible: self.eligible.clone(),
            is_pinned: self.follows || self.setbacks.are_some() || self.policy.fit.is_some(),
            model: self.model,
            streams,
            session: self.session(),
            bytes: self.arrival.bytes.len() as u64,
        };
        self.gateway.fleet.lease(arrival, self.backends.iter().map(|candidate| &candidate.backend)).await
    }

    fn session(&self) -> Option<u64> {
        let Arrival { lineup, head, caller, .. } = self.arrival;
        let (request, headers) = (self.request.as_ref()?, &head.headers);
        let traffic =
            ExperimentRequest { request, headers, model: &[], key: caller.name, policy: &self.policy };
        traffic.unit(&lineup.config.routing.session).map(|name| xxh3_64(&name))
    }

    fn shed(&self, why: ShedReason) -> Failure {
        let max_wait = self.arrival.lineup.config.routing.options.max_wait;
        match why {
            _ if self.gateway.fleet.is_cutting_off() => Lapse::CutOff.failure(),
            ShedReason::Full => {
                Failure::new(Cause::QueueFull, "the backends are busy and the queue is full; try again")
            }
            ShedReason::Expired => Failure::new(
                Cause::QueueTimeout,
                format!("the backends were still busy after {max_wait:?} in the queue; try again"),
            ),
            ShedReason::NoHealthyBackend => unavailable(),
        }
    }

    /// Returns with all of the reply that has to be read before the client sees any.
    async fn attempt(
        &self,
        mut lease: Lease,
        seen: &Arc<BackendInfo>,
        recorder: &mut Recorder,
    ) -> Result<Upstream, Setback> {
        let (fleet, plan, backend) = (&self.gateway.fleet, &self.plans[&seen.profile], lease.backend.clone());
        let body = self.request.as_ref().and_then(|request| plan.body(request)).map_or_else(
            || self.arrival.bytes.clone().into(),
            |edited| edited.into_pieces(self.arrival.bytes),
        );
        let confirmation = fleet.draw(&backend, seen, self.arrival.endpoint, &body);
        let mut request = http::Request::new(body);
        let path = self.arrival.head.uri.path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = backend
            .url
            .join(path)
            .parse()
            .map_err(|_| Setback::Final(Failure::new(Cause::UnknownPath, "the path is too long")))?;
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
        let allowance = self.allowance(plan);
        lease.allow(allowance);
        let (endpoint, config) = (self.arrival.endpoint, &self.arrival.lineup.config);
        let mut vigil = Vigil::new(backend.clone(), &config.deadlines, recorder.record.stream);
        let can_leave = || self.can_leave(&backend);
        let reply = tokio::select! {
            biased;
            reply = fleet.client.send(request) => reply?,
            lapse = poll_fn(|cx| vigil.poll(cx, &can_leave)) => return Err(lapse.into()),
        };
        let handling = Handling {
            hides_usage: plan.hides_usage,
            max_event: config.limits.event,
            has_one_answer: allowance == 1,
            portion: Portion::of(&self.gateway.bodies, config.limits.bodies),
        };
        let awaited = Awaited { endpoint, lease, seen: seen.clone(), confirmation, handling, vigil };
        let mut upstream = Upstream::new(reply, awaited);
        upstream.hold(&can_leave).await;
        // SGLang may refuse a limit inside a stream that has begun with 200.
        if self.may_refit(plan) {
            upstream.hold_for_output().await;
        }
        Ok(upstream)
    }

    /// The most that this request can add to the engine's own count of requests.
    fn allowance(&self, plan: &SamplingPlan) -> u64 {
        let samples = plan
            .params
            .get(Param::N)
            .and_then(|n| n.effective.as_ref().or(n.sent.as_ref()))
            .map_or(Some(1.0), Value::number)
            .filter(|_| plan.params.sampling() != Sampling::Beam);
        match (self.arrival.endpoint.surface, samples.zip(self.request.as_ref().map(RequestBody::prompts))) {
            (Surface::Tokenize | Surface::CountTokens | Surface::Models | Surface::StoredResponse, _) => 0,
            // For several samples, SGLang runs the prompt once more by itself.
            (_, Some((samples, prompts))) => {
                ((samples + f64::from(samples > 1.0)) as u64).saturating_mul(prompts as u64).min(ANY_NUMBER)
            }
            _ => ANY_NUMBER,
        }
    }

    fn may_refit(&self, plan: &SamplingPlan) -> bool {
        self.policy.fit.is_none() && plan.params.limit_is_ours()
    }

    /// Plans again for the same backend, if it refused an output limit of ours that did not fit.
    fn refit(&mut self, upstream: &Upstream) -> bool {
        let Some(plan) = self.fit_after(upstream, &upstream.seen) else { return false };
        self.plans.insert(upstream.seen.profile, plan);
        self.eligible = [upstream.lease.backend.id].into();
        true
    }

    fn fit_after(&mut self, upstream: &Upstream, seen: &BackendInfo) -> Option<Arc<SamplingPlan>> {
        let error = upstream.refusal().filter(|_| self.may_refit(&self.plans[&seen.profile]))?;
        self.policy.fit = Some(MaxTokensFit::after(
            error,
            seen.settings.dialect.route(self.arrival.endpoint)?,
            &seen.settings,
        )?);
        Some(self.policy.plan(self.request.as_ref()?, &seen.settings)).filter(|plan| plan.refusal.is_none())
    }
}
