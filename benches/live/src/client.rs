//! A pooled HTTP/1.1 client.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

/// This is shorter than any server's, so that no request meets a connection that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Client(legacy::Client<HttpConnector, Full<Bytes>>);

impl Default for Client {
    fn default() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self(legacy::Client::builder(TokioExecutor::new()).pool_idle_timeout(IDLE_TIMEOUT).build(connector))
    }
}

impl Client {
    pub async fn get(&self, url: &str) -> Result<String> {
        text(self.send(Request::get(url).body(Full::default())?).await?).await
    }

    /// Returns the reply's body as soon as its head has arrived.
    pub async fn post(&self, url: &str, json: String) -> Result<Incoming> {
        self.send(Request::post(url).header(header::CONTENT_TYPE, "application/json").body(json.into())?)
            .await
    }

    /// Any status but a success is an error.
    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Incoming> {
        let (head, body) = self.0.request(request).await?.into_parts();
        if !head.status.is_success() {
            bail!("{}: {:.200}", head.status, text(body).await?);
        }
        Ok(body)
    }
}

pub async fn text(body: Incoming) -> Result<String> {
    Ok(String::from_utf8_lossy(&body.collect().await?.to_bytes()).into())
}
