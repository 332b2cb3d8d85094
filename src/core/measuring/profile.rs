//! Works out the sampling values that requests run with on one backend, by planning such requests.

use std::sync::Arc;

use http::Request;
use jiff::Timestamp;
use serde_json::{Map, Value as JsonValue, json};

use crate::core::config::{ANY_MODEL, Mode, Switch, base_of};
use crate::core::engine::{Endpoint, Param, Route, Support, Value};
use crate::core::experiment::ChosenArms;
use crate::core::fleet::{BackendInfo, BackendView, FleetView, SamplingChoice};
use crate::core::measure::sampler::Claim;
use crate::core::planner::{self, PlanInputs};
use crate::core::record::MeasuredArm;
use crate::core::request::{Admission, Credentials, ParsedRequest};
use crate::core::sampling::Params;

/// The most profiles of one backend that follow from the configuration, and the most plans that are made to find them.
const MAX_CONFIGURED: usize = 32;
const MAX_PLANS: usize = 128;

/// One set of sampling values that requests run with on a backend.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplerProfile {
    /// The model, as the backend names it.
    pub served_model: Option<String>,
    pub mode: Option<Mode>,
    /// The arms that run with these values, in order.
    pub arms: Vec<MeasuredArm>,
    pub claim: Claim,
    /// The model, the mode's switch, and the values that such a request carries to the engine.
    pub planned: Map<String, JsonValue>,
}

pub struct ProfilePlanner<'a> {
    fleet: &'a Arc<FleetView>,
    pool: &'a str,
    info: &'a BackendInfo,
}

impl SamplerProfile {
    pub fn runs_like(&self, other: &Self) -> bool {
        (self.claim, self.mode, &self.planned) == (other.claim, other.mode, &other.planned)
    }

    /// Returns whether any of the arms is new.
    pub fn add_arms(&mut self, arms: &[MeasuredArm]) -> bool {
        let known = self.arms.len();
        self.arms.extend_from_slice(arms);
        self.arms.sort();
        self.arms.dedup();
        self.arms.len() > known
    }

    /// Returns its name in a message: "model `m`, thinking, arm cooler=cool".
    pub fn title(&self) -> String {
        let model = self.served_model.as_ref().map_or("its model".into(), |name| format!("model `{name}`"));
        let mode = self.mode.map(|mode| mode.to_string());
        let arms = self.arms.iter().map(|arm| format!("arm {}={}", arm.experiment, arm.arm));
        Vec::from_iter([model].into_iter().chain(mode).chain(arms)).join(", ")
    }
}

impl<'a> ProfilePlanner<'a> {
    /// `backend` is one of the fleet's. It returns `None` if that has never answered.
    pub fn new(fleet: &'a Arc<FleetView>, backend: &'a BackendView) -> Option<Self> {
        Some(Self { fleet, pool: &backend.pool, info: backend.info.as_deref()? })
    }

    /// Returns the profiles of requests that bring no values of their own, for each arm, model and mode. Arms come first.
    pub fn configured(&self) -> Vec<SamplerProfile> {
        let mut profiles: Vec<SamplerProfile> = Vec::new();
        for profile in self.configured_choices().take(MAX_PLANS).filter_map(|choice| self.plan(&choice)) {
            if let Some(alike) = profiles.iter_mut().find(|known| known.runs_like(&profile)) {
                alike.add_arms(&profile.arms);
            } else if profiles.len() < MAX_CONFIGURED {
                profiles.push(profile);
            }
        }
        profiles
    }

    /// Returns `None` if the backend would not get such a request, or has a setting that overrides one of its values.
    pub fn plan(&self, choice: &SamplingChoice) -> Option<SamplerProfile> {
        let plan = planner::plan(self.fleet, &self.request_for(choice)?, PlanInputs::default()).ok()?;
        let sampling = plan.sampling_for(self.pool, &self.info.profile)?;
        let params = &sampling.params;
        if Claim::PARAMS.into_iter().filter_map(|param| params.get(param)).any(|it| it.is_overridden) {
            return None;
        }
        let route = self.info.settings().chat()?;
        let served_model = self.listed_name(plan.summary.served_model.as_deref());
        let mut planned = Map::from_iter(served_model.clone().map(|name| ("model".into(), name.into())));
        for param in Claim::PARAMS.into_iter().chain([Param::Seed]) {
            if let Some(sent) = params.get(param).and_then(|decision| decision.sent.as_ref()) {
                planned.insert(route.fields[param].written_as().into(), json!(sent));
            }
        }
        write_switch(&mut planned, self.switch_of(choice.model.as_deref()), sampling.mode);
        // An experiment may have ended since the choice was made, or no longer have the arm.
        let arms = MeasuredArm::all_in(&plan.summary.experiments);
        Some(SamplerProfile {
            served_model,
            mode: sampling.mode,
            arms,
            claim: Claim::of(|param| claimed_value(params, param, route)),
            planned,
        })
    }

    fn configured_choices(&self) -> impl Iterator<Item = SamplingChoice> {
        let config = self.fleet.config();
        let has_pool = |pools: &[String]| pools.iter().any(|pool| pool == self.pool);
        let mut subjects = Vec::new();
        for experiment in &config.experiments {
            for (name, model) in experiment.models(&config.models) {
                for arm in experiment.arms() {
                    if has_pool(arm.pools.as_ref().unwrap_or(&model.pools)) {
                        let (experiment, phase) = (experiment.name.clone(), experiment.phase.clone());
                        subjects.push((name, Some(MeasuredArm { experiment, phase, arm: arm.name.clone() })));
                    }
                }
            }
        }
        for (name, model) in config.models.iter().filter(|(_, model)| has_pool(&model.pools)) {
            // A backend with one model may answer to any name, so only longer lists rule a model out.
            let served = model.served_as.as_ref().unwrap_or(name);
            if name == ANY_MODEL || self.info.model_names().len() <= 1 || self.info.profile.may_serve(served)
            {
                subjects.push((name, None));
            }
        }
        if config.models.is_empty() {
            subjects.push((ANY_MODEL, None));
        }
        subjects.into_iter().flat_map(move |(name, arm)| {
            // The other names that a backend lists are mostly adapters, which a request would make it load.
            let model =
                if name == ANY_MODEL { self.info.model_names().first().cloned() } else { Some(name.into()) };
            let can_switch = self.switch_of(model.as_deref()).is_some_and(|switch| switch.fixed().is_none());
            let modes: &[_] =
                if can_switch { &[Some(Mode::Thinking), Some(Mode::NonThinking)] } else { &[None] };
            let choice = SamplingChoice { model, arms: Vec::from_iter(arm), ..SamplingChoice::default() };
            modes.iter().map(move |&mode| SamplingChoice { mode, ..choice.clone() })
        })
    }

    fn request_for(&self, choice: &SamplingChoice) -> Option<ParsedRequest> {
        let mut body = Map::from_iter(choice.model.clone().map(|name| ("model".into(), name.into())));
        body.insert("messages".into(), json!([{"role": "user", "content": ""}]));
        let route = self.info.settings().chat()?;
        for (param, value) in &choice.requested {
            // Under the engine's own name for it, no strict rule finds fault with a translation.
            body.insert(route.fields[*param].written_as().into(), json!(value));
        }
        write_switch(&mut body, self.switch_of(choice.model.as_deref()), choice.mode);
        let (mut head, ()) = Request::post(Endpoint::CHAT.path).body(()).ok()?.into_parts();
        let arms = choice.arms.iter().map(|arm| (arm.experiment.clone(), arm.arm.clone()));
        head.extensions.insert(ChosenArms(arms.collect()));
        // The key was valid when its request came.
        head.extensions.insert(Admission { time: Timestamp::MIN, token: None, page_refusal: None });
        let credentials = choice.key.clone().map_or(Credentials::Gateway, Credentials::KeyName);
        ParsedRequest::parse(head, Endpoint::CHAT, credentials, JsonValue::from(body).to_string().into()).ok()
    }

    fn switch_of(&self, model: Option<&str>) -> Option<&'a Switch> {
        self.fleet.config().model(model?)?.1.switch.as_ref()
    }

    /// Returns the backend's own name for the model. An engine may answer to any name that a client makes up.
    fn listed_name(&self, served: Option<&str>) -> Option<String> {
        let Some(models) = &self.info.profile.models else { return served.map(str::to_owned) };
        let listed =
            [served, served.and_then(base_of)].into_iter().flatten().find(|name| models.contains(name));
        listed.map(str::to_owned).or_else(|| models.names().first().cloned())
    }
}

fn write_switch(body: &mut Map<String, JsonValue>, switch: Option<&Switch>, mode: Option<Mode>) {
    let Some((switch, mode)) = switch.zip(mode) else { return };
    let thinks = mode == Mode::Thinking;
    if !switch.keys.is_empty() {
        let keys = switch.keys.iter().map(|key| (key.clone(), thinks.into()));
        body.insert("chat_template_kwargs".into(), Map::from_iter(keys).into());
    } else if let Some(effort) = &switch.effort {
        body.insert(Param::ReasoningEffort.name().into(), if thinks { effort } else { "none" }.into());
    }
}

fn claimed_value(params: &Params, param: Param, route: &Route) -> Option<f64> {
    let decision = params.get(param)?;
    let field = &route.fields[param];
    // Beside an unknown temperature a filter is unknown too, because sampling may be greedy. A measurement sends a
    // temperature in that case, so the filter acts as it was sent.
    let as_sent = || {
        let sent = decision.sent.as_ref()?;
        let acts = params.effective(Param::Temperature).is_none()
            && field.support == Support::Honoured
            && field.sure.contains(sent);
        acts.then(|| field.meaning(param, sent))
    };
    match decision.effective.clone().or_else(as_sent)? {
        Value::Off => Some(0.0),
        value => value.number(),
    }
}
