//! A/B arms that cannot turn into A against A.
//!
//! A unit's arm is a hash. Whether a request can take part is decided from what every arm would
//! make of it, so it never depends on the arm that the unit is in.

mod alike;
mod assign;
mod offline;
mod verify;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use assign::ALGORITHM;
use http::HeaderMap;
pub use offline::verify_offline;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
pub use verify::{ExperimentProblem, KnownBackend, verify};

use crate::core::config::{Arm, Config, Experiment, Unit, base_of};
use crate::core::engine::{Cause, EngineSettings, Failure};
use crate::core::sampling::{RequestBody, RuleContext, WarningCode};
use crate::core::wire::json::Kind;

/// In a request, it pins arms; in a reply, it names them: `cooler=cool, longer=control`.
pub const ARM_HEADER: &str = "x-tokenweir-arm";

/// A request, as far as experiments care.
pub struct ExperimentRequest<'a> {
    pub request: &'a RequestBody<'a>,
    pub headers: &'a HeaderMap,
    /// The names that its model goes by: the client's, and its entry in `[models]`.
    pub model: &'a [&'a str],
    pub key: Option<&'a str>,
    /// The rules over it, without any arm.
    pub policy: &'a RuleContext<'a>,
}

/// A request's place in one experiment.
pub struct Enrolment<'c> {
    pub experiment: &'c Experiment,
    pub arm: Option<&'c Arm>,
    pub reason: EnrolmentReason,
    unit: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EnrolmentReason {
    /// The only one that enters the statistics.
    Hashed,
    Pinned,
    NoUnit,
    OutsideShare,
    ExactKey,
    /// Some arm could not honour the request.
    Undeliverable,
    ArmsAlike,
}

/// An enrolment as the record has it.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Exposure {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arm: Option<String>,
    pub phase: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub reason: EnrolmentReason,
    algorithm: u32,
    #[serde(skip)]
    pub blind: bool,
}

/// One arm from each of some experiments.
#[derive(Clone, Default)]
pub struct Treatment<'c>(Vec<(&'c Experiment, &'c Arm)>);

/// A kind of backend that a treated request could go to.
pub struct BackendClass {
    pub pool: String,
    pub served: Option<String>,
    pub settings: Arc<EngineSettings>,
}

impl BackendClass {
    /// `models` are those that the backend lists, and `name` is what it would be asked for.
    pub fn new(pool: &str, settings: &Arc<EngineSettings>, models: &[String], name: Option<&str>) -> Self {
        let splits = settings.dialect.engine.family.splits_adapters();
        let served = match (models, name.and_then(|name| name.strip_prefix(base_of(name)?))) {
            // A backend with one model answers from that, whatever it is called.
            ([only], Some(adapter)) if splits && name != Some(only) => Some(format!("{only}{adapter}")),
            ([only], _) => Some(only.clone()),
            _ => name.map(Into::into),
        };
        Self { pool: pool.into(), served, settings: settings.clone() }
    }
}

/// `venues` leaves out the backends that have never answered: there an arm fails as itself.
pub fn enrol<'c>(
    config: &'c Config,
    traffic: &ExperimentRequest,
    venues: impl Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> Result<Vec<Enrolment<'c>>, Failure> {
    let covers = |experiment: &&Experiment| {
        experiment.covers(traffic.model, traffic.key, traffic.request.endpoint.surface)
    };
    let mut all = config
        .experiments
        .iter()
        .filter(covers)
        .map(|experiment| draw(experiment, traffic))
        .collect::<Result<Vec<_>, _>>()?;
    // Whether another experiment keeps its arm may depend on this one's, so both outcomes must do.
    let drawn = Treatment::of(&all);
    let pinned = Treatment::of(all.iter().filter(|enrolment| enrolment.reason == EnrolmentReason::Pinned));
    let outcomes = if drawn.0.len() > pinned.0.len() + 1 { &[pinned, drawn][..] } else { &[pinned] };
    for enrolment in all.iter_mut().filter(|enrolment| enrolment.reason == EnrolmentReason::Hashed) {
        let compare =
            |others| alike::compare(enrolment.experiment, others, traffic.request, traffic.policy, &venues);
        if let Err(obstacle) = outcomes.iter().try_for_each(compare) {
            (enrolment.arm, enrolment.reason) = (None, obstacle.reason);
        }
    }
    Ok(all)
}

fn draw<'c>(experiment: &'c Experiment, traffic: &ExperimentRequest) -> Result<Enrolment<'c>, Failure> {
    let unit = traffic.unit(&experiment.unit);
    let (arm, reason) = match (traffic.pinned(experiment).filter(|_| experiment.pin), &unit) {
        _ if traffic.policy.key.is_some_and(|key| key.exact) => (None, EnrolmentReason::ExactKey),
        (Some(name), _) => {
            let arms = || experiment.arms.iter().map(|arm| arm.name.as_str()).collect::<Vec<_>>().join(", ");
            let unknown = || {
                Failure::about(
                    Cause::InvalidValue,
                    ARM_HEADER,
                    format!("the arms of {} are {}", experiment.name, arms()),
                )
                .got(name)
            };
            (
                Some(experiment.arms.iter().find(|arm| arm.name == name).ok_or_else(unknown)?),
                EnrolmentReason::Pinned,
            )
        }
        (None, None) => (None, EnrolmentReason::NoUnit),
        (None, Some(unit)) if !assign::is_enrolled(&experiment.name, unit, experiment.enroll) => {
            (None, EnrolmentReason::OutsideShare)
        }
        (None, Some(unit)) => {
            let weights = experiment.arms.iter().map(|arm| arm.weight);
            (Some(&experiment.arms[assign::arm(&experiment.name, unit, weights)]), EnrolmentReason::Hashed)
        }
    };
    Ok(Enrolment { experiment, arm, reason, unit })
}

impl ExperimentRequest<'_> {
    /// The first of these that the request has.
    pub fn unit(&self, units: &[Unit]) -> Option<Vec<u8>> {
        units.iter().find_map(|unit| self.read(unit).filter(|id| !id.is_empty()))
    }

    fn read(&self, unit: &Unit) -> Option<Vec<u8>> {
        match unit {
            Unit::Header(name) => Some(self.headers.get(name)?.as_bytes().into()),
            Unit::Key => Some(self.key?.into()),
            Unit::Body(path) => match self.request.body.at(path)? {
                // The user 42 is the same in a header, in quotes and without.
                number if number.kind() == Kind::Number => Some(number.raw().into()),
                other => other.bytes().map(Into::into),
            },
        }
    }

    fn pinned(&self, experiment: &Experiment) -> Option<&str> {
        pins(self.headers)
            .find_map(|pin| pin.strip_prefix(&experiment.name)?.trim_start().strip_prefix('=').map(str::trim))
    }
}

fn pins(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = headers.get_all(ARM_HEADER).iter().map(|value| value.to_str().unwrap_or("?"));
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// Puts the enrolments into the policy, and returns them as the record has them.
pub fn apply<'c>(
    enrolments: &[Enrolment<'c>],
    headers: &HeaderMap,
    policy: &mut RuleContext<'c>,
    digest: impl Fn(&[u8]) -> String,
) -> BTreeMap<String, Exposure> {
    *policy = Treatment::of(enrolments).over(policy);
    if pins(headers).count()
        > enrolments.iter().filter(|enrolment| enrolment.reason == EnrolmentReason::Pinned).count()
    {
        policy.warnings.push(
            WarningCode::Ignored,
            ARM_HEADER,
            format!("{ARM_HEADER} names an experiment that this request may not pin"),
        );
    }
    let exposure = |Enrolment { experiment, arm, reason, unit }: &Enrolment| Exposure {
        arm: arm.map(|arm| arm.name.clone()),
        phase: experiment.phase.clone(),
        unit: unit.as_deref().map(&digest),
        reason: *reason,
        algorithm: ALGORITHM,
        blind: experiment.blind,
    };
    enrolments.iter().map(|enrolment| (enrolment.experiment.name.clone(), exposure(enrolment))).collect()
}

impl<'c> Treatment<'c> {
    pub fn of<'e>(enrolments: impl IntoIterator<Item = &'e Enrolment<'c>>) -> Self
    where
        'c: 'e,
    {
        Self(
            enrolments
                .into_iter()
                .filter_map(|enrolment| Some((enrolment.experiment, enrolment.arm?)))
                .collect(),
        )
    }

    pub fn pools(&self) -> Option<&'c [String]> {
        self.0.iter().find_map(|(_, arm)| arm.pools.as_deref())
    }

    /// The engine's name for the model that a client calls `name`, if an arm sets one.
    pub fn served_as(&self, name: &str) -> Option<String> {
        self.0.iter().find_map(|(experiment, arm)| experiment.renamed(arm, name))
    }

    /// Whether an arm puts the client's adapter on a model of its own.
    pub fn moves_adapter(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|(experiment, arm)| arm.served_as.is_some() && experiment.adapter_in(name).is_some())
    }

    /// With this arm in place of any other of its experiment.
    fn with(&self, experiment: &'c Experiment, arm: &'c Arm) -> Self {
        let others = self.0.iter().filter(|(other, _)| other.name != experiment.name);
        Self(others.copied().chain([(experiment, arm)]).collect())
    }

    fn over(&self, policy: &RuleContext<'c>) -> RuleContext<'c> {
        let isolated = self.0.iter().filter(|(experiment, _)| experiment.isolate_cache);
        let salt: String = isolated
            .map(|(experiment, arm)| format!("{}={}@{},", experiment.name, arm.name, experiment.phase))
            .collect();
        RuleContext {
            arms: self.0.iter().map(|(_, arm)| &arm.rules).collect(),
            mode: self.0.iter().find_map(|(_, arm)| arm.mode),
            salt: Some(salt).filter(|salt| !salt.is_empty()),
            ..policy.clone()
        }
    }
}

#[cfg(test)]
mod tests;
