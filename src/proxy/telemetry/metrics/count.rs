//! Adds a request's record to the metrics.

use super::Metrics;
use crate::core::record::{RequestRecord, Usage};

impl Metrics {
    /// Counts a request that has ended. `model` becomes its label if that value is allowed.
    pub fn count_request(&self, record: &RequestRecord, model: &str) {
        let model = self.model_label(model);
        self.requests.with_label_values(&[model, record.surface.into(), record.outcome.into()]).inc();
        let [success, redirection, client_error, too_many, server_error] = &self.responses;
        match record.late_status.or(record.status) {
            None => {}
            Some(..300) => success.inc(),
            Some(300..400) => redirection.inc(),
            Some(429) => too_many.inc(),
            Some(400..500) => client_error.inc(),
            Some(500..) => server_error.inc(),
        }
        for warning in record.warnings.iter() {
            self.warnings.with_label_values(&[model, warning.code.into()]).inc();
        }
        self.keys.count(record.key.as_deref(), Some(record.outcome), &record.usage);
        self.count_params(record, model);
        self.experiments.count_request(record);
        if let Some(prefill) = &record.prefill {
            let unfinished = if prefill.backend.is_some() { "handed_over" } else { "unfinished" };
            self.prefills
                .with_label_values(&[&*prefill.pool, prefill.skipped.map_or(unfinished, Into::into)])
                .inc();
        }
        let Some(pool) = record.pool.as_deref() else { return };
        // A request that ended in the queue may have waited for an earlier attempt too.
        let routes =
            [record.route.as_ref(), record.prefill.as_ref().and_then(|prefill| prefill.route.as_ref())];
        if routes.into_iter().flatten().any(|route| route.paused) {
            self.paused_turns.with_label_values(&[pool]).inc();
        }
        let waits = routes.into_iter().flatten().map(|route| route.queue).chain(record.queue);
        if let Some(waited) = waits.map(|wait| wait.0).reduce(|a, b| a + b) {
            self.queue.with_label_values(&[pool, model]).observe(waited.as_secs_f64());
        }
        self.count_reply(record, pool, model);
    }

    /// Counts tokens that became known after their request had ended.
    pub fn count_key_tokens(&self, key: Option<&str>, usage: &Usage) {
        self.keys.count(key, None, usage);
    }

    fn count_params(&self, record: &RequestRecord, model: &str) {
        for (param, decision) in record.params.iter() {
            if let Some(action) = decision.action {
                self.actions.with_label_values(&[model, param.name(), action.into()]).inc();
            }
            if let Some(would) = &decision.would {
                self.shadowed.with_label_values(&[model, param.name(), would.action.into()]).inc();
            }
            if decision.default.is_some() {
                self.displaced
                    .with_label_values(&[model, record.key.as_deref().unwrap_or_default(), param.name()])
                    .inc();
            }
        }
    }

    fn count_reply(&self, record: &RequestRecord, pool: &str, model: &str) {
        let (Some(backend), Some(route)) = (&record.backend, &record.route) else { return };
        self.routes.with_label_values(&[pool, route.reason.into()]).inc();
        self.duration.with_label_values(&[pool, model]).observe(record.duration.0.as_secs_f64());
        if let Some(ttft) = record.ttft {
            self.ttft.with_label_values(&[pool, model]).observe(ttft.0.as_secs_f64());
        }
        let usage = record.usage.reported();
        let prefill_worker = record.prefill.as_ref().and_then(|prefill| prefill.handed_over_by());
        let (pool, backend, route) = prefill_worker.unwrap_or((pool, backend, route));
        if let Some(prompt) = usage.prompt_tokens
            && record.surface.generates()
        {
            self.cache.with(pool, backend, model, |series| match usage.cached_tokens {
                Some(cached) => {
                    series.queries.inc_by(prompt);
                    series.hits.inc_by(cached.min(prompt));
                    series.predicted.inc_by(route.predicted_cached_tokens);
                }
                None => series.unreported.inc_by(prompt),
            });
        }
    }
}
