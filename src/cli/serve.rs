//! `tokenweir serve`.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::{Exit, Ran, block_on, files, terminated};
use crate::admin::Admin;
use crate::config::{BaseUrl, Config, ConfigError, Overrides, listen_address};
use crate::experiment::Trouble;
use crate::gateway::Gateway;
use crate::net;
use crate::telemetry::say;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration
    #[arg(long, value_name = "FILE", required_unless_present = "backends")]
    config: Option<PathBuf>,
    /// An engine's address, for the pool named `default`; repeat it for more
    #[arg(long = "backend", value_name = "URL")]
    backends: Vec<BaseUrl>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Where metrics and state are served [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    admin: Option<SocketAddr>,
    /// Where records are written [default: audit]
    #[arg(long, value_name = "DIR")]
    audit_dir: Option<PathBuf>,
}

/// A gateway that has had its first look at the backends.
pub struct Running {
    pub gateway: Arc<Gateway>,
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    admin: Arc<Admin>,
    listener: TcpListener,
}

pub fn run(args: Args) -> Ran {
    let flags = Overrides {
        backends: args.backends,
        listen: args.listen,
        admin: args.admin,
        audit_dir: args.audit_dir,
    };
    let config = match files::load(args.config.as_deref(), &flags)?
        .map_err(|error| error.to_string())
        .and_then(servable)
    {
        Ok(config) => config,
        Err(error) => return Ok(refuse(&error)),
    };
    let load = move || {
        let located =
            |error: ConfigError| format!("{}:{}: {}", error.file, error.line.unwrap_or(1), error.message);
        files::load(args.config.as_deref(), &flags)?.map_err(located).and_then(servable)
    };
    block_on(async {
        let (stop, mut hang_ups) = (terminated()?, signal(SignalKind::hangup())?);
        let (listener, admin) = (net::bind(config.listen).await?, net::bind(config.admin).await?);
        let dir = config.audit.dir.clone();
        let running = match Running::start(config, load, listener, admin).await? {
            Ok(running) => running,
            Err(trouble) => return Ok(refuse(&trouble.to_string())),
        };
        let Running { address, admin_address, .. } = &running;
        say(format_args!(
            "listening on http://{address}, admin on http://{admin_address}, records in {}",
            dir.display()
        ));
        let admin = running.admin.clone();
        tokio::spawn(async move {
            while hang_ups.recv().await.is_some() {
                // The outcome is said and recorded either way.
                admin.clone().reload().await.ok();
            }
        });
        running.serve(stop).await;
        Ok(Exit::Fine)
    })
}

/// Refuses what needs no backend to be seen as wrong.
fn servable(config: Config) -> Result<Config, String> {
    if config.pools.is_empty() {
        return Err("there is no backend: add a [pools.NAME] table, or --backend URL".into());
    }
    match super::check::offline_troubles(&config).into_iter().find(|trouble| trouble.fatal) {
        Some(trouble) => Err(trouble.to_string()),
        None => Ok(config),
    }
}

fn refuse(why: &str) -> Exit {
    eprintln!("error: {}", why.trim_start_matches("error: "));
    Exit::Findings
}

impl Running {
    /// `load` reads the configuration again.
    pub async fn start(
        config: Config,
        load: impl Fn() -> Result<Config, String> + Send + Sync + 'static,
        listener: TcpListener,
        admin_listener: TcpListener,
    ) -> io::Result<Result<Self, Trouble>> {
        let (config, address, admin_address) =
            (Arc::new(config), listener.local_addr()?, admin_listener.local_addr()?);
        let gateway = Gateway::new(config.clone())?;
        let admin = Arc::new(Admin {
            gateway: gateway.clone(),
            load: Box::new(load),
            serving: AtomicBool::new(false),
        });
        let answering = admin.clone();
        tokio::spawn(net::serve(
            admin_listener,
            move |request| answering.clone().answer(request),
            std::future::pending(),
        ));
        if let Err(trouble) = gateway.fleet.configure(config).await {
            tokio::task::block_in_place(|| gateway.close());
            return Ok(Err(trouble));
        }
        admin.serving.store(true, Ordering::Relaxed);
        Ok(Ok(Self { gateway, address, admin_address, admin, listener }))
    }

    /// Serves until `stop`, lets open requests finish, and closes the log.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let (stopping, stopped) = oneshot::channel();
        let stop = async {
            stop.await;
            self.admin.serving.store(false, Ordering::Relaxed);
            stopping.send(()).ok();
        };
        let overdue = async {
            stopped.await.ok();
            let drain = self.gateway.fleet.lineup().config.shutdown.drain;
            tokio::time::sleep(drain).await;
            say(format_args!("requests still open after {drain:?} are cut off"));
        };
        let gateway = self.gateway.clone();
        net::serve_until(self.listener, move |request| gateway.clone().answer(request), stop, overdue).await;
        tokio::task::block_in_place(|| self.gateway.close());
    }
}
