//! Reads the backends' model lists ahead of their next inspection, when a request names a model that they lack. An
//! engine may have loaded it a moment ago.
//!
//! A request needs a listing that began after it came. All that come before a backend's next listing share it, so any
//! number of wrong names costs an engine one cheap request in each [`LISTINGS_APART`].

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::inspect::ModelListing;
use super::registry::Stage;
use super::{Backend, BackendRegistry, FleetSnapshot};
use crate::core::engine::Setting;
use crate::core::health::Liveness;

const LISTINGS_APART: Duration = Duration::from_millis(250);
const LISTING_DEADLINE: Duration = Duration::from_secs(1);
/// This allows for the wait until a listing may begin, and for the listing.
const LONGEST_WAIT: Duration = LISTINGS_APART.saturating_add(LISTING_DEADLINE);

/// A listing that has ended.
#[derive(Clone, Copy)]
pub struct LastListing {
    pub began: Instant,
    pub was_answered: bool,
}

/// Has the backends of `pools` list their models now, and waits for those that are likely to answer. No pools means all.
pub async fn refresh_models(snapshot: &FleetSnapshot, pools: &[String]) {
    let asked = Instant::now();
    let mut awaited = Vec::new();
    for backend in snapshot.backends() {
        let state = backend.state();
        let status = state.health.status();
        let is_in_pools = pools.is_empty() || pools.iter().any(|pool| **pool == *backend.pool);
        let has_list = state.info().is_some_and(|info| info.profile.models.is_some());
        if is_in_pools && has_list && status.is_in_service() {
            backend.listing_wanted.notify_one();
            if status.liveness == Liveness::Responsive
                && state.last_listing.is_none_or(|last| last.was_answered)
            {
                awaited.push(backend);
            }
        }
    }
    // To go on at the first list that has the model would send a whole burst to that one backend.
    for backend in awaited {
        let listed = backend.wait_until(|state| {
            state.last_listing.is_some_and(|last| last.began >= asked) || state.stage == Stage::Gone
        });
        timeout_at(asked + LONGEST_WAIT, listed).await.ok();
    }
}

/// The part of a backend's monitor that serves [`refresh_models`].
pub async fn list_when_asked(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    loop {
        backend.listing_wanted.notified().await;
        let began = Instant::now();
        let was_answered = list(registry, backend, began).await.is_some();
        registry.listing_ended(backend, LastListing { began, was_answered });
        sleep_until(began + LISTINGS_APART).await;
    }
}

/// Returns `None` if the backend has given no list.
async fn list(registry: &BackendRegistry, backend: &Backend, began: Instant) -> Option<()> {
    let state = backend.state();
    let info = state.info()?;
    let client = backend.client(&registry.services, &state.pool);
    let reply = client.fetch("/v1/models", None, LISTING_DEADLINE).await.ok()?;
    let listing = ModelListing::read(&reply);
    let models = listing.models(info.running.family, info.profile.models.as_ref())?;
    if info.profile.models.as_ref() == Some(&models) {
        return Some(());
    }
    if listing.base_models().as_ref() == info.running.settings.get(&Setting::Model) {
        registry.adapters_changed(backend, info, models, began);
    } else {
        // Another base model has other settings too.
        backend.suspect_restart();
        backend.wait_for_inspection(began + LISTING_DEADLINE).await;
    }
    Some(())
}
