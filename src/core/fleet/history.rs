//! What only time and traffic show of a backend: restarts, changed settings, requests that bypass the gateway, and
//! replies that contradict it. Times count from the gateway's start.

use std::time::Duration;

use super::own_queries::OwnQueries;
use super::traffic::RecentTraffic;
use super::{BackendInfo, FindingUpdate};
use crate::core::config::Pool;
use crate::core::drift::{BypassLedger, ReplySample, ReplyStats, RunningSettings};
use crate::core::engine::{EngineCounters, Outcome, Surface};
use crate::core::measure::ShortId;
use crate::core::record::{FindingCode, MeasurementRecord, RequestRecord};
use crate::core::sampling::{CacheIsolation, WarningCode};

/// `changed_at_restart` stands this long, unless a reload accepts the change or it is undone.
pub(super) const CHANGE_STANDS: Duration = Duration::from_secs(24 * 3600);
const MISMATCH_STANDS: Duration = Duration::from_secs(600);
/// A `settings` line is repeated this often, so that it outlives the deletion of old segments.
const SETTINGS_LINE_EVERY: Duration = Duration::from_secs(3600);
const UNSALTED_STANDS: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct BackendHistory {
    pub ledger: BypassLedger,
    /// The latest measurement of each set of sampling values.
    pub sampler_measurements: Vec<MeasurementRecord>,
    pub weights_measurement: Option<MeasurementRecord>,
    /// The id in the last `settings` line, and when that was written.
    logged_settings: Option<(ShortId, Duration)>,
    /// The last that a reply to a measurement of the sampler gave.
    pub system_fingerprint: Option<String>,
    own_queries: OwnQueries,
    has_read_cache_counters: bool,
    traffic: RecentTraffic,
    replies: ReplyStats,
    /// The last value that was read of the marker that tells one start of the engine from the next.
    start_marker: Option<u64>,
    /// The last value that was read of each setting.
    latest_settings: Option<RunningSettings>,
    /// What the engine ran with before its settings changed, and when they did.
    earlier_settings: Option<(RunningSettings, Duration)>,
    last_mismatch: Option<Duration>,
    /// The time and the path of the last request that shared its cache with other keys, on a route that does not generate.
    last_unsalted: Option<(Duration, String)>,
}

/// What adding an inspection to the history has shown.
pub struct InspectionResult {
    pub has_restarted: bool,
    /// The tokens by which the engine's own counters of cache queries and hits have grown, less those of measurements.
    pub cache_growth: Option<(u64, u64)>,
    /// Whether there was no earlier reading of those counters, so that the growth is the engine's whole past.
    pub is_first_reading: bool,
}

impl BackendHistory {
    pub fn add_inspection(
        &mut self,
        now: Duration,
        running: &RunningSettings,
        counters: EngineCounters,
        start_marker: Option<u64>,
    ) -> InspectionResult {
        // A marker that could not be read is no sign of a restart.
        let marker_changed = self.start_marker.zip(start_marker).is_some_and(|(old, new)| old != new);
        let has_restarted = marker_changed || self.ledger.counters_fell(counters);
        if has_restarted || start_marker.is_some() {
            self.start_marker = start_marker;
        }
        let latest = self.latest_settings.get_or_insert_with(|| running.clone());
        if latest.is_contradicted_by(running) && self.earlier_settings.is_none() {
            self.earlier_settings = Some((latest.clone(), now));
        }
        latest.update(running);
        let growth = self.ledger.add_reading(now, counters, running.family, has_restarted);
        let cache_growth = growth.map(|(queries, hits)| (self.own_queries.of_others(queries), hits));
        let is_first_reading = !self.has_read_cache_counters;
        self.has_read_cache_counters |= cache_growth.is_some();
        InspectionResult { has_restarted, cache_growth, is_first_reading }
    }

    /// Returns what the requests since the last call have sampled with.
    pub fn take_traffic(&mut self) -> RecentTraffic {
        std::mem::take(&mut self.traffic)
    }

    /// Returns the latest measurements of all kinds.
    pub fn measurements(&self) -> Vec<MeasurementRecord> {
        self.sampler_measurements.iter().chain(&self.weights_measurement).cloned().collect()
    }

    /// Returns whether the log needs a line for the settings with this id, and takes it to be written.
    pub fn settings_are_due(&mut self, now: Duration, id: ShortId) -> bool {
        let is_due =
            self.logged_settings.is_none_or(|(last, at)| last != id || now >= at + SETTINGS_LINE_EVERY);
        if is_due {
            self.logged_settings = Some((id, now));
        }
        is_due
    }

    /// Notes that a request of a measurement is about to be sent.
    pub fn measurement_sent(&mut self) {
        self.ledger.sent(1);
        self.own_queries.sent();
    }

    /// Notes its end, with the length of its prompt if there was a reply.
    pub fn measurement_ended(&mut self, prompt_tokens: Option<u64>) {
        self.ledger.ended(1);
        self.own_queries.ended(prompt_tokens);
    }

    /// Accounts for requests that the engine has already finished, so that they are not taken for a bypass.
    pub fn add_finished_requests(&mut self, requests: u64) {
        self.ledger.sent(requests);
        self.ledger.ended(requests);
    }

    /// `has_mode` says whether the request is in a thinking mode, or asks for one.
    pub fn add_reply(&mut self, record: &RequestRecord, info: &BackendInfo, has_mode: bool) {
        self.traffic.add(record);
        if record.outcome == Outcome::Ok {
            self.ledger.answered();
        }
        if has_mode {
            let warning =
                record.warnings.iter().find(|warning| warning.code == WarningCode::OtherModesProfile);
            self.replies.add_mode_result(warning.map(|warning| warning.message.as_str()));
        }
        self.add_cache_result(record, info);
    }

    /// Takes a prefill leg. Its one token is thrown away, so its sampling values are not worth measuring.
    pub fn add_prefill(&mut self, record: &RequestRecord, info: &BackendInfo) {
        self.ledger.answered();
        self.add_cache_result(record, info);
    }

    fn add_cache_result(&mut self, record: &RequestRecord, info: &BackendInfo) {
        if let Some(prompt) = record.usage.prompt_tokens
            && let Some(route) = &record.route
            && !record.was_handed_over()
        {
            self.replies.add(&ReplySample {
                prompt,
                cached: record.usage.cached_tokens,
                predicted: route.predicted_cached_tokens,
                needs_flag: matches!(record.surface, Surface::Chat | Surface::Completions),
                block_size: info.block_size(),
            });
        }
    }

    /// Takes a request on a route that does not generate. Most backends have such routes and are never asked there, so
    /// only traffic makes them a finding.
    pub fn add_other_reply(&mut self, now: Duration, record: &RequestRecord) {
        let is_unsalted =
            record.cache.as_ref().is_some_and(|cache| cache.isolation == CacheIsolation::Unsalted);
        if is_unsalted && record.outcome == Outcome::Ok {
            self.last_unsalted = Some((now, record.path.clone()));
        }
    }

    pub fn add_mismatch(&mut self, now: Duration) {
        self.last_mismatch = Some(now);
    }

    pub fn has_mismatch_since(&self, time: Duration) -> bool {
        self.last_mismatch.is_some_and(|mismatch| mismatch >= time)
    }

    /// Returns whether the engine reports cached tokens, by its flag or else by its replies so far.
    pub fn reports_cached_tokens(&self, info: &BackendInfo) -> bool {
        info.reports_cached.unwrap_or(self.replies.has_reported_cached())
    }

    /// Forgets what replies showed of an earlier start of the engine.
    pub fn forget_replies(&mut self) {
        self.replies = ReplyStats::default();
        self.last_mismatch = None;
    }

    /// Accepts the settings that the engine runs with now as the intended ones.
    pub fn accept_changes(&mut self) {
        self.earlier_settings = None;
    }

    pub fn findings(&mut self, now: Duration, info: &BackendInfo, pool: &Pool) -> Vec<FindingUpdate> {
        let changed = self.changed_settings(now, pool);
        if changed.is_none() {
            self.accept_changes();
        }
        let omits_zero = info.settings().chat().is_some_and(|chat| chat.omits_zero_cached);
        let unreported = self.replies.unreported(info.running.family, info.reports_cached, omits_zero);
        let mut updates = vec![
            (FindingCode::ChangedAtRestart, changed),
            (FindingCode::Bypass, if pool.shared { None } else { self.ledger.bypass() }),
            (FindingCode::MetricGone, self.ledger.metric_gone()),
            (FindingCode::CachedTokensUnreported, unreported),
            (FindingCode::PredictionOff, self.replies.prediction_off(pool.shared)),
            (FindingCode::BlockTooLarge, self.replies.block_too_large(info.block_size())),
            (FindingCode::OtherModesProfile, self.replies.other_profile()),
            (FindingCode::UnsaltedRequests, self.unsalted_requests(now, info)),
        ];
        if !self.has_mismatch_since(now.saturating_sub(MISMATCH_STANDS)) {
            updates.push((FindingCode::Mismatch, None));
        }
        updates
    }

    fn unsalted_requests(&self, now: Duration, info: &BackendInfo) -> Option<String> {
        let (time, path) = self.last_unsalted.as_ref()?;
        (now < *time + UNSALTED_STANDS && info.has_prefix_cache()).then(|| {
            format!(
                "it has served {path}, where it takes no cache salt, so cache hits may tell one key what \
                 another has sent: switch its prefix cache off, or give keys that trust each other one \
                 `cache`"
            )
        })
    }

    fn changed_settings(&self, now: Duration, pool: &Pool) -> Option<String> {
        let (earlier, since) = self.earlier_settings.as_ref()?;
        if now >= *since + CHANGE_STANDS {
            return None;
        }
        self.latest_settings.as_ref()?.against_earlier(earlier, &pool.expect)
    }
}
