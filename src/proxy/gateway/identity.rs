//! Establishes who sent a request before anything else is done with it, and warns of what will soon turn callers away.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Either;
use http::Request;
use http::request::Parts;
use hyper::body::Body;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::provider::{FETCH_DEADLINE, jwks_url};
use super::{Gateway, ServedReply};
use crate::core::record::FindingCode;
use crate::core::request::{Admission, check_page, presented_token};
use crate::proxy::backends::FleetSnapshot;
use crate::proxy::services::Subject;

const REVIEW_EVERY: Duration = Duration::from_secs(1);
const MAX_KEYS_LISTED: usize = 10;

/// A request whose token waits for the provider's keys. If its client leaves, dropping it leaves its record.
struct AwaitingKeys<B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static> {
    gateway: Arc<Gateway>,
    request: Option<(Parts, B)>,
}

impl Gateway {
    /// Dropping the future records that the client left, even if it was never polled.
    pub fn answer<B>(self: Arc<Self>, request: Request<B>) -> impl Future<Output = ServedReply>
    where
        B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static,
    {
        let (mut head, body) = request.into_parts();
        let snapshot = self.registry.snapshot();
        let needs_other_keys = self.identify(&snapshot, &mut head);
        match jwks_url(snapshot.config()) {
            Some(url) if needs_other_keys => {
                let fetch_ended = self.provider.prompt_refresh(url);
                let waiting = AwaitingKeys { gateway: self, request: Some((head, body)) };
                Either::Left(Box::pin(waiting.answer_after(fetch_ended)))
            }
            _ => Either::Right(self.answer_identified(snapshot, head, body)),
        }
    }

    /// Gives the request its [`Admission`], and returns whether a newer JWKS might change that.
    fn identify(&self, snapshot: &FleetSnapshot, head: &mut Parts) -> bool {
        let config = snapshot.config();
        let token = config.jwt.as_ref().and_then(|jwt| {
            presented_token(config, &head.headers).map(|token| self.provider.verify(config, jwt, token))
        });
        let needs_other_keys = matches!(&token, Some(Err(error)) if error.calls_for_refresh());
        let page_refusal =
            if config.requires_key() { None } else { check_page(config, head).err().map(Box::new) };
        head.extensions.insert(Admission { time: Timestamp::now(), token, page_refusal });
        needs_other_keys
    }

    /// Updates the findings about the provider's keys, and about keys that expire.
    pub(super) fn review_identity(&self) {
        let config = self.config();
        let mut expiring = config.expiring_keys(Timestamp::now());
        let mut listed: Vec<_> = expiring.by_ref().take(MAX_KEYS_LISTED).collect();
        if let more @ 1.. = expiring.count() {
            listed.push(format!("and {more} more"));
        }
        let expiry =
            (!listed.is_empty()).then(|| format!("{}: move `expires`, or remove the key", listed.join("; ")));
        let findings = &self.services.findings;
        findings.set(&Subject::Gateway, FindingCode::KeyExpiry, expiry);
        findings.set(&Subject::Gateway, FindingCode::JwksFailing, self.provider.problem(&config));
    }
}

impl<B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static> AwaitingKeys<B> {
    async fn answer_after(mut self, mut fetch_ended: watch::Receiver<()>) -> ServedReply {
        timeout(FETCH_DEADLINE, fetch_ended.changed()).await.ok();
        let (mut head, body) = self.request.take().expect("only this and `drop` take the request");
        let snapshot = self.gateway.registry.snapshot();
        self.gateway.identify(&snapshot, &mut head);
        self.gateway.clone().answer_identified(snapshot, head, body).await
    }
}

impl<B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static> Drop for AwaitingKeys<B> {
    fn drop(&mut self) {
        if let Some((head, body)) = self.request.take() {
            drop(self.gateway.clone().answer_identified(self.gateway.registry.snapshot(), head, body));
        }
    }
}

/// Keeps the provider's keys and the findings fresh, for as long as the gateway exists.
pub async fn watch_identity(gateway: Weak<Gateway>) {
    loop {
        sleep(REVIEW_EVERY).await;
        let Some(gateway) = gateway.upgrade() else { return };
        gateway.provider.refresh_if_due(&gateway.config()).await;
        // A reload reviews at its end, and this must not put back what the old configuration showed.
        if let Ok(_no_reload) = gateway.reload_lock.try_lock() {
            gateway.review_identity();
        }
    }
}
