//! Puts a request under its key's part of the bounds that all keys share, and tells the operator who holds them.

use std::cmp::Reverse;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGaugeVec;
use tokio::time::{Instant, sleep};

use super::Gateway;
use super::record_guard::RecordGuard;
use crate::core::config::{Config, Size};
use crate::core::engine::{Cause, Failure};
use crate::core::holdings::Holder;
use crate::core::record::FindingCode;
use crate::proxy::net::{BoundKind, Exchange, SharedBound};
use crate::proxy::services::Subject;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// A finding stands for this long after the last shortage, so that a bound that fills by turns is one finding.
const FINDING_LASTS: Duration = Duration::from_secs(60);
/// The gauges have a series for so many of the largest holders.
const MAX_SERIES: usize = 32;
const MAX_NAMED: usize = 3;

/// Follows one bound, for its gauge and its finding.
struct BoundWatch {
    bound: Arc<SharedBound>,
    gauge: IntGaugeVec,
    shown: Vec<Holder>,
    shortages: u64,
    /// When the last shortage was seen, and the largest holders at that time.
    last_shortage: Option<(Instant, Vec<(Holder, usize)>)>,
}

/// Returns whether requests can come from more than one holder.
pub fn is_shared(config: &Config) -> bool {
    config.keys.len() > 1 || config.anonymous && !config.keys.is_empty()
}

/// Counts the request's connection, and from now on its memory, as those of the key with this name.
pub fn hold_as(guard: &mut RecordGuard, config: &Config, name: Option<&str>) -> Result<(), Failure> {
    guard.holder = name.map(Arc::from);
    guard.memory.set_holder(guard.holder.clone());
    if guard.exchange.take_place(&guard.holder, is_shared(config)) {
        return Ok(());
    }
    let whose = if is_shared(config) { ", and this key is among those that use the most" } else { "" };
    let message = format!(
        "the gateway has all the connections that it can take (limits.connections){whose}; try again"
    );
    Err(Failure::new(Cause::Overloaded, message))
}

/// Resolves once the request has to give way to another key's. [`unless_pushed_out`] must follow.
pub async fn pushed_out(exchange: &Exchange) -> Failure {
    gave_way(poll_fn(|cx| exchange.poll_pushed_out(cx)).await)
}

/// Returns `result` unless the request was pushed out at the last moment. From now on, that would cut its reply off.
pub fn unless_pushed_out<T>(exchange: &Exchange, result: Result<T, Failure>) -> Result<T, Failure> {
    exchange.stop_watching().map_or(result, |bound| Err(gave_way(bound)))
}

pub fn gave_way(bound: BoundKind) -> Failure {
    let limit = if bound == BoundKind::Connections { "limits.connections" } else { "limits.bodies" };
    let message = format!(
        "the gateway ran out of {limit} and ended this request, whose caller is among those that use the \
         most; try again"
    );
    Failure::new(Cause::Overloaded, message)
}

pub async fn watch_bounds(gateway: Arc<Gateway>) {
    let services = &gateway.services;
    let mut bodies = BoundWatch::new(&gateway.body_budget.charged, &services.metrics.held_bytes);
    let mut connections = BoundWatch::new(&gateway.connections, &services.metrics.held_connections);
    loop {
        let has_keys = !gateway.config().keys.is_empty();
        let set = |code, limit: &str, holders: Option<String>| {
            let holders = if has_keys { holders } else { None };
            let message = holders
                .map(|holders| format!("{limit} has run short; the callers that use the most: {holders}"));
            services.findings.set(&Subject::Gateway, code, message);
        };
        set(FindingCode::BodiesFull, "limits.bodies", bodies.sample(rounded_size));
        set(
            FindingCode::ConnectionsFull,
            "limits.connections",
            connections.sample(|count| count.to_string()),
        );
        sleep(SAMPLE_EVERY).await;
    }
}

/// Returns a size in words, rounded down to whole MiB if it has any.
fn rounded_size(bytes: usize) -> String {
    const MIB: usize = 1 << 20;
    let rounded = if bytes < MIB { bytes } else { bytes / MIB * MIB };
    Size(rounded as u64).to_string()
}

impl BoundWatch {
    fn new(bound: &Arc<SharedBound>, gauge: &IntGaugeVec) -> Self {
        Self {
            bound: bound.clone(),
            gauge: gauge.clone(),
            shown: Vec::new(),
            shortages: 0,
            last_shortage: None,
        }
    }

    /// Sets the gauge, and returns the largest holders in words while the finding should stand.
    fn sample(&mut self, format_amount: fn(usize) -> String) -> Option<String> {
        let (mut holders, shortages) = self.bound.with(|holdings| {
            let holders = holdings.by_holder().map(|(holder, held)| (holder.clone(), held));
            (Vec::from_iter(holders), holdings.shortages())
        });
        holders.sort_unstable_by_key(|(_, held)| Reverse(*held));
        holders.truncate(MAX_SERIES);
        self.show(&holders);
        if std::mem::replace(&mut self.shortages, shortages) != shortages {
            holders.truncate(MAX_NAMED);
            self.last_shortage = Some((Instant::now(), holders));
        }
        let (_, holders) = self.last_shortage.as_ref().filter(|(at, _)| at.elapsed() < FINDING_LASTS)?;
        let in_words = |(holder, held): &(Holder, usize)| match holder {
            Some(name) => format!("key {name} with {}", format_amount(*held)),
            None => format!("callers without a key with {}", format_amount(*held)),
        };
        let named = Vec::from_iter(holders.iter().map(in_words));
        Some(if named.is_empty() { "none by now".into() } else { named.join(", ") })
    }

    fn show(&mut self, holders: &[(Holder, usize)]) {
        for gone in self.shown.iter().filter(|shown| holders.iter().all(|(holder, _)| holder != *shown)) {
            self.gauge.remove_label_values(&[gone.as_deref().unwrap_or_default()]).ok();
        }
        for (holder, held) in holders {
            self.gauge.with_label_values(&[holder.as_deref().unwrap_or_default()]).set(*held as i64);
        }
        self.shown = holders.iter().map(|(holder, _)| holder.clone()).collect();
    }
}
