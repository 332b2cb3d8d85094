//! `tokenweir init`: a first configuration, from one inspection of each backend.

mod draft;
mod expect;
mod pools;
mod presets;
mod text;
mod weights;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::time::{sleep, timeout};

use self::draft::ConfigDraft;
use self::pools::BackendGroup;
use self::text::{escape_invisible, quoted};
use self::weights::{NoReference, Reference, take_reference};
use super::announce::{AnnouncingTransport, GatewayArgs};
use super::{CommandResult, Exit, block_on, files, print, print_note};
use crate::core::config::{BaseUrl, Config, Outside, Overrides, Pool, time};
use crate::core::fleet::BackendInfo;
use crate::core::sampling::review;
use crate::proxy::backends::{EngineClient, inspect_once};
use crate::proxy::net::{RestartSigns, Transport};

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// An engine's address; repeat it for more
    // Not a `BaseUrl`: clap would echo a bad one, password and all.
    #[arg(long = "backend", value_name = "URL", required = true, num_args = 1..)]
    backends: Vec<String>,
    /// The environment variable that holds the engines' API key. The file names it, and never holds the key
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// The file to write, or - for standard output
    #[arg(long, value_name = "FILE", default_value = "gateway.toml")]
    output: PathBuf,
    /// Write only a fingerprint of the backends' weights, for a pool's expect.weights
    #[arg(long, requires = "output")]
    weights_only: bool,
    /// Replace the files if they exist
    #[arg(long)]
    force: bool,
    /// Wait this long, such as 10min, for engines that are still loading their model
    #[arg(long, value_name = "TIME", value_parser = |text: &str| time(text, Duration::from_secs(1)))]
    wait: Option<Duration>,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub fn run(args: Args) -> CommandResult {
    let file = if args.output == Path::new("-") { None } else { Some(args.output.as_path()) };
    if let Some(path) = file
        && !args.force
        && path.symlink_metadata().is_ok()
    {
        return Err(
            format!("{} exists; --force replaces it, and --output names another", path.display()).into()
        );
    }
    let mut urls = args.backends.iter().map(|url| url.parse()).collect::<Result<Vec<BaseUrl>, _>>()?;
    let mut distinct = BTreeSet::new();
    urls.retain(|url| distinct.insert(url.clone()));
    let api_key = args.api_key_env.map(|name| format!("api_key = {}", quoted(&format!("env:{name}"))));
    let pool =
        parse_pool(api_key.as_deref().unwrap_or_default()).map_err(|why| format!("--api-key-env: {why}"))?;
    block_on(async {
        let client = args.gateway.transport(None)?;
        if let Some(wait) = args.wait {
            join_all(urls.iter().map(|url| timeout(wait, loaded(&client, url, &pool)))).await;
        }
        let mut reachable = Vec::new();
        let mut left_out = Vec::new();
        let mut paused = Vec::new();
        for url in urls {
            match read(&client, &url, &pool).await {
                Ok((info, is_paused)) => {
                    paused.extend(is_paused.then(|| url.clone()));
                    reachable.push((url, info));
                }
                Err(why) => left_out.push(format!("{url} is left out: {why}")),
            }
        }
        for why in &left_out {
            print_note(format_args!("finding: {}", escape_invisible(why)));
        }
        if reachable.is_empty() {
            let hint =
                if args.wait.is_none() { "; --wait 10min waits for engines that are loading" } else { "" };
            return Err(format!("no backend could be read, so nothing was written{hint}").into());
        }
        let mut exit = if left_out.is_empty() { Exit::Fine } else { Exit::Findings };
        if args.weights_only {
            let text = take_reference(&client, &pool, &reachable, &paused).await;
            let text =
                text.map_err(|why| format!("{}; nothing was written", escape_invisible(&why.to_string())))?;
            note_untold_gateway(&client);
            write_or_print(file, &text, args.force)?;
            if let Some(path) = file {
                print(format_args!("wrote {}", path.display()))?;
            }
            return Ok(exit);
        }
        let mut groups = BackendGroup::all(reachable);
        // A device such as /dev/stdout has no folder of the user's around it.
        let regular_file = file.filter(|path| !path.starts_with("/dev") && !path.starts_with("/proc"));
        for group in &mut groups {
            group.reference = match regular_file {
                _ if !pool.measure => Err(NoReference::NotTaken("measuring is off")),
                None => Err(NoReference::NotTaken("the output is not a file")),
                Some(path) => (take_reference(&client, &pool, &group.backends, &paused).await)
                    .map(|text| Reference::beside(path, &group.name, text, args.force)),
            };
        }
        note_untold_gateway(&client);
        let references = Vec::from_iter(groups.iter().filter_map(|group| group.reference.as_ref().ok()));
        let draft = ConfigDraft::new(&groups, &left_out, api_key.as_deref());
        let config = parse(&draft.text, &references).map_err(|why| {
            format!("what the backends report makes no valid configuration: {}", escape_invisible(&why))
        })?;
        for reference in &references {
            let path = reference.path(&args.output);
            write_or_print(Some(&path), &reference.text, args.force)?;
            print_note(format_args!(
                "note: {} has a fingerprint of the weights; keep it beside the configuration.",
                path.display()
            ));
        }
        write_or_print(file, &draft.text, args.force)?;
        let findings = findings(&config, &groups);
        if !findings.is_empty() {
            exit = Exit::Findings;
        }
        for note in &draft.notes {
            print_note(format_args!("note: {}", escape_invisible(note)));
        }
        for finding in &findings {
            print_note(format_args!("finding: {}", escape_invisible(finding)));
        }
        if let Some(path) = file.map(Path::display) {
            print(format_args!(
                "wrote {path}: pools: {}, models: {}. Read it, and then:\n  tokenweir check --config {path} --live\n  tokenweir serve --config {path}",
                config.pools.len(),
                config.models.len()
            ))?;
        }
        Ok(exit)
    })
}

/// Resolves once the engine has finished loading. A refusal of our key shows that too.
async fn loaded(transport: &dyn Transport, url: &BaseUrl, pool: &Pool) {
    let engine = EngineClient { transport, url, pool, restart_signs: &RestartSigns::default() };
    let is_loaded = async || {
        let status = engine.fetch("/v1/models", None, REPLY_TIMEOUT).await.ok().map(|reply| reply.status);
        // SGLang lists its model during its warm-up, and is not healthy until that has ended.
        status.is_some_and(|status| !status.is_server_error())
            && engine.get("/health").await.is_ok_and(|reply| !reply.status.is_server_error())
    };
    if !is_loaded().await {
        print_note(format_args!("waiting for {url}"));
        while !is_loaded().await {
            sleep(ASK_AGAIN_AFTER).await;
        }
    }
}

fn note_untold_gateway(transport: &AnnouncingTransport) {
    if let Some(message) = transport.failure() {
        print_note(format_args!("note: {message}"));
    }
}

/// Inspects one backend, and also returns whether it is paused. The error says why it is left out: it does not answer, or it lists no model.
async fn read(client: &dyn Transport, url: &BaseUrl, pool: &Pool) -> Result<(BackendInfo, bool), String> {
    let key = pool.authorization.as_ref();
    let engine = EngineClient { transport: client, url, pool, restart_signs: &RestartSigns::default() };
    let listing = engine.fetch("/v1/models", None, REPLY_TIMEOUT).await;
    let status = listing.map_err(|error| error.to_string())?.status;
    if !status.is_success() {
        let hint = match (status, key) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => {
                "; if it needs a key, give --api-key-env NAME"
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                "; it does not take the key from --api-key-env"
            }
            _ => "",
        };
        return Err(format!("/v1/models answers {status}{hint}"));
    }
    let inspection = inspect_once(client, url, pool).await.map_err(|error| error.to_string())?;
    if inspection.info.model_names().is_empty() {
        return Err("/v1/models lists no model".into());
    }
    Ok((BackendInfo::clone(&inspection.info), inspection.is_paused))
}

/// Returns the findings that `check --live` will report, whatever the configuration says.
fn findings(config: &Config, groups: &[BackendGroup]) -> Vec<String> {
    let mut all = Vec::new();
    for group in groups {
        if let Err(why @ NoReference::Differ { .. }) = &group.reference {
            all.push(why.to_string());
        }
        for (url, info) in &group.backends {
            // The backends of a group are alike, so none needs its peers.
            let found = info
                .findings(config, &group.name, &[], &review(config, &group.name, info.settings()))
                .into_iter();
            all.extend(found.filter_map(|(_, message)| Some(format!("{url}: {}", message?))));
        }
    }
    all
}

fn write_or_print(file: Option<&Path>, text: &str, replace: bool) -> Result<(), String> {
    match file {
        Some(path) => {
            write(path, text, replace).map_err(|error| format!("cannot write {}: {error}", path.display()))
        }
        None => print(text.trim_end()).map_err(|error| error.to_string()),
    }
}

fn write(path: &Path, text: &str, replace: bool) -> io::Result<()> {
    // The file may have appeared while the backends were inspected.
    let mut file = if replace { File::create(path)? } else { File::create_new(path)? };
    file.write_all(text.as_bytes())
}

/// Parses `lines` as the only settings of a pool, whose one backend is never contacted.
fn parse_pool(lines: &str) -> Result<Pool, String> {
    let mut config = parse(&format!("[pools.p]\nbackends = [\"unused\"]\n{lines}"), &[])?;
    config.pools.remove("p").ok_or_else(|| "there is no pool".into())
}

/// The configuration may name `references`, which are written only once it has proved valid.
fn parse(text: &str, references: &[&Reference]) -> Result<Config, String> {
    let file = |path: &Path| match references.iter().find(|reference| path == Path::new(&reference.name)) {
        Some(reference) => Ok(reference.text.clone()),
        None => files::text(path),
    };
    let outside = Outside { file: &file, ..files::outside() };
    Config::parse("", text, &outside, &Overrides::default()).map_err(|error| error.message)
}
