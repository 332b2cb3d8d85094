//! One inspection of a backend: what engine it is, what it serves, and what it runs with.

mod client;
mod defaults;
mod hidden_defaults;
mod info;
mod listing;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

pub use self::client::{EngineClient, INFO_DEADLINE, is_transient};
use self::defaults::ProbedDefaults;
pub use self::defaults::read_rendered_request;
use self::hidden_defaults::{HiddenDefaults, RecoveryTarget};
pub use self::listing::ModelListing;
use crate::core::config::{BaseUrl, Pool};
use crate::core::drift::RunningSettings;
use crate::core::engine::{
    Dialect, Engine, EngineCounters, EngineFamily, EngineSettings, Evidence, Param, Setting,
};
use crate::core::fleet::{BackendInfo, BackendProfile};
use crate::core::health::{PauseSign, PauseState};
use crate::core::measure::ShortId;
use crate::core::sync::lock;
use crate::proxy::net::{FetchedReply, NetError, RestartSigns, Transport};

/// The most requests that one inspection has the engine run.
pub const MAX_PROBE_REQUESTS: u64 = defaults::MAX_ECHO_REQUESTS + hidden_defaults::MAX_RECOVERY_REQUESTS;
/// A command that does not keep running inspects again this often, while that may reveal a default.
const MAX_REPEATS: usize = 2;
/// A fleet runs few releases at a time, so this many dialects are kept.
const MAX_DIALECTS: usize = 16;
/// A paused scheduler answers at once, and an inspection does not wait long for one that is at work.
const PAUSE_DEADLINE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Inspection {
    pub info: Arc<BackendInfo>,
    pub counters: EngineCounters,
    /// A value that changes when the engine restarts, if the engine shows one.
    pub start_marker: Option<u64>,
    pub settings_id: ShortId,
    pub began: Instant,
    /// How many signs of a restart the backend had given when the inspection began.
    pub restart_signs: u64,
    /// Whether the inspection took nothing over from an earlier one.
    pub is_from_scratch: bool,
    /// Whether the engine was seen to be paused. Not every inspection asks, so `false` does not end a pause.
    pub is_paused: bool,
    /// Whether a route that is asked once for each start of the engine has yet to answer.
    is_incomplete: bool,
    defaults: ProbedDefaults,
    hidden_defaults: HiddenDefaults,
}

/// Inspects a backend for a command that does not keep running.
pub async fn inspect_once(
    transport: &dyn Transport,
    url: &BaseUrl,
    pool: &Pool,
) -> Result<Inspection, NetError> {
    let client = EngineClient { transport, url, pool, restart_signs: &RestartSigns::default() };
    let mut inspection = inspect(&client, None, None).await?;
    for _ in 0..MAX_REPEATS {
        if inspection.is_recovering_defaults() {
            inspection = inspect(&client, Some(&inspection), None).await?;
        }
    }
    Ok(inspection)
}

/// What is costly to find out is taken over from `previous`, unless the engine shows that it has restarted since.
/// `last` is an inspection that is not trusted so far. It passes on only its hidden defaults, which a busy engine does
/// not show again, and only if the engine shows that it has not restarted.
pub async fn inspect(
    client: &EngineClient<'_>,
    previous: Option<&Inspection>,
    last: Option<&Inspection>,
) -> Result<Inspection, NetError> {
    let began = Instant::now();
    let restart_signs = client.restart_signs.count();
    let is_from_scratch = previous.is_none();
    let models_reply = client.get("/v1/models").await?;
    let listing = ModelListing::read(&models_reply);
    let scrape = scrape(client, previous).await?;
    let (family, family_is_observed) = detect_family(client.pool, &models_reply, &listing, &scrape);
    let is_paused = client.check_health(family, previous.is_some()).await? == PauseState::Paused
        || scheduler_is_paused(client, family, &scrape, previous).await;
    let info = info::read(client, family, &scrape, previous).await?;
    let previous = previous.filter(|previous| previous.start_marker == info.start_marker);
    let previous_profile = previous.map(|previous| &previous.info.profile);

    let declared =
        client.pool.engine.clone().filter(|engine| engine.family == family).unwrap_or(Engine::new(family));
    let observed_version = info.version.and_then(|version| version.try_into().ok());
    let version_is_observed = observed_version.is_some();
    let flags = declared.flags.into_iter().chain(info.flags).collect();
    let engine = Engine { family, version: observed_version.or(declared.version), flags };

    let mut settings = EngineSettings::new(dialect_of(engine), client.pool.declared.as_ref());
    let listed_context = || listing.first_card()?.at("max_model_len")?.u64();
    // A context of 0 says nothing. llama.cpp reports it in router mode.
    settings.context = info.context.or_else(listed_context).filter(|&context| context > 0);
    settings.overrides = info.overrides;
    settings.numbered_adapters = info.numbered_adapters;
    settings.pairing = info.pairing;
    settings.model.overlay(info.model.as_ref());
    settings.preferred.overlay(info.preferred.as_ref());
    let models = listing.models(family, previous_profile.and_then(|profile| profile.models.as_ref()));
    let first_model = models.as_ref().and_then(|models| models.names().first()).map(String::as_str);
    let defaults = defaults::probe(
        client,
        first_model,
        &settings,
        previous.map(|previous| &previous.defaults),
        is_paused,
    )
    .await;
    defaults.apply_to(&mut settings);
    let same_start =
        last.filter(|last| last.start_marker.is_some() && last.start_marker == info.start_marker);
    let target =
        RecoveryTarget { client, model: first_model, settings: &settings, ranks: info.ranks, is_paused };
    let earlier = previous.or(same_start).map(|earlier| &earlier.hidden_defaults);
    let hidden_defaults = HiddenDefaults::recover(&target, earlier).await;
    hidden_defaults.apply_to(&mut settings);

    // What the pool declares is a claim and not an observation, so drift is not judged by it.
    let engine = &settings.dialect.engine;
    let mut observed = info.other_settings;
    observed.push((Setting::Model, listing.base_models()));
    if family_is_observed {
        observed.push((Setting::Engine, Some(Engine { version: None, ..engine.clone() }.to_string())));
    }
    if version_is_observed {
        observed.push((Setting::Version, engine.version.as_ref().map(ToString::to_string)));
    }
    let counters = EngineCounters::read(&scrape, engine);
    let backend_info = BackendInfo {
        running: running_settings(&settings, observed),
        profile: BackendProfile { settings: Arc::new(settings), models },
        renders: defaults.renders,
        cache_tokens: info.cache_tokens,
        max_sequences: info.max_sequences.or(client.pool.max_sequences.map(u64::from)),
        ranks: info.ranks,
        reports_cached: info.reports_cached,
        bootstrap_port: info.bootstrap_port,
        key_refusal: Some(models_reply.status).filter(|status| matches!(status.as_u16(), 401 | 403)),
    };
    let start_marker = info.start_marker;
    Ok(Inspection {
        settings_id: backend_info.running.id(),
        info: Arc::new(backend_info),
        counters,
        start_marker,
        began,
        restart_signs,
        is_from_scratch,
        is_paused,
        is_incomplete: info.is_incomplete,
        defaults,
        hidden_defaults,
    })
}

impl Inspection {
    /// Returns whether the next inspection may still reveal a default. That ends after a few.
    pub fn is_recovering_defaults(&self) -> bool {
        self.hidden_defaults.is_unfinished
    }

    /// Returns whether the engine names another model or path than it did in `earlier`. SGLang 1.0.1 does that when
    /// it has loaded weights from disk.
    pub fn names_other_weights_than(&self, earlier: &Self) -> bool {
        let [now, then] = [self, earlier].map(|it| it.info.running.settings.get(&Setting::Model));
        now != then
    }

    /// Returns how many requests the inspection may have had the engine run.
    pub fn probe_requests(&self) -> u64 {
        self.defaults.requests + self.hidden_defaults.requests
    }
}

/// Returns an empty text if there are no metrics to be had: a slow or huge page must not keep a backend out of service.
async fn scrape(client: &EngineClient<'_>, previous: Option<&Inspection>) -> Result<String, NetError> {
    let has_answered = previous.is_some_and(|previous| previous.counters != EngineCounters::default());
    match client.get_again("/metrics", has_answered).await {
        Ok(reply) if reply.status.is_success() => Ok(String::from_utf8_lossy(&reply.body).into_owned()),
        Err(error) if has_answered => Err(error),
        _ => Ok(String::new()),
    }
}

/// Asks an engine whose health route does not show a pause. The backend's monitor does that too, so this asks only if
/// the engine is new to us or may well be paused.
async fn scheduler_is_paused(
    client: &EngineClient<'_>,
    family: EngineFamily,
    scrape: &str,
    previous: Option<&Inspection>,
) -> bool {
    let Some(PauseSign::SchedulerRoute(path)) = PauseSign::of(family) else { return false };
    let is_asleep = PauseState::in_scrape(scrape) == PauseState::Paused;
    if !is_asleep && previous.is_some_and(|previous| !previous.is_paused) {
        return false;
    }
    let reply = client.fetch(path, None, PAUSE_DEADLINE).await;
    match reply.map(|reply| PauseState::in_scheduler_reply(reply.status, &reply.body)) {
        Ok(PauseState::Paused) => true,
        Ok(PauseState::Running) => false,
        Ok(PauseState::Unknown) | Err(_) => is_asleep,
    }
}

/// Returns the family, and whether the engine itself showed it. The running engine beats the configuration, unless that
/// says `openai`: then we assume nothing.
fn detect_family(
    pool: &Pool,
    reply: &FetchedReply,
    listing: &ModelListing,
    scrape: &str,
) -> (EngineFamily, bool) {
    let declared = pool.engine.as_ref().map(|engine| engine.family);
    let owner = listing.first_card().and_then(|card| EngineFamily::of_owner(&card.at("owned_by")?.str()?));
    let server = reply.headers.get("server").and_then(|server| server.to_str().ok()?.parse().ok());
    if let Some(named) = owner.or(server)
        && named != EngineFamily::Openai
        && declared != Some(EngineFamily::Openai)
    {
        return (named, true);
    }
    // Started with a key, vLLM hides its models, and still shows its metrics and its version.
    let is_guarded_vllm = listing.first_card().is_none() && scrape.contains("\nvllm:");
    match declared {
        None | Some(EngineFamily::Vllm) if is_guarded_vllm => (EngineFamily::Vllm, true),
        _ => (declared.unwrap_or(EngineFamily::Openai), false),
    }
}

/// Building a dialect takes far longer than the rest of an inspection, so backends of one release share theirs.
fn dialect_of(engine: Engine) -> Arc<Dialect> {
    static DIALECTS: Mutex<VecDeque<(Engine, Arc<Dialect>)>> = Mutex::new(VecDeque::new());
    if let Some((_, dialect)) = lock(&DIALECTS).iter().find(|(known, _)| *known == engine) {
        return dialect.clone();
    }
    let build = if engine.version.is_some() { Dialect::of } else { Dialect::of_unknown_version };
    let dialect = Arc::new(build(engine.clone()));
    let mut dialects = lock(&DIALECTS);
    dialects.push_front((engine, dialect.clone()));
    dialects.truncate(MAX_DIALECTS);
    dialect
}

/// Adds the context length and the defaults to the settings that were `observed` directly.
fn running_settings(
    settings: &EngineSettings,
    mut observed: Vec<(Setting, Option<String>)>,
) -> RunningSettings {
    observed.push((Setting::ContextLength, settings.context.map(|context| context.to_string())));
    for setting in Setting::all() {
        if let Setting::Default(param) = setting {
            observed.push((setting, observed_default(settings, param)));
        }
    }
    RunningSettings {
        family: settings.dialect.engine.family,
        settings: observed.into_iter().filter_map(|(setting, value)| Some((setting, value?))).collect(),
    }
}

/// Returns a default that was probed or is built into the engine, and never one that was only declared.
fn observed_default(settings: &EngineSettings, param: Param) -> Option<String> {
    let field = &settings.chat()?.fields[param];
    let known = settings.default(param, field, false)?;
    (known.evidence == Evidence::Probed || field.default.is_empty()).then(|| known.value.to_string())
}
