//! Builds a request's record, and the facts for its reply's head, from its journal.

use std::collections::BTreeMap;
use std::time::Duration;

use http::StatusCode;

use super::{Attempt, RequestJournal, SummarySoFar};
use crate::core::engine::{Failure, Outcome, Param, Surface, Value};
use crate::core::experiment::Exposure;
use crate::core::planner::PlanSummary;
use crate::core::record::{AttemptRecord, Millis, RequestRecord, RouteRecord};
use crate::core::response::ResponseTracker;
use crate::core::sampling::{Mismatch, Params, Warnings};

/// How a request ended.
pub enum RequestEnding<'a> {
    /// The client left, or the gateway stopped, before a reply had begun.
    Abandoned(Outcome),
    /// The gateway answered by itself, as it does for `/v1/models`.
    Answered(StatusCode),
    /// The gateway refused the request, or could get no reply for it.
    Failed(&'a Failure),
    /// The reply to the last attempt went to the client, whole or in part.
    Relayed(RelayedReply<'a>),
}

pub struct RelayedReply<'a> {
    pub tracker: &'a ResponseTracker,
    /// How the transfer ended.
    pub outcome: Outcome,
    /// Whether the engine reports cached tokens, so that a count that it leaves out is 0.
    pub reports_cached_tokens: bool,
}

/// A finished record, and where the engine's own account of its values contradicted ours.
pub struct FinishedRequest {
    pub record: RequestRecord,
    pub mismatches: Vec<Mismatch>,
}

/// What the headers of a reply tell the client about its request.
pub struct ReplyFacts<'a> {
    pub id: &'a str,
    pub request_id: Option<&'a str>,
    pub experiments: &'a BTreeMap<String, Exposure>,
    pub params: Params,
    pub warnings: &'a Warnings,
}

impl RequestJournal {
    /// Returns the facts for the head of a reply that has not ended yet, or `None` if nothing was sent.
    pub fn reply_facts(&self) -> Option<ReplyFacts<'_>> {
        let attempt = self.last_sent()?;
        Some(ReplyFacts {
            id: &self.id,
            request_id: self.request_id.as_deref(),
            experiments: &attempt.target.summary.experiments,
            params: attempt.params(),
            warnings: &attempt.target.sampling.warnings,
        })
    }

    /// Builds the record. `digest` gives the text that stands for users' text in it.
    pub fn finish(
        &self,
        now: Duration,
        ending: &RequestEnding,
        digest: &dyn Fn(&[u8]) -> String,
    ) -> FinishedRequest {
        let mut record = self.record_so_far(now);
        let mut mismatches = Vec::new();
        match ending {
            RequestEnding::Abandoned(outcome) => {
                record.outcome = *outcome;
                if self.last_sent().is_some_and(|attempt| attempt.failed.is_some()) {
                    record.params.nothing_ran();
                }
            }
            RequestEnding::Answered(status) => {
                record.status = Some(status.as_u16());
                record.outcome = Outcome::Ok;
            }
            RequestEnding::Failed(failure) => record.fail(failure),
            RequestEnding::Relayed(reply) => mismatches = self.add_reply(&mut record, reply, digest),
        }
        record.prefill = self.prefill.as_ref().map(|leg| leg.record(now, record.usage.prompt_tokens));
        if self.has_early_head {
            record.late_status = record.status.replace(StatusCode::OK.as_u16());
        }
        record.sampling = record.params.sampling();
        record.params.seal(digest);
        FinishedRequest { record, mismatches }
    }

    /// Returns the record as far as it follows from the plan and the attempts, without any ending.
    pub fn record_so_far(&self, now: Duration) -> RequestRecord {
        let config_digest = match (self.summary(), &self.summary) {
            (None, SummarySoFar::Arrived(config)) => &config.digest,
            (summary, _) => summary.map_or("", |summary| &summary.config_digest),
        };
        let mut record =
            RequestRecord::new(self.id.clone(), self.time, config_digest, self.surface, &self.path);
        record.request_id.clone_from(&self.request_id);
        (record.trace_id, record.span_id) =
            self.span.as_ref().map(|ids| (ids.trace_id.clone(), ids.span_id.clone())).unzip();
        record.subject.clone_from(&self.subject);
        record.governed = self.endpoint.is_none_or(|endpoint| endpoint.surface != Surface::Other);
        record.duration = Millis(now);
        record.response_id.clone_from(&self.response_id);
        if let Some(summary) = self.summary() {
            summary.state_in(&mut record);
        }
        if record.key.is_none() {
            record.key.clone_from(&self.key);
        }
        if let Some(attempt) = self.last_sent() {
            record.follow(&attempt.target.sampling);
            record.params = attempt.params();
        } else if let Some(sampling) = &self.sampling {
            record.follow(sampling);
            record.nothing_sent();
        }
        if let Some(queue) = &self.queue {
            record.pool = Some(queue.pool.to_string());
            record.queue = Some(Millis(self.queued_for(now)));
        }
        record.key_wait = self.key_wait.map(|(start, end)| Millis(end.unwrap_or(now).saturating_sub(start)));
        self.add_attempts(&mut record, now);
        record
    }

    fn add_attempts(&self, record: &mut RequestRecord, now: Duration) {
        let Some(Attempt { target, ids, .. }) = self.last_sent().or(self.attempts.last()) else { return };
        (record.settings, record.weights) = (ids.settings, ids.weights);
        record.pool = Some(target.pool.to_string());
        record.backend = Some(target.backend.to_string());
        record.engine = Some(target.info.settings().dialect.engine.to_string());
        record.route = Some(RouteRecord {
            reason: target.placement.reason,
            rank: target.placement.rank,
            paused: target.placement.was_paused,
            predicted_cached_tokens: target.placement.predicted(None),
            queue: Millis(self.attempts.iter().map(|attempt| attempt.queued).sum()),
            attempts: self.attempts.len() as u32,
        });
        record.attempts = self.attempts.iter().map(|attempt| attempt.record(now, &record.config)).collect();
    }

    fn add_reply(
        &self,
        record: &mut RequestRecord,
        reply: &RelayedReply,
        digest: &dyn Fn(&[u8]) -> String,
    ) -> Vec<Mismatch> {
        let Some(Attempt { target, .. }) = self.last_sent() else { return Vec::new() };
        let tracker = reply.tracker;
        let settings = target.info.settings();
        let route = self.endpoint.and_then(|endpoint| settings.dialect.route(endpoint));
        let is_single = !target.summary.is_batch;
        record.status = Some(tracker.head_status().as_u16());
        record.stream |= tracker.is_stream();
        record.outcome = reply.outcome;
        record.error = tracker.failure();
        record.ttft = tracker.first_output().map(Millis);
        let mismatches = tracker.observer.complete(record, route, settings, is_single);
        if !mismatches.is_empty() {
            // An engine that contradicts one value may have other defaults for the rest too.
            record.params.forget_engine_defaults();
        }
        if let Some(routing) = &mut record.route {
            let predicted = target.placement.predicted(record.usage.prompt_tokens);
            routing.predicted_cached_tokens =
                if target.sampling.is_reuse_off() { 0 } else { target.info.cacheable(predicted) };
        }
        if record.usage.prompt_tokens.is_some()
            && reply.reports_cached_tokens
            && route.is_some_and(|route| route.omits_zero_cached)
        {
            record.usage.cached_tokens.get_or_insert(0);
        }
        if is_single
            && record.outcome == Outcome::Ok
            && record.params.effective(Param::N) == Some(&Value::Integer(1))
        {
            record.answer_digest = tracker.observer.answer_hash().map(|hash| digest(&hash.to_le_bytes()));
        }
        mismatches
    }
}

impl Attempt {
    fn params(&self) -> Params {
        let mut params = self.target.sampling.params.clone();
        if !self.has_known_defaults {
            params.forget_engine_defaults();
        }
        params
    }

    fn record(&self, now: Duration, record_config: &str) -> AttemptRecord {
        let config = &self.target.summary.config_digest;
        let (end, error, detail) = match &self.failed {
            Some((end, cause, detail)) => (*end, Some(*cause), detail.clone()),
            None => (self.answered.unwrap_or(now), None, None),
        };
        AttemptRecord {
            pool: self.target.pool.to_string(),
            backend: self.target.backend.to_string(),
            config: (config != record_config).then(|| config.clone()),
            start: Millis(self.start),
            duration: Millis(end.saturating_sub(self.start)),
            error,
            detail,
        }
    }
}

impl PlanSummary {
    fn state_in(&self, record: &mut RequestRecord) {
        record.key.clone_from(&self.key);
        record.model.clone_from(&self.model);
        record.served_model.clone_from(&self.served_model);
        record.stream = self.streams;
        record.experiments.clone_from(&self.experiments);
        record.prompt_digest.clone_from(&self.prompt_digest);
        match record.surface {
            Surface::StoredResponse => record.response_id.clone_from(&self.named_response),
            _ => record.previous_response_id.clone_from(&self.named_response),
        }
    }
}

impl<'a> From<&'a RequestRecord> for ReplyFacts<'a> {
    fn from(record: &'a RequestRecord) -> Self {
        Self {
            id: &record.id,
            request_id: record.request_id.as_deref(),
            experiments: &record.experiments,
            params: record.params.clone(),
            warnings: &record.warnings,
        }
    }
}
