//! Whether the experiments can work on a fleet's backends.

use crate::core::experiment::{self, ExperimentProblem, KnownBackend};
use crate::core::fleet::{BackendGroup, FleetView, ModelList};

/// At most this many groups of backends are tried as the one that an experiment fails on.
const MAX_SUSPECTS: usize = 8;

/// Returns all that is wrong with the experiments on the backends that have answered and are not excluded.
pub fn experiment_problems(fleet: &FleetView) -> Vec<ExperimentProblem> {
    problems_without(fleet, None)
}

/// Returns the experiments that cannot work at all. Where one group of backends is to blame, the message names it.
pub fn failing_experiments(fleet: &FleetView) -> Vec<ExperimentProblem> {
    let failing_without = |group| {
        let mut problems = problems_without(fleet, group);
        problems.retain(|problem| problem.fatal);
        problems
    };
    let mut failing = failing_without(None);
    let mut unexplained: Vec<_> = failing.iter_mut().collect();
    let has_peers =
        |group: &&BackendGroup| counted_groups(fleet).filter(|other| other.pool == group.pool).count() > 1;
    for suspect in counted_groups(fleet).filter(has_peers).take(MAX_SUSPECTS) {
        if unexplained.is_empty() {
            break;
        }
        let remaining = failing_without(Some(suspect));
        let is_gone = |problem: &mut &mut ExperimentProblem| {
            remaining.iter().all(|remaining| remaining.experiment != problem.experiment)
        };
        for problem in unexplained.extract_if(.., is_gone) {
            problem.alike = false;
            problem.message += &format!(
                ". This happens only on backends like {}: mend them, or set the pool's expect and exclude_drifted",
                suspect.members[0].name
            );
        }
    }
    failing
}

fn problems_without(fleet: &FleetView, left_out: Option<&BackendGroup>) -> Vec<ExperimentProblem> {
    experiment::verify(fleet.config(), |pool| {
        let mut known = Vec::new();
        for group in counted_groups(fleet).filter(|group| *group.pool == *pool) {
            if let Some(profile) = &group.profile
                && !left_out.is_some_and(|left_out| std::ptr::eq(left_out, group))
            {
                let models = group.models().map(ModelList::names).unwrap_or_default().to_vec();
                known.push(KnownBackend { settings: profile.settings.clone(), models });
            }
        }
        known
    })
}

fn counted_groups(fleet: &FleetView) -> impl Iterator<Item = &BackendGroup> {
    fleet.groups.iter().filter(|group| group.profile.is_some() && !group.is_wholly_excluded())
}
