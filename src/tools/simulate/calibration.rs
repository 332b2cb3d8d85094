//! Fits a preset to two figures that an operator can measure on a real engine.

use std::time::Duration;

use super::hardware::Hardware;

/// The length of the cold prompt on which the prefill rate is measured.
const PROMPT: u32 = 8192;
/// The most seconds for a token. No engine is slower, and with a slower one a run's clock could overflow.
const SLOWEST_TOKEN: f64 = 10.0;

impl Hardware {
    /// Returns the tokens a second at which one cold prompt is prefilled.
    pub fn prefill_rate(&self) -> f64 {
        f64::from(PROMPT) / self.step(PROMPT, f64::from(PROMPT).powi(2) / 2.0, 0.0)
    }

    /// Returns the seconds for each token of one short request.
    pub fn token_time(&self) -> f64 {
        self.step(1, 0.0, 0.0)
    }

    /// Scales the memory-bound terms to `token_time`, and the compute-bound terms to `prefill_rate`. Returns `None`
    /// if the model cannot meet both.
    pub fn calibrated(mut self, prefill_rate: Option<f64>, token_time: Option<Duration>) -> Option<Self> {
        let rate = prefill_rate.unwrap_or(self.prefill_rate());
        let time = token_time.map_or(self.token_time(), |time| time.as_secs_f64());
        if prefill_rate.is_some() || token_time.is_some() {
            let memory_scale = time / self.token_time();
            let compute_time = f64::from(PROMPT) / self.prefill_rate() - self.overhead;
            self.overhead *= memory_scale;
            self.weights *= memory_scale;
            self.context *= memory_scale;
            let compute_scale = (f64::from(PROMPT) / rate - self.overhead) / compute_time;
            self.token *= compute_scale;
            self.pair *= compute_scale;
        }
        let near = |found: f64, wanted: f64| (found / wanted - 1.0).abs() < 0.01;
        let fits = self.token > 0.0 && near(self.prefill_rate(), rate) && near(self.token_time(), time);
        (fits && time <= SLOWEST_TOKEN).then_some(self)
    }
}
