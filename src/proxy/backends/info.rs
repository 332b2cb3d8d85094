//! What each engine's own routes say of it. Only named fields are taken: some of those routes hold its keys.

use http::StatusCode;
use xxhash_rust::xxh3::xxh3_64;

use super::look::{ANSWER, Asker, BackendInfo, json};
use crate::core::engine::{Defaults, EngineFamily, Evidence, Flag, Param, Setting, waiting};
use crate::core::wire::exposition::samples;
use crate::core::wire::json::{Json, Kind};
use crate::proxy::net::NetError;

#[derive(Default)]
pub struct Info {
    pub version: Option<String>,
    pub flags: Vec<Flag>,
    pub context: Option<u64>,
    pub cache_tokens: Option<u64>,
    /// Data-parallel ranks that a request can choose among.
    pub ranks: usize,
    pub reports_cached: Option<bool>,
    pub incarnation: Option<u64>,
    pub model: Option<Defaults>,
    pub preferred: Option<Defaults>,
    pub others: Vec<(Setting, Option<String>)>,
}

const MAX_WORD: usize = 40;

impl Asker<'_> {
    pub async fn info(
        &self,
        family: EngineFamily,
        scrape: &str,
        before: Option<&BackendInfo>,
    ) -> Result<Info, NetError> {
        let knew = |setting| before.is_some_and(|before| before.running.settings.contains_key(&setting));
        match family {
            EngineFamily::Vllm => self.vllm(scrape, before, knew(Setting::Version)).await,
            EngineFamily::Sglang => self.sglang(knew(Setting::Version)).await,
            EngineFamily::LlamaCpp => self.llama_cpp(knew(Setting::ContextLength)).await,
            EngineFamily::Openai => Ok(Info::default()),
        }
    }

    async fn vllm(
        &self,
        scrape: &str,
        before: Option<&BackendInfo>,
        has_answered: bool,
    ) -> Result<Info, NetError> {
        let version = self.get_again("/version", has_answered).await?;
        let incarnation =
            samples(scrape, "process_start_time_seconds").next().map(|start| start.value.to_bits());
        let known = before
            .filter(|before| before.incarnation == incarnation)
            .map(|before| &before.settings.dialect.engine.flags);
        let frontend = match (version.headers.get("server").is_some_and(|server| server == "uvicorn"), known)
        {
            _ if json(&version).is_some_and(|json| json.at("rust_frontend_version").is_some()) => {
                Some(Flag::Rust)
            }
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
        let cache = samples(scrape, "vllm:cache_config_info").next();
        let label = |name| {
            Some(cache.as_ref()?.label(name)?.to_lowercase())
                .filter(|value| value != "none" && value.len() <= MAX_WORD)
        };
        // It is there only in dev mode, and slow, so it is asked once for each start.
        let policy = match before.filter(|before| before.incarnation == incarnation) {
            Some(before) => before.running.settings.get(&Setting::SchedulingPolicy).cloned(),
            None => {
                let info = self.get("/server_info?config_format=json").await.ok();
                info.as_ref()
                    .and_then(json)
                    .and_then(|info| text(info, "vllm_config.scheduler_config.policy"))
            }
        };
        let caches = samples(scrape, "vllm:cache_config_info").map(|config| {
            let number = |label| config.label(label)?.parse::<u64>().ok();
            number("num_gpu_blocks")?.checked_mul(number("block_size")?)
        });
        Ok(Info {
            version: json(&version).and_then(|json| text(json, "version")),
            flags: frontend.into_iter().collect(),
            cache_tokens: caches.flatten().reduce(u64::saturating_add),
            ranks: waiting(scrape, EngineFamily::Vllm).len(),
            incarnation,
            others: vec![
                (Setting::PrefixCaching, label("enable_prefix_caching")),
                (Setting::BlockSize, label("block_size")),
                (Setting::SchedulingPolicy, policy),
            ],
            ..Info::default()
        })
    }

    async fn sglang(&self, has_answered: bool) -> Result<Info, NetError> {
        let mut reply = self.get_again("/server_info", has_answered).await?;
        if reply.status == StatusCode::NOT_FOUND {
            reply = self.get_again("/get_server_info", has_answered).await?;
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
            ranks: number("dp_size").unwrap_or(1) as usize,
            reports_cached: on("enable_cache_report"),
            others: vec![
                (Setting::PrefixCaching, on("disable_radix_cache").map(|off| (!off).to_string())),
                (Setting::BlockSize, number("page_size").map(|size| size.to_string())),
                (Setting::SchedulingPolicy, text(info, "schedule_policy")),
            ],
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

    async fn llama_cpp(&self, has_answered: bool) -> Result<Info, NetError> {
        let reply = self.get_again("/props", has_answered).await?;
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

/// A short label, and nothing that could be a secret or prose.
fn text(json: Json, name: &str) -> Option<String> {
    json.at(name)?.str().filter(|text| text.len() <= MAX_WORD).map(Into::into)
}
