//! `tokenweir explain`.

use std::path::PathBuf;
use std::sync::Arc;

use http::{HeaderName, HeaderValue, Request, Uri};
use jiff::Timestamp;
use serde::Serialize;

use super::{CommandResult, Exit, files, print, printable, table};
use crate::core::config::{Overrides, Source, base_of};
use crate::core::engine::{Defaults, Engine, Evidence, Param, Value};
use crate::core::experiment::Stops;
use crate::core::explain::{Caveat, Explanation, TrialRequest, explain, parse_header};
use crate::core::fleet::FleetView;
use crate::core::record::{FORMAT, RequestRecord, Time};
use crate::core::request::Credentials;
use crate::core::sampling::{Action, CacheIsolation, ParamDecision, Rewrite};
use crate::proxy::audit;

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
    path: Uri,
    /// A header of the request; repeat it for more
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The name of the key that sends it, in place of a secret or token in a header
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Print the request's record, with the body that would be sent
    #[arg(long)]
    json: bool,
    /// A file with the request's body, or - for standard input
    body: PathBuf,
}

#[derive(Serialize)]
struct JsonOutput {
    v: u32,
    #[serde(flatten)]
    record: RequestRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    caveats: Vec<Caveat>,
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    parse_header(text).ok_or("write it like 'x-user-id: 42'")
}

pub fn run(args: Args) -> CommandResult {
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
    let declared = declared.transpose()?;
    let text = files::text(&args.body)?;
    // A digest matches the log's only under the log's secret.
    let digest_key = config.audit.key.unwrap_or(blake3::hash(b""));
    let fleet = FleetView::assumed(Arc::new(config), args.engine.as_ref(), declared.as_ref());
    let (mut head, ()) = Request::post(args.path).body(())?.into_parts();
    head.headers.extend(args.headers);
    let trial = TrialRequest {
        head,
        credentials: args.key.map_or(Credentials::InHeaders, Credentials::KeyName),
        body: text.clone().into(),
        time: Time(Timestamp::now()),
        admission: Ok(()),
    };
    let mut explanations =
        explain(&Arc::new(fleet), trial, Stops::NONE, &|text| audit::digest(&digest_key, text));
    let Explanation { record, body, caveats, .. } = explanations.remove(0);
    let is_sent = record.error.is_none();
    if args.json {
        let body = if is_sent { Some(body.unwrap_or(text)) } else { None };
        print(serde_json::to_string(&JsonOutput { v: FORMAT, record, body, caveats })?)?;
    } else {
        print(describe(&record, &explanations))?;
        for Caveat::NoPrompt(message) | Caveat::NearContextEnd(message) in caveats {
            print(format_args!("note: {message}"))?;
        }
    }
    Ok(if is_sent { Exit::Fine } else { Exit::Findings })
}

/// Describes one explanation. `others` are the explanations for the model's other pools.
fn describe(record: &RequestRecord, others: &[Explanation]) -> String {
    let mut lines = Vec::new();
    if let Some(engine) = &record.engine {
        let mode = record.mode.map_or("unknown".into(), |mode| mode.to_string());
        lines.push(format!("{} on {engine}; mode: {mode}; sampling: {}\n", record.path, record.sampling));
        let rows = record.params.iter().map(|(param, decision)| row(param, decision, record.error.is_none()));
        lines.push(table(&["parameter", "requested", "sent", "effective", "why"], rows));
    }
    if let Some(pool) = &record.pool {
        for other in others {
            let relation = if other.chosen.is_empty() { "is passed over" } else { "may get it too" };
            let other_pool = other.record.pool.as_deref().unwrap_or_default();
            lines.push(format!("this is on pool `{pool}`; pool `{other_pool}` {relation}"));
        }
    }
    for (name, exposure) in &record.experiments {
        let arm = exposure.arm.as_ref().map_or("not enrolled".into(), |arm| format!("arm {arm}"));
        lines.push(format!("experiment {name}: {arm} ({})", <&str>::from(exposure.reason)));
    }
    if let Some(served) = record.served_model.as_deref().filter(|served| base_of(served).is_some()) {
        lines.push(printable(&format!("the engine is asked for the weights {served}")));
    }
    if let Some(leg) = &record.prefill {
        lines.push(match leg.skipped {
            None => format!("prefill: on a worker of pool `{}`", leg.pool),
            Some(why) => format!("prefill: on the decode worker itself ({})", <&str>::from(why)),
        });
    }
    lines.extend(describe_isolation(record));
    if !record.edits.is_empty() {
        lines.push(format!("also edited: {}", record.edits.join(", ")));
    }
    lines.extend(record.warnings.iter().map(|warning| printable(&format!("warning: {}", warning.message))));
    if let Some(failure) = &record.error {
        lines.push(printable(&format!(
            "refused with {}: {}",
            failure.cause.status().as_u16(),
            failure.told()
        )));
    }
    lines.join("\n")
}

fn describe_isolation(record: &RequestRecord) -> impl Iterator<Item = String> {
    let cache = record.cache.as_ref().map(|cache| match (cache.isolation, &cache.group, &record.key) {
        (CacheIsolation::Salted, Some(group), _) => format!("cache: salted for the group `{group}`"),
        (CacheIsolation::Salted, None, Some(key)) => printable(&format!("cache: salted for the key `{key}`")),
        (CacheIsolation::Salted, None, None) => "cache: salted for anonymous callers".into(),
        (CacheIsolation::ReuseOff, ..) => "cache: reuse is switched off, as the engine has no salt".into(),
        (CacheIsolation::Unsalted, ..) => {
            "cache: shared with other keys, as the engine has no salt here".into()
        }
    });
    let priority = record.priority.map(|priority| {
        let asked =
            priority.requested.map(|value| format!("; the client asked for {value}")).unwrap_or_default();
        let sent = priority.sent.map_or("none".into(), |value| value.to_string());
        format!("priority: the key has {}{asked}; the engine is sent {sent}", priority.key)
    });
    cache.into_iter().chain(priority)
}

fn row(param: Param, decision: &ParamDecision, is_sent: bool) -> Vec<String> {
    let cell =
        |value: &Option<Value>, absent: &str| value.as_ref().map_or(absent.to_owned(), Value::to_string);
    vec![
        param.to_string(),
        cell(&decision.requested, "-"),
        cell(&decision.sent, "-"),
        cell(&decision.effective, if is_sent { "unknown" } else { "-" }),
        if is_sent {
            why(param, decision)
        } else {
            decision.action.map(|action| action.to_string()).unwrap_or_default()
        },
    ]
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
