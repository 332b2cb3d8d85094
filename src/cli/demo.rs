//! `tokenweir demo`: the gateway, mock engines and their clients in one process, as six scenes.

mod chat;
mod engine;
mod scenes;
mod stack;
#[cfg(test)]
mod tests;
mod traffic;

use std::future::pending;
use std::io::IsTerminal;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use self::stack::DemoStack;
use super::wrap::wrap;
use super::{CommandResult, Exit, block_on, print, terminated};
use crate::core::config::listen_address;

const CONFIG: &str = include_str!("../../config/demo.toml");
const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// The pause after each scene, when the output goes to a terminal.
const SCENE_PAUSE: Duration = Duration::from_secs(5);
const TRAFFIC_PAUSE: Duration = Duration::from_millis(300);
/// The sample traffic ends after about eight hours, so that a forgotten demo does not fill the disk.
const MAX_TRAFFIC: u32 = 80_000;

type DemoResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(clap::Args)]
pub struct Args {
    /// End after this many requests to the gateway, leaving out scenes that need more. Without it, the gateway stays up until Ctrl-C
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// Where clients connect; if the port is busy, a free one is used [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Where the console is served; if the port is busy, a free one is used [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    admin: Option<SocketAddr>,
    /// Where records are written [default: a new folder among the temporary files]
    #[arg(long, value_name = "DIR")]
    audit_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> CommandResult {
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
        // A script has no use for the usual ports, and a real gateway may want them.
        let default_address = if args.requests.is_some() { Some(ANY_PORT) } else { None };
        let addresses = [args.listen.or(default_address), args.admin.or(default_address)];
        let mut stack = DemoStack::start(CONFIG, dir, addresses, args.requests.is_none()).await?;
        let result = tokio::select! {
        result = play_all(&mut stack, args.requests) => result,
        () = stop => Ok(()),
        };
        stack.shut_down().await?;
        result.map(|()| Exit::Fine)
    })
}

/// Plays the scenes and then sends sample traffic, up to `requests` in all or else until Ctrl-C.
async fn play_all(stack: &mut DemoStack, requests: Option<u32>) -> DemoResult {
    let opening = format!(
        "tokenweir runs at {} in front of {} MOCK engines, which answer as vLLM and SGLang do. Their words are \
         nonsense, but their defaults, samplers and prefix caches work. What follows is read from their own logs \
         and replies, and from the gateway's records.",
        stack.url,
        stack.all_engines().count()
    );
    print(format_args!("\n{}", wrap("", "", &opening)))?;
    for port in &stack.busy_ports {
        print(format_args!("Port {port} is busy, so another takes its place."))?;
    }
    let Some(requests) = requests else {
        let is_terminal = std::io::stdout().is_terminal();
        print(format_args!("The console is at {}/", stack.admin))?;
        scenes::play(stack, u32::MAX, if is_terminal { SCENE_PAUSE } else { Duration::ZERO }).await?;
        print_next_steps(stack)?;
        traffic::send(stack, MAX_TRAFFIC, TRAFFIC_PAUSE).await?;
        print("The sample traffic has ended. The gateway stays up until Ctrl-C.")?;
        return pending().await;
    };
    scenes::play(stack, requests, Duration::ZERO).await?;
    traffic::send(stack, requests.saturating_sub(stack.sent), Duration::ZERO).await?;
    Ok(print(format_args!("\nThe records are in {}. Requests: {}.", stack.dir.display(), stack.sent))?)
}

fn print_next_steps(DemoStack { url, admin, dir, .. }: &DemoStack) -> DemoResult {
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
