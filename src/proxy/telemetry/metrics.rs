//! Defines every metric. No ratio is among them: ratios are taken of rates, in the query.

mod cache_series;
mod count;
mod experiment_series;
mod key_series;
mod snapshot;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{PoisonError, RwLock};

use prometheus::core::Collector;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder,
};
use strum::VariantArray;

use self::cache_series::{CacheCounters, CacheSeries};
use self::experiment_series::ExperimentSeries;
use self::key_series::KeySeries;
pub use self::key_series::{KeyCounts, MAX_KEYS, OTHER_KEYS};
pub use self::snapshot::{BackendCounts, GatewayTotals, MetricsSnapshot};
use crate::core::outlier::FailureKind;
use crate::core::record::Finding;

/// The label of a model that neither the configuration nor a backend names.
pub const OTHER_MODEL: &str = "other";
const STATUS_CLASSES: [&str; 5] = ["2xx", "3xx", "4xx", "429", "5xx"];
const PREFIX: &str = "tokenweir";
const MAX_MODELS: usize = 1024;
const NO_LABELS: &[&str] = &[];
const NAMES_ARE_VALID: &str = "the names here are valid and distinct";
/// The upper bounds of every histogram's buckets, in seconds.
const LATENCY_BOUNDS: [f64; 20] = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 20.0, 60.0, 180.0,
    600.0, 1800.0,
];

/// The gateway's Prometheus metrics.
///
/// No client can add a series: the value of each label comes from the configuration, from a backend or from a fixed
/// list, but for a few names of feedback in each experiment. The series of a backend, a key or an experiment are removed when it is.
pub struct Metrics {
    registry: Registry,
    /// Each metric's name, and whether it is a histogram.
    names: Vec<(String, bool)>,
    /// The values that the label `model` may have.
    models: RwLock<HashSet<String>>,
    pub experiments: ExperimentSeries,
    cache: CacheSeries,
    keys: KeySeries,
    engine_queries: IntCounterVec,
    engine_hits: IntCounterVec,
    /// These two leave out what the engine had counted before our first reading. Only the console reads them.
    watched_engine_queries: IntCounterVec,
    watched_engine_hits: IntCounterVec,
    requests: IntCounterVec,
    /// In the order of [`STATUS_CLASSES`].
    responses: [prometheus::IntCounter; STATUS_CLASSES.len()],
    routes: IntCounterVec,
    paused_turns: IntCounterVec,
    prefills: IntCounterVec,
    backend_failures: IntCounterVec,
    actions: IntCounterVec,
    shadowed: IntCounterVec,
    displaced: IntCounterVec,
    warnings: IntCounterVec,
    confirmations: IntCounterVec,
    measurements: IntCounterVec,
    measurement_tokens: IntCounterVec,
    pub audit_lost: prometheus::IntCounter,
    pub audit_unexported: prometheus::IntCounter,
    pub audit_uncaptured: prometheus::IntCounter,
    log_lines_dropped: prometheus::IntCounter,
    share_events: IntCounterVec,
    pub share_replicas: IntGauge,
    pub queue_requests: IntGauge,
    pub queue_bytes: IntGauge,
    pub held_bytes: IntGaugeVec,
    pub held_connections: IntGaugeVec,
    in_flight: IntGaugeVec,
    findings: IntGaugeVec,
    ttft: HistogramVec,
    inter_token: HistogramVec,
    duration: HistogramVec,
    queue: HistogramVec,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new_custom(Some(PREFIX.into()), None).expect(NAMES_ARE_VALID);
        let names = RefCell::new(Vec::new());
        let named = |name: &'static str, is_histogram| {
            names.borrow_mut().push((format!("{PREFIX}_{name}"), is_histogram));
            name
        };
        let counter = |name, labels: &[&str], help| {
            register(&registry, IntCounterVec::new(Opts::new(named(name, false), help), labels))
        };
        let gauge = |name, labels: &[&str], help| {
            register(&registry, IntGaugeVec::new(Opts::new(named(name, false), help), labels))
        };
        let seconds = |name, help| {
            register(
                &registry,
                HistogramVec::new(
                    HistogramOpts::new(named(name, true), help).buckets(LATENCY_BOUNDS.into()),
                    &["pool", "model"],
                ),
            )
        };
        let cache = ["pool", "backend", "model"];
        let arm = ["experiment", "arm"];
        let responses =
            counter("responses_total", &["status"], "Replies to clients, by the class of their status.");
        let unexported =
            |name| IntCounterVec::new(Opts::new(name, name), &cache[..2]).expect(NAMES_ARE_VALID);
        Self {
            cache: CacheSeries::new(CacheCounters {
                queries: counter(
                    "prefix_cache_queries_total",
                    &cache,
                    "Prompt tokens of replies that report cached tokens.",
                ),
                hits: counter(
                    "prefix_cache_hits_total",
                    &cache,
                    "Prompt tokens that the engine found in its cache.",
                ),
                unreported: counter(
                    "prefix_cache_unreported_total",
                    &cache,
                    "Prompt tokens of replies that do not say.",
                ),
                predicted: counter(
                    "prefix_cache_predicted_hits_total",
                    &cache,
                    "The hits that the gateway expected among the queries.",
                ),
            }),
            keys: KeySeries::new(
                counter(
                    "key_tokens_total",
                    &["key", "kind", "estimated"],
                    "A key's input, cached and output tokens. The input includes the cached ones.",
                ),
                counter("key_requests_total", &["key", "outcome"], "A key's requests, when they end."),
            ),
            engine_queries: counter(
                "engine_prefix_cache_queries_total",
                &cache[..2],
                "The engine's own count of tokens looked up, across its restarts.",
            ),
            engine_hits: counter(
                "engine_prefix_cache_hits_total",
                &cache[..2],
                "The engine's own count of tokens found, across its restarts.",
            ),
            watched_engine_queries: unexported("watched_engine_queries"),
            watched_engine_hits: unexported("watched_engine_hits"),
            experiments: ExperimentSeries {
                queries: counter(
                    "arm_prefix_cache_queries_total",
                    &arm,
                    "Prompt tokens of an arm's replies that report cached tokens.",
                ),
                hits: counter("arm_prefix_cache_hits_total", &arm, "Those of them that were cached."),
                requests: counter(
                    "arm_requests_total",
                    &arm,
                    "Requests hashed into an arm, however they ended.",
                ),
                outcomes: counter(
                    "arm_outcomes_total",
                    &["experiment", "arm", "outcome"],
                    "Requests hashed into an arm, by how they ended.",
                ),
                scores: counter(
                    "arm_feedback_total",
                    &["experiment", "arm", "metric"],
                    "Scores for an arm's recent requests.",
                ),
                score_values: register(
                    &registry,
                    CounterVec::new(
                        Opts::new(
                            named("arm_feedback_value_total", false),
                            "The sum of those scores, by their sign.",
                        ),
                        &["experiment", "arm", "metric", "sign"],
                    ),
                ),
                harmful: gauge(
                    "arm_harmful",
                    &["experiment", "arm", "status"],
                    "1 while an arm is stopped or warned of.",
                ),
                enrolments: counter(
                    "enrolments_total",
                    &["experiment", "reason"],
                    "Requests that an experiment covers, by why they are in or out.",
                ),
                copies: counter(
                    "mirror_copies_total",
                    &["mirror", "outcome"],
                    "A mirror's copies, when they end or are dropped.",
                ),
                running: RwLock::default(),
            },
            requests: counter("requests_total", &["model", "surface", "outcome"], "Requests, when they end."),
            responses: STATUS_CLASSES.map(|class| responses.with_label_values(&[class])),
            routes: counter(
                "routes_total",
                &["pool", "reason"],
                "Requests, by why their backend was chosen.",
            ),
            paused_turns: counter(
                "paused_turns_total",
                &["pool"],
                "Requests that were paused so that other sessions stay cached.",
            ),
            prefills: counter(
                "prefills_total",
                &["pool", "result"],
                "Requests to decode pools, by whether this prefill pool handed their prompt over.",
            ),
            backend_failures: counter(
                "backend_failures_total",
                &["pool", "backend", "kind"],
                "Attempts that a backend failed, whether by its own fault or the request's.",
            ),
            actions: counter(
                "param_actions_total",
                &["model", "param", "action"],
                "What was done with parameters.",
            ),
            shadowed: counter(
                "param_shadow_actions_total",
                &["model", "param", "action"],
                "What shadow rules would have done.",
            ),
            displaced: counter(
                "param_defaults_displaced_total",
                &["model", "key", "param"],
                "Clients' values that differ from a default.",
            ),
            warnings: counter("warnings_total", &["model", "code"], "Warnings in records."),
            confirmations: counter(
                "confirmations_total",
                &["pool", "result"],
                "Checks against an engine's render route.",
            ),
            measurements: counter(
                "measurements_total",
                &["pool", "of", "verdict"],
                "Measurements of what backends really run, when they end.",
            ),
            measurement_tokens: counter(
                "measurement_tokens_total",
                &["pool", "kind"],
                "The input and output tokens of the requests that measurements have made.",
            ),
            audit_lost: counter("audit_lost_total", &[], "Audit entries that did not reach the disk.")
                .with_label_values(NO_LABELS),
            audit_unexported: counter(
                "audit_unexported_total",
                &[],
                "Audit lines that are on disk, and did not reach the collector or standard output.",
            )
            .with_label_values(NO_LABELS),
            audit_uncaptured: counter("audit_uncaptured_total", &[], "Exchanges whose content was not kept.")
                .with_label_values(NO_LABELS),
            log_lines_dropped: counter(
                "log_lines_dropped_total",
                &[],
                "Log lines that standard error did not take in time.",
            )
            .with_label_values(NO_LABELS),
            share_events: counter(
                "share_events_total",
                &["result"],
                "Events between replicas, and entries or overflows that lost some.",
            ),
            share_replicas: gauge(
                "share_replicas",
                &[],
                "The other replicas from which this one receives events.",
            )
            .with_label_values(NO_LABELS),
            queue_requests: gauge("queue_requests", &[], "Requests that wait at the gateway.")
                .with_label_values(NO_LABELS),
            queue_bytes: gauge("queue_bytes", &[], "The bytes of their bodies.").with_label_values(NO_LABELS),
            held_bytes: gauge("held_bytes", &["key"], "What the largest holders have of limits.bodies."),
            held_connections: gauge(
                "held_connections",
                &["key"],
                "What the largest holders have of limits.connections.",
            ),
            in_flight: gauge(
                "requests_in_flight",
                &["pool", "backend"],
                "Requests that a backend is working on.",
            ),
            findings: gauge("findings", &["pool", "backend", "code"], "1 while a finding is active."),
            ttft: seconds("time_to_first_token_seconds", "From arrival to a stream's first output."),
            inter_token: seconds(
                "inter_token_latency_seconds",
                "Between a stream's outputs, which may hold several tokens.",
            ),
            duration: seconds("request_duration_seconds", "From arrival to the reply's end."),
            queue: seconds("queue_time_seconds", "Waited at the gateway for a backend."),
            models: RwLock::default(),
            names: names.take(),
            registry,
        }
    }

    /// Returns every name that we export, and whether it is a histogram. A scrape lacks those not yet used.
    pub fn names() -> Vec<(String, bool)> {
        Self::new().names
    }

    /// Returns all series in Prometheus's text format.
    pub fn render(&self) -> String {
        let newly_dropped = super::dropped_lines().saturating_sub(self.log_lines_dropped.get());
        self.log_lines_dropped.inc_by(newly_dropped);
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// Lets the label `model` have these values. They come from the configuration or a backend, never from a client.
    pub fn allow_models(&self, names: &BTreeSet<&str>) {
        let mut models = self.models.write().unwrap_or_else(PoisonError::into_inner);
        for name in names {
            if models.len() < MAX_MODELS && !models.contains(*name) {
                models.insert((*name).to_owned());
            }
        }
    }

    /// Starts a backend's cache counters at 0, so that the first request shows in a rate.
    pub fn start_cache_counters(&self, pool: &str, backend: &str, models: &BTreeSet<&str>) {
        for model in models {
            self.cache.with(pool, backend, self.model_label(model), |_| ());
        }
    }

    /// Starts the counters of these keys at 0, and removes the series of all others.
    pub fn set_keys<K>(&self, keys: &BTreeMap<String, K>) {
        self.keys.set_keys(keys);
    }

    /// Removes a backend's series.
    pub fn remove_backend(&self, pool: &str, backend: &str) {
        self.in_flight.remove_label_values(&[pool, backend]).ok();
        self.engine_queries.remove_label_values(&[pool, backend]).ok();
        self.engine_hits.remove_label_values(&[pool, backend]).ok();
        self.watched_engine_queries.remove_label_values(&[pool, backend]).ok();
        self.watched_engine_hits.remove_label_values(&[pool, backend]).ok();
        self.cache.remove(pool, backend);
        for kind in FailureKind::VARIANTS {
            self.backend_failures.remove_label_values(&[pool, backend, kind.into()]).ok();
        }
    }

    pub fn count_failure(&self, pool: &str, backend: &str, kind: FailureKind) {
        self.backend_failures.with_label_values(&[pool, backend, kind.into()]).inc();
    }

    /// Adds what the engine's own counters have grown by.
    pub fn count_engine_cache(&self, pool: &str, backend: &str, queries: u64, hits: u64) {
        self.engine_queries.with_label_values(&[pool, backend]).inc_by(queries);
        self.engine_hits.with_label_values(&[pool, backend]).inc_by(hits);
    }

    /// Adds what they have grown by between two of our readings, which a window of the console may take for its own.
    pub fn count_watched_engine_cache(&self, pool: &str, backend: &str, queries: u64, hits: u64) {
        self.watched_engine_queries.with_label_values(&[pool, backend]).inc_by(queries);
        self.watched_engine_hits.with_label_values(&[pool, backend]).inc_by(hits);
    }

    pub fn in_flight(&self, pool: &str, backend: &str) -> IntGauge {
        self.in_flight.with_label_values(&[pool, backend])
    }

    pub fn inter_token(&self, pool: &str, model: &str) -> Histogram {
        self.inter_token.with_label_values(&[pool, self.model_label(model)])
    }

    pub fn set_finding(&self, finding: &Finding, stands: bool) {
        let labels = [&*finding.pool, &finding.backend, finding.code.into()];
        if stands {
            self.findings.with_label_values(&labels).set(1);
        } else {
            self.findings.remove_label_values(&labels).ok();
        }
    }

    pub fn count_share_events(&self, result: &'static str, events: usize) {
        self.share_events.with_label_values(&[result]).inc_by(events as u64);
    }

    pub fn count_confirmation(&self, pool: &str, result: &str) {
        self.confirmations.with_label_values(&[pool, result]).inc();
    }

    /// `of` says what was measured, such as `sampler`.
    pub fn count_measurement(&self, pool: &str, of: &'static str, verdict: &'static str) {
        self.measurements.with_label_values(&[pool, of, verdict]).inc();
    }

    pub fn count_measurement_tokens(&self, pool: &str, input: u64, output: u64) {
        self.measurement_tokens.with_label_values(&[pool, "input"]).inc_by(input);
        self.measurement_tokens.with_label_values(&[pool, "output"]).inc_by(output);
    }

    /// Returns `model` if the label may have that value, and otherwise [`OTHER_MODEL`].
    fn model_label<'m>(&self, model: &'m str) -> &'m str {
        if self.models.read().unwrap_or_else(PoisonError::into_inner).contains(model) {
            model
        } else {
            OTHER_MODEL
        }
    }
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let collector = made.expect(NAMES_ARE_VALID);
    registry.register(Box::new(collector.clone())).expect(NAMES_ARE_VALID);
    collector
}
