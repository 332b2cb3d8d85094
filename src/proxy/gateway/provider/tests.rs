use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use serde_json::json;
use tokio::time::sleep;

use super::*;
use crate::core::config::tests::parse;
use crate::core::request::TestProvider;
use crate::core::wire::pieces::Pieces;
use crate::proxy::net::{Connection, ReplyBody};

/// A provider in memory. It has the status and body that it answers with, and the number of fetches so far.
#[derive(Clone, Default)]
struct Server(Arc<Mutex<(u16, String, usize)>>);

impl Server {
    fn answers(&self, status: u16, body: String) {
        let mut state = lock(&self.0);
        *state = (status, body, state.2);
    }

    fn fetches(&self) -> usize {
        lock(&self.0).2
    }
}

#[async_trait]
impl Transport for Server {
    async fn connect(&self, _: &Uri, _: &RestartSigns) -> Result<Box<dyn Connection>, NetError> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl Connection for Server {
    async fn send(self: Box<Self>, _: Request<Pieces>) -> Result<Response<ReplyBody>, NetError> {
        let mut state = lock(&self.0);
        state.2 += 1;
        let body = Full::new(Bytes::from(state.1.clone())).map_err(|never| match never {});
        Ok(Response::builder().status(state.0).body(body.boxed_unsync()).unwrap())
    }
}

fn config(text: &str) -> Arc<Config> {
    Arc::new(parse(text).unwrap())
}

async fn started() -> (Server, Arc<IdentityProvider>, Arc<Config>) {
    let (server, config) = (Server::default(), config(TestProvider::CONFIG));
    server.answers(200, TestProvider::new(1).jwks());
    let provider = IdentityProvider::new(Arc::new(server.clone()));
    provider.prepare(&config, &config).await.unwrap();
    (server, provider, config)
}

fn verify(
    provider: &IdentityProvider,
    config: &Arc<Config>,
    key: u8,
) -> Result<Arc<VerifiedToken>, TokenError> {
    provider.verify(config, config.jwt.as_ref().unwrap(), TestProvider::new(key).token(json!({})).as_bytes())
}

#[tokio::test(start_paused = true)]
async fn a_token_is_verified_once_until_the_keys_or_the_configuration_change() {
    let (server, provider, in_force) = started().await;
    let first = verify(&provider, &in_force, 1).unwrap();
    sleep(Duration::from_secs(300)).await;
    provider.refresh_if_due(&in_force).await;
    assert_eq!(server.fetches(), 2);
    assert!(Arc::ptr_eq(&first, &verify(&provider, &in_force, 1).unwrap()));

    let other_audience = config(&TestProvider::CONFIG.replace("'weir'", "'other'"));
    assert_eq!(verify(&provider, &other_audience, 1), Err(TokenError::Audience));
    server.answers(200, TestProvider::new(2).jwks());
    provider.refresh_if_due(&in_force).await;
    assert!(verify(&provider, &in_force, 1).is_ok());
    sleep(Duration::from_secs(300)).await;
    provider.refresh_if_due(&in_force).await;
    assert_eq!(verify(&provider, &in_force, 1), Err(TokenError::UnknownKey));
}

#[tokio::test]
async fn only_so_many_tokens_are_cached() {
    let (_, provider, config) = started().await;
    let token = verify(&provider, &config, 1).unwrap();
    for index in 1..MAX_TOKENS.get() {
        let cached = CachedToken { token: token.clone(), config: Weak::new(), keys: Weak::new() };
        lock(&provider.verified).put(blake3::hash(&index.to_le_bytes()), cached);
    }
    let another = TestProvider::new(1).token(json!({"sub": "bob"}));
    provider.verify(&config, config.jwt.as_ref().unwrap(), another.as_bytes()).unwrap();
    assert_eq!(lock(&provider.verified).len(), MAX_TOKENS.get());
}

#[tokio::test(start_paused = true)]
async fn unknown_keys_prompt_one_fetch_in_five_seconds() {
    let (server, provider, config) = started().await;
    for _ in 0..100 {
        provider.prompt_refresh(jwks_url(&config).unwrap()).changed().await.ok();
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(server.fetches(), 1 + 2);
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_fails_leaves_its_last_keys_and_is_asked_again_soon() {
    let (server, provider, config) = started().await;
    for (status, body) in [(503, ""), (404, ""), (200, "<html>"), (200, r#"{"keys":[]}"#)] {
        server.answers(status, body.into());
        sleep(Duration::from_secs(300)).await;
        provider.refresh_if_due(&config).await;
        assert!(provider.problem(&config).unwrap().contains("the last keys"), "{status} {body}");
        assert!(verify(&provider, &config, 1).is_ok());
        server.answers(200, TestProvider::new(1).jwks());
        sleep(RETRY_AFTER).await;
        provider.refresh_if_due(&config).await;
        assert_eq!(provider.problem(&config), None);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_stops_only_a_reload_to_a_new_url_and_a_wrong_url_stops_a_start() {
    let (server, provider, in_force) = started().await;
    server.answers(503, String::new());
    assert!(provider.prepare(&config(TestProvider::CONFIG), &in_force).await.is_ok());
    for path in ["/a", "/b", "/c"] {
        let moved = config(&TestProvider::CONFIG.replace("/keys", path));
        assert!(provider.prepare(&moved, &in_force).await.is_err());
        assert!(verify(&provider, &in_force, 1).is_ok());
    }
    for (status, starts) in [(503, true), (429, true), (404, false), (302, false), (200, false)] {
        server.answers(status, String::new());
        let provider = IdentityProvider::new(Arc::new(server.clone()));
        assert_eq!(provider.prepare(&in_force, &in_force).await.is_ok(), starts, "{status}");
        assert_eq!(verify(&provider, &in_force, 1), Err(TokenError::NoKeys));
    }
}
