//! The prefill leg, which keeps a journal of its own inside the request's.

use std::time::Duration;

use super::{RequestJournal, SummarySoFar};
use crate::core::record::{PrefillRecord, SkipReason};

pub(super) struct PrefillLeg {
    pool: String,
    pub journal: RequestJournal,
    /// When it ended, and why nothing was handed over, if that is so.
    end: Option<(Duration, Option<SkipReason>)>,
}

impl RequestJournal {
    /// The next attempt is on a decode worker, whose prefill workers are in `pool`. Any earlier leg is forgotten.
    pub fn prefill_began(&mut self, pool: &str) {
        let summary = match &self.summary {
            SummarySoFar::Arrived(config) => SummarySoFar::Arrived(config.clone()),
            SummarySoFar::Planned(summary) => SummarySoFar::Planned(summary.clone()),
        };
        let journal = Self::empty(self.id.clone(), self.time, summary, &self.path, self.endpoint);
        self.prefill = Some(Box::new(PrefillLeg { pool: pool.into(), journal, end: None }));
    }

    /// The next attempt is on a pool that has no prefill workers.
    pub fn no_prefill(&mut self) {
        self.prefill = None;
    }

    /// Returns the journal for the attempts on prefill workers, once that leg has begun.
    pub fn of_prefill(&mut self) -> Option<&mut Self> {
        Some(&mut self.prefill.as_mut()?.journal)
    }

    pub fn prefill_ended(&mut self, now: Duration, skipped: Option<SkipReason>) {
        if let Some(leg) = &mut self.prefill {
            leg.end = Some((now, skipped));
        }
    }
}

impl PrefillLeg {
    /// `prompt_tokens` is the prompt's true length, if that is known.
    pub fn record(&self, now: Duration, prompt_tokens: Option<u64>) -> Box<PrefillRecord> {
        let mut own = self.journal.record_so_far(self.end.map_or(now, |(end, _)| end));
        if let Some((route, attempt)) = own.route.as_mut().zip(self.journal.last_sent()) {
            route.predicted_cached_tokens =
                attempt.target.info.cacheable(attempt.target.placement.predicted(prompt_tokens));
        }
        let was_handed_over = matches!(self.end, Some((_, None)));
        Box::new(PrefillRecord {
            pool: self.pool.clone(),
            skipped: self.end.and_then(|(_, skipped)| skipped),
            backend: own.backend.filter(|_| was_handed_over),
            settings: own.settings.filter(|_| was_handed_over),
            weights: own.weights.filter(|_| was_handed_over),
            route: own.route,
            attempts: own.attempts,
        })
    }
}
