//! `tokenweir demo`: the gateway, two mock engines and some traffic, in one process.

mod traffic;

use std::future::pending;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::serve::Running;
use super::{Exit, Ran, block_on, print, terminated};
use crate::config::{Config, Outside, Overrides};
use crate::{mock, net};

const CONFIG: &str = include_str!("../../config/demo.toml");
const GENERATION_CONFIG: &str = include_str!("../../config/generation_config.json");
const MODEL: &str = "Qwen/Qwen3-32B";

#[derive(clap::Args)]
pub struct Args {
    /// Send this many requests, print the summary and end. Without it, the gateway stays up until Ctrl-C
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// Where records are written [default: a new folder among the temporary files]
    #[arg(long, value_name = "DIR")]
    audit_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> Ran {
    block_on(async {
        let mut stop = std::pin::pin!(terminated()?);
        let dir = args.audit_dir.unwrap_or_else(|| {
            std::env::temp_dir().join(format!("tokenweir-demo-{}", ulid::Ulid::generate()))
        });
        let mut flags = Overrides { audit_dir: Some(dir.clone()), ..Overrides::default() };
        for engine in [mock::Engine::Vllm, mock::Engine::Sglang] {
            let listener = net::bind(loopback(0)).await?;
            flags.backends.push(listener.local_addr()?.to_string().parse()?);
            tokio::spawn(mock::serve(
                listener,
                mock::Options { engine, models: vec![MODEL.into()], ..mock::Options::default() },
                pending(),
            ));
        }
        let outside =
            Outside { folder: Path::new(""), file: &|_| Ok(GENERATION_CONFIG.into()), variable: &|_| None };
        let config =
            Config::parse("demo.toml", CONFIG, &outside, &flags).map_err(|error| error.to_string())?;
        let running = Running::start(
            config,
            || Err("the demo has no file to read again".into()),
            free(8080).await?,
            free(8081).await?,
        )
        .await?;
        let running = running.map_err(|trouble| trouble.to_string())?;
        let (gateway, admin) =
            (format!("http://{}", running.address), format!("http://{}", running.admin_address));
        let (end, ended) = oneshot::channel::<()>();
        let serving = tokio::spawn(running.serve(async { ended.await.unwrap_or_default() }, pending()));
        print(
            "tokenweir runs in front of two MOCK engines, one speaking as vLLM and one as SGLang.\nTheir words are nonsense; their defaults, samplers and prefix caches work.\n",
        )?;
        let show = async {
            traffic::show(&gateway, &admin, args.requests.unwrap_or(120)).await?;
            print(format_args!("\nEvery request has a record in {}", dir.display()))?;
            if args.requests.is_none() {
                print(format_args!(
                    "Metrics are at {admin}/metrics. Try this, and end with Ctrl-C:\n\n  curl -i {gateway}/v1/chat/completions -H 'content-type: application/json' \\\n    -d '{{\"model\":\"qwen3\",\"messages\":[{{\"role\":\"user\",\"content\":\"Hi\"}}],\"temperature\":0.9}}'"
                ))?;
                pending::<()>().await;
            }
            Ok(Exit::Fine)
        };
        let shown: Ran = tokio::select! {
            shown = show => shown,
            () = &mut stop => Ok(Exit::Fine),
        };
        drop(end);
        serving.await?;
        shown
    })
}

/// The usual port, or any if that is taken.
async fn free(port: u16) -> std::io::Result<TcpListener> {
    match net::bind(loopback(port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => net::bind(loopback(0)).await,
    }
}

fn loopback(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}
