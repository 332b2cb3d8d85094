//! Turns what is known of the backends into findings. `check --live` shares the part that needs only one look.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Backend, BackendInfo, Fleet, lock};
use crate::core::config::{ANY_MODEL, Config, Pool};
use crate::core::drift::{RunningSettings, join};
use crate::core::engine::{Param, Setting};
use crate::core::record::FindingCode;
use crate::core::sampling::review;
use crate::proxy::telemetry::OTHER_MODEL;

/// Unless a reload accepts it first, or it is undone.
const CHANGE_STANDS: Duration = Duration::from_secs(24 * 3600);
const MISMATCH_STANDS: Duration = Duration::from_secs(600);

/// Each finding that a comparison can raise, with a message if it stands.
type Verdicts = Vec<(FindingCode, Option<String>)>;

impl Fleet {
    /// After a change of the configuration, or of a backend in `pool`.
    pub(super) fn assess(&self, pool: &str) {
        let _turn = lock(&self.assessing);
        let lineup = self.lineup();
        let members = lineup.backends.iter().filter(|backend| backend.pool == pool);
        let members: Vec<_> = members.map(|backend| (backend, backend.view())).collect();
        let up: Vec<_> = members
            .iter()
            .filter(|(_, view)| view.is_up())
            .filter_map(|(backend, view)| Some((backend.name.as_str(), &**view.seen.as_ref()?)))
            .collect();
        // Each is compared with all the others, and most are alike.
        let mut kinds: Vec<(&BackendInfo, bool, Verdicts)> = Vec::new();
        for (backend, view) in &members {
            self.expect_series(&lineup.config, backend, view.seen.as_deref());
            let (Some(seen), is_up) = (view.seen.as_deref(), view.is_up()) else { continue };
            let kind = kinds.iter().position(|(like, its_up, _)| *its_up == is_up && like.is_like(seen));
            let kind = kind.unwrap_or_else(|| {
                kinds.push((seen, is_up, seen.findings(&lineup.config, pool, if is_up { &up } else { &[] })));
                kinds.len() - 1
            });
            for (code, message) in kinds[kind].2.iter().cloned() {
                self.findings.set(Some(backend), code, message);
            }
        }
    }

    pub fn accept_changes(&self) {
        self.lineup().backends.iter().for_each(|backend| lock(&backend.history).earlier = None);
    }

    /// After each look: what only time and traffic show.
    pub(super) fn assess_history(&self, backend: &Backend, seen: &BackendInfo) {
        let mut history = lock(&backend.history);
        let (engine, expect) = (&seen.settings.dialect.engine, &backend.config.expect);
        let changed = history.earlier.as_ref().filter(|(_, since)| since.elapsed() < CHANGE_STANDS);
        let changed =
            changed.and_then(|(earlier, _)| history.known.as_ref()?.against_earlier(earlier, expect));
        if changed.is_none() {
            history.earlier = None;
        }
        let shared = backend.config.shared;
        let verdicts = [
            (FindingCode::ChangedAtRestart, changed),
            (FindingCode::Bypass, history.ledger.bypass().filter(|_| !shared)),
            (FindingCode::MetricGone, history.ledger.metric_gone()),
            (
                FindingCode::CachedTokensUnreported,
                history.replies.unreported(engine.family, seen.reports_cached, seen.omits_zero_cached()),
            ),
            (FindingCode::PredictionOff, history.replies.prediction_off(shared)),
            (FindingCode::BlockTooLarge, history.replies.block_too_large(seen.block_size())),
            (FindingCode::OtherModesProfile, history.replies.other_profile()),
        ];
        let mismatch_is_over =
            history.last_mismatch.is_none_or(|mismatch: Instant| mismatch.elapsed() > MISMATCH_STANDS);
        drop(history);
        for (code, message) in
            verdicts.into_iter().chain(mismatch_is_over.then_some((FindingCode::Mismatch, None)))
        {
            self.findings.set(Some(backend), code, message);
        }
    }

    fn expect_series(&self, config: &Config, backend: &Arc<Backend>, seen: Option<&BackendInfo>) {
        let named = config
            .models
            .iter()
            .filter(|(_, model)| model.pools.contains(&backend.pool))
            .map(|(name, _)| name.as_str());
        let arms = config.experiments.iter().filter(|experiment| {
            experiment.arms.iter().any(|arm| arm.pools.iter().flatten().any(|pool| *pool == backend.pool))
        });
        let by_arms = arms.flat_map(|experiment| experiment.models(&config.models)).map(|(name, _)| name);
        for name in named.chain(by_arms).chain(config.models.is_empty().then_some(ANY_MODEL)) {
            let labels = match seen.and_then(|seen| seen.models.as_ref()) {
                _ if name != ANY_MODEL => vec![name],
                Some(listed) => listed.iter().map(String::as_str).collect(),
                None => vec![OTHER_MODEL],
            };
            labels.into_iter().for_each(|model| self.metrics.expect(&backend.pool, &backend.name, model));
        }
    }
}

impl BackendInfo {
    /// `up` has the pool's backends that are up, with their names.
    pub fn findings(&self, config: &Config, name: &str, up: &[(&str, &Self)]) -> Verdicts {
        let (Some(pool), engine) = (config.pools.get(name), &self.settings.dialect.engine) else {
            return Vec::new();
        };
        let untested = self.settings.dialect.untested.map(|newest| {
            format!("it runs {engine}, and {newest} is the last that we have tested: rules apply as for that, and only defaults that were read or declared are stated; upgrade tokenweir")
        });
        let differs = pool.engine.as_ref().filter(|declared| !declared.describes(engine));
        let defaults = pool.declared.iter().flat_map(|declared| {
            Param::core().filter(|param| *param < Param::Seed).filter_map(|param| {
                let (file, live) = (declared.value(param)?, self.settings.model.value(param)?);
                (!file.is_close_to(live)).then(|| format!("generation_config has {param} {file}, and the engine runs with {live}: change one of them"))
            })
        });
        let remarks = review(config, name, &self.settings);
        let remarked = |code| {
            join(
                remarks
                    .iter()
                    .filter(|remark| <&str>::from(remark.code) == <&str>::from(code))
                    .map(|remark| remark.message.clone()),
            )
        };
        let unlisted = "it does not answer /v1/models, so it may get any model: if it needs a key, set the pool's api_key";
        let unreported =
            crate::core::drift::ReplyStats::default().unreported(engine.family, self.reports_cached, true);
        let excluded = if pool.exclude_drifted { "; until then it gets no requests" } else { "" };
        let mut verdicts = vec![
            (FindingCode::Drift, self.running.against_expect(&pool.expect).map(|drift| drift + excluded)),
            (FindingCode::NotObservable, self.running.unobservable(&pool.expect)),
            (FindingCode::DiffersFromPool, self.running.against_pool(&self.peers(config, name, up), &pool.expect)),
            (FindingCode::UntestedVersion, untested),
            (FindingCode::EngineDiffers, differs.map(|declared| format!("the pool says {declared}, and it runs {engine}, which is what counts: change one of them"))),
            (FindingCode::DefaultsDiffer, join(defaults)),
            (FindingCode::ModelsUnreadable, self.models.is_none().then(|| unlisted.into())),
            (FindingCode::DeadSetting, remarked(FindingCode::DeadSetting)),
            (FindingCode::ClampUnchecked, remarked(FindingCode::ClampUnchecked)),
        ];
        // Replies can raise this one too, so a look only ever raises it.
        verdicts.extend(unreported.map(|message| (FindingCode::CachedTokensUnreported, Some(message))));
        verdicts
    }

    /// Those of the same engine. Where a pool is not one model's, only those that serve a model in common.
    fn peers<'s>(
        &self,
        config: &Config,
        pool: &str,
        up: &[(&'s str, &'s Self)],
    ) -> Vec<(&'s str, &'s RunningSettings)> {
        let mut named = config.models.iter().filter(|(_, model)| model.pools.iter().any(|name| name == pool));
        let one_model = named.clone().count() == 1 && named.all(|(name, _)| name != ANY_MODEL);
        let shares_a_model = |other: &Self| {
            self.models.iter().flatten().any(|name| other.models.iter().flatten().any(|other| other == name))
        };
        let is_peer = |other: &Self| {
            other.running.family == self.running.family && (one_model || shares_a_model(other))
        };
        up.iter().filter(|(_, other)| is_peer(other)).map(|(name, other)| (*name, &other.running)).collect()
    }

    /// It has drifted, and its pool sends nothing to such a backend.
    pub fn is_excluded_from(&self, pool: &Pool) -> bool {
        pool.exclude_drifted && self.running.against_expect(&pool.expect).is_some()
    }

    /// As far as its list of models tells.
    pub fn may_serve(&self, name: &str) -> bool {
        self.models.iter().all(|listed| listed.iter().any(|own| own == name))
    }

    pub fn block_size(&self) -> Option<u64> {
        self.running.settings.get(&Setting::BlockSize)?.parse().ok()
    }

    /// What it can report as cached, of a prefix that it holds.
    pub fn cacheable(&self, tokens: u64) -> u64 {
        if self.caches() { tokens - tokens % self.block_size().unwrap_or(1).max(1) } else { 0 }
    }

    pub(super) fn caches(&self) -> bool {
        self.running.settings.get(&Setting::PrefixCaching).is_none_or(|on| on == "true")
    }

    fn omits_zero_cached(&self) -> bool {
        self.settings.chat().is_some_and(|chat| chat.omits_zero_cached)
    }
}
