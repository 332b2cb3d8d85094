//! The prefill leg, which keeps a journal of its own inside the request's.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{RequestJournal, SummarySoFar};
use crate::core::record::{PrefillRecord, SkipReason};
use crate::core::sync::lock;

/// Clones write to one journal, since the leg may run beside the decode leg.
#[derive(Clone)]
pub struct PrefillJournal(Arc<Mutex<PrefillLeg>>);

struct PrefillLeg {
    pool: String,
    journal: RequestJournal,
    /// It is there once the leg has ended, and then holds why nothing was handed over, if that is so.
    end: Option<Option<SkipReason>>,
}

impl RequestJournal {
    /// The next attempt is on a decode worker, whose prefill workers are in `pool`. Returns the journal of that leg,
    /// which keeps the earlier attempts on them.
    pub fn prefill_began(&mut self, pool: &str) -> PrefillJournal {
        if let Some(leg) = self.prefill.as_ref().filter(|leg| lock(&leg.0).pool == pool) {
            lock(&leg.0).end = None;
            return leg.clone();
        }
        let summary = match &self.summary {
            SummarySoFar::Arrived(config) => SummarySoFar::Arrived(config.clone()),
            SummarySoFar::Planned(summary) => SummarySoFar::Planned(summary.clone()),
        };
        let journal = Self::empty(self.id.clone(), self.time, summary, &self.path, self.endpoint);
        let leg = PrefillLeg { pool: pool.into(), journal, end: None };
        self.prefill.insert(PrefillJournal(Arc::new(Mutex::new(leg)))).clone()
    }

    /// The next attempt is on a pool that has no prefill workers.
    pub fn no_prefill(&mut self) {
        self.prefill = None;
    }
}

impl PrefillJournal {
    /// Gives access to the journal of the attempts on prefill workers.
    pub fn with<T>(&self, access: impl FnOnce(&mut RequestJournal) -> T) -> T {
        access(&mut lock(&self.0).journal)
    }

    pub fn ended(&self, now: Duration, skipped: Option<SkipReason>) {
        let leg = &mut *lock(&self.0);
        leg.journal.attempt_ended(now);
        leg.end = Some(skipped);
    }

    pub(super) fn is_open(&self) -> bool {
        lock(&self.0).end.is_none()
    }

    /// `prompt_tokens` is the prompt's true length, if that is known.
    pub(super) fn record(&self, now: Duration, prompt_tokens: Option<u64>) -> Box<PrefillRecord> {
        let PrefillLeg { pool, journal, end } = &*lock(&self.0);
        let mut own = journal.record_so_far(now);
        if let Some((route, attempt)) = own.route.as_mut().zip(journal.last_sent()) {
            route.predicted_cached_tokens =
                attempt.target.info.cacheable(attempt.target.placement.predicted(prompt_tokens));
        }
        let was_handed_over = *end == Some(None);
        Box::new(PrefillRecord {
            pool: pool.clone(),
            skipped: end.flatten(),
            backend: own.backend.filter(|_| was_handed_over),
            settings: own.settings.filter(|_| was_handed_over),
            weights: own.weights.filter(|_| was_handed_over),
            route: own.route,
            attempts: own.attempts,
        })
    }
}
