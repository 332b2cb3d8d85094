//! Fits a preset to two figures that an operator can measure on a real engine.

use std::time::Duration;

use super::hardware::Hardware;

/// The cold prompt by which the prefill rate is told.
const PROMPT: u32 = 8192;
/// No engine is slower, and with slower ones a run's clock could overflow.
const SLOWEST_TOKEN: f64 = 10.0;

impl Hardware {
    /// Tokens a second, for one cold prompt.
    pub fn prefill_rate(&self) -> f64 {
        f64::from(PROMPT) / self.step(PROMPT, f64::from(PROMPT).powi(2) / 2.0, 0.0)
    }

    /// The seconds for each token of one short request.
    pub fn token_time(&self) -> f64 {
        self.step(1, 0.0, 0.0)
    }

    /// Scales the terms that memory bounds to `token_time`, and those that compute bounds to
    /// `prefill_rate`. None if the model cannot have both.
    pub fn calibrated(mut self, prefill_rate: Option<f64>, token_time: Option<Duration>) -> Option<Self> {
        let rate = prefill_rate.unwrap_or(self.prefill_rate());
        let time = token_time.map_or(self.token_time(), |time| time.as_secs_f64());
        if prefill_rate.is_some() || token_time.is_some() {
            let (slower, compute) =
                (time / self.token_time(), f64::from(PROMPT) / self.prefill_rate() - self.overhead);
            [&mut self.overhead, &mut self.weights, &mut self.context]
                .into_iter()
                .for_each(|term| *term *= slower);
            let slower = (f64::from(PROMPT) / rate - self.overhead) / compute;
            [&mut self.token, &mut self.pair].into_iter().for_each(|term| *term *= slower);
        }
        let near = |found: f64, wanted: f64| (found / wanted - 1.0).abs() < 0.01;
        let fits = self.token > 0.0 && near(self.prefill_rate(), rate) && near(self.token_time(), time);
        (fits && time <= SLOWEST_TOKEN).then_some(self)
    }
}
