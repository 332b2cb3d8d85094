//! SGLang's legs, which run at once. A leg that is left alone waits for minutes, so the failure of either ends both. The
//! client gets nothing before the prefill leg has succeeded, since a decode worker may answer a prompt that never came.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::{sleep, timeout};

use super::RetryLoop;
use super::prefill::{PrefillLeg, PrefillWait, prefill_target};
use crate::core::engine::{Cause, Failure, Protocol, Surface};
use crate::core::health::HealthStatus;
use crate::core::journal::AttemptTarget;
use crate::core::legs::{PromptLogprobs, Room, unstreamed};
use crate::core::record::{AttemptCause, SkipReason};
use crate::core::retry::{AttemptError, RetryTerms};
use crate::core::sampling::SamplingPlan;
use crate::core::wire::json::Json;
use crate::proxy::backends::{Backend, Lease};
use crate::proxy::gateway::attempt::{AttemptResult, Unconnected};
use crate::proxy::gateway::upstream::UpstreamResponse;
use crate::proxy::services::run_blocking_if_large;

/// When one leg fails the other often does too, and may give the better reason.
const WAIT_FOR_OTHER_LEG: Duration = Duration::from_secs(1);

const RANK_FIELD: &str = "routed_dp_rank";

type PrefillResult = Result<UpstreamResponse, AttemptError>;

/// How the two legs ended.
enum Meeting {
    Met {
        prefill: Box<UpstreamResponse>,
        decode: AttemptResult,
    },
    /// The decode leg failed or was refused, whatever became of the other.
    DecodeEnded(AttemptResult, Fault),
    BothRefused(AttemptResult),
    PrefillRefused(Box<UpstreamResponse>),
    PrefillFailed(AttemptError),
}

/// Whose fault it is that a decode leg has ended.
#[derive(PartialEq)]
enum Fault {
    NotThePrefillWorkers,
    /// SGLang answers 500 when the KV cache does not arrive.
    MayBeTheTransfers,
}

impl RetryLoop<'_> {
    /// Returns `None` if the request has to take its places anew.
    pub(super) async fn meet_in_room(
        &mut self,
        decode: Lease,
        mut target: AttemptTarget,
        mut leg: PrefillLeg<'_>,
    ) -> Result<Option<AttemptResult>, Failure> {
        let plan = &leg.route.plan;
        let mut tried = leg.state.retry.tried().to_vec();
        if plan.select_prefill(&leg.side.pool, Protocol::Room, &tried).is_none() {
            tried.retain(|&id| Some(id) != leg.state.retry.fallback());
            if plan.select_prefill(&leg.side.pool, Protocol::Room, &tried).is_none() {
                return Err(self.without_prefill(&leg, AttemptError::new(AttemptCause::ConnectRefused, None)));
            }
        }
        let PrefillWait::Leased(lease) = self.lease_prefill_worker(&mut leg, &decode, &tried).await? else {
            return Ok(None);
        };
        let (Some(own), Some(_)) = (prefill_target(&lease, &target), self.target_on(&decode, leg.route))
        else {
            return Ok(Some(AttemptResult::StalePlan(decode)));
        };
        let Some(own_plan) = plan.prefill_sampling_for(&own.pool, &own.info.profile) else { return Ok(None) };
        let mut own_plan = SamplingPlan::clone(own_plan);
        let settings = [&**target.info.settings(), own.info.settings()];
        Arc::make_mut(&mut target.sampling).agree_with(&mut own_plan, leg.body, settings);

        let worker = lease.backend.clone();
        let rank = lease.placement.rank.map(|rank| (rank, own.info.ranks));
        let host = &worker.url.host();
        let fields = Room { host, port: own.info.bootstrap_port, rank, random: fastrand::u64(..) }.fields();
        // A rank that the client may choose is its decode worker's.
        if leg.body.is_set(RANK_FIELD) {
            own_plan.set_field(RANK_FIELD, rank.map_or(0, |(rank, _)| rank).to_string());
        }
        let own = AttemptTarget { sampling: Arc::new(unstreamed(own_plan, leg.body)), ..own };
        let prefill = match self.connect_to_prefill_worker(&mut leg, lease, own, &fields).await {
            Ok(attempt) => attempt,
            Err(Unconnected::Stale) => return Ok(Some(AttemptResult::StalePlan(decode))),
            Err(Unconnected::Failed(error)) => return self.replace_worker(&mut leg, &worker, error, false),
        };
        tried.push(worker.id);
        let mut others =
            plan.prefill_workers(&leg.side.pool, Protocol::Room).filter(|it| !tried.contains(&it.id));
        let can_move =
            leg.state.retry.allows_retry_after_break() && others.any(|it| it.status == HealthStatus::HEALTHY);
        // What was not sent rests on the defaults of both workers.
        if !worker.state().is_inspected_since(worker.restart_signs.count()) {
            Arc::make_mut(&mut target.sampling).params.forget_engine_defaults();
        }
        let decode_worker = decode.backend.clone();
        self.guard.copy_runs_on(&decode_worker);
        let meeting = meet(prefill.run(can_move), self.attempt(decode, target, plan, &fields)).await;
        let meeting = match meeting {
            // Decode workers may be unable to reach this prefill worker, however healthy it looks from here.
            Meeting::DecodeEnded(_, Fault::MayBeTheTransfers) if can_move => {
                decode_worker.request_health_check();
                let detail = "its KV cache did not reach the decode worker".to_owned();
                Meeting::PrefillFailed(AttemptError::new(AttemptCause::EngineError, Some(detail)))
            }
            other => other,
        };
        self.after_meeting(&mut leg, &worker, meeting)
    }

    fn after_meeting(
        &mut self,
        leg: &mut PrefillLeg<'_>,
        worker: &Backend,
        meeting: Meeting,
    ) -> Result<Option<AttemptResult>, Failure> {
        let now = self.guard.arrived.elapsed();
        let cancelled = AttemptError::new(AttemptCause::OtherLegFailed, None);
        match meeting {
            Meeting::Met { prefill, mut decode } => {
                self.prefill_answered(leg, &prefill);
                if let AttemptResult::Reply(reply) = &mut decode
                    && PromptLogprobs::are_asked_by(leg.body)
                {
                    if reply.tracker().head_status().is_success() && !reply.tracker().is_stream() {
                        reply.tracker().whole_body().ok_or_else(unreadable_logprobs)?;
                    }
                    reply.add_prompt_logprobs(prompt_logprobs_in(&prefill, leg.body.endpoint.surface)?);
                }
                Ok(Some(decode))
            }
            Meeting::BothRefused(decode) => {
                leg.journal.ended(now, Some(SkipReason::Refused));
                Ok(Some(decode))
            }
            Meeting::DecodeEnded(decode, _) => {
                leg.journal.with(|journal| journal.attempt_failed(now, &cancelled));
                Ok(Some(decode))
            }
            Meeting::PrefillRefused(reply) => {
                self.guard.journal.attempt_failed(now, &cancelled);
                leg.journal.ended(now, Some(SkipReason::Refused));
                self.prefill_answered(leg, &reply);
                let message = "the prefill worker has refused the request, though the decode worker has not";
                let failure = Failure::new(Cause::InvalidValue, message);
                let said = reply.tracker().refusal().unwrap_or_default();
                let words = Json::parse(said.as_bytes()).ok().and_then(|error| error.at("message")?.str());
                Err(failure.got(words.as_deref().unwrap_or(said)))
            }
            Meeting::PrefillFailed(error) => {
                self.guard.journal.attempt_failed(now, &cancelled);
                // The decode worker may have noticed first.
                self.guard.journal.attempt_failed_for(AttemptCause::OtherLegFailed);
                self.replace_worker(leg, worker, error, true)
            }
        }
    }

    /// Returns `None` if another prefill worker may be tried, on the terms of any retry.
    fn replace_worker(
        &mut self,
        leg: &mut PrefillLeg<'_>,
        worker: &Backend,
        error: AttemptError,
        was_sent: bool,
    ) -> Result<Option<AttemptResult>, Failure> {
        let error = error.unless_paused(worker.status().is_paused);
        let terms = match self.prefill_failed(leg, worker, &error) {
            true => leg.state.retry.on_suspect_failure(worker.id, error.cause, was_sent),
            false => leg.state.retry.on_failure(worker.id, error.cause, was_sent),
        };
        let (plan, retry) = (&leg.route.plan, &leg.state.retry);
        let has_another = retry.fallback().is_some()
            || plan.select_prefill(&leg.side.pool, Protocol::Room, retry.tried()).is_some()
            || plan.groups().any(|(group, _)| plan.fleet.needed_prefill_pool(group) != Some(&leg.side.pool));
        // The worker need not be down, since SGLang answers 500 for a transfer that failed.
        let is_allowed =
            |terms: RetryTerms| !terms.uses_budget || self.key_tables.withdraw(&self.gateway.retry_budget);
        if has_another && terms.is_some_and(is_allowed) {
            Ok(None)
        } else {
            Err(self.without_prefill(leg, error))
        }
    }

    /// Ends the leg, and returns what the client is told.
    fn without_prefill(&self, leg: &PrefillLeg, error: AttemptError) -> Failure {
        leg.journal.ended(self.guard.arrived.elapsed(), Some(SkipReason::Failed));
        let mut failure = match error.cause {
            AttemptCause::Declined if error.detail.is_none() => {
                Failure::new(Cause::Overloaded, "it declined the request; try again")
            }
            _ => leg.state.retry.final_failure(error.failure),
        };
        failure.message.insert_str(0, "the prefill leg failed: ");
        failure
    }
}

fn prompt_logprobs_in(reply: &UpstreamResponse, surface: Surface) -> Result<PromptLogprobs, Failure> {
    let body = reply.tracker().whole_body().unwrap_or_default();
    run_blocking_if_large(body.len(), || PromptLogprobs::in_reply(surface, body))
        .ok_or_else(unreadable_logprobs)
}

fn unreadable_logprobs() -> Failure {
    let message =
        "the prompt's logprobs cannot be added, since a worker's reply is over limits.event or is not JSON";
    Failure::new(Cause::EventTooLarge, message)
}

/// Runs both legs until the outcome is certain. Whichever is still running then is dropped, which cancels it.
async fn meet(
    prefill: impl Future<Output = PrefillResult>,
    decode: impl Future<Output = AttemptResult>,
) -> Meeting {
    let (mut prefill, mut decode) = (pin!(prefill), pin!(decode));
    let (prefill, early_decode) = tokio::select! {
        // The decode leg goes first, so that it has begun whatever the other does at once.
        biased;
        mut decode = &mut decode => {
            let has_ended = async {
                let fault = ends_badly(&mut decode).await;
                if fault == Fault::MayBeTheTransfers {
                    sleep(WAIT_FOR_OTHER_LEG).await;
                }
                fault
            };
            tokio::select! {
                biased;
                prefill = &mut prefill => (prefill, Some(decode)),
                fault = has_ended => return Meeting::DecodeEnded(decode, fault),
            }
        }
        prefill = &mut prefill => (prefill, None),
    };
    let decode = async {
        match early_decode {
            Some(result) => result,
            None => decode.await,
        }
    };
    let prefill = match prefill {
        Ok(reply) => Box::new(reply),
        Err(error) => return Meeting::PrefillFailed(error),
    };
    match prefill.tracker().head_status() {
        status if status.is_success() => Meeting::Met { prefill, decode: decode.await },
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE | StatusCode::UNPROCESSABLE_ENTITY => {
            let refusal = async {
                let mut result = decode.await;
                ends_badly(&mut result).await;
                result
            };
            timeout(WAIT_FOR_OTHER_LEG, refusal)
                .await
                .map_or(Meeting::PrefillRefused(prefill), Meeting::BothRefused)
        }
        status => {
            let message = format!("the prefill worker answers {status}");
            let failure = Failure::new(Cause::BrokenReply, &message);
            Meeting::PrefillFailed(AttemptError {
                cause: AttemptCause::Declined,
                detail: Some(message),
                failure,
            })
        }
    }
}

/// Returns once the decode leg has turned out to be refused or broken, which a stream may do after its opening events.
async fn ends_badly(decode: &mut AttemptResult) -> Fault {
    let cause = match decode {
        AttemptResult::StalePlan(_) => None,
        AttemptResult::Failed(failed) => Some(failed.error.cause),
        AttemptResult::Reply(reply) => {
            reply.read_past_opening().await;
            let tracker = reply.tracker();
            if tracker.head_status().is_success() && tracker.refusal().is_none() && tracker.is_usable() {
                return pending().await;
            }
            AttemptError::in_reply(tracker).map(|error| error.cause)
        }
    };
    if cause == Some(AttemptCause::EngineError) {
        Fault::MayBeTheTransfers
    } else {
        Fault::NotThePrefillWorkers
    }
}
