//! `tokenweir serve`.

mod loader;

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::sleep;

use self::loader::Loader;
use super::{Exit, Ran, block_on, terminated};
use crate::core::config::{BaseUrl, Config, Limits, Overrides, Shutdown, listen_address};
use crate::core::experiment;
use crate::proxy::admin::{Admin, NO_TOKEN};
use crate::proxy::gateway::{Gateway, ReloadError};
use crate::proxy::net::{self, ConnectionSettings};
use crate::proxy::telemetry::say;

const ADMIN_CONNECTIONS: usize = 128;
/// For a watched file whose backends are still loading their model.
const TRY_AGAIN: Duration = Duration::from_secs(15);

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
    log: crate::proxy::telemetry::LogArgs,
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
    args.log.init()?;
    let flags = Overrides {
        backends: args.backends,
        listen: args.listen,
        admin: args.admin,
        audit_dir: args.audit_dir,
    };
    let loader = Loader::new(args.config, flags);
    let config = match loader.load()?.map_err(|error| error.to_string()).and_then(servable) {
        Ok(config) => config,
        Err(error) => return Ok(refuse(&error)),
    };
    let watched = loader.clone();
    let load = move || loader.load()?.map_err(|error| error.brief()).and_then(servable);
    block_on(async {
        let (stop, mut hang_ups) = (terminated()?, signal(SignalKind::hangup())?);
        let (listener, admin) = (net::bind(config.listen).await?, net::bind(config.admin).await?);
        cautions(&config).for_each(say);
        let scheme = |tls: bool| if tls { "https" } else { "http" };
        let (scheme, admin_scheme) = (scheme(config.tls.server.is_some()), scheme(config.tls.admin));
        let dir = config.audit.dir.clone();
        let running = match Running::start(config, load, listener, admin).await? {
            Ok(running) => running,
            Err(trouble) => return Ok(refuse(&trouble)),
        };
        let Running { address, admin_address, .. } = &running;
        say(format_args!(
            "listening on {scheme}://{address}, admin on {admin_scheme}://{admin_address}, records in {}",
            dir.display()
        ));
        let admin = running.admin.clone();
        tokio::spawn(async move {
            let mut awaits_backends = false;
            loop {
                let reloaded = tokio::select! {
                    Some(()) = hang_ups.recv() => admin.clone().reload().await,
                    () = watched.changed(), if args.watch => admin.read_again().await,
                    () = sleep(TRY_AGAIN), if awaits_backends => admin.read_again().await,
                    else => return,
                };
                awaits_backends = args.watch && matches!(reloaded, Err(ReloadError::Backends(_)));
            }
        });
        running.serve(stop, terminated_again()).await;
        Ok(Exit::Fine)
    })
}

/// Listens from its first poll on, which comes after the first signal.
async fn terminated_again() {
    match terminated() {
        Ok(again) => again.await,
        Err(_) => pending().await,
    }
}

/// Where the gateway will do less than its configuration suggests.
fn cautions(config: &Config) -> impl Iterator<Item = String> {
    let (room, wanted) = (net::room_for_connections(), config.limits.connections);
    let cramped = format!(
        "the limit on open files leaves room for {room} connections, not {wanted}; raise `ulimit -Hn` for more"
    );
    let unguarded = !config.admin_is_loopback() && config.admin_token.is_none();
    [(room < wanted).then_some(cramped), unguarded.then(|| NO_TOKEN.to_owned())].into_iter().flatten()
}

fn admin_terms(config: &Config) -> ConnectionSettings {
    ConnectionSettings {
        limits: Limits { connections: ADMIN_CONNECTIONS, ..Limits::default() },
        deadlines: config.deadlines,
        tls: config.tls.server.clone().filter(|_| config.tls.admin),
    }
}

/// Refuses what needs no backend to be seen as wrong.
fn servable(config: Config) -> Result<Config, String> {
    if config.pools.is_empty() {
        return Err("there is no backend: add a [pools.NAME] table, or --backend URL".into());
    }
    if let Some(why) = config.tls.expired(jiff::Timestamp::now()) {
        return Err(why);
    }
    match experiment::verify_offline(&config).into_iter().find(|trouble| trouble.fatal) {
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
    ) -> io::Result<Result<Self, String>> {
        let (config, address, admin_address) =
            (Arc::new(config), listener.local_addr()?, admin_listener.local_addr()?);
        let gateway = Gateway::new(config.clone())?;
        let admin = Admin::new(gateway.clone(), Box::new(load));
        let (answering, fleet) = (admin.clone(), gateway.fleet.clone());
        let answer = move |request| answering.clone().answer(request);
        let terms = move || admin_terms(&fleet.lineup().config);
        tokio::spawn(net::serve_until(admin_listener, terms, answer, pending(), pending()));
        if let Err(why) = gateway.fleet.configure(config).await {
            tokio::task::block_in_place(|| gateway.close());
            return Ok(Err(why));
        }
        gateway.fleet.start_sharing();
        admin.serving.store(true, Ordering::Relaxed);
        Ok(Ok(Self { gateway, address, admin_address, admin, listener }))
    }

    /// Serves until `stop`, lets open requests finish unless told to `hurry`, and closes the log.
    pub async fn serve(self, stop: impl Future<Output = ()>, hurry: impl Future<Output = ()>) {
        let Self { gateway, admin, listener, .. } = self;
        let config = || gateway.fleet.lineup().config.clone();
        let (closing, closed) = oneshot::channel::<()>();
        let close = async {
            closed.await.ok();
        };
        let (cutting, cut) = oneshot::channel();
        let overdue = async {
            say(format_args!("requests still open {} are cut off", cut.await.unwrap_or_default()));
            gateway.cut_off().await;
        };
        let wind_down = async {
            stop.await;
            admin.serving.store(false, Ordering::Relaxed);
            let Shutdown { notice, drain } = config().shutdown;
            say(format_args!("stopping, within {:?}", notice + drain));
            let wait = async {
                sleep(notice).await;
                drop(closing);
                sleep(drain).await;
            };
            let when = tokio::select! {
                () = wait => format!("after {drain:?}"),
                () = hurry => "at the second signal".to_owned(),
            };
            cutting.send(when).ok();
            pending().await
        };
        let room = net::room_for_connections();
        let terms = || {
            let config = config();
            let limits = Limits { connections: config.limits.connections.min(room), ..config.limits };
            ConnectionSettings { limits, deadlines: config.deadlines, tls: config.tls.server.clone() }
        };
        let answering = gateway.clone();
        let answer = move |request| answering.clone().answer(request);
        tokio::select! {
            () = net::serve_until(listener, terms, answer, close, overdue) => {}
            () = wind_down => {}
        }
        tokio::task::block_in_place(|| gateway.close());
    }
}
