//! The axes of the plots that commands draw.

/// Maps the values from `low` to `high` onto the coordinates from `from` to `to`.
pub struct Axis {
    pub low: f64,
    pub high: f64,
    pub from: f64,
    pub to: f64,
    pub is_logarithmic: bool,
}

impl Axis {
    /// A value beyond an end is drawn at that end.
    pub fn coordinate(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let value = value.max(self.low).min(self.high);
        let share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low));
        (10.0 * (self.from + share * (self.to - self.from))).round() / 10.0
    }
}

/// Returns a few round, evenly spaced values that span `low` to `high`, which must be finite and apart.
pub fn linear_ticks(low: f64, high: f64) -> Vec<f64> {
    let least_step = (high - low) / 6.0;
    let power = 10f64.powf(least_step.log10().floor());
    let step = power * [1.0, 2.0, 5.0].into_iter().find(|step| step * power >= least_step).unwrap_or(10.0);
    // Rounding makes a tick print as 0.6, and not as 0.6000000000000001.
    let tick = |nth: i64| (nth as f64 * step * 1e9).round() / 1e9;
    ((low / step).floor() as i64..=(high / step).ceil() as i64).map(tick).collect()
}

/// Returns the least and the greatest of values that are not negative.
pub fn min_max(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, 0.0), |(low, high), value| (low.min(value), high.max(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_span_the_values() {
        assert_eq!(linear_ticks(0.55, 1.02), [0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1]);
        assert_eq!(linear_ticks(-1.5, 7.0), [-2.0, 0.0, 2.0, 4.0, 6.0, 8.0]);
        assert_eq!(linear_ticks(0.0, 3010.0), [0.0, 1000.0, 2000.0, 3000.0, 4000.0]);
    }
}
