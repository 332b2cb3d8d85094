//! What each engine's own routes say of it. Only named fields are taken, because some of those routes hold its keys.

use http::StatusCode;
use xxhash_rust::xxh3::xxh3_64;

use super::Inspection;
use super::client::{EngineClient, INFO_DEADLINE, is_transient, json_of};
use crate::core::engine::{
    Defaults, EngineFamily, EngineLoad, EngineSettings, Evidence, Flag, NIXL_CONNECTOR, NumberedAdapters,
    Pairing, Param, Role, ServerOverride, Setting,
};
use crate::core::wire::exposition::samples;
use crate::core::wire::json::{Json, Kind};
use crate::proxy::net::{FetchedReply, NetError};

/// A longer text is no label, and could be a secret or prose.
const MAX_LABEL: usize = 40;

#[derive(Default)]
pub struct ServerInfo {
    pub version: Option<String>,
    pub flags: Vec<Flag>,
    pub context: Option<u64>,
    pub cache_tokens: Option<u64>,
    pub max_sequences: Option<u64>,
    /// The number of data-parallel ranks that a request can choose among.
    pub ranks: usize,
    pub reports_cached: Option<bool>,
    pub start_marker: Option<u64>,
    /// The model's defaults, after the server's flags.
    pub model: Option<Defaults>,
    /// SGLang's `--preferred-sampling-params`.
    pub preferred: Option<Defaults>,
    pub overrides: Vec<&'static ServerOverride>,
    pub numbered_adapters: Option<NumberedAdapters>,
    pub pairing: Pairing,
    pub bootstrap_port: Option<u16>,
    /// Whether a route that is asked once for each start of the engine has yet to answer.
    pub is_incomplete: bool,
    pub other_settings: Vec<(Setting, Option<String>)>,
}

pub async fn read(
    client: &EngineClient<'_>,
    family: EngineFamily,
    scrape: &str,
    previous: Option<&Inspection>,
) -> Result<ServerInfo, NetError> {
    let was_read =
        |setting| previous.is_some_and(|previous| previous.info.running.settings.contains_key(&setting));
    match family {
        EngineFamily::Vllm => vllm(client, scrape, previous, was_read(Setting::Version)).await,
        EngineFamily::Sglang => sglang(client, previous, was_read(Setting::Version)).await,
        EngineFamily::LlamaCpp => llama_cpp(client, previous, was_read(Setting::ContextLength)).await,
        EngineFamily::Openai => Ok(ServerInfo::default()),
    }
}

async fn vllm(
    client: &EngineClient<'_>,
    scrape: &str,
    previous: Option<&Inspection>,
    has_answered: bool,
) -> Result<ServerInfo, NetError> {
    let version = client.get_again("/version", has_answered).await?;
    let start_marker =
        samples(scrape, "process_start_time_seconds").next().map(|start| start.value.to_bits());
    let previous = previous.filter(|previous| previous.start_marker == start_marker);
    let frontend = vllm_frontend(client, &version, previous).await?;
    // This route is there only in dev mode, and is slow, so it is asked once for each start of the engine.
    let mut is_incomplete = false;
    let (scheduling_policy, overrides, mut pairing) =
        match previous.filter(|previous| !previous.is_incomplete) {
            Some(previous) => (
                previous.info.running.settings.get(&Setting::SchedulingPolicy).cloned(),
                previous.info.settings().overrides.clone(),
                previous.info.settings().pairing.clone(),
            ),
            None => {
                let reply = client.get("/server_info?config_format=json").await.ok();
                is_incomplete = reply.as_ref().is_none_or(|reply| is_transient(reply.status));
                match reply.as_ref().and_then(json_of) {
                    Some(info) => (
                        label(info, "vllm_config.scheduler_config.policy"),
                        ServerOverride::shown_by(EngineFamily::Vllm, |path| info.at(path)),
                        vllm_pairing(info),
                    ),
                    None => Default::default(),
                }
            }
        };
    if pairing == Pairing::default() && scrape.contains("\nvllm:nixl_") {
        pairing.connector = Some(NIXL_CONNECTOR.into());
    }
    let cache_config = samples(scrape, "vllm:cache_config_info").next();
    let cache_label = |name| {
        let value = cache_config.as_ref()?.label(name)?.to_lowercase();
        (value != "none" && value.len() <= MAX_LABEL).then_some(value)
    };
    let cache_sizes = samples(scrape, "vllm:cache_config_info").filter_map(|rank| {
        let number = |name| rank.label(name)?.parse::<u64>().ok();
        // The product of the other two is wrong for hybrid models.
        number("kv_cache_size_tokens")
            .or_else(|| number("num_gpu_blocks")?.checked_mul(number("block_size")?))
    });
    Ok(ServerInfo {
        version: json_of(&version).and_then(|json| label(json, "version")),
        flags: frontend.into_iter().collect(),
        cache_tokens: cache_sizes.reduce(u64::saturating_add),
        ranks: EngineLoad::read(scrape, EngineFamily::Vllm).len(),
        start_marker,
        overrides,
        pairing,
        is_incomplete,
        other_settings: vec![
            (Setting::PrefixCaching, cache_label("enable_prefix_caching")),
            (Setting::BlockSize, cache_label("block_size")),
            (Setting::SchedulingPolicy, scheduling_policy),
        ],
        ..ServerInfo::default()
    })
}

fn vllm_pairing(info: Json) -> Pairing {
    let Some(config) = info.at("vllm_config").filter(|config| config.kind() == Kind::Object) else {
        return Pairing::default();
    };
    let role = label(config, "kv_transfer_config.kv_role");
    Pairing::of_vllm(label(config, "kv_transfer_config.kv_connector"), role.as_deref())
}

fn sglang_pairing(info: Json) -> Pairing {
    let role = match label(info, "disaggregation_mode").as_deref() {
        Some("prefill") => Role::Prefill,
        Some("decode") => Role::Decode,
        _ => return Pairing { role: Some(Role::Undivided), connector: None },
    };
    Pairing { role: Some(role), connector: label(info, "disaggregation_transfer_backend") }
}

/// Returns `None` for the Python front end. Both front ends report the same version.
async fn vllm_frontend(
    client: &EngineClient<'_>,
    version: &FetchedReply,
    previous: Option<&Inspection>,
) -> Result<Option<Flag>, NetError> {
    if json_of(version).is_some_and(|json| json.at("rust_frontend_version").is_some()) {
        return Ok(Some(Flag::Rust));
    }
    if version.headers.get("server").is_some_and(|server| server == "uvicorn") {
        return Ok(None);
    }
    if let Some(previous) = previous {
        let flags = &previous.info.settings().dialect.engine.flags;
        return Ok([Flag::Rust, Flag::UnknownFrontend].into_iter().find(|flag| flags.contains(flag)));
    }
    // Before 0.36, which names its front end above, only the Python one has this route. It refuses an empty request.
    Ok(match client.fetch("/v1/messages", Some("{}".into()), INFO_DEADLINE).await?.status {
        StatusCode::NOT_IMPLEMENTED => Some(Flag::Rust),
        StatusCode::BAD_REQUEST => None,
        _ => Some(Flag::UnknownFrontend),
    })
}

async fn sglang(
    client: &EngineClient<'_>,
    previous: Option<&Inspection>,
    has_answered: bool,
) -> Result<ServerInfo, NetError> {
    let mut reply = client.get_again("/server_info", has_answered).await?;
    if reply.status == StatusCode::NOT_FOUND {
        reply = client.get_again("/get_server_info", has_answered).await?;
    }
    let Some(info) = json_of(&reply) else { return Ok(ServerInfo::default()) };
    let switch = |name| info.at(name).and_then(Json::bool);
    let number = |name| info.at(name).and_then(Json::u64);
    let flags = [
        (Flag::Rust, label(info, "frontend").as_deref() == Some("rust")),
        (Flag::Speculative, info.at("speculative_algorithm").is_some()),
        (Flag::ReasoningParser, info.at("reasoning_parser").is_some()),
        (Flag::Deterministic, switch("enable_deterministic_inference") == Some(true)),
        (Flag::Nondeterministic, switch("enable_deterministic_inference") == Some(false)),
        (Flag::AutoTruncate, switch("allow_auto_truncate") == Some(true)),
        (Flag::UsageByDefault, switch("stream_response_default_include_usage") == Some(true)),
        (Flag::Priority, switch("enable_priority_scheduling") == Some(true)),
        (Flag::LowPriorityFirst, switch("schedule_low_priority_values_first") == Some(true)),
        (
            Flag::UnsaltedCache,
            switch("enable_flexkv") == Some(true)
                || label(info, "radix_cache_backend").as_deref() == Some("flexkv"),
        ),
    ];
    let preferred = match info.at("preferred_sampling_params") {
        // Older releases give the flag's text, and not an object.
        Some(given) if given.kind() == Kind::String => given.str().map(String::from),
        Some(given) => Some(given.raw().to_owned()),
        None => Some("{}".into()),
    };
    let start_marker =
        info.at("startup_time").or(info.at("random_seed")).map(|marker| xxh3_64(marker.raw().as_bytes()));
    let (overrides, is_incomplete) = match same_start(previous, start_marker) {
        Some(previous) => (previous.overrides.clone(), false),
        None => sglang_overrides(client, info).await,
    };
    let ranks = number("dp_size").unwrap_or(1);
    let ignores_model_defaults = label(info, "sampling_defaults").as_deref() == Some("openai");
    Ok(ServerInfo {
        version: label(info, "version"),
        flags: flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).collect(),
        context: number("max_req_len"),
        cache_tokens: number("max_total_num_tokens").map(|tokens| tokens.saturating_mul(ranks)),
        max_sequences: sglang_max_sequences(info, ranks),
        ranks: ranks as usize,
        reports_cached: switch("enable_cache_report"),
        start_marker,
        overrides,
        numbered_adapters: None,
        pairing: sglang_pairing(info),
        bootstrap_port: number("disaggregation_bootstrap_port").and_then(|port| port.try_into().ok()),
        is_incomplete,
        model: ignores_model_defaults.then(|| Defaults::unset(Evidence::Probed)),
        preferred: preferred
            .and_then(|text| Defaults::read(Json::parse(text.as_bytes()).ok()?, Evidence::Probed).ok()),
        other_settings: vec![
            (Setting::PrefixCaching, switch("disable_radix_cache").map(|disabled| (!disabled).to_string())),
            (Setting::BlockSize, number("page_size").map(|size| size.to_string())),
            (Setting::SchedulingPolicy, label(info, "schedule_policy")),
        ],
    })
}

/// The scheduler's own figure may be below the flag's, which is for all ranks together.
fn sglang_max_sequences(server: Json, ranks: u64) -> Option<u64> {
    let scheduler = server.at("internal_states").into_iter().flat_map(Json::items).next();
    let own = scheduler.and_then(|state| state.at("effective_max_running_requests_per_dp")?.u64());
    own.or_else(|| server.at("max_running_requests")?.u64()?.checked_div(ranks))
}

/// Also returns whether the model's route has yet to answer.
async fn sglang_overrides(
    client: &EngineClient<'_>,
    server: Json<'_>,
) -> (Vec<&'static ServerOverride>, bool) {
    let reply = client.get("/model_info").await.ok().filter(|reply| !is_transient(reply.status));
    let model = reply.as_ref().and_then(json_of);
    let overrides =
        ServerOverride::shown_by(EngineFamily::Sglang, |path| match path.strip_prefix("model_info.") {
            Some(path) => model?.at(path),
            None => server.at(path),
        });
    (overrides, reply.is_none())
}

async fn llama_cpp(
    client: &EngineClient<'_>,
    previous: Option<&Inspection>,
    has_answered: bool,
) -> Result<ServerInfo, NetError> {
    let reply = client.get_again("/props", has_answered).await?;
    let Some(props) = json_of(&reply) else { return Ok(ServerInfo::default()) };
    let params = props.at("default_generation_settings.params");
    let mut model = params.and_then(|params| Defaults::read(params, Evidence::Probed).ok());
    if let Some(model) = &mut model {
        // llama.cpp shows no limit here even when it has one.
        model.0[Param::MaxTokens] = None;
    }
    let start_marker = props.at("media_marker").map(|marker| xxh3_64(marker.raw().as_bytes()));
    // This route waits for a turn between two batches, so it is asked only until it has answered.
    let numbered_adapters = match same_start(previous, start_marker) {
        Some(previous) => previous.numbered_adapters,
        None => llama_cpp_adapters(client).await,
    };
    Ok(ServerInfo {
        version: label(props, "build_info"),
        flags: filters_after_temperature(params).then_some(Flag::TemperatureFirst).into_iter().collect(),
        overrides: ServerOverride::shown_by(EngineFamily::LlamaCpp, |path| props.at(path)),
        numbered_adapters,
        is_incomplete: numbered_adapters.is_none(),
        context: props.at("default_generation_settings.n_ctx").and_then(Json::u64),
        max_sequences: props.at("total_slots").and_then(Json::u64),
        start_marker,
        model,
        ..ServerInfo::default()
    })
}

fn filters_after_temperature(params: Option<Json>) -> bool {
    let chain = params.and_then(|params| params.at("samplers")).into_iter().flat_map(Json::items);
    let mut later = chain.filter_map(Json::str).skip_while(|name| name != "temperature");
    later.any(|name| ["top_p", "min_p"].contains(&&*name))
}

async fn llama_cpp_adapters(client: &EngineClient<'_>) -> Option<NumberedAdapters> {
    let reply = client.get("/lora-adapters").await.ok().filter(|reply| !is_transient(reply.status))?;
    let adapters = json_of(&reply).into_iter().flat_map(Json::items);
    let scales = adapters.map(|adapter| adapter.at("scale").and_then(Json::f64).unwrap_or_default());
    Some(NumberedAdapters::of(&Vec::from_iter(scales)))
}

/// Returns the settings that were read in full earlier, if the engine shows that it has not restarted since.
fn same_start(previous: Option<&Inspection>, start_marker: Option<u64>) -> Option<&EngineSettings> {
    let previous =
        previous.filter(|previous| start_marker.is_some() && previous.start_marker == start_marker)?;
    (!previous.is_incomplete).then(|| &**previous.info.settings())
}

fn label(json: Json, path: &str) -> Option<String> {
    json.at(path)?.str().filter(|text| text.len() <= MAX_LABEL).map(Into::into)
}
