//! Tells a running gateway of each prompt that a command sends straight to its backends. The gateway would otherwise
//! find more requests in an engine's counters than it has sent, and report a bypass.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::files;
use crate::core::config::{BaseUrl, Config, Outside, SecretHash, read_secret};
use crate::core::engine::Endpoint;
use crate::core::wire::pieces::Pieces;
use crate::proxy::net::{Connection, HttpClient, NetError, ReplyBody, RestartSigns, Transport};

const DEADLINE: Duration = Duration::from_secs(1);
/// The gateway allows for an announced request for at least 5 s, so one that took longer than this is announced again.
const ANNOUNCE_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "If a gateway is already running in front of these backends")]
pub struct GatewayArgs {
    /// Its admin port. This command announces its test prompts there, so that the gateway does not report them as a
    /// bypass. Repeat it for replicas without [share] [default: the configuration's `admin`, if there is a
    /// configuration]
    #[arg(long = "gateway", value_name = "URL")]
    gateways: Vec<BaseUrl>,
    /// Its admin token, as env:NAME or file:PATH [default: the configuration's]
    #[arg(long, value_name = "REFERENCE")]
    admin_token: Option<String>,
}

/// Reaches the backends, and announces each request that makes one generate.
#[derive(Clone)]
pub struct AnnouncingTransport(Arc<Announcer>);

struct Announcer {
    client: HttpClient,
    gateways: Vec<AdminPort>,
    authorization: Option<HeaderValue>,
    /// The first backend that a gateway did not know by its address.
    unknown_backend: OnceLock<String>,
}

struct AdminPort {
    url: BaseUrl,
    /// Why an announcement has failed. No more are tried after that.
    failure: OnceLock<AnnounceError>,
}

#[derive(Debug, thiserror::Error)]
enum AnnounceError {
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error(transparent)]
    Net(NetError),
}

struct AnnouncingConnection {
    announcer: Arc<Announcer>,
    connection: Box<dyn Connection>,
}

impl GatewayArgs {
    /// `loaded` is the configuration, with the path of its file.
    pub fn transport(&self, loaded: Option<(&Config, &Path)>) -> Result<AnnouncingTransport, String> {
        let config = loaded.map(|(config, _)| config);
        let mut urls = self.gateways.clone();
        if urls.is_empty() {
            urls.extend(config.and_then(admin_url));
        }
        let token = match &self.admin_token {
            Some(reference) => Some(
                read_secret(reference, &files::outside()).map_err(|why| format!("--admin-token: {why}"))?,
            ),
            None => loaded.and_then(|(config, path)| {
                read_secret(
                    config.admin_token_entry()?,
                    &Outside { folder: path.parent()?, ..files::outside() },
                )
                .ok()
            }),
        };
        let authorization = token.filter(|token| !token.starts_with(SecretHash::PREFIX));
        Ok(AnnouncingTransport(Arc::new(Announcer {
            client: config.map_or_else(HttpClient::new, HttpClient::under),
            gateways: urls.into_iter().map(|url| AdminPort { url, failure: OnceLock::new() }).collect(),
            unknown_backend: OnceLock::new(),
            authorization: authorization.and_then(|token| format!("Bearer {token}").try_into().ok()),
        })))
    }
}

impl AnnouncingTransport {
    /// Returns a message if a gateway has not been told of all the prompts.
    pub fn failure(&self) -> Option<String> {
        if let Some(AdminPort { url, .. }) = self.0.refusing_gateway() {
            return Some(format!(
                "the gateway at {url} needs its admin token, so no prompt was sent to the backends and nothing was \
                 measured; give --admin-token"
            ));
        }
        let Some((url, why)) = self.0.gateways.iter().find_map(|it| Some((&it.url, it.failure.get()?)))
        else {
            return self.0.unknown_backend.get().map(|backend| {
                format!(
                    "the running gateway has no backend {backend}; if it reaches that engine by another address, it may \
                     report this command's test prompts as a bypass"
                )
            });
        };
        Some(format!(
            "ignore this if no gateway is running in front of these backends yet. This command could not \
             announce its test prompts at {url} ({why}), so a running gateway may report them as a bypass. \
             To prevent that, give its admin port with --gateway, and any token with --admin-token"
        ))
    }
}

#[async_trait]
impl Transport for AnnouncingTransport {
    async fn connect(
        &self,
        uri: &Uri,
        restart_signs: &RestartSigns,
    ) -> Result<Box<dyn Connection>, NetError> {
        let connection = self.0.client.connect(uri, restart_signs).await?;
        Ok(Box::new(AnnouncingConnection { announcer: self.0.clone(), connection }))
    }
}

#[async_trait]
impl Connection for AnnouncingConnection {
    async fn send(self: Box<Self>, request: Request<Pieces>) -> Result<Response<ReplyBody>, NetError> {
        let Self { announcer, connection } = *self;
        let url = request.uri().to_string();
        let backends = Endpoint::generating().filter_map(|endpoint| url.strip_suffix(endpoint.path));
        let backend =
            backends.min_by_key(|backend| backend.len()).filter(|_| request.method() == Method::POST);
        let Some(backend) = backend else { return connection.send(request).await };
        announcer.announce(backend).await;
        if announcer.refusing_gateway().is_some() {
            return Err(NetError::Withheld("a gateway would log it as a bypass"));
        }
        let sent = Instant::now();
        let reply = connection.send(request).await;
        if sent.elapsed() > ANNOUNCE_AGAIN_AFTER {
            announcer.announce(backend).await;
        }
        reply
    }
}

impl Announcer {
    fn refusing_gateway(&self) -> Option<&AdminPort> {
        self.gateways.iter().find(|gateway| {
            matches!(
                gateway.failure.get(),
                Some(AnnounceError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
            )
        })
    }

    async fn announce(&self, backend: &str) {
        let path = format!("/api/backends/{}/announce", utf8_percent_encode(backend, NON_ALPHANUMERIC));
        for gateway in self.gateways.iter().filter(|gateway| gateway.failure.get().is_none()) {
            let url = gateway.url.join(&path);
            let why =
                match self.client.fetch(&url, Some("{}".into()), self.authorization.as_ref(), DEADLINE).await
                {
                    Ok(reply) if reply.status == StatusCode::OK => {
                        if serde_json::from_slice::<serde_json::Value>(&reply.body)
                            .is_ok_and(|it| it["known"] == false)
                        {
                            self.unknown_backend.set(backend.into()).ok();
                        }
                        continue;
                    }
                    Ok(reply) => AnnounceError::Status(reply.status),
                    Err(error) => AnnounceError::Net(error),
                };
            gateway.failure.set(why).ok();
        }
    }
}

/// Returns where a gateway with this configuration has its admin port, if it runs on this host.
fn admin_url(config: &Config) -> Option<BaseUrl> {
    let ip = Some(config.admin.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let address = SocketAddr::new(ip, Some(config.admin.port()).filter(|port| *port != 0)?);
    format!("{}://{address}", if config.tls.admin { "https" } else { "http" }).parse().ok()
}
