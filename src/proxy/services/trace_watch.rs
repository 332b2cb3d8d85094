//! Turns failed exports of spans into a finding, which the exporter's own layer cannot reach.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;

use super::{Services, Subject};
use crate::core::record::FindingCode;

const POLL_EVERY: Duration = Duration::from_millis(500);

pub async fn watch_traces(services: Arc<Services>, failure: Arc<ArcSwapOption<String>>) {
    loop {
        let message = failure.load_full().map(|why| format!("spans do not reach the collector at {why}"));
        services.findings.set(&Subject::Gateway, FindingCode::TracesFailing, message);
        tokio::time::sleep(POLL_EVERY).await;
    }
}
