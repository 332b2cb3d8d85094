//! `tokenweir serve`.

mod loader;
mod running;

use std::future::pending;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use self::loader::{ConfigLoader, LoadError};
pub use self::running::RunningGateway;
use self::running::StartError;
use super::{CommandResult, Exit, block_on, terminated};
use crate::core::config::{BaseUrl, Config, Overrides, listen_address};
use crate::proxy::admin::{Admin, LoadConfig, NO_TOKEN};
use crate::proxy::gateway::ReloadError;
use crate::proxy::net;
use crate::proxy::telemetry::{LogArgs, print_error};

/// A watched file whose backends are still loading their model is tried again after this long.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(15);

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
    /// Reload when the configuration, or a file that it names, changes
    #[arg(long, requires = "config")]
    watch: bool,
    #[command(flatten)]
    log: LogArgs,
}

pub fn run(args: Args) -> CommandResult {
    args.log.init()?;
    let flags = Overrides {
        backends: args.backends,
        listen: args.listen,
        admin: args.admin,
        audit_dir: args.audit_dir,
    };
    let loader = ConfigLoader::new(args.config, flags);
    let config = match loader.load() {
        Ok(config) => config,
        Err(LoadError::Unreadable(why)) => return Err(why.into()),
        Err(LoadError::Invalid(error)) => return Ok(refuse(error)),
        Err(error) => return Ok(refuse(error)),
    };
    let reloading = loader.clone();
    let load: LoadConfig = Box::new(move || Ok(reloading.load()?));
    block_on(async move {
        let stop = terminated()?;
        let hang_ups = signal(SignalKind::hangup())?;
        let listener = net::bind(config.listen).await?;
        let admin_listener = net::bind(config.admin).await?;
        warn_of_limits(&config);
        let running = match RunningGateway::start(config, load, listener, admin_listener).await {
            Ok(running) => running,
            Err(StartError::Fleet(error)) => return Ok(refuse(error)),
            Err(StartError::Io(error)) => return Err(error.into()),
        };
        log_addresses(&running);
        tokio::spawn(reload_when_asked(running.admin.clone(), hang_ups, args.watch.then_some(loader)));
        running.serve(stop, terminated_again()).await;
        Ok(Exit::Fine)
    })
}

/// Reloads at each SIGHUP, and whenever the `watched` files change.
async fn reload_when_asked(admin: Arc<Admin>, mut hang_ups: Signal, watched: Option<Arc<ConfigLoader>>) {
    let files_changed = async || match &watched {
        Some(loader) => loader.changed().await,
        None => pending().await,
    };
    let mut awaits_backends = false;
    loop {
        let reloaded = tokio::select! {
            Some(()) = hang_ups.recv() => admin.clone().reload().await,
            () = files_changed() => admin.reload_config().await,
            () = sleep(TRY_AGAIN_AFTER), if awaits_backends => admin.reload_config().await,
        };
        awaits_backends = watched.is_some() && matches!(reloaded, Err(ReloadError::Fleet(_)));
    }
}

/// Resolves at a second signal. It listens from its first poll on, which comes after the first signal.
async fn terminated_again() {
    match terminated() {
        Ok(again) => again.await,
        Err(_) => pending().await,
    }
}

/// Says where the gateway will do less than its configuration suggests.
fn warn_of_limits(config: &Config) {
    let room = net::room_for_connections();
    let wanted = config.limits.connections;
    if room < wanted {
        tracing::warn!(
            "the limit on open files leaves room for {room} connections, not {wanted}; raise `ulimit -Hn` for more"
        );
    }
    if !config.admin_is_loopback() && config.admin_token.is_none() {
        tracing::warn!("{NO_TOKEN}");
    }
}

fn log_addresses(running: &RunningGateway) {
    let config = running.gateway.config();
    let scheme = |tls: bool| if tls { "https" } else { "http" };
    tracing::info!(
        "listening on {}://{}, admin on {}://{}, records in {}",
        scheme(config.tls.server.is_some()),
        running.address,
        scheme(config.tls.admin),
        running.admin_address,
        config.audit.dir.display()
    );
}

fn refuse(why: impl ToString) -> Exit {
    print_error(why.to_string().trim_start_matches("error: "));
    Exit::Findings
}
