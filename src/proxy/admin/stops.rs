//! Answers `/api/experiments/NAME/arms/ARM/stop`, and says how the experiments' arms and guards stand.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::AdminError;
use crate::core::config::{Arm, Experiment};
use crate::core::experiment::ArmStatus;
use crate::proxy::gateway::Gateway;

/// Returns the experiment and the arm in the path, if the path is this route's.
pub fn names_in(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix("/api/experiments/")?.strip_suffix("/stop")?.split_once("/arms/")
}

/// Stops an arm, or lifts a stop or a warning.
pub async fn answer(
    gateway: &Gateway,
    method: &Method,
    (experiment, arm): (&str, &str),
) -> Result<Value, AdminError> {
    let wanted = match *method {
        Method::POST => ArmStatus::Stopped,
        Method::DELETE => ArmStatus::Running,
        _ => return Err(AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST or DELETE")),
    };
    let config = gateway.config();
    let was = gateway.guards.stops().status(experiment, arm);
    // A stop outlasts its arm, and would hold a later one of that name.
    if was == ArmStatus::Running
        && !config.experiment(experiment).is_some_and(|it| it.all_arms.iter().any(|own| own.name == arm))
    {
        return Err(AdminError::new(
            StatusCode::NOT_FOUND,
            "no experiment has such an arm; /api/state lists them",
        ));
    }
    // A lift discards the guards' evidence, so one that is sent twice must act once.
    if was != wanted {
        gateway.guards.set_status(experiment, arm, wanted);
    }
    let is_saved = gateway.guards.save().await;
    Ok(json!({"experiment": experiment, "arm": arm, "status": wanted, "was": was, "saved": is_saved}))
}

pub fn all(gateway: &Gateway) -> Vec<Value> {
    let stops = gateway.guards.stops();
    let describe = |experiment: &Experiment| {
        let arm = |arm: &Arm| {
            let state = stops.state(&experiment.name, &arm.name);
            json!({
                "name": arm.name,
                "retired": arm.is_retired,
                "status": stops.status(&experiment.name, &arm.name),
                "since": state.map(|state| state.since),
                "reason": state.map(|state| &state.reason),
            })
        };
        json!({
            "name": experiment.name,
            "phase": experiment.phase,
            "baseline": experiment.baseline,
            "arms": Vec::from_iter(experiment.all_arms.iter().map(arm)),
            "guards": gateway.guards.readings(&experiment.name),
        })
    };
    gateway.config().experiments.iter().map(describe).collect()
}
