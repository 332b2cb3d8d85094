//! vLLM's legs, one after the other. Whatever goes wrong with the first, the decode worker computes the prompt itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::RetryLoop;
use super::prefill::{PrefillLeg, PrefillWait, prefill_target};
use crate::core::engine::Failure;
use crate::core::journal::AttemptTarget;
use crate::core::legs::{Handover, PromptTokens, ask_for_handover, why_undivided};
use crate::core::record::{FindingCode, SkipReason};
use crate::core::sampling::SamplingPlan;
use crate::proxy::backends::Lease;
use crate::proxy::gateway::attempt::{AttemptResult, Unconnected, is_still_as_planned, max_engine_requests};
use crate::proxy::gateway::upstream::UpstreamResponse;
use crate::proxy::services::Subject;

/// After so many prefill workers have failed a request, its decode worker does without.
const MAX_WORKERS: usize = 2;
/// vLLM frees the blocks of a handover that nobody has claimed after 30 s.
const MAX_HANDOVER_AGE: Duration = Duration::from_secs(20);

/// A prompt that a prefill worker holds, and that no decode worker has been told of yet.
pub(super) struct HeldPrompt {
    handover: Handover,
    pool: String,
    /// The decode leg that it was made for.
    sampling: Arc<SamplingPlan>,
    since: Instant,
}

enum PrefillEnd {
    HandedOver(Handover),
    /// The decode worker computes the prompt itself.
    Skipped(SkipReason),
    /// The request must be planned again before any worker computes its prompt.
    StalePlan,
}

impl RetryLoop<'_> {
    pub(super) async fn hand_over(
        &mut self,
        decode: Lease,
        target: AttemptTarget,
        mut leg: PrefillLeg<'_>,
    ) -> Result<AttemptResult, Failure> {
        let earlier = leg.state.held_prompt.take().filter(|held| {
            held.pool == leg.side.pool
                && held.since.elapsed() < MAX_HANDOVER_AGE
                && held.sampling.edits().iter().eq(target.sampling.edits().iter())
        });
        let held = match earlier {
            Some(held) => Ok(held),
            None => match self.run_prefill_leg(&mut leg, &decode, &target).await? {
                PrefillEnd::HandedOver(handover) => Ok(HeldPrompt {
                    handover,
                    pool: leg.side.pool.clone(),
                    sampling: target.sampling.clone(),
                    since: Instant::now(),
                }),
                PrefillEnd::Skipped(reason) => Err(reason),
                PrefillEnd::StalePlan => return Ok(AttemptResult::StalePlan(decode)),
            },
        };
        leg.journal.ended(self.guard.arrived.elapsed(), held.as_ref().err().copied());
        decode.prefills_elsewhere(held.is_ok());
        self.guard.copy_runs_on(&decode.backend);
        let fields = Vec::from_iter(held.iter().map(|held| held.handover.field()));
        // The request is open on its decode worker, so a drain that has begun meanwhile waits for it.
        let target = AttemptTarget { outlasts_drain: !fields.is_empty(), ..target };
        let result = match is_still_as_planned(&decode.backend.state(), &target) {
            true => self.attempt(decode, target, &leg.route.plan, &fields).await,
            false => AttemptResult::StalePlan(decode),
        };
        // A decode worker that got the handover may have used it up.
        if !matches!(&result, AttemptResult::Reply(_))
            && !matches!(&result, AttemptResult::Failed(it) if it.was_sent)
        {
            leg.state.held_prompt = held.ok();
        }
        Ok(result)
    }

    async fn run_prefill_leg(
        &mut self,
        leg: &mut PrefillLeg<'_>,
        decode: &Lease,
        target: &AttemptTarget,
    ) -> Result<PrefillEnd, Failure> {
        let uncached = decode.placement.uncached();
        let tokens = PromptTokens { all: uncached + decode.placement.predicted(None), uncached };
        let sequences = max_engine_requests(self.request, &target.sampling);
        if let Some(reason) = why_undivided(leg.body, sequences, tokens, leg.side) {
            return Ok(PrefillEnd::Skipped(reason));
        }
        let sampling = Arc::new(ask_for_handover(&target.sampling, leg.body));
        let mut tried = Vec::new();
        // A request that has ended an engine must not go round all of them.
        while tried.len() < MAX_WORKERS && !leg.state.broke_worker {
            let lease = match self.lease_prefill_worker(leg, decode, &tried).await? {
                PrefillWait::Leased(lease) => lease,
                PrefillWait::NoWorker => break,
                PrefillWait::StalePlan => return Ok(PrefillEnd::StalePlan),
            };
            // The decode worker may have gone during the wait.
            if self.target_on(decode, leg.route).is_none() {
                return Ok(PrefillEnd::StalePlan);
            }
            let Some(own) = prefill_target(&lease, target) else { break };
            let worker = lease.backend.clone();
            tried.push(worker.id);
            let own = AttemptTarget { sampling: sampling.clone(), ..own };
            let reply = match self.connect_to_prefill_worker(leg, lease, own, &[]).await {
                Ok(attempt) => attempt.run(true).await,
                Err(Unconnected::Failed(error)) => Err(error),
                Err(Unconnected::Stale) => continue,
            };
            match reply {
                Ok(reply) => return Ok(self.handover_in(leg, &reply)),
                Err(error) => {
                    self.prefill_failed(leg, &worker, &error.unless_paused(worker.status().is_paused))
                }
            };
        }
        leg.state.gave_up();
        let has_failed = leg.state.broke_worker || !tried.is_empty();
        Ok(PrefillEnd::Skipped(if has_failed { SkipReason::Failed } else { SkipReason::NoWorker }))
    }

    fn handover_in(&self, leg: &mut PrefillLeg, reply: &UpstreamResponse) -> PrefillEnd {
        self.prefill_answered(leg, reply);
        if !reply.tracker().head_status().is_success() {
            return PrefillEnd::Skipped(SkipReason::Refused);
        }
        let handover = reply.tracker().whole_body().and_then(Handover::in_reply);
        let worker = reply.backend();
        let subject = Subject::Backend { pool: worker.pool.clone(), name: worker.name.clone() };
        let problem = "it prefills and hands nothing over, so prompts are computed twice; start it with \
                       the NixlConnector as kv_producer";
        let message = handover.is_none().then(|| problem.into());
        self.gateway.services.findings.set(&subject, FindingCode::NoHandover, message);
        handover.map_or(PrefillEnd::Skipped(SkipReason::NoHandover), PrefillEnd::HandedOver)
    }
}
