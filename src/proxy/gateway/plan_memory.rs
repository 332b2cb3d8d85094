//! Charges planning to `limits.bodies`. A plan keeps a copy of each parameter, and a schema or a list of stop strings can
//! be as large as the body.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use super::body_budget::{MemoryReservation, NEGLIGIBLE, RequestMemory};
use crate::core::config::Config;
use crate::core::planner::{PlanSummary, Rejection, RoutePlan};
use crate::core::request::ParsedRequest;
use crate::core::sync::lock;
use crate::proxy::services::LARGE_TEXT;

/// The most copies of a parameter that exist at once while it is read, and respelt for another engine.
const WORKING_COPIES: usize = 4;

/// The large parts of one request's plans, each with what it is charged. The journal keeps some to the request's end.
#[derive(Default)]
pub struct PlanMemory(Mutex<Vec<(Weak<dyn Any + Send + Sync>, MemoryReservation)>>);

impl PlanMemory {
    /// Runs `plan` if there is memory for its work, and charges what the result keeps.
    pub fn charge(
        &self,
        memory: &Arc<RequestMemory>,
        config: &Config,
        request: &ParsedRequest,
        plan: impl FnOnce() -> Result<RoutePlan, Box<Rejection>>,
    ) -> Result<RoutePlan, Box<Rejection>> {
        let length = request.bytes().len();
        if length < NEGLIGIBLE {
            return plan();
        }
        self.release_dropped();
        let parameters = request.body().map_or(0, |body| body.parameter_bytes());
        // A prompt's text may be decoded once. Only large bodies can be planned in greater numbers than there are cores.
        let decoded = if length > LARGE_TEXT { length.saturating_sub(parameters) } else { 0 };
        let working = memory.overhead(WORKING_COPIES * parameters + decoded).map_err(|failure| {
            let summary = PlanSummary { config_digest: config.digest.clone(), ..PlanSummary::default() };
            Box::new(Rejection { failure, summary: summary.into(), sampling: None, group: None })
        })?;
        let plan = plan()?;
        drop(working);
        self.keep(memory, &plan.fingerprint, plan.fingerprint.heap_size());
        if parameters >= NEGLIGIBLE {
            for sampling in plan.groups().filter_map(|(_, sampling)| sampling) {
                self.keep(memory, sampling, sampling.heap_size());
            }
        }
        Ok(plan)
    }

    /// Gives back the memory of the plans that are gone.
    pub fn release_dropped(&self) {
        lock(&self.0).retain(|(part, _)| part.upgrade().is_some());
    }

    fn keep<T: Any + Send + Sync>(&self, memory: &Arc<RequestMemory>, part: &Arc<T>, bytes: usize) {
        let part: Weak<T> = Arc::downgrade(part);
        let mut parts = lock(&self.0);
        // Groups of backends with the same settings share one plan.
        if bytes >= NEGLIGIBLE
            && parts.iter().all(|(kept, _)| !std::ptr::addr_eq(kept.as_ptr(), part.as_ptr()))
        {
            let mut reservation = memory.reservation();
            reservation.resize_anyway(bytes);
            parts.push((part, reservation));
        }
    }
}
