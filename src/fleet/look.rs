//! Reads what a backend runs. Only named fields are taken: some engines' info routes hold their keys.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use xxhash_rust::xxh3::xxh3_64;

use super::defaults::{self, Learnt};
use crate::api::{Defaults, Dialect, Engine, Evidence, Family, Flag, Param, Settings};
use crate::config::{BaseUrl, Pool};
use crate::experiment::Known;
use crate::net::{Client, Fetched, NetError};
use crate::wire::exposition::samples;
use crate::wire::json::{Json, Kind};

const ANSWER: Duration = Duration::from_secs(3);
const MAX_MODELS: usize = 4096;
const MAX_NAME: usize = 256;

#[derive(Clone)]
pub struct Seen {
    pub settings: Arc<Settings>,
    /// Equal where the settings are, so that one plan serves all such backends.
    pub profile: u64,
    /// `None` if it would not say.
    pub models: Option<Vec<String>>,
    /// Its render route answers.
    pub renders: bool,
    pub(super) cache_tokens: Option<u64>,
    pub(super) reports_cached: bool,
    /// Changes when the engine restarts.
    pub(super) incarnation: Option<u64>,
    pub(super) learnt: Learnt,
}

/// Asks one backend things.
pub(super) struct Asker<'a> {
    pub client: &'a Client,
    pub url: &'a BaseUrl,
    pub pool: &'a Pool,
}

/// What the engine's own routes say.
#[derive(Default)]
struct Info {
    version: Option<String>,
    flags: Vec<Flag>,
    context: Option<u64>,
    cache_tokens: Option<u64>,
    reports_cached: bool,
    incarnation: Option<u64>,
    model: Option<Defaults>,
    preferred: Option<Defaults>,
}

/// `before` is the last look, unless the backend has been down since.
pub async fn look(
    client: &Client,
    url: &BaseUrl,
    pool: &Pool,
    before: Option<&Seen>,
) -> Result<Seen, NetError> {
    let asker = Asker { client, url, pool };
    let listing = asker.get("/v1/models").await?;
    let first = json(&listing).and_then(|json| json.at("data.0"));
    let family = asker.family(&listing, first).await?;
    asker.check_health(family).await?;
    let info = match family {
        Family::Vllm => asker.vllm(before).await?,
        Family::Sglang => asker.sglang().await?,
        Family::LlamaCpp => asker.llama_cpp().await?,
        Family::Openai => Info::default(),
    };
    let before = before.filter(|before| before.incarnation == info.incarnation);
    let declared =
        pool.engine.clone().filter(|engine| engine.family == family).unwrap_or(Engine::new(family));
    let version = info.version.and_then(|version| version.try_into().ok()).or(declared.version);
    let engine = Engine { family, version, flags: declared.flags.into_iter().chain(info.flags).collect() };
    let dialect =
        match before.map(|before| &before.settings.dialect).filter(|dialect| dialect.engine == engine) {
            Some(same) => same.clone(),
            None if engine.version.is_none() => Arc::new(Dialect::of_unknown_version(engine)),
            None => Arc::new(Dialect::of(engine)),
        };
    let mut settings = Settings::new(dialect, pool.declared.as_ref());
    settings.context = info.context.or_else(|| first?.at("max_model_len")?.u64());
    settings.model.overlay(info.model.as_ref());
    settings.preferred.overlay(info.preferred.as_ref());
    let names = json(&listing)
        .and_then(|json| json.at("data"))
        .map(|data| data.items().filter_map(|model| model.at("id")?.str()));
    let models: Option<Vec<_>> = names
        .map(|names| names.filter(|name| name.len() <= MAX_NAME).take(MAX_MODELS).map(Into::into).collect());
    let model = models.iter().flatten().next().map(String::as_str);
    let learnt = defaults::learn(&asker, model, &settings, before.map(|before| &before.learnt)).await;
    learnt.apply(&mut settings);
    let Settings { dialect, model, preferred, cap, context } = &settings;
    Ok(Seen {
        profile: xxh3_64(format!("{:?}", (&dialect.engine, model, preferred, cap, context)).as_bytes()),
        settings: Arc::new(settings),
        models,
        renders: learnt.renders,
        cache_tokens: info.cache_tokens,
        reports_cached: info.reports_cached,
        incarnation: info.incarnation,
        learnt,
    })
}

impl Seen {
    pub fn known(&self) -> Known {
        Known { settings: self.settings.clone(), models: self.models.clone().unwrap_or_default() }
    }
}

impl Asker<'_> {
    pub async fn post(
        &self,
        path: &str,
        body: impl Into<Bytes>,
        deadline: Duration,
    ) -> Result<Fetched, NetError> {
        self.client
            .fetch(&self.url.join(path), Some(body.into()), self.pool.authorization.as_ref(), deadline)
            .await
    }

    async fn get(&self, path: &str) -> Result<Fetched, NetError> {
        self.client.fetch(&self.url.join(path), None, self.pool.authorization.as_ref(), ANSWER).await
    }

    /// Any answer but a 5xx shows life: an older release may lack the route, and a guarded one refuses us.
    pub async fn check_health(&self, family: Family) -> Result<(), NetError> {
        // SGLang's /health generates a token, and takes a second.
        let path = match family {
            Family::Vllm | Family::LlamaCpp => "/health",
            Family::Sglang => "/ready",
            Family::Openai => "/v1/models",
        };
        match self.get(path).await?.status {
            status if status.is_server_error() => Err(NetError::Unhealthy(path, status)),
            _ => Ok(()),
        }
    }

    /// The running engine beats the configuration, unless that says `openai`: then we assume nothing.
    async fn family(&self, listing: &Fetched, first: Option<Json<'_>>) -> Result<Family, NetError> {
        let declared = self.pool.engine.as_ref().map(|engine| engine.family);
        let owner = first.and_then(|model| model.at("owned_by")?.str()?.parse().ok());
        let server = listing.headers.get("server").and_then(|server| server.to_str().ok()?.parse().ok());
        let detected =
            owner.or(server).filter(|&family| family != Family::Openai && declared != Some(Family::Openai));
        match detected.or(declared) {
            Some(family) => Ok(family),
            // Started with a key, vLLM still tells its version.
            None if first.is_none()
                && self
                    .get("/metrics")
                    .await
                    .is_ok_and(|scrape| scrape.body.windows(6).any(|start| start == b"\nvllm:")) =>
            {
                Ok(Family::Vllm)
            }
            None => Ok(Family::Openai),
        }
    }

    async fn vllm(&self, before: Option<&Seen>) -> Result<Info, NetError> {
        let (version, scrape) = (self.get("/version").await?, self.get("/metrics").await?);
        let scrape = String::from_utf8_lossy(&scrape.body);
        let incarnation =
            samples(&scrape, "process_start_time_seconds").next().map(|start| start.value.to_bits());
        let known = before
            .filter(|before| before.incarnation == incarnation)
            .map(|before| &before.settings.dialect.engine.flags);
        let frontend = match (version.headers.get("server").is_some_and(|server| server == "uvicorn"), known)
        {
            (true, _) => None,
            (false, Some(flags)) => {
                [Flag::Rust, Flag::UnknownFrontend].into_iter().find(|flag| flags.contains(flag))
            }
            // Both report one version. Only Python has this route, and it refuses an empty request.
            (false, None) => match self.post("/v1/messages", "{}", ANSWER).await?.status {
                StatusCode::NOT_IMPLEMENTED => Some(Flag::Rust),
                StatusCode::BAD_REQUEST => None,
                _ => Some(Flag::UnknownFrontend),
            },
        };
        let ranks = samples(&scrape, "vllm:cache_config_info").map(|config| {
            let number = |label| config.label(label)?.parse::<u64>().ok();
            number("num_gpu_blocks")?.checked_mul(number("block_size")?)
        });
        Ok(Info {
            version: json(&version).and_then(|json| text(json, "version")),
            flags: frontend.into_iter().collect(),
            cache_tokens: ranks.flatten().reduce(u64::saturating_add),
            incarnation,
            ..Info::default()
        })
    }

    async fn sglang(&self) -> Result<Info, NetError> {
        let mut reply = self.get("/server_info").await?;
        if reply.status == StatusCode::NOT_FOUND {
            reply = self.get("/get_server_info").await?;
        }
        let Some(info) = json(&reply) else { return Ok(Info::default()) };
        let on = |name| info.at(name).and_then(Json::bool);
        let flags = [
            (text(info, "frontend").as_deref() == Some("rust"), Flag::Rust),
            (info.at("speculative_algorithm").is_some(), Flag::Speculative),
            (info.at("reasoning_parser").is_some(), Flag::ReasoningParser),
            (on("enable_deterministic_inference") == Some(true), Flag::Deterministic),
            (on("enable_deterministic_inference") == Some(false), Flag::Nondeterministic),
            (on("allow_auto_truncate") == Some(true), Flag::AutoTruncate),
        ];
        // Older releases give the flag's text, not an object.
        let preferred = match info.at("preferred_sampling_params") {
            Some(given) if given.kind() == Kind::String => given.str().map(String::from),
            Some(given) => Some(given.raw().to_owned()),
            None => Some("{}".into()),
        };
        let number = |name| info.at(name)?.u64();
        Ok(Info {
            version: text(info, "version"),
            flags: flags.into_iter().filter_map(|(holds, flag)| holds.then_some(flag)).collect(),
            context: number("max_req_len"),
            cache_tokens: number("max_total_num_tokens")
                .map(|tokens| tokens.saturating_mul(number("dp_size").unwrap_or(1))),
            reports_cached: on("enable_cache_report") == Some(true),
            incarnation: info
                .at("startup_time")
                .or(info.at("random_seed"))
                .map(|json| xxh3_64(json.raw().as_bytes())),
            model: (text(info, "sampling_defaults").as_deref() == Some("openai"))
                .then(|| Defaults::unset(Evidence::Probed)),
            preferred: preferred
                .and_then(|text| Defaults::read(Json::parse(text.as_bytes()).ok()?, Evidence::Probed).ok()),
        })
    }

    async fn llama_cpp(&self) -> Result<Info, NetError> {
        let reply = self.get("/props").await?;
        let Some(props) = json(&reply) else { return Ok(Info::default()) };
        let params = props.at("default_generation_settings.params");
        let mut model = params.and_then(|params| Defaults::read(params, Evidence::Probed).ok());
        // It shows no limit here even when it has one.
        model.iter_mut().for_each(|model| model.0[Param::MaxTokens] = None);
        Ok(Info {
            context: props.at("default_generation_settings.n_ctx").and_then(Json::u64),
            incarnation: props.at("media_marker").map(|marker| xxh3_64(marker.raw().as_bytes())),
            model,
            ..Info::default()
        })
    }
}

pub(super) fn json(reply: &Fetched) -> Option<Json<'_>> {
    Json::parse(&reply.body).ok().filter(|_| reply.status.is_success())
}

fn text(json: Json, name: &str) -> Option<String> {
    json.at(name)?.str().map(Into::into)
}
