//! `tokenweir explain`.

use std::path::PathBuf;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Method};
use jiff::Timestamp;
use serde::Serialize;

use super::{Exit, Ran, files, print, printable, table};
use crate::core::config::{Config, Overrides, Source};
use crate::core::engine::{
    Defaults, Dialect, Endpoint, Engine, EngineFamily, EngineSettings, Evidence, Failure, Outcome, Param,
    Surface, Value,
};
use crate::core::experiment::{self, BackendClass, ExperimentRequest, Treatment, enrol};
use crate::core::record::{RequestRecord, Time, clip};
use crate::core::sampling::{Action, ParamDecision, RequestBody, Rewrite, RuleContext, SamplingPlan};
use crate::proxy::gateway::{self, Caller, Wanted};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration; without it there are no rules
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// vllm, sglang, llama_cpp or openai; or the like of vllm@0.35.0 and sglang@1.0.1+rust [default: the pool's, else vllm]
    #[arg(long)]
    engine: Option<Engine>,
    /// The engine's defaults [default: the pool's]
    #[arg(long, value_name = "FILE")]
    generation_config: Option<PathBuf>,
    /// The path that the request goes to
    #[arg(long, default_value = "/v1/chat/completions")]
    path: String,
    /// A header of the request; repeat it for more
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Print the request's record, with the body that would be sent
    #[arg(long)]
    json: bool,
    /// A file with the request's body, or - for standard input
    body: PathBuf,
}

#[derive(Serialize)]
struct Explained {
    v: u32,
    #[serde(flatten)]
    record: RequestRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
}

pub fn run(args: Args) -> Ran {
    let config = match files::load(args.config.as_deref(), &Overrides::default())? {
        Ok(config) => config,
        Err(error) => {
            eprintln!("{error}");
            return Ok(Exit::Findings);
        }
    };
    let declared = args.generation_config.as_deref().map(|path| {
        Defaults::declared(&files::text(path)?).map_err(|why| format!("{}: {why}", path.display()))
    });
    let (declared, text) = (declared.transpose()?, files::text(&args.body)?);
    let surface = Endpoint::find(&args.path).map_or(Surface::Other, |endpoint| endpoint.surface);
    let mut record =
        RequestRecord::new("explain".into(), Time(Timestamp::now()), &config.digest, surface, &args.path);
    record.outcome = Outcome::Ok;
    let sent = explain(&args, &config, declared.as_ref(), &text, &mut record)
        .inspect_err(|failure| record.fail(failure));
    record.params.seal(|text| digest(&config, text));
    if args.json {
        let explained = Explained { v: crate::proxy::audit::FORMAT, record, body: sent.clone().ok() };
        print(serde_json::to_string(&explained)?)?;
    } else {
        print(describe(&record, &sent))?;
    }
    Ok(if sent.is_ok() { Exit::Fine } else { Exit::Findings })
}

/// Returns the body that would be sent.
fn explain(
    args: &Args,
    config: &Config,
    declared: Option<&Defaults>,
    text: &str,
    record: &mut RequestRecord,
) -> Result<String, Failure> {
    let headers = HeaderMap::from_iter(args.headers.clone());
    let caller = Caller::of(config, &headers)?;
    record.key = caller.name.map(str::to_owned);
    let endpoint = gateway::endpoint(config, &Method::POST, &args.path)?;
    record.governed = endpoint.surface != Surface::Other;
    gateway::has_plan(config, endpoint, text.as_bytes())?;
    let request = RequestBody::read(endpoint, text.as_bytes())?;
    gateway::refuse_rank(config, &request)?;
    let name = request.model()?;
    (record.model, record.stream) = (name.as_deref().map(clip), request.streams());
    let wanted = Wanted::of(config, caller, name.as_deref(), |_| true)?;
    let venue = |wanted: &Wanted| {
        let pool =
            config.pools.iter().find(|(name, _)| wanted.pools.is_none_or(|pools| pools.contains(name)));
        let engine = args
            .engine
            .clone()
            .or(pool.and_then(|(_, pool)| pool.engine.clone()))
            .unwrap_or(Engine::new(EngineFamily::Vllm));
        let settings = EngineSettings::new(
            Arc::new(Dialect::of(engine)),
            declared.or(pool.and_then(|(_, pool)| pool.declared.as_ref())),
        );
        BackendClass {
            pool: pool.map(|(name, _)| name.clone()).unwrap_or_default(),
            served: wanted.served.clone(),
            settings: Arc::new(settings),
        }
    };
    let mut policy =
        RuleContext { model: wanted.model, key: caller.key, strict: config.strict, ..RuleContext::default() };
    let traffic = ExperimentRequest {
        request: &request,
        headers: &headers,
        model: &wanted.names(name.as_deref()),
        key: caller.name,
        policy: &policy,
    };
    let enrolments = enrol(config, &traffic, |arms| Some(vec![venue(&wanted.under(arms))]))?;
    record.experiments = experiment::apply(&enrolments, &headers, &mut policy, |unit| digest(config, unit));
    let wanted = wanted.under(&Treatment::of(&enrolments));
    let BackendClass { pool, served, settings } = venue(&wanted);
    (record.pool, record.engine) =
        (Some(pool).filter(|pool| !pool.is_empty()), Some(settings.dialect.engine.to_string()));
    (record.served_model, policy.served_as) =
        (served.as_deref().map(clip), wanted.renaming(endpoint, name.as_deref()));
    let plan = SamplingPlan::new(&request, &policy, &settings);
    record.follow(&plan);
    match plan.refusal {
        Some(refusal) => Err(refusal),
        None => Ok(plan
            .body(&request)
            .map_or_else(|| text.to_owned(), |body| String::from_utf8_lossy(&body.into_vec()).into_owned())),
    }
}

/// It matches the log's only under the log's secret.
fn digest(config: &Config, text: &[u8]) -> String {
    crate::proxy::audit::digest(&config.audit.key.unwrap_or(blake3::hash(b"")), text)
}

fn describe(record: &RequestRecord, sent: &Result<String, Failure>) -> String {
    let mut lines = Vec::new();
    if let Some(engine) = &record.engine {
        let mode = record.mode.map_or("unknown".into(), |mode| mode.to_string());
        lines.push(format!("{} on {engine}; mode: {mode}; sampling: {}\n", record.path, record.sampling));
        let cell =
            |value: &Option<Value>, absent: &str| value.as_ref().map_or(absent.to_owned(), Value::to_string);
        let row = |(param, decision): (Param, &ParamDecision)| {
            let (effective, why) = if sent.is_ok() {
                ("unknown", why(param, decision))
            } else {
                ("-", decision.action.map(|action| action.to_string()).unwrap_or_default())
            };
            vec![
                param.to_string(),
                cell(&decision.requested, "-"),
                cell(&decision.sent, "-"),
                cell(&decision.effective, effective),
                why,
            ]
        };
        lines.push(table(
            &["parameter", "requested", "sent", "effective", "why"],
            record.params.iter().map(row),
        ));
    }
    for (name, exposure) in &record.experiments {
        let arm = exposure.arm.as_ref().map_or("not enrolled".into(), |arm| format!("arm {arm}"));
        lines.push(format!("experiment {name}: {arm} ({})", <&str>::from(exposure.reason)));
    }
    if !record.edits.is_empty() {
        lines.push(format!("also edited: {}", record.edits.join(", ")));
    }
    lines.extend(record.warnings.iter().map(|warning| printable(&format!("warning: {}", warning.message))));
    lines.extend(sent.as_ref().err().map(|failure| {
        printable(&format!("refused with {}: {}", failure.cause.status().as_u16(), failure.told()))
    }));
    lines.join("\n")
}

fn why(param: Param, decision: &ParamDecision) -> String {
    let ParamDecision { source, action, evidence, rewrite, would, .. } = decision;
    let mut why = match (source, action) {
        (_, Some(Action::Ignored)) => "the engine ignores it here".into(),
        (Source::Engine, _) if *evidence == Evidence::Unknown => {
            "the engine's default; --generation-config gives it".into()
        }
        (Source::Engine, _) => "the engine's default".into(),
        (Source::Client, Some(action)) => format!("the client's, {action}"),
        (Source::Client, None) => "the client's".into(),
        (source, action) => format!("{} by the {source}", action.unwrap_or(Action::Forced)),
    };
    why += match rewrite {
        Some(Rewrite::Greedy) => "; sampling is greedy",
        Some(Rewrite::BeamSearch) => "; beam search drops it",
        Some(_) => "; the engine rewrites it",
        None if *evidence != Evidence::Unknown || *source == Source::Engine => "",
        None if matches!(param, Param::TopP | Param::TopK | Param::MinP) => {
            "; it holds only if the temperature is above 0"
        }
        None if param == Param::MaxTokens => "; the server may cap it",
        None => "; see the warnings",
    };
    match would {
        Some(would) => format!(
            "{why}; shadow: {}{}",
            would.action,
            would.value.as_ref().map(|value| format!(" to {value}")).unwrap_or_default()
        ),
        None => why,
    }
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse = |(name, value): (&str, &str)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?));
    text.split_once(':').and_then(parse).ok_or("write it like 'x-user-id: 42'")
}
