//! What the log says of a request's backend: its settings, and the measurements that are nearest to the request in time.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::core::measure::sampler::Claim;
use crate::core::record::view::{MeasurementView, ParamsView, RequestView, SettingsView};

pub struct BackendContext {
    /// The request's id.
    pub id: String,
    pub settings_id: Option<String>,
    /// What that id stands for, unless retention has deleted its line.
    pub settings: Option<BTreeMap<String, String>>,
    pub weights_id: Option<String>,
    /// Only those that claimed the request's values count.
    pub sampler: Neighbours,
    pub weights: Neighbours,
    pub time: Timestamp,
    backend: String,
    served_model: Option<String>,
    claim: Claim,
}

/// The last measurement before a request arrived, and the first one after.
#[derive(Default)]
pub struct Neighbours {
    pub before: Option<FoundMeasurement>,
    pub after: Option<FoundMeasurement>,
}

pub struct FoundMeasurement {
    pub text: String,
    pub view: MeasurementView,
}

impl BackendContext {
    /// Returns `None` for a line that is no request, or for a request that no backend took.
    pub fn of(line: &str) -> Option<Self> {
        let request = RequestView::parse(line).ok()??;
        Some(Self {
            id: request.id.to_string(),
            settings_id: request.settings.as_deref().map(str::to_owned),
            settings: None,
            weights_id: request.weights.as_deref().map(str::to_owned),
            sampler: Neighbours::default(),
            weights: Neighbours::default(),
            time: request.time.parse().ok()?,
            backend: request.backend.as_deref()?.to_owned(),
            served_model: request.served_model.as_deref().map(str::to_owned),
            claim: serde_json::from_str::<ParamsView>(request.params()).ok()?.claim(),
        })
    }

    pub fn add_settings(&mut self, view: &SettingsView) {
        if self.settings_id.as_ref() == Some(&view.id) {
            self.settings.get_or_insert_with(|| view.values.clone());
        }
    }

    /// Measurements may come in any order.
    pub fn add_measurement(&mut self, text: &str, view: &MeasurementView) {
        if view.backend != self.backend {
            return;
        }
        let time_apart = |view: &MeasurementView| view.time.duration_since(self.time).abs();
        let has_its_values = view.sampler.as_ref().is_some_and(|sampler| sampler.claimed == self.claim);
        if has_its_values {
            // An engine may answer to a name that it does not list, and a measurement has the listed one.
            let distance =
                |view: &MeasurementView| (view.served_model != self.served_model, time_apart(view));
            self.sampler.offer(self.time, text, view, distance);
        }
        if view.weights.is_some() {
            self.weights.offer(self.time, text, view, time_apart);
        }
    }

    pub fn measurements(&self) -> impl Iterator<Item = &FoundMeasurement> {
        [&self.sampler, &self.weights].into_iter().flat_map(|both| both.before.iter().chain(&both.after))
    }

    /// Returns whether the request is known to have run with any sampling value, so that a measurement could match it.
    pub fn has_values(&self) -> bool {
        self.claim != Claim::default()
    }
}

impl Neighbours {
    fn offer<D: Ord>(
        &mut self,
        request_time: Timestamp,
        text: &str,
        view: &MeasurementView,
        distance: impl Fn(&MeasurementView) -> D,
    ) {
        let side = if view.time <= request_time { &mut self.before } else { &mut self.after };
        if side.as_ref().is_none_or(|known| distance(view) < distance(&known.view)) {
            *side = Some(FoundMeasurement { text: text.to_owned(), view: view.clone() });
        }
    }
}
