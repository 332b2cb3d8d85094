//! `tokenweir demo`: the gateway, mock engines and their clients in one process, as five scenes.

mod chat;
mod engine;
mod scenes;
mod stage;
#[cfg(test)]
mod tests;
mod traffic;

use std::future::pending;
use std::io::IsTerminal;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use self::stage::Stage;
use super::wrap::wrap;
use super::{Exit, Ran, block_on, print, terminated};
use crate::core::config::listen_address;

const CONFIG: &str = include_str!("../../config/demo.toml");
const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// After each scene, for someone who is watching.
const READING_TIME: Duration = Duration::from_secs(5);
const TRAFFIC_PAUSE: Duration = Duration::from_millis(300);
/// Some eight hours' worth: a forgotten demo must not fill the disk.
const MAX_TRAFFIC: u32 = 80_000;

type Shown<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(clap::Args)]
pub struct Args {
    /// End after this many requests to the gateway, leaving out scenes that need more. Without it, the gateway stays up until Ctrl-C
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// Where clients connect; a busy port gives way to a free one [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Where the console is served, likewise [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    admin: Option<SocketAddr>,
    /// Where records are written [default: a new folder among the temporary files]
    #[arg(long, value_name = "DIR")]
    audit_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> Ran {
    block_on(async {
        let stop = terminated()?;
        let dir = args.audit_dir.unwrap_or_else(|| {
            std::env::temp_dir().join(format!("tokenweir-demo-{}", ulid::Ulid::generate()))
        });
        if args.admin.is_some_and(|admin| !admin.ip().to_canonical().is_loopback()) {
            return Err(
                "the demo has no admin_token, so --admin must be on loopback; use `ssh -L` from elsewhere"
                    .into(),
            );
        }
        if dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(
                format!("{} is not empty, and its records would mix with the demo's", dir.display()).into()
            );
        }
        // Engines that take a little time give the console latencies to show.
        let token_ms = if args.requests.is_some() { 0 } else { 1 };
        // A script has no use for the usual ports, and a real gateway may want them.
        let addresses = [args.listen, args.admin].map(|given| given.or(args.requests.and(Some(ANY_PORT))));
        let mut stage = Stage::open(CONFIG, dir, addresses, token_ms).await?;
        let shown = tokio::select! {
            shown = show(&mut stage, args.requests) => shown,
            () = stop => Ok(()),
        };
        stage.close().await?;
        shown.map(|()| Exit::Fine)
    })
}

async fn show(stage: &mut Stage, requests: Option<u32>) -> Shown {
    let opening = format!(
        "tokenweir runs at {} in front of {} MOCK engines, which answer as vLLM and SGLang do. Their words are \
         nonsense, but their defaults, samplers and prefix caches work. What follows is read from their own logs \
         and counters, and from the gateway's records.",
        stage.url,
        stage.engines.len()
    );
    print(format_args!("\n{}", wrap("", "", &opening)))?;
    for port in &stage.busy_ports {
        print(format_args!("Port {port} is busy, so another takes its place."))?;
    }
    let Some(requests) = requests else {
        let is_watched = std::io::stdout().is_terminal();
        print(format_args!("The console is at {}/", stage.admin))?;
        scenes::play(stage, u32::MAX, if is_watched { READING_TIME } else { Duration::ZERO }).await?;
        invite(stage)?;
        traffic::send(stage, MAX_TRAFFIC, TRAFFIC_PAUSE).await?;
        print("The sample traffic has ended. The gateway stays up until Ctrl-C.")?;
        return pending().await;
    };
    scenes::play(stage, requests, Duration::ZERO).await?;
    traffic::send(stage, requests.saturating_sub(stage.sent), Duration::ZERO).await?;
    Ok(print(format_args!("\nThe records are in {}. Requests: {}.", stage.dir.display(), stage.sent))?)
}

fn invite(Stage { url, admin, dir, .. }: &Stage) -> Shown {
    let body = r#"{"model":"qwen3","messages":[{"role":"user","content":"Hi"}],"topP":0.5}"#;
    Ok(print(format_args!(
        "\nYour turn. Light traffic goes on until Ctrl-C.\n\n  \
         Open the console at {admin}/\n\n  \
         Send a request with a slip in it, and read the reply's headers:\n    \
         curl -i {url}/v1/chat/completions -H 'content-type: application/json' \\\n      -d '{body}'\n\n  \
         Every request has a record in {}",
        dir.display()
    ))?)
}
