//! One look at a backend: what it is, what it serves, and what it runs with.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use xxhash_rust::xxh3::xxh3_64;

use super::defaults::{self, Learnt};
use crate::core::config::{BaseUrl, Pool};
use crate::core::drift::RunningSettings;
use crate::core::engine::{
    Dialect, Engine, EngineCounters, EngineFamily, EngineSettings, Evidence, Param, Setting,
};
use crate::core::experiment::KnownBackend;
use crate::core::wire::json::Json;
use crate::proxy::net::{FetchedReply, HttpClient, NetError};

pub(super) const ANSWER: Duration = Duration::from_secs(3);
const MAX_MODELS: usize = 4096;
const MAX_BASES: usize = 8;
const MAX_NAME: usize = 256;

#[derive(Clone)]
pub struct BackendInfo {
    pub settings: Arc<EngineSettings>,
    /// Equal where the settings are, so that one plan serves all such backends.
    pub profile: u64,
    /// `None` if it would not say.
    pub models: Option<Vec<String>>,
    /// Its render route answers.
    pub renders: bool,
    pub(super) cache_tokens: Option<u64>,
    pub(super) ranks: usize,
    pub running: RunningSettings,
    pub(super) counters: EngineCounters,
    /// What it says of its flag for cached tokens, if it says.
    pub(super) reports_cached: Option<bool>,
    /// Changes when the engine restarts.
    pub(super) incarnation: Option<u64>,
    pub(super) learnt: Learnt,
}

/// Asks one backend things.
pub(super) struct Asker<'a> {
    pub client: &'a HttpClient,
    pub url: &'a BaseUrl,
    pub pool: &'a Pool,
}

/// `before` is the last look, unless the backend has been down since.
pub async fn look(
    client: &HttpClient,
    url: &BaseUrl,
    pool: &Pool,
    before: Option<&BackendInfo>,
) -> Result<BackendInfo, NetError> {
    let asker = Asker { client, url, pool };
    let listing = asker.get("/v1/models").await?;
    let first = json(&listing).and_then(|json| json.at("data.0"));
    let scrape = asker.scrape(before).await?;
    let (family, family_is_read) = asker.family(&listing, first, &scrape);
    asker.check_health(family).await?;
    let info = asker.info(family, &scrape, before).await?;
    let before = before.filter(|before| before.incarnation == info.incarnation);
    let declared =
        pool.engine.clone().filter(|engine| engine.family == family).unwrap_or(Engine::new(family));
    let read_version = info.version.and_then(|version| version.try_into().ok());
    let (version_is_read, version) = (read_version.is_some(), read_version.or(declared.version));
    let engine = Engine { family, version, flags: declared.flags.into_iter().chain(info.flags).collect() };
    let dialect =
        match before.map(|before| &before.settings.dialect).filter(|dialect| dialect.engine == engine) {
            Some(same) => same.clone(),
            None if engine.version.is_none() => Arc::new(Dialect::of_unknown_version(engine)),
            None => Arc::new(Dialect::of(engine)),
        };
    let mut settings = EngineSettings::new(dialect, pool.declared.as_ref());
    settings.context = info.context.or_else(|| first?.at("max_model_len")?.u64());
    settings.model.overlay(info.model.as_ref());
    settings.preferred.overlay(info.preferred.as_ref());
    let models = json(&listing).and_then(|json| json.at("data")).map(|cards| names(cards, family));
    let model = models.iter().flatten().next().map(String::as_str);
    let learnt = defaults::learn(&asker, model, &settings, before.map(|before| &before.learnt)).await;
    learnt.apply(&mut settings);
    let EngineSettings { dialect, model, preferred, cap, context } = &settings;
    let engine = &dialect.engine;
    // What the pool declares is a claim, not an observation.
    let identity = [
        (Setting::Engine, family_is_read.then(|| Engine { version: None, ..engine.clone() }.to_string())),
        (Setting::Version, engine.version.as_ref().filter(|_| version_is_read).map(ToString::to_string)),
    ];
    let profile = xxh3_64(format!("{:?}", (&dialect.engine, model, preferred, cap, context)).as_bytes());
    // Remembered plans know their settings by address.
    let same = before.filter(|before| before.profile == profile).map(|before| before.settings.clone());
    Ok(BackendInfo {
        profile,
        running: running(
            &settings,
            json(&listing).and_then(|json| json.at("data")),
            identity.into_iter().chain(info.others),
        ),
        counters: EngineCounters::read(&scrape, &dialect.engine),
        settings: same.unwrap_or_else(|| Arc::new(settings)),
        models,
        renders: learnt.renders,
        cache_tokens: info.cache_tokens,
        ranks: info.ranks,
        reports_cached: info.reports_cached,
        incarnation: info.incarnation,
        learnt,
    })
}

impl BackendInfo {
    pub(super) fn is_like(&self, next: &Self) -> bool {
        (self.profile, &self.models, &self.running, self.reports_cached)
            == (next.profile, &next.models, &next.running, next.reports_cached)
    }

    pub fn served(&self) -> KnownBackend {
        KnownBackend { settings: self.settings.clone(), models: self.models.clone().unwrap_or_default() }
    }
}

impl Asker<'_> {
    pub async fn post(
        &self,
        path: &str,
        body: impl Into<Bytes>,
        deadline: Duration,
    ) -> Result<FetchedReply, NetError> {
        self.client
            .fetch(&self.url.join(path), Some(body.into()), self.pool.authorization.as_ref(), deadline)
            .await
    }

    pub async fn get(&self, path: &str) -> Result<FetchedReply, NetError> {
        self.client.fetch(&self.url.join(path), None, self.pool.authorization.as_ref(), ANSWER).await
    }

    /// If the route `has_answered` before, a passing fault fails the look, and what it said then stands.
    pub async fn get_again(&self, path: &'static str, has_answered: bool) -> Result<FetchedReply, NetError> {
        let reply = self.get(path).await?;
        let is_passing = reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS;
        if is_passing && has_answered { Err(NetError::Unhealthy(path, reply.status)) } else { Ok(reply) }
    }

    /// Empty if there is none to be had: a slow or huge one must not keep a backend out of service.
    async fn scrape(&self, before: Option<&BackendInfo>) -> Result<String, NetError> {
        let has_answered = before.is_some_and(|before| before.counters != EngineCounters::default());
        match self.get_again("/metrics", has_answered).await {
            Ok(reply) if reply.status.is_success() => Ok(String::from_utf8_lossy(&reply.body).into_owned()),
            Err(error) if has_answered => Err(error),
            _ => Ok(String::new()),
        }
    }

    /// Any answer but a 5xx shows life: an older release may lack the route, and a guarded one refuses us.
    pub async fn check_health(&self, family: EngineFamily) -> Result<(), NetError> {
        // SGLang's /health generates a token, and takes a second.
        let path = match family {
            EngineFamily::Vllm | EngineFamily::LlamaCpp => "/health",
            EngineFamily::Sglang => "/ready",
            EngineFamily::Openai => "/v1/models",
        };
        match self.get(path).await?.status {
            status if status.is_server_error() => Err(NetError::Unhealthy(path, status)),
            _ => Ok(()),
        }
    }

    /// The running engine beats the configuration, unless that says `openai`: then we assume nothing.
    /// Also returns whether the engine itself showed it.
    fn family(&self, listing: &FetchedReply, first: Option<Json>, scrape: &str) -> (EngineFamily, bool) {
        let declared = self.pool.engine.as_ref().map(|engine| engine.family);
        // vLLM's Rust front end says `vllm-frontend-rs`.
        let owner = first.and_then(|model| model.at("owned_by")?.str()?.split('-').next()?.parse().ok());
        let server = listing.headers.get("server").and_then(|server| server.to_str().ok()?.parse().ok());
        let detected = owner
            .or(server)
            .filter(|&family| family != EngineFamily::Openai && declared != Some(EngineFamily::Openai));
        // Started with a key, vLLM still shows its metrics and its version.
        let guarded = (first.is_none() && scrape.contains("\nvllm:")).then_some(EngineFamily::Vllm);
        let family = detected.or(declared).or(guarded).unwrap_or(EngineFamily::Openai);
        (family, detected.or(guarded) == Some(family))
    }
}

/// Each as a request has to spell it.
fn names(cards: Json, family: EngineFamily) -> Vec<String> {
    let name = |card: Json| {
        let parent = card.at("parent").and_then(Json::str).filter(|_| family.splits_adapters());
        card.at("id")?.str().map(|id| parent.map_or_else(|| id.to_string(), |base| format!("{base}:{id}")))
    };
    cards.items().filter_map(name).filter(|name| name.len() <= MAX_NAME).take(MAX_MODELS).collect()
}

/// Adds to `others` the settings that have to be worked out.
fn running(
    settings: &EngineSettings,
    listing: Option<Json>,
    others: impl Iterator<Item = (Setting, Option<String>)>,
) -> RunningSettings {
    // Adapters come and go.
    let bases = listing
        .into_iter()
        .flat_map(Json::items)
        .filter(|model| model.at("parent").is_none())
        .take(MAX_BASES);
    let names = bases.flat_map(|model| {
        ["id", "root"].map(|name| model.at(name)?.str().filter(|name| name.len() <= MAX_NAME))
    });
    let names: BTreeSet<_> = names.flatten().collect();
    let own = [
        (Setting::Model, (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))),
        (Setting::ContextLength, settings.context.map(|context| context.to_string())),
    ];
    // A declared default is a claim, not an observation.
    let default = |param: Param| {
        let field = &settings.chat()?.fields[param];
        let known = settings
            .default(param, field, false)
            .filter(|known| known.evidence == Evidence::Probed || field.default.is_empty())?;
        Some(known.value.to_string())
    };
    let defaults = Setting::all().filter_map(|setting| {
        if let Setting::Default(param) = setting { Some((setting, default(param))) } else { None }
    });
    let all = own.into_iter().chain(others).chain(defaults);
    RunningSettings {
        family: settings.dialect.engine.family,
        settings: all.filter_map(|(setting, value)| Some((setting, value?))).collect(),
    }
}

pub(super) fn json(reply: &FetchedReply) -> Option<Json<'_>> {
    Json::parse(&reply.body).ok().filter(|_| reply.status.is_success())
}
