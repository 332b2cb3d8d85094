//! What the journal shows of the work that an engine did for a request, for the estimate of its usage.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Attempt, RequestJournal};
use crate::core::engine::{Outcome, Param, Value};
use crate::core::metering::{Extent, Timing, Work};
use crate::core::record::{AttemptCause, RequestRecord, Usage};
use crate::core::response::{OutputSize, ResponseTracker};

/// The attempt that a request is billed for: the last that was sent. Those before it were failures of a backend.
pub struct BilledAttempt {
    pub work: Work,
    pub timing: Timing,
    pub extent: Extent,
    /// The engine's counts, without any that it would still have raised.
    pub reported: Usage,
    /// The output that a stream which was cut had last reported, if that count kept up with its events.
    pub running_output: Option<u64>,
}

impl RequestJournal {
    /// Returns `None` if no backend was given the request, or if its surface has no tokens to estimate. `reply` is the
    /// one that went to the client, and `record` has what it reported.
    pub fn billed_attempt(
        &self,
        record: &RequestRecord,
        reply: Option<&ResponseTracker>,
    ) -> Option<BilledAttempt> {
        // A client that leaves during the prefill leg is billed as for any request that it leaves then, less the output.
        let Some(attempt) = self.last_sent().or(self.attempts.last()) else {
            let leg = self.prefill.as_ref().filter(|_| record.outcome == Outcome::ClientClosed)?;
            let mut billed = leg.with(|journal| journal.billed_attempt(record, None))?;
            billed.work.output_limit = Some(0);
            return Some(billed);
        };
        if !self.surface.generates() && !self.surface.pools() {
            return None;
        }
        let end = attempt.failed.as_ref().map_or(record.duration.0, |(end, ..)| *end);
        let duration = end.saturating_sub(attempt.start);
        let stream = reply.and_then(|reply| {
            Some((reply.first_output()?.saturating_sub(attempt.start), reply.observer.output_size))
        });
        let mut reported = record.usage;
        let mut running_output = None;
        if let Some(reply) = reply
            && reply.is_stream()
            && record.outcome != Outcome::Ok
        {
            // No prompt is empty, so a stream that opens with such a count has left the true one for its end.
            if reported.prompt_tokens == Some(0) {
                reported = Usage { completion_tokens: reported.completion_tokens, ..Usage::default() };
            }
            let count =
                reported.completion_tokens.take().filter(|&count| count >= reply.observer.outputs.max(1));
            if reply.observer.has_finished_answers() {
                reported.completion_tokens = count;
            } else {
                running_output = count;
            }
        }
        let mut work = self.work_of(attempt);
        // No token is generated before the prefill leg has ended.
        if reply.is_none() && self.prefill.as_ref().is_some_and(|leg| leg.is_open()) {
            work.output_limit = Some(0);
        }
        Some(BilledAttempt {
            work,
            timing: Timing { duration, stream },
            extent: match reply {
                Some(reply) => attempt.extent_of_reply(reply, record.outcome, duration),
                None => attempt.extent_without_reply(duration),
            },
            reported,
            running_output,
        })
    }

    fn work_of(&self, Attempt { target, .. }: &Attempt) -> Work {
        let hash = |text: Option<&str>, seed| xxh3_64_with_seed(text.unwrap_or_default().as_bytes(), seed);
        let model = hash(target.summary.served_model.as_deref(), self.surface as u64);
        let limit = target.sampling.params.get(Param::MaxTokens);
        let limit = limit.and_then(|limit| limit.effective.as_ref().or(limit.sent.as_ref()));
        Work {
            model,
            caller: hash(target.summary.key.as_deref(), model),
            backend: hash(target.summary.served_model.as_deref(), hash(Some(&target.backend), 0)),
            generates: self.surface.generates(),
            size: target.size,
            cached_share: target.placement.cached_share(),
            output_limit: match limit {
                Some(&Value::Integer(limit)) => limit.try_into().ok(),
                _ => None,
            },
            context: target.info.settings().context,
        }
    }
}

impl Attempt {
    fn extent_of_reply(&self, reply: &ResponseTracker, outcome: Outcome, time: Duration) -> Extent {
        let observer = &reply.observer;
        if observer.outputs > 0 {
            let size = observer.output_size;
            return if reply.is_stream() { Extent::Streamed(size) } else { Extent::Answered(size) };
        }
        let status = reply.meant_status();
        if status.is_client_error() || status.is_redirection() {
            return Extent::Refused;
        }
        if outcome == Outcome::EngineError || !status.is_success() {
            return self.extent_of_failure();
        }
        let has_read_prompt = outcome == Outcome::Ok || reply.has_read_prompt();
        match (reply.is_stream(), has_read_prompt) {
            (true, false) => Extent::Unstarted,
            // A stream that has fallen silent or broken is not known to have generated meanwhile.
            (true, true) if self.failed.is_some() => {
                Extent::Streamed(OutputSize { short_pieces: 1, long_bytes: 0 })
            }
            // A parser may hold a stream's output back, and a whole reply may be too large to read.
            _ => Extent::Unseen { time, has_read_prompt },
        }
    }

    fn extent_without_reply(&self, time: Duration) -> Extent {
        use AttemptCause::{FirstTokenTimeout, ShuttingDown, SilenceTimeout};
        match self.failed {
            _ if !self.was_sent => Extent::Refused,
            None | Some((_, FirstTokenTimeout | SilenceTimeout | ShuttingDown, _))
                if !self.target.summary.streams =>
            {
                Extent::Unseen { time, has_read_prompt: false }
            }
            _ => self.extent_of_failure(),
        }
    }

    fn extent_of_failure(&self) -> Extent {
        use AttemptCause::{Declined, LimitTooLarge, OtherLegFailed, Paused};
        match self.failed {
            Some((_, Declined | LimitTooLarge | OtherLegFailed | Paused, _)) => Extent::Refused,
            _ => Extent::Unstarted,
        }
    }
}
