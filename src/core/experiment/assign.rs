//! The hash that assigns a unit to an arm. It must never change: `docs/experiments.md` publishes it, with
//! the vectors that the test here holds.

use sha2::{Digest, Sha256};

/// The version of this assignment, which every record states.
pub const ALGORITHM: u32 = 1;

/// Returns whether the unit takes part. Raising `share` only adds units.
pub fn is_enrolled(experiment: &str, salt: Option<&str>, unit: &[u8], share: f64) -> bool {
    share >= 1.0 || ((draw("enroll", experiment, salt, unit) >> 11) as f64) < share * (1_u64 << 53) as f64
}

/// Returns the index of the unit's arm. It uses a hash of its own, so it is independent of enrolment.
pub fn arm(
    experiment: &str,
    salt: Option<&str>,
    unit: &[u8],
    weights: impl Iterator<Item = u64> + Clone,
) -> usize {
    let total: u64 = weights.clone().sum();
    let point = ((u128::from(draw("arm", experiment, salt, unit)) * u128::from(total)) >> 64) as u64;
    let ends = weights.scan(0, |end, weight| {
        *end += weight;
        Some(*end)
    });
    ends.take_while(|&end| end <= point).count()
}

/// Returns a uniform 64-bit number for this purpose, experiment, salt and unit.
fn draw(purpose: &str, experiment: &str, salt: Option<&str>, unit: &[u8]) -> u64 {
    let mut hash = Sha256::new();
    for part in [purpose.as_bytes(), experiment.as_bytes(), unit].into_iter().chain(salt.map(str::as_bytes)) {
        hash.update((part.len() as u32).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().iter().take(8).fold(0, |draw, &byte| draw << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With one degree of freedom, chance exceeds this once in 1,000.
    const CHI_SQUARED: f64 = 10.83;

    fn is_even(a: usize, b: usize) -> bool {
        (a as f64 - b as f64).powi(2) / ((a + b) as f64) < CHI_SQUARED
    }

    fn side(experiment: &str, unit: &str) -> usize {
        arm(experiment, None, unit.as_bytes(), [1, 1].into_iter())
    }

    #[test]
    fn the_published_vectors_hold() {
        let page = include_str!("../../../docs/experiments.md");
        let rows = page
            .split("| unit | enroll draw |")
            .nth(1)
            .unwrap()
            .lines()
            .skip(2)
            .take_while(|row| row.starts_with('|'));
        let rows: Vec<Vec<_>> =
            rows.map(|row| row.split('|').map(|cell| cell.trim().trim_matches('`')).collect()).collect();
        assert!(rows.len() >= 6 && rows.iter().any(|row| !row[1].is_ascii()));
        for row in rows {
            let unit = row[1].as_bytes();
            let ours = [
                format!("{:016x}", draw("enroll", "cooler", None, unit)),
                format!("{:016x}", draw("arm", "cooler", None, unit)),
                (if is_enrolled("cooler", None, unit, 0.5) { "yes" } else { "no" }).into(),
                ["control", "cool"][side("cooler", row[1])].into(),
            ];
            assert_eq!(ours, row[2..6], "{}", row[1]);
        }
    }

    #[test]
    fn a_salt_draws_afresh_as_published() {
        let salted = format!("`{:016x}`", draw("arm", "cooler", Some("2"), b"42"));
        assert!(include_str!("../../../docs/experiments.md").contains(&salted), "{salted}");
        let stays = |id: &String| side("a", id) == arm("a", Some("2"), id.as_bytes(), [1, 1].into_iter());
        let stayed = (0..10_000).map(|n| format!("user-{n}")).filter(stays).count();
        assert!(is_even(stayed, 10_000 - stayed), "{stayed}");
    }

    #[test]
    fn a_partial_rollout_splits_evenly_and_experiments_are_independent() {
        let ids = (0..200_000).map(|n| format!("user-{n}"));
        let enrolled: Vec<_> = ids.filter(|id| is_enrolled("a", None, id.as_bytes(), 0.1)).collect();
        assert!((19_550..20_450).contains(&enrolled.len()), "{}", enrolled.len());
        let count = |holds: &dyn Fn(&str) -> bool| enrolled.iter().filter(|id| holds(id)).count();
        for holds in [
            count(&|id| side("a", id) == 0),
            count(&|id| side("a", id) == side("b", id)),
            count(&|id| is_enrolled("b", None, id.as_bytes(), 0.5)),
        ] {
            assert!(is_even(holds, enrolled.len() - holds), "{holds} of {}", enrolled.len());
        }
        assert_eq!(count(&|id| is_enrolled("a", None, id.as_bytes(), 0.11)), enrolled.len());
    }

    #[test]
    fn weights_are_shares_and_the_ends_of_enroll_are_none_and_all() {
        let mut counts = [0_usize; 3];
        for id in (0..10_000).map(|n| n.to_string().into_bytes()) {
            let chosen = arm("a", None, &id, [7, 2, 1].into_iter());
            counts[chosen] += 1;
            assert!(
                chosen == arm("a", None, &id, [7000, 2000, 1000].into_iter())
                    && is_enrolled("a", None, &id, 1.0)
                    && !is_enrolled("a", None, &id, 0.0)
            );
        }
        assert!(
            counts.iter().zip([7000, 2000, 1000]).all(|(count, planned)| count.abs_diff(planned) < 150),
            "{counts:?}"
        );
    }
}
