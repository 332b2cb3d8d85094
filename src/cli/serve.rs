//! `tokenweir serve`.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::{Exit, Ran, block_on, files, terminated};
use crate::admin::Admin;
use crate::config::{BaseUrl, Config, Overrides, listen_address};
use crate::gateway::Gateway;
use crate::net;
use crate::telemetry::say;

/// Kubernetes kills a pod 30 s after SIGTERM, unless it was told otherwise.
const DRAIN: Duration = Duration::from_secs(25);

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
    let config = match files::load(args.config.as_deref(), &flags)? {
        Ok(config) if config.pools.is_empty() => {
            return Err("there is no backend: add a [pools.NAME] table, or --backend URL".into());
        }
        Ok(config) => config,
        Err(error) => {
            eprintln!("{error}");
            return Ok(Exit::Findings);
        }
    };
    block_on(async {
        let stop = terminated()?;
        let (listener, admin) = (net::bind(config.listen).await?, net::bind(config.admin).await?);
        let dir = config.audit.dir.clone();
        let running = Running::start(config, listener, admin).await?;
        let Running { address, admin_address, .. } = &running;
        say(format_args!(
            "listening on http://{address}, admin on http://{admin_address}, records in {}",
            dir.display()
        ));
        running.serve(stop).await;
        Ok(Exit::Fine)
    })
}

impl Running {
    pub async fn start(
        config: Config,
        listener: TcpListener,
        admin_listener: TcpListener,
    ) -> io::Result<Self> {
        let (config, address, admin_address) =
            (Arc::new(config), listener.local_addr()?, admin_listener.local_addr()?);
        let gateway = Gateway::new(config.clone())?;
        let admin = Arc::new(Admin { fleet: gateway.fleet.clone(), serving: AtomicBool::new(false) });
        let answering = admin.clone();
        tokio::spawn(net::serve(
            admin_listener,
            move |request| answering.clone().answer(request),
            std::future::pending(),
        ));
        gateway.fleet.configure(config).await;
        admin.serving.store(true, Ordering::Relaxed);
        Ok(Self { gateway, address, admin_address, admin, listener })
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
            tokio::time::sleep(DRAIN).await;
            say(format_args!("requests still open after {DRAIN:?} are cut off"));
        };
        let gateway = self.gateway.clone();
        net::serve_until(self.listener, move |request| gateway.clone().answer(request), stop, overdue).await;
        tokio::task::block_in_place(|| self.gateway.close());
    }
}
