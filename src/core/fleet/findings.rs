//! The findings that follow from one inspection of a backend. `serve`, `check --live` and `init` share them.

use std::collections::BTreeSet;

use super::BackendInfo;
use crate::core::config::{ANY_MODEL, Config, Pool};
use crate::core::drift::{ReplyStats, RunningSettings, join};
use crate::core::engine::{Endpoint, Param};
use crate::core::record::FindingCode;
use crate::core::sampling::{RemarkCode, RuleRemark};

/// A finding's code, with its message if it stands and `None` if it does not.
pub type FindingUpdate = (FindingCode, Option<String>);

impl BackendInfo {
    /// Compares the backend with its pool's configuration and with `peers`: the pool's backends that are up, with
    /// their names. `remarks` are those of [`crate::core::sampling::review`] for its settings.
    pub fn findings(
        &self,
        config: &Config,
        pool_name: &str,
        peers: &[(&str, &Self)],
        remarks: &BTreeSet<RuleRemark>,
    ) -> Vec<FindingUpdate> {
        let Some(pool) = config.pools.get(pool_name) else { return Vec::new() };
        let remarks_with = |code| {
            let with_code = remarks.iter().filter(|remark| remark.code == code);
            join(with_code.map(|remark| remark.message.clone()))
        };
        let comparable = self.comparable_peers(config, pool_name, peers);
        let mut updates = vec![
            (FindingCode::Drift, self.drift(pool)),
            (FindingCode::NotObservable, self.unless_key_is_refused(self.running.unobservable(&pool.expect))),
            (FindingCode::DiffersFromPool, self.running.against_pool(&comparable, &pool.expect)),
            (FindingCode::UntestedVersion, self.untested_version()),
            (FindingCode::SamplingOverridden, self.sampling_overridden()),
            (FindingCode::CacheShared, self.cache_shared(config)),
            (FindingCode::EngineDiffers, self.engine_differs(pool)),
            (FindingCode::DefaultsDiffer, self.defaults_differ(pool)),
            (FindingCode::ModelsUnreadable, self.models_unreadable(pool)),
            (FindingCode::DeadSetting, remarks_with(RemarkCode::DeadSetting)),
            (
                FindingCode::ClampUnchecked,
                self.unless_key_is_refused(remarks_with(RemarkCode::ClampUnchecked)),
            ),
        ];
        // Replies can raise this finding too, so an inspection never clears it.
        if let Some(message) =
            ReplyStats::default().unreported(self.running.family, self.reports_cached, true)
        {
            updates.push((FindingCode::CachedTokensUnreported, Some(message)));
        }
        updates
    }

    fn drift(&self, pool: &Pool) -> Option<String> {
        let consequence = if pool.exclude_drifted { "; until then it gets no requests" } else { "" };
        Some(self.running.against_expect(&pool.expect)? + consequence)
    }

    fn untested_version(&self) -> Option<String> {
        let engine = &self.settings().dialect.engine;
        let newest = self.settings().dialect.untested?;
        Some(format!(
            "it runs {engine}, which we have not tested: rules apply as for {newest}, and only \
             defaults that were read or declared are stated; upgrade tokenweir"
        ))
    }

    fn sampling_overridden(&self) -> Option<String> {
        join(self.settings().overrides.iter().map(|setting| {
            let params = setting.effect.params().iter().map(|param| param.name());
            let touched = Vec::from_iter(params.chain(setting.effect.mode.then_some("the mode"))).join(", ");
            format!(
                "it runs with {}, which can override {touched}: such values are not stated, and a request under a rule \
                 for one goes elsewhere or is refused",
                setting.name
            )
        }))
    }

    fn cache_shared(&self, config: &Config) -> Option<String> {
        if !config.caches.are_several || !self.has_prefix_cache() {
            return None;
        }
        let dialect = &self.settings().dialect;
        let is_shared = |endpoint: &&Endpoint| {
            dialect.route(endpoint).is_some() && !dialect.tenancy(endpoint).isolates_cache()
        };
        let paths = Vec::from_iter(Endpoint::generating().filter(is_shared).map(|endpoint| endpoint.path));
        (!paths.is_empty()).then(|| {
            format!(
                "{} is not known to keep caches apart on {}, so cache hits there can tell one key what \
                 another has sent: switch its prefix cache off, or give keys that trust each other one \
                 `cache`",
                dialect.engine,
                paths.join(", ")
            )
        })
    }

    fn engine_differs(&self, pool: &Pool) -> Option<String> {
        let engine = &self.settings().dialect.engine;
        let declared = pool.engine.as_ref().filter(|declared| !declared.describes(engine))?;
        Some(format!(
            "the pool says {declared}, and it runs {engine}, which is what counts: change one of them"
        ))
    }

    fn defaults_differ(&self, pool: &Pool) -> Option<String> {
        let declared = pool.declared.as_ref()?;
        let mut differences = Vec::new();
        for param in Param::core().filter(|param| *param < Param::Seed) {
            let neutral = self.settings().neutral_in_model.contains(&param).then(|| param.neutral());
            if let Some(in_file) = declared.value(param)
                && let Some(live) = self.settings().model.value(param).or(neutral.as_ref())
                && !in_file.is_close_to(live)
            {
                differences.push(format!(
                    "generation_config has {param} {in_file}, and the engine runs with {live}: change one of them"
                ));
            }
        }
        join(differences.into_iter())
    }

    fn models_unreadable(&self, pool: &Pool) -> Option<String> {
        let fix = if pool.authorization.is_some() { "correct" } else { "set" };
        let cause = match self.key_refusal {
            Some(status) => format!("it answers {status} to /v1/models: {fix} the pool's api_key"),
            None => "it does not list its models on /v1/models".into(),
        };
        self.profile.models.is_none().then(|| format!("{cause}; until then it may be sent any model"))
    }

    /// Replaces a message about what cannot be read, if no flag of the engine's would help.
    fn unless_key_is_refused(&self, message: Option<String>) -> Option<String> {
        let cause = self.key_refusal.map(|status| {
            format!("it answers {status}, so its settings cannot be read: give the pool the engine's key as api_key")
        });
        message.map(|message| cause.unwrap_or(message))
    }

    /// Returns the peers that run the same engine. Where the pool serves several entries of `[models]`, they must also
    /// have a model in common with this backend.
    fn comparable_peers<'p>(
        &self,
        config: &Config,
        pool: &str,
        peers: &[(&'p str, &'p Self)],
    ) -> Vec<(&'p str, &'p RunningSettings)> {
        let mut entries =
            config.models.iter().filter(|(_, model)| model.pools.iter().any(|name| name == pool));
        let serves_one_model =
            entries.next().is_some_and(|(name, _)| name != ANY_MODEL) && entries.next().is_none();
        let mut comparable = Vec::new();
        for &(name, peer) in peers {
            if peer.running.family == self.running.family
                && (serves_one_model || self.shares_a_model_with(peer))
            {
                comparable.push((name, &peer.running));
            }
        }
        comparable
    }

    fn shares_a_model_with(&self, other: &Self) -> bool {
        let Some(theirs) = &other.profile.models else { return false };
        self.model_names().iter().any(|name| theirs.contains(name))
    }
}
