//! `tokenweir replay`: sends captured requests again as they ran, and says whether the answers are the same.

mod output;

use std::path::PathBuf;
use std::time::Duration;

use self::output::{Tally, describe};
use super::audit::{Log, LogSources, RequestFilter, RequestScanner};
use super::probe::bearer;
use super::{BoxError, CommandResult, Exit, block_on, print, print_note, printable};
use crate::core::config::BaseUrl;
use crate::core::engine::Engine;
use crate::core::record::view::RequestView;
use crate::core::replay::endpoint_of;
use crate::proxy::audit::{SkippedLines, for_each_line, look_up};
use crate::proxy::net::HttpClient;
use crate::tools::probe::ProbeTarget;
use crate::tools::replay::{Replayer, Verdict};

#[derive(clap::Args)]
// One folder a flag, so that the id may follow it.
#[command(override_usage = "tokenweir replay [OPTIONS] <ID | FILTERS | --against URL>")]
#[command(mut_arg("dirs", |dirs| dirs.num_args(1)))]
pub struct Args {
    /// Any id of one request. With filters or --against in its place, many are replayed
    #[arg(conflicts_with = "RequestFilter", required_unless_present_any = ["RequestFilter", "against"])]
    id: Option<String>,
    #[command(flatten)]
    log: LogSources,
    /// The captured content [default: the configuration's, or content]
    #[arg(long, value_name = "DIR")]
    content: Option<PathBuf>,
    /// The engine to send them to [default: the backend that each ran on]
    // This is not a `BaseUrl`, because clap would echo a bad one, password and all.
    #[arg(long, value_name = "URL")]
    against: Option<String>,
    /// The model to ask for [default: the one that ran]
    #[arg(long, value_name = "NAME")]
    served_as: Option<String>,
    /// The engine behind --against: vllm, sglang, llama_cpp or openai [default: what /v1/models shows, else the one that ran]
    #[arg(long, value_name = "NAME", requires = "against")]
    engine: Option<Engine>,
    /// The environment variable that holds the engine's API key [default: the pool's, with --config and without --against]
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// The most requests to replay
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    /// How long to wait for each reply
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
    /// Print a line of JSON for each request, with both answers
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: RequestFilter,
}

pub fn run(args: Args) -> CommandResult {
    let log = args.log.open()?;
    let content = args.content.or(log.content_dir()).unwrap_or("content".into());
    if !content.is_dir() {
        let folder = content.display();
        return Err(format!("there is no content folder {folder}; name it with --content or --config. Only what [audit.content] has captured can be replayed").into());
    }
    let mut replayer = Replayer {
        client: log.config.as_ref().map_or_else(HttpClient::new, HttpClient::under),
        content,
        against: args.against.as_deref().map(str::parse::<BaseUrl>).transpose()?,
        engine: args.engine,
        served_as: args.served_as,
        authorization: args.api_key_env.as_deref().map(bearer).transpose()?,
        config: log.config.as_ref(),
        timeout: Duration::from_secs(args.timeout),
    };
    let lines = match &args.id {
        Some(id) => vec![find_one(id, &log)?],
        None => find_many(args.filter, &log, &replayer, args.limit as usize)?,
    };
    block_on(async {
        if let (Some(url), None) = (replayer.against.clone(), &replayer.engine) {
            let (client, authorization) = (replayer.client.clone(), replayer.authorization.clone());
            let listed = ProbeTarget { client, url, authorization, timeout: replayer.timeout }.models();
            replayer.engine = listed.ok().and_then(|listed| listed.engine).map(Engine::new);
        }
        let mut tally = Tally::default();
        for (record, number) in lines.iter().filter_map(|line| RequestView::parse(line).ok()?).zip(1..) {
            let replay = replayer.replay(&record).await;
            if args.id.is_some() && replay.verdict == Verdict::Refused {
                return Err(printable(&format!(
                    "{} cannot be replayed: {}",
                    replay.id,
                    replay.notes.join("; ")
                ))
                .into());
            }
            tally.add(replay.verdict);
            let progress =
                if args.id.is_some() { String::new() } else { format!("[{number}/{}] ", lines.len()) };
            if args.json {
                print(serde_json::to_string(&replay)?)?;
            }
            match (args.json, args.id.is_some()) {
                (true, true) => {}
                (true, false) => print_note(format_args!("{progress}{}", describe(&replay, false))),
                (false, is_alone) => print(format_args!("{progress}{}", describe(&replay, is_alone)))?,
            }
        }
        match (args.id.is_none(), args.json) {
            (true, true) => print_note(&tally),
            (true, false) => print(&tally)?,
            (false, _) => {}
        }
        Ok(if tally.are_all_same() { Exit::Fine } else { Exit::Findings })
    })
}

/// Returns the line of the one request that has this id.
fn find_one(id: &str, log: &Log) -> Result<String, BoxError> {
    let found = look_up(id, Some(SkippedLines::default()), |visit| for_each_line(&log.dirs, visit))?;
    // A request's copies are found with it, and so are those that only read its response.
    let mut requests = Vec::from_iter(found.requests());
    let ids = Vec::from_iter(requests.iter().map(|request| request.id.to_string()));
    requests.retain(|request| request.mirror.as_ref().is_none_or(|mirror| !ids.contains(&mirror.original)));
    if requests.len() > 1 {
        requests.retain(|request| request.surface.known().is_some_and(|surface| surface.generates()));
    }
    let own = |request: &RequestView| {
        found.lines.iter().find(|line| line.owner == *request.id).map(|line| line.text.clone())
    };
    match &requests[..] {
        [] => Err(format!("no request has the id {:.200}", printable(id)).into()),
        [only] => Ok(own(only).unwrap_or_default()),
        many => {
            let ids = Vec::from_iter(many.iter().map(|request| printable(&request.id))).join(", ");
            Err(format!("several requests have this id; choose one of {ids}").into())
        }
    }
}

/// Returns the lines of the first requests that pass the filter and were captured.
fn find_many(
    filter: RequestFilter,
    log: &Log,
    replayer: &Replayer,
    limit: usize,
) -> Result<Vec<String>, BoxError> {
    let mut scanner = RequestScanner::new(filter, log)?;
    let (mut lines, mut uncaptured, mut beyond_limit) = (Vec::new(), 0_u64, 0_u64);
    for_each_line(&log.dirs, |location, raw_line| {
        scanner.scan(location, raw_line, |line, request, _| {
            if endpoint_of(request).is_err() || request.mirror.is_some() {
                return Ok(());
            }
            if !replayer.capture_path(request).is_some_and(|path| path.exists()) {
                uncaptured += 1;
            } else if lines.len() == limit {
                beyond_limit += 1;
            } else {
                lines.push(line.to_owned());
            }
            Ok(())
        })
    })?;
    scanner.finish(Ok(()))?;
    for (count, why) in
        [(uncaptured, "were not captured, or have been erased"), (beyond_limit, "are beyond --limit")]
    {
        if count > 0 {
            print_note(format_args!("requests that match and {why}: {count}"));
        }
    }
    if lines.is_empty() {
        return Err("no captured request matches".into());
    }
    Ok(lines)
}
