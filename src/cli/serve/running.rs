//! A gateway on its two ports, from its start to its stop.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::core::config::{Config, Limits, Shutdown};
use crate::proxy::admin::{Admin, LoadConfig};
use crate::proxy::backends::sync_with_peers;
use crate::proxy::gateway::{FleetError, Gateway};
use crate::proxy::net::{self, ConnectionSettings};
use crate::proxy::services::run_blocking;

const ADMIN_CONNECTIONS: usize = 128;

/// A gateway that has inspected its backends. Its admin port answers already, and its clients' port once
/// [`Self::serve`] runs.
pub struct RunningGateway {
    pub gateway: Arc<Gateway>,
    pub admin: Arc<Admin>,
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    listener: TcpListener,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Fleet(#[from] FleetError),
}

impl RunningGateway {
    pub async fn start(
        config: Arc<Config>,
        load: LoadConfig,
        listener: TcpListener,
        admin_listener: TcpListener,
    ) -> Result<Self, StartError> {
        let address = listener.local_addr()?;
        let admin_address = admin_listener.local_addr()?;
        let gateway = Gateway::open(config.clone())?;
        let admin = Admin::new(gateway.clone(), load);
        tokio::spawn(serve_admin(admin.clone(), admin_listener));
        if let Err(error) = gateway.configure(config).await {
            run_blocking(|| gateway.close());
            return Err(error.into());
        }
        tokio::spawn(sync_with_peers(gateway.registry.clone()));
        if let Some(share) = gateway.config().share.clone() {
            gateway.key_limiter.share_through(share).await;
        }
        gateway.guards.catch_up().await;
        gateway.serving.store(true, Ordering::Relaxed);
        Ok(Self { gateway, admin, address, admin_address, listener })
    }

    /// Serves until `stop`, lets open requests finish unless told to `hurry`, and closes the log.
    pub async fn serve(self, stop: impl Future<Output = ()>, hurry: impl Future<Output = ()>) {
        let Self { gateway, listener, .. } = self;
        let (close_port, port_closed) = oneshot::channel::<()>();
        let (end_drain, drain_ended) = oneshot::channel();
        let shut_down = async {
            stop.await;
            gateway.serving.store(false, Ordering::Relaxed);
            let Shutdown { notice, drain } = gateway.config().shutdown;
            tracing::info!("stopping, within {:?}", notice + drain);
            let wait = async {
                sleep(notice).await;
                drop(close_port);
                sleep(drain).await;
            };
            let when = tokio::select! {
                () = wait => format!("after {drain:?}"),
                () = hurry => "at the second signal".to_owned(),
            };
            end_drain.send(when).ok();
            // The server below ends by itself, once its last connection has.
            pending().await
        };
        let stop_accepting = async {
            port_closed.await.ok();
        };
        let cut_off = async {
            let when = drain_ended.await.unwrap_or_default();
            tracing::warn!("requests still open {when} are cut off");
            gateway.cut_off().await;
        };
        let room = net::room_for_connections();
        let settings = || {
            let config = gateway.config();
            let limits = Limits { connections: config.limits.connections.min(room), ..config.limits };
            let has_keys = !config.keys.is_empty();
            ConnectionSettings {
                limits,
                deadlines: config.deadlines,
                tls: config.tls.server.clone(),
                has_keys,
            }
        };
        let answering = gateway.clone();
        let answer = move |request| answering.clone().answer(request);
        tokio::select! {
            () = net::serve_until(listener, gateway.connections.clone(), settings, answer, stop_accepting, cut_off) => {}
            () = shut_down => {}
        }
        gateway.mirrors.stop().await;
        run_blocking(|| gateway.close());
    }
}

async fn serve_admin(admin: Arc<Admin>, listener: TcpListener) {
    let gateway = admin.gateway.clone();
    let settings = move || {
        let config = gateway.config();
        ConnectionSettings {
            limits: Limits { connections: ADMIN_CONNECTIONS, ..Limits::default() },
            deadlines: config.deadlines,
            tls: if config.tls.admin { config.tls.server.clone() } else { None },
            has_keys: false,
        }
    };
    let places = net::SharedBound::new(net::BoundKind::Connections);
    net::serve_until(
        listener,
        places,
        settings,
        move |request| admin.clone().answer(request),
        pending(),
        pending(),
    )
    .await;
}
