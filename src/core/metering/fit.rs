//! Fits `y = a·x₀ + b·x₁` to recent samples, by weighted least squares with a ridge and exponential forgetting.

/// The sums of the normal equations. A sample weighs `1 / (x₀ + x₁)`, which makes the predictions for the samples add
/// up to their true sum: a bill needs that more than it needs any one request to be right.
#[derive(Clone, Copy, Default)]
pub struct LinearFit {
    /// The sums of `x₀²`, `x₀·x₁` and `x₁²`.
    xx: [f64; 3],
    xy: [f64; 2],
}

impl LinearFit {
    /// Adds a sample. About the last `memory` of them count.
    pub fn add(&mut self, [x0, x1]: [f64; 2], y: f64, memory: f64) {
        if x0 + x1 <= 0.0 {
            return;
        }
        let weight = 1.0 / (x0 + x1);
        let terms = [x0 * x0, x0 * x1, x1 * x1, x0 * y, x1 * y];
        for (sum, term) in self.xx.iter_mut().chain(&mut self.xy).zip(terms) {
            *sum = *sum * (1.0 - 1.0 / memory) + weight * term;
        }
    }

    /// Returns the sum of `y` over the sum of both inputs, if there are samples.
    pub fn mean(&self) -> Option<f64> {
        let inputs = self.xx[0] + 2.0 * self.xx[1] + self.xx[2];
        (inputs > 0.0).then(|| (self.xy[0] + self.xy[1]) / inputs)
    }

    /// Returns `a` and `b`, neither below 0. They keep to `assumed` in whatever the samples leave open, as when all are
    /// of one size. `stiffness` is the size of a sample that counts as much as that assumption.
    pub fn solve(&self, assumed: [f64; 2], stiffness: f64) -> [f64; 2] {
        let [first, mixed, second] = [self.xx[0] + stiffness, self.xx[1], self.xx[2] + stiffness];
        let [y0, y1] = [0, 1].map(|index| self.xy[index] + stiffness * assumed[index]);
        let determinant = first * second - mixed * mixed;
        let a = (y0 * second - y1 * mixed) / determinant;
        let b = (y1 * first - y0 * mixed) / determinant;
        if a >= 0.0 && b >= 0.0 {
            [a, b]
        } else if a < 0.0 {
            [0.0, (y0 + y1) / (second + mixed)]
        } else {
            [(y0 + y1) / (first + mixed), 0.0]
        }
    }
}
