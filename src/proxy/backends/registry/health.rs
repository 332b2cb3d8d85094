//! The registry's steps for a backend's health: outages, pauses and drains.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Backend, BackendRegistry, Stage};
use crate::core::fleet::WeightsState;
use crate::core::health::{HealthAction, HealthEvent, PauseState};
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::net::NetError;

impl BackendRegistry {
    /// Starts or ends the drain of the backends that have this name or URL, and returns them. Those that have left the
    /// fleet with requests open are returned too, unchanged.
    pub fn set_draining(&self, name: &str, is_draining: bool) -> Vec<Arc<Backend>> {
        let state = lock(&self.state);
        let named = state.named(name);
        for backend in named.iter().filter(|backend| backend.stage() == Stage::Installed) {
            if self.apply_event(backend, HealthEvent::Draining(is_draining), None) {
                self.show_drain(backend);
                state.members.tell_scheduler(backend);
                self.publish(&state).offer_to_the_queue(backend);
            }
        }
        named
    }

    /// Applies an event to the backend's health. `error` is what caused the event, if anything did.
    pub fn report(&self, backend: &Backend, event: HealthEvent, error: Option<&NetError>) {
        let state = lock(&self.state);
        if self.apply_event(backend, event, error) && backend.stage() == Stage::Installed {
            state.members.tell_scheduler(backend);
            self.publish(&state);
        }
    }

    /// Takes in what the engine has said about a pause. Unless it `was_paused` when it was asked, an answer that it
    /// runs may be older than the pause, and does not end it.
    pub fn report_pause(&self, backend: &Backend, pause: PauseState, was_paused: bool) {
        let event = match pause {
            PauseState::Paused => HealthEvent::Paused,
            PauseState::Running if was_paused => HealthEvent::Resumed,
            PauseState::Running | PauseState::Unknown => return,
        };
        let state = lock(&self.state);
        let resumes = event == HealthEvent::Resumed && backend.status().is_paused;
        if resumes {
            // It may have other weights now, so requests wait for an inspection as they do after a restart.
            backend.suspect_restart();
        }
        if !self.apply_event(backend, event, None) || backend.stage() != Stage::Installed {
            return;
        }
        if resumes {
            backend.change_state(|state| state.epoch += 1);
            // By default, both engines clear their prefix cache for new weights and for sleep.
            state.members.tell_scheduler_of_cache(backend, true);
        } else if backend.in_flight() > 0 {
            // A weight update pauses a whole pool, and requests must not give up their work for another paused engine.
            for other in state.members.backends.iter().filter(|other| other.pool == backend.pool) {
                if other.status().takes_requests() {
                    other.request_pause_check();
                }
            }
        }
        state.members.tell_scheduler(backend);
        self.publish(&state);
    }

    /// Wakes the requests that wait for the answer to a probe of the engine's scheduler that began at this time.
    pub(in crate::proxy::backends) fn scheduler_probe_ended(&self, backend: &Backend, began: Instant) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_scheduler_probe = Some(began));
    }

    /// Wakes the requests that wait for the result of a health check that began at this time.
    pub(in crate::proxy::backends) fn health_check_ended(&self, backend: &Backend, began: Instant) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_check = Some(began));
    }

    /// Returns whether the backend's status has changed.
    pub(super) fn apply_event(
        &self,
        backend: &Backend,
        event: HealthEvent,
        error: Option<&NetError>,
    ) -> bool {
        let before = backend.status();
        let action = backend.change_state(|state| {
            let action = state.health.apply(event);
            let after = state.health.status();
            // Outages, pauses and drains are when weights are changed.
            let has_drain_ended = before.is_draining && !after.is_draining;
            if (before.is_up, before.is_paused) != (after.is_up, after.is_paused) || has_drain_ended {
                state.change_weights(WeightsState::forget);
            }
            action
        });
        let after = backend.status();
        if before.is_up && !after.is_up {
            backend.change_state(|state| state.went_down = Some(Instant::now()));
            backend.suspect_restart();
        }
        if (before.is_up, before.is_paused) != (after.is_up, after.is_paused) {
            self.forget_failures(backend);
        }
        if before.is_paused != after.is_paused {
            self.show_pause(backend);
        }
        match (action, error) {
            (HealthAction::CheckAgainNow, _) => backend.request_health_check(),
            (HealthAction::ReportDown, Some(error)) if backend.stage() == Stage::Installed => {
                let message = format!("it gets no requests until it answers again ({error})");
                self.write_findings(backend, [(FindingCode::BackendDown, Some(message))]);
            }
            _ => {}
        }
        after != before
    }

    /// An outage, a pause or a restart explains the failures around it, and may have mended their cause.
    pub(super) fn forget_failures(&self, backend: &Backend) {
        if backend.stage() == Stage::Installed {
            self.outliers().reset(self.services.uptime(), backend.id, backend.pool.clone());
        }
    }

    pub(super) fn show_drain(&self, backend: &Backend) {
        let message = "it gets no new requests until its drain is ended by DELETE /api/backends/NAME/drain";
        let message = backend.status().is_draining.then(|| message.to_owned());
        self.write_findings(backend, [(FindingCode::BackendDraining, message)]);
    }

    /// Makes the finding say whether the backend is paused.
    pub(super) fn show_pause(&self, backend: &Backend) {
        let message =
            "it is asleep or paused, and gets no requests until it wakes; those with no other backend wait";
        if backend.stage() == Stage::Installed {
            let message = backend.status().is_paused.then(|| message.to_owned());
            self.write_findings(backend, [(FindingCode::BackendPaused, message)]);
        }
    }
}
