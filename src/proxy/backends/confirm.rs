//! Has the engine say what it made of a request, after the request and off its path.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use super::defaults::rendered_params;
use super::look::{self, Asker};
use super::{Backend, BackendInfo, Fleet, lock};
use crate::core::engine::{Endpoint, Param, Value};
use crate::core::record::FindingCode;
use crate::core::record::{LogEntry, RequestRecord, Time};
use crate::core::sampling::{Mismatch, Params, Sampling};
use crate::core::wire::json::Json;
use crate::core::wire::pieces::Pieces;

const ANSWER: Duration = Duration::from_secs(30);
/// A drawn body is kept until its request ends, so larger ones are skipped.
const MAX_BODY: usize = 1 << 20;

/// A request that was drawn for a check.
pub struct Confirmation {
    backend: Arc<Backend>,
    seen: Arc<BackendInfo>,
    endpoint: &'static Endpoint,
    body: Bytes,
    _slot: OwnedSemaphorePermit,
}

impl Fleet {
    /// Draws the pool's share of the requests that this backend can confirm.
    pub fn draw(
        &self,
        backend: &Arc<Backend>,
        seen: &Arc<BackendInfo>,
        endpoint: &'static Endpoint,
        body: &Pieces,
    ) -> Option<Confirmation> {
        let renders = seen.renders && seen.settings.dialect.route(endpoint)?.renders;
        if !renders || fastrand::f64() >= backend.config.confirm {
            return None;
        }
        let slot =
            self.confirmations.clone().try_acquire_owned().ok().filter(|_| body.remaining() <= MAX_BODY);
        if slot.is_none() {
            self.metrics.confirmation(&backend.pool, "skipped");
        }
        Some(Confirmation {
            backend: backend.clone(),
            seen: seen.clone(),
            endpoint,
            _slot: slot?,
            body: body.joined(),
        })
    }

    pub fn confirm(self: &Arc<Self>, drawn: Confirmation, record: &RequestRecord) {
        // Render does not do beam search.
        if record.sampling == Sampling::Beam {
            return self.metrics.confirmation(&drawn.backend.pool, "skipped");
        }
        let (fleet, id, mut params) = (self.clone(), record.id.clone(), record.params.clone());
        tokio::spawn(async move {
            let Some(mismatches) = drawn.run(&fleet, &mut params).await else {
                return fleet.metrics.confirmation(&drawn.backend.pool, "failed");
            };
            fleet
                .metrics
                .confirmation(&drawn.backend.pool, if mismatches.is_empty() { "match" } else { "mismatch" });
            fleet.mismatched(&drawn.backend, &id, &mismatches);
            fleet.log.write(LogEntry::Confirmation { time: Time(Timestamp::now()), id, params, mismatches });
        });
    }

    /// Raises the finding if there are any.
    pub fn mismatched(&self, backend: &Backend, id: &str, mismatches: &[Mismatch]) {
        if !mismatches.is_empty() {
            lock(&backend.history).last_mismatch = Some(Instant::now());
            let all = mismatches.iter().map(Mismatch::to_string).collect::<Vec<_>>().join("; ");
            let message =
                format!("for request {id}, {all}; check generation_config, and any proxy before the engine");
            self.findings.set(Some(backend), FindingCode::Mismatch, Some(message));
        }
    }
}

impl Confirmation {
    async fn run(&self, fleet: &Fleet, params: &mut Params) -> Option<Vec<Mismatch>> {
        let Self { backend, endpoint, .. } = self;
        let asker = Asker { client: &fleet.client, url: &backend.url, pool: &backend.config };
        let reply = asker.post(&format!("{}/render", endpoint.path), self.body.clone(), ANSWER).await.ok()?;
        let json = look::json(&reply)?;
        // Completions has one for each prompt.
        let json: Json = json.items().next().unwrap_or(json);
        let (rendered, settings) = (rendered_params(json)?, &self.seen.settings);
        let prompt_tokens = json.at("token_ids")?.items().count() as u64;
        let route = settings.dialect.route(endpoint)?;
        params.fit_beside(prompt_tokens, route, settings);
        let room = settings.context.map(|context| context.saturating_sub(prompt_tokens));
        let mut reported = params.reported(rendered, Param::core().map(Param::name), route, room);
        // What it leaves out is at SamplingParams' own default.
        let unsaid = Param::core()
            .filter(|param| rendered.at(param.name()).is_none() && settings.dialect.untested.is_none());
        let own_default = |param: Param| {
            if param == Param::MaxTokens {
                Value::Integer(super::defaults::RENDER_LIMIT.into())
            } else {
                param.neutral()
            }
        };
        reported.extend(unsaid.map(|param| (param, own_default(param))));
        Some(params.confirm(reported))
    }
}
