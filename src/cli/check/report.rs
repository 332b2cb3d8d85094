//! What `check` has to say about a configuration, with or without asking its backends.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Request;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::cli::announce::AnnouncingTransport;
use crate::core::config::{ANY_MODEL, BaseUrl, Config, Model, Pool, Switch, base_of};
use crate::core::engine::{Cause, Endpoint};
use crate::core::experiment::{ExperimentProblem, Stops, verify_offline};
use crate::core::explain::{TrialRequest, explain};
use crate::core::fleet::{ActiveConfig, BackendInfo, BackendView, FleetView};
use crate::core::health::HealthStatus;
use crate::core::planner::experiment_problems;
use crate::core::record::{FindingCode, Time};
use crate::core::request::Credentials;
use crate::core::routing::BackendId;
use crate::core::sampling::{RemarkCode, review};
use crate::proxy::backends::{PoolMember, check_share, discover, find_side_door, inspect_once};
use crate::proxy::gateway::{fetch_jwks, jwks_url};
use crate::proxy::net::HttpClient;
use crate::proxy::otel::Variables;

const MAX_SECRETS_NAMED: usize = 10;

/// The lines that `check` prints. Findings make the exit status 1, and notes do not.
#[derive(Default)]
pub struct CheckReport {
    pub findings: BTreeSet<CheckLine>,
    pub notes: BTreeSet<CheckLine>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CheckLine {
    /// The pool, the backend or the model that the line is about.
    pub about: String,
    pub code: CheckCode,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckCode {
    Anonymous,
    BackendUp,
    CarryOver,
    CertificateExpired,
    ExperimentRefused,
    GatewayNotTold,
    Guard,
    MirrorSharesPool,
    ModelNotListed,
    ModelRefused,
    NoAuditSecret,
    NoBackends,
    NotEnrolled,
    OtelVariables,
    OwnEntry,
    PairWorks,
    Preset,
    ReachableUnruled,
    SamplerConsistent,
    SamplerNotObservable,
    SamplerUnmeasured,
    SecretsNotRead,
    SideDoor,
    SwitchAssumed,
    Ungoverned,
    UnitsMove,
    Weights,
    /// A running gateway would raise this finding.
    #[serde(untagged)]
    Finding(FindingCode),
    #[serde(untagged)]
    Remark(RemarkCode),
}

impl CheckReport {
    pub fn offline(config: &Arc<Config>) -> Self {
        let mut report = Self::default();
        report.check_file(config);
        for (name, pool) in &config.pools {
            report.check_assumed_pool(config, name, pool);
        }
        // Only where every pool names its engine is it certain what `serve` would do.
        if !config.pools.is_empty() && config.pools.values().all(|pool| pool.engine.is_some()) {
            report.check_models(&Arc::new(FleetView::assumed(config.clone(), None, None)));
        }
        report.add_experiment_problems(verify_offline(config));
        report
    }

    pub async fn live(config: &Arc<Config>, transport: &AnnouncingTransport) -> Self {
        let mut report = Self::default();
        report.check_file(config);
        if let Some(share) = &config.share
            && let Err(why) = check_share(share).await
        {
            report.add_finding("share", CheckCode::Finding(FindingCode::ShareDown), why);
        }
        if let Some(url) = jwks_url(config)
            && let Err(error) = fetch_jwks(&HttpClient::under(config), url).await
        {
            report.add_finding("jwt", CheckCode::Finding(FindingCode::JwksFailing), error.to_string());
        }
        let (fleet, urls) = report.inspect_backends(transport, config).await;
        let fleet = Arc::new(fleet);
        for pool in config.pools.keys() {
            report.check_live_pool(&fleet, pool);
        }
        for model in fleet.unserved_models() {
            report.add_finding(
                &model.user,
                CheckCode::Finding(FindingCode::ModelUnserved),
                model.to_string(),
            );
        }
        report.check_models(&fleet);
        report.check_models_of_experiments(&fleet);
        report.add_experiment_problems(experiment_problems(&fleet));
        report.check_pairs(transport, &fleet, &urls).await;
        report.check_weights(transport, &fleet, &urls).await;
        report.check_samplers(transport, &fleet, &urls).await;
        if let Some(message) = transport.failure() {
            report.add_note("gateway", CheckCode::GatewayNotTold, message);
        }
        report
    }

    pub fn note_absent_secrets(&mut self, references: &BTreeSet<String>) {
        if !references.is_empty() {
            let named =
                Vec::from_iter(references.iter().take(MAX_SECRETS_NAMED).map(String::as_str)).join(", ");
            let message =
                format!("{} could not be read here, and `serve` needs them: {named}", references.len());
            self.add_note("secrets", CheckCode::SecretsNotRead, message);
        }
    }

    /// These are notes, because `serve` may run in another environment than this command.
    pub fn note_otel_variables(&mut self, config: &Config) {
        let messages = match Variables::of_process().collectors(config) {
            Ok(collectors) => collectors.warnings,
            Err(refusal) => vec![format!("`serve` would not start in this environment: {refusal}")],
        };
        for message in messages {
            self.add_note("environment", CheckCode::OtelVariables, message);
        }
    }

    pub(super) fn add_note(&mut self, about: impl Into<String>, code: CheckCode, message: impl Into<String>) {
        self.notes.insert(CheckLine { about: about.into(), code, message: message.into() });
    }

    pub(super) fn add_finding(
        &mut self,
        about: impl Into<String>,
        code: CheckCode,
        message: impl Into<String>,
    ) {
        self.findings.insert(CheckLine { about: about.into(), code, message: message.into() });
    }

    fn check_file(&mut self, config: &Config) {
        if config.pools.is_empty() {
            self.add_note("pools", CheckCode::NoBackends, "there are none, so `serve` needs --backend");
        }
        if let Some(why) = config.tls.expired(Timestamp::now()) {
            self.add_finding("tls", CheckCode::CertificateExpired, why);
        }
        if config.share.is_some() && config.audit.key.is_none() {
            let message = "replicas' digests match only with one audit.secret, or one audit folder";
            self.add_note("share", CheckCode::NoAuditSecret, message);
        }
        // These are notes, so that a file's exit status does not change with the date.
        for message in config.expiring_keys(Timestamp::now()) {
            self.add_note("keys", CheckCode::Finding(FindingCode::KeyExpiry), message);
        }
        if config.anonymous {
            let message = format!(
                "anyone who can reach {} is served without a key, under no key's limits, and recorded in full; \
                 audit.max_total bounds the log",
                config.listen
            );
            self.add_note("anonymous", CheckCode::Anonymous, message);
        }
        for path in &config.pass_paths {
            self.add_note(path, CheckCode::Ungoverned, "no rule applies on this path");
        }
        for (name, model) in &config.models {
            self.check_entry(config, name, model);
        }
    }

    fn check_entry(&mut self, config: &Config, name: &str, model: &Model) {
        let about = format!("model `{name}`");
        if let Some(preset) = model.preset {
            self.add_note(&about, CheckCode::Preset, format!("its preset is for {}", preset.origin));
        } else if model.switch == Some(Switch::usual()) {
            let message = "the gateway assumes that enable_thinking switches its thinking on and off, and \
                           knows no default; set `preset` or `switch` to change that";
            self.add_note(&about, CheckCode::SwitchAssumed, message);
        }
        if let Some(base) = base_of(name).filter(|base| config.models.contains_key(*base)) {
            let message = format!("it has an entry of its own, so the rules of `{base}` do not apply to it");
            self.add_note(&about, CheckCode::OwnEntry, message);
        }
        if let Some(served) = &model.served_as
            && config.model(served).is_some_and(|(entry, _)| entry == ANY_MODEL)
        {
            let message = format!("clients that ask for `{served}` get it under the rules of \"*\" instead");
            self.add_note(&about, CheckCode::ReachableUnruled, message);
        }
    }

    fn check_assumed_pool(&mut self, config: &Config, name: &str, pool: &Pool) {
        let families = if pool.engine.is_some() { &Pool::ASSUMED[..1] } else { &Pool::ASSUMED };
        for settings in families.iter().map(|&family| pool.assumed(family)) {
            let engine = &settings.dialect.engine;
            let about = format!(
                "pool `{name}`, {} {engine}",
                if pool.engine.is_some() { "on" } else { "if it runs" }
            );
            if let Some(newest) = settings.dialect.untested {
                let message = format!("the newest version that we have tested is {newest}");
                self.add_note(&about, CheckCode::Finding(FindingCode::UntestedVersion), message);
            }
            // Whether an engine that can reveal its defaults really does, only an inspection shows.
            let hides_defaults = pool.engine.is_some() && !engine.family.reveals_defaults();
            for remark in review(config, name, &settings) {
                if remark.code == RemarkCode::ClampUnchecked && hides_defaults {
                    self.add_finding(&about, CheckCode::Remark(remark.code), remark.message);
                } else {
                    self.add_note(&about, CheckCode::Remark(remark.code), remark.message);
                }
            }
        }
    }

    /// Returns the fleet as a gateway would have it that started now, and its backends' addresses.
    async fn inspect_backends(
        &mut self,
        client: &AnnouncingTransport,
        config: &Arc<Config>,
    ) -> (FleetView, Vec<(BackendId, BaseUrl)>) {
        let mut urls = Vec::new();
        let mut backends = Vec::new();
        for (pool_name, pool) in &config.pools {
            let members = match &pool.discovery {
                Some(discovery) => discover(discovery).await.unwrap_or_else(|problem| {
                    self.add_finding(
                        format!("pool `{pool_name}`"),
                        CheckCode::Finding(problem.code),
                        problem.message,
                    );
                    Vec::new()
                }),
                None => pool.backends.iter().map(PoolMember::at).collect(),
            };
            for member in members {
                let inspected = inspect_once(client, &member.url, pool).await;
                let status = match &inspected {
                    Ok(inspection) => {
                        let (info, is_paused) = (&inspection.info, inspection.is_paused);
                        if is_paused {
                            let code = CheckCode::Finding(FindingCode::BackendPaused);
                            self.add_note(
                                &member.name,
                                code,
                                "it is asleep or paused, and gets no requests until it wakes",
                            );
                        }
                        if let Some(path) =
                            find_side_door(client, &member.url, pool, info.running.family).await
                        {
                            let message = format!(
                                "its API key does not protect POST {path}, so anyone who can reach it can \
                                 generate there, under no rule; keep clients off its network, or block that \
                                 path in front of the engine"
                            );
                            self.add_note(&member.name, CheckCode::SideDoor, message);
                        }
                        HealthStatus {
                            is_excluded: info.is_excluded_from(pool),
                            is_paused,
                            ..HealthStatus::HEALTHY
                        }
                    }
                    Err(error) => {
                        self.add_finding(
                            &member.name,
                            CheckCode::Finding(FindingCode::BackendDown),
                            error.to_string(),
                        );
                        HealthStatus::default()
                    }
                };
                let pool = pool_name.as_str().into();
                urls.push((member.id(), member.url.clone()));
                backends.push(BackendView {
                    id: member.id(),
                    pool,
                    name: member.name.into(),
                    status,
                    info: inspected.ok().map(|inspection| inspection.info),
                });
            }
        }
        (FleetView::new(ActiveConfig::new(config.clone()), backends), urls)
    }

    fn check_live_pool(&mut self, fleet: &FleetView, pool: &str) {
        let config = fleet.config();
        let up =
            fleet.backends_in(pool).filter_map(|backend| Some((&*backend.name, backend.info.as_deref()?)));
        let up: Vec<_> = up.collect();
        if let Some(misfit) = fleet.pair_misfit(pool) {
            self.add_finding(format!("pool `{pool}`"), CheckCode::Finding(FindingCode::PairUnfit), misfit);
        }
        for group in fleet.groups.iter().filter(|group| *group.pool == *pool) {
            let Some(profile) = &group.profile else { continue };
            let remarks = review(config, pool, &profile.settings);
            // A remark with one of the other two codes is a finding of each backend.
            for remark in &remarks {
                if !matches!(remark.code, RemarkCode::DeadSetting | RemarkCode::ClampUnchecked) {
                    self.add_note(format!("pool `{pool}`"), CheckCode::Remark(remark.code), &remark.message);
                }
            }
            for backend in &group.members {
                let Some(info) = &backend.info else { continue };
                for (code, message) in info.findings(config, pool, &up, &remarks) {
                    if let Some(message) = message {
                        self.add_finding(&*backend.name, CheckCode::Finding(code), message);
                    }
                }
                self.note_models(config, pool, &backend.name, info);
            }
        }
    }

    fn note_models(&mut self, config: &Config, pool: &str, backend: &str, info: &BackendInfo) {
        let message = format!(
            "it runs {}, and lists the models [{}]",
            info.settings().dialect.engine,
            info.model_names().join(", ")
        );
        self.add_note(backend, CheckCode::BackendUp, message);
        for (name, model) in
            config.models.iter().filter(|(name, model)| *name != ANY_MODEL && model.pools == [pool])
        {
            let served = model.served_as.as_ref().unwrap_or(name);
            if !info.profile.may_serve(served) {
                let message = format!("it does not list `{served}`; check model `{name}`'s served_as");
                self.add_note(backend, CheckCode::ModelNotListed, message);
            }
        }
    }

    /// Plans a chat request for each model as `serve` would, and notes those that no backend in any pool could take.
    fn check_models(&mut self, fleet: &Arc<FleetView>) {
        for name in fleet.config().models.keys().filter(|name| *name != ANY_MODEL) {
            let Ok(request) = Request::post(Endpoint::CHAT.path).body(()) else { continue };
            let trial = TrialRequest {
                head: request.into_parts().0,
                credentials: Credentials::Gateway,
                body: json!({"model": name, "messages": []}).to_string().into(),
                time: Time(Timestamp::now()),
                admission: Ok(()),
            };
            if let Some(failure) = &explain(fleet, trial, Stops::NONE, &|_| String::new())[0].record.error
                && failure.cause == Cause::Undeliverable
            {
                let message =
                    format!("its chat requests get {}: {}", failure.cause.status().as_u16(), failure.told());
                self.add_note(format!("model `{name}`"), CheckCode::ModelRefused, message);
            }
        }
    }

    /// Notes the names that only experiments and mirrors use, and that no backend lists. An entry's own name is judged with its pool.
    fn check_models_of_experiments(&mut self, fleet: &FleetView) {
        let config = fleet.config();
        for mirror in &config.mirrors {
            let pools = mirror.pools.as_deref().unwrap_or_default();
            let groups = fleet
                .groups
                .iter()
                .filter(|group| pools.is_empty() || pools.iter().any(|pool| **pool == *group.pool));
            let mut profiles = groups.filter_map(|group| group.profile.as_ref());
            if let Some(name) =
                mirror.served_as.as_ref().filter(|name| !profiles.any(|profile| profile.may_serve(name)))
            {
                let message = format!("none of its backends lists `{name}`; check its pool and served_as");
                self.add_note(format!("mirror `{}`", mirror.name), CheckCode::ModelNotListed, message);
            }
        }
        for experiment in &config.experiments {
            let covered = experiment.models(&config.models).into_iter();
            let passed_on = covered
                .filter(|(name, model)| !config.models.contains_key(*name) && model.served_as.is_none());
            let of_arms = experiment.arms().filter_map(|arm| arm.served_as.as_deref());
            for name in passed_on.map(|(name, _)| name).chain(of_arms) {
                let mut profiles = fleet.groups.iter().filter_map(|group| group.profile.as_ref());
                if !profiles.any(|profile| profile.may_serve(name)) {
                    let message = format!("no backend lists `{name}`; check their models and served_as");
                    self.add_note("experiments", CheckCode::ModelNotListed, message);
                }
            }
        }
    }

    fn add_experiment_problems(&mut self, problems: Vec<ExperimentProblem>) {
        for problem in problems {
            if problem.fatal {
                self.add_finding("experiments", CheckCode::ExperimentRefused, problem.to_string());
            } else {
                self.add_note("experiments", CheckCode::NotEnrolled, problem.to_string());
            }
        }
    }
}
