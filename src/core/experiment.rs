//! Assigns requests to the arms of A/B experiments, and makes sure that the arms really differ.
//!
//! A unit (a user or a session) is assigned to an arm by a hash. Whether a request can take part is decided from
//! what every arm would make of it, so that never depends on the arm that its unit is in.

mod assign;
mod classes;
mod compare;
mod offline;
mod pool_index;
mod stops;
mod verdicts;
mod verify;

use std::collections::BTreeMap;

pub use assign::ALGORITHM;
pub use classes::BackendClass;
use classes::ClassCache;
use compare::{SamplingBehaviour, compare_arms};
use http::HeaderMap;
pub use offline::{fatal_problems_offline, verify_offline};
pub use pool_index::KnownBackend;
use serde::{Deserialize, Serialize};
pub use stops::{ArmState, ArmStatus, Stops};
use strum::IntoStaticStr;
pub use verdicts::VerdictCache;
use verdicts::Verdicts;
pub use verify::{ExperimentProblem, fatal_problems, verify};

use crate::core::config::{Arm, Config, Experiment, Mode, Unit};
use crate::core::engine::{Cause, Failure};
use crate::core::sampling::{RequestBody, RuleContext, WarningCode};
use crate::core::wire::json::Kind;

/// The header that pins arms in a request, and names them in a reply: `cooler=cool, longer=control`.
pub const ARM_HEADER: &str = "x-tokenweir-arm";

/// The parts of a request that enrolment reads.
pub struct ExperimentRequest<'a> {
    pub request: &'a RequestBody<'a>,
    pub headers: &'a HeaderMap,
    /// The names that its model goes by: the client's, and its entry in `[models]`.
    pub model: &'a [&'a str],
    /// The name of the caller's key.
    pub key: Option<&'a str>,
    /// The rules over the request, without any arm.
    pub rules: &'a RuleContext<'a>,
    pub verdicts: Option<&'a VerdictCache>,
}

/// A request's place in one experiment.
pub struct Enrolment<'c> {
    pub experiment: &'c Experiment,
    /// The arm that it runs under. It has one only if it was hashed, pinned or stopped.
    pub arm: Option<&'c Arm>,
    /// The arm that its unit was drawn into, if that is retired or stopped.
    assigned: Option<&'c Arm>,
    pub reason: EnrolmentReason,
    unit: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EnrolmentReason {
    /// The unit's hash chose the arm. Only these requests enter the statistics.
    Hashed,
    /// The request's header chose the arm.
    Pinned,
    /// The request names no unit.
    NoUnit,
    /// The unit is outside the share that `enroll` sets.
    OutsideShare,
    /// The caller's key is exact, so no arm may change its values.
    ExactKey,
    /// Some arm could not honour the request.
    Undeliverable,
    /// Two arms would run the request alike.
    ArmsAlike,
    /// The unit's arm is retired, so the request runs as if not enrolled.
    Retired,
    /// The unit's arm is stopped, so the request runs under the baseline.
    Stopped,
}

/// An enrolment as the record has it.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Exposure {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arm: Option<String>,
    /// The arm that the unit was drawn into, if that is retired or stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assigned: Option<String>,
    pub phase: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub reason: EnrolmentReason,
    algorithm: u32,
    #[serde(skip)]
    pub blind: bool,
}

/// The arms under which the gateway plans a request of its own, each after its experiment's name. It travels in the
/// extensions of the request's head, where no client can put it.
#[derive(Clone)]
pub struct ChosenArms(pub Vec<(String, String)>);

/// The arms that one request runs under: at most one from each experiment.
#[derive(Clone, Default)]
pub struct Treatment<'c> {
    arms: Vec<(&'c Experiment, &'c Arm)>,
}

/// Returns the request's place in each experiment that covers it.
///
/// A hashed request keeps its arm only if every arm of the experiment could run it, and no two would run it alike.
/// `backend_classes` returns the classes of backend that serve a treatment, or `None` if no backend can. It leaves
/// out backends that have never answered. It is called once for each distinct `pool` and `served_as` of the arms.
///
/// It fails if the request pins an arm that does not exist.
pub fn enrol<'c>(
    config: &'c Config,
    request: &ExperimentRequest,
    stops: &Stops,
    backend_classes: impl Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> Result<Vec<Enrolment<'c>>, Failure> {
    let mut enrolments = Vec::new();
    for experiment in &config.experiments {
        if experiment.covers(request.model, request.key, request.request.endpoint.surface) {
            enrolments.push(assign_arm(experiment, request, stops)?);
        }
    }
    if !enrolments.iter().any(Enrolment::was_drawn) {
        return Ok(enrolments);
    }
    let judge = || judge(request, &enrolments, &backend_classes);
    let verdicts =
        request.verdicts.map_or_else(judge, |cache| cache.get_or_judge(request, &enrolments, judge));
    for (enrolment, obstacle) in enrolments.iter_mut().zip(&*verdicts) {
        if let Some(reason) = *obstacle {
            (enrolment.arm, enrolment.assigned, enrolment.reason) = (None, None, reason);
        }
    }
    Ok(enrolments)
}

/// Compares the arms of each experiment in which the request's unit was drawn.
fn judge(
    request: &ExperimentRequest,
    enrolments: &[Enrolment],
    backend_classes: &dyn Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> Verdicts {
    let is_pinned = |enrolment: &&Enrolment| enrolment.reason == EnrolmentReason::Pinned;
    // Whether another experiment keeps its arm may depend on this one's, so the arms must differ in both cases.
    let pinned = Treatment::of(enrolments.iter().filter(is_pinned));
    let drawn = Treatment::of(enrolments.iter().filter(|it| is_pinned(it) || it.affects_others()));
    let several_are_drawn = enrolments.iter().filter(|enrolment| enrolment.was_drawn()).count() > 1;
    let cases = if several_are_drawn && drawn.arms.len() > pinned.arms.len() {
        &[pinned, drawn][..]
    } else {
        &[pinned]
    };
    let mut classes = ClassCache::new(backend_classes);
    let mut verdicts = Vec::new();
    for enrolment in enrolments {
        // Units of an arm that has ended are judged like the others, so that the split can still be checked.
        let obstacle = cases.iter().filter(|_| enrolment.was_drawn()).find_map(|others| {
            let compared = compare_arms(enrolment.experiment, others, &mut classes, |treatment, settings| {
                let plan = treatment.applied_to(request.rules).plan(request.request, settings);
                SamplingBehaviour::of(&plan, request.rules.model)
            });
            compared.err()
        });
        verdicts.push(obstacle.map(|obstacle| obstacle.reason));
    }
    verdicts.into()
}

fn assign_arm<'c>(
    experiment: &'c Experiment,
    request: &ExperimentRequest,
    stops: &Stops,
) -> Result<Enrolment<'c>, Failure> {
    let unit = request.unit(&experiment.unit);
    let Experiment { name, salt, all_arms, .. } = experiment;
    let is_stopped = |arm: &Arm| stops.status(name, &arm.name) == ArmStatus::Stopped;
    let mut assigned = None;
    let (arm, reason) = if request.rules.key.is_some_and(|key| key.exact) {
        (None, EnrolmentReason::ExactKey)
    } else if experiment.pin
        && let Some(name) = request.pinned_arm(experiment)
    {
        (Some(arm_named(experiment, name)?), EnrolmentReason::Pinned)
    } else {
        match &unit {
            None => (None, EnrolmentReason::NoUnit),
            Some(unit) if assign::is_enrolled(name, salt.as_deref(), unit, experiment.enroll) => {
                let weights = all_arms.iter().map(|arm| arm.weight);
                let arm = &all_arms[assign::arm(name, salt.as_deref(), unit, weights)];
                if arm.is_retired {
                    assigned = Some(arm);
                    (None, EnrolmentReason::Retired)
                } else if is_stopped(arm) {
                    assigned = Some(arm);
                    let baseline = experiment.arm(&experiment.baseline).filter(|arm| !is_stopped(arm));
                    (baseline, EnrolmentReason::Stopped)
                } else {
                    (Some(arm), EnrolmentReason::Hashed)
                }
            }
            Some(_) => (None, EnrolmentReason::OutsideShare),
        }
    };
    Ok(Enrolment { experiment, arm, assigned, reason, unit })
}

fn arm_named<'c>(experiment: &'c Experiment, name: &str) -> Result<&'c Arm, Failure> {
    experiment.arm(name).ok_or_else(|| {
        let names: Vec<_> = experiment.arms().map(|arm| arm.name.as_str()).collect();
        let message = format!("the arms of {} are {}", experiment.name, names.join(", "));
        Failure::about(Cause::InvalidValue, ARM_HEADER, message).got(name)
    })
}

impl Enrolment<'_> {
    /// Returns whether the unit's hash chose an arm, whether or not that still runs.
    fn was_drawn(&self) -> bool {
        self.reason == EnrolmentReason::Hashed || self.assigned.is_some()
    }

    fn affects_others(&self) -> bool {
        !self.experiment.is_independent
    }
}

impl ChosenArms {
    /// Returns an enrolment for each of the arms that exists, whichever requests its experiment covers.
    pub fn enrolments<'c>(&self, config: &'c Config) -> Vec<Enrolment<'c>> {
        let enrolment = |experiment: &'c Experiment| {
            let (_, name) = self.0.iter().find(|(name, _)| *name == experiment.name)?;
            let arm = Some(arm_named(experiment, name).ok()?);
            Some(Enrolment { experiment, arm, assigned: None, reason: EnrolmentReason::Pinned, unit: None })
        };
        config.experiments.iter().filter_map(enrolment).collect()
    }
}

impl ExperimentRequest<'_> {
    /// Returns the value at the first of these places where the request has one.
    pub fn unit(&self, units: &[Unit]) -> Option<Vec<u8>> {
        units.iter().find_map(|unit| self.value_at(unit).filter(|id| !id.is_empty()))
    }

    fn value_at(&self, unit: &Unit) -> Option<Vec<u8>> {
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

    fn pinned_arm(&self, experiment: &Experiment) -> Option<&str> {
        pins(self.headers)
            .find_map(|pin| pin.strip_prefix(&experiment.name)?.trim_start().strip_prefix('=').map(str::trim))
    }
}

/// Returns each `experiment=arm` in the request's headers.
fn pins(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = headers.get_all(ARM_HEADER).iter().map(|value| value.to_str().unwrap_or("?"));
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// Adds the arms' rules to `context`, and returns the enrolments as the record has them, by experiment.
/// `digest` hides a unit's value.
pub fn apply<'c>(
    enrolments: &[Enrolment<'c>],
    headers: &HeaderMap,
    context: &mut RuleContext<'c>,
    digest: impl Fn(&[u8]) -> String,
) -> BTreeMap<String, Exposure> {
    *context = Treatment::of(enrolments).applied_to(context);
    let pinned = enrolments.iter().filter(|enrolment| enrolment.reason == EnrolmentReason::Pinned).count();
    if pins(headers).count() > pinned {
        context.warnings.push(
            WarningCode::Ignored,
            ARM_HEADER,
            format!("{ARM_HEADER} names an experiment that this request may not pin"),
        );
    }
    let exposure = |Enrolment { experiment, arm, assigned, reason, unit }: &Enrolment| Exposure {
        arm: arm.map(|arm| arm.name.clone()),
        assigned: assigned.map(|arm| arm.name.clone()),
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
        let arms =
            enrolments.into_iter().filter_map(|enrolment| Some((enrolment.experiment, enrolment.arm?)));
        Self { arms: arms.collect() }
    }

    /// Returns the pools that an arm sends the request to, if one does.
    pub fn pools(&self) -> Option<&'c [String]> {
        self.arms.iter().find_map(|(_, arm)| arm.pools.as_deref())
    }

    /// Returns the engine's name for the model that a client calls `name`, if an arm sets one.
    pub fn served_as(&self, name: &str) -> Option<String> {
        self.arms.iter().find_map(|(experiment, arm)| experiment.renamed(arm, name))
    }

    /// Returns whether an arm puts the client's adapter on a model of its own.
    pub fn moves_adapter(&self, name: &str) -> bool {
        self.arms
            .iter()
            .any(|(experiment, arm)| arm.served_as.is_some() && experiment.adapter_in(name).is_some())
    }

    /// Returns this treatment with `arm` in place of any other arm of its experiment.
    fn with(&self, experiment: &'c Experiment, arm: &'c Arm) -> Self {
        let others = self.arms.iter().filter(|(other, _)| other.name != experiment.name);
        Self { arms: others.copied().chain([(experiment, arm)]).collect() }
    }

    fn mode(&self) -> Option<Mode> {
        self.arms.iter().find_map(|(_, arm)| arm.mode)
    }

    /// Returns the context with these arms' rules, mode and cache salt.
    fn applied_to(&self, context: &RuleContext<'c>) -> RuleContext<'c> {
        let mut salt = String::new();
        for (experiment, arm) in &self.arms {
            if experiment.isolate_cache {
                salt += &format!("{}={}@{},", experiment.name, arm.name, experiment.phase);
            }
        }
        RuleContext {
            arms: self.arms.iter().map(|(_, arm)| &arm.rules).collect(),
            mode: self.mode(),
            salt: if salt.is_empty() { None } else { Some(salt) },
            ..context.clone()
        }
    }
}

#[cfg(test)]
mod tests;
